"""Forward and backward, beside eager and Inductor: `python -m benchmarks.functions.training`."""

import copy
import json
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

import harl
from benchmarks.functions.layers import LAYERS, Transformer
from benchmarks.heats import check, mean_cell, ratio_cell, speed_over, time_cell
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder, result_path
from benchmarks.turns import in_turn, table
from harl.torch_backend import backend

PEERS, TRANSFORMER = ("Eager", "Inductor"), "transformer"
Steps = dict[str, Callable[[], list[torch.Tensor]]]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*LAYERS, TRANSFORMER]))
@click.option("--seconds", default=30.0, show_default=True, help="For both passes. 0 is no trial.")
@click.option("--rounds", default=9, show_default=True)
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(names: tuple[str, ...], seconds: float, rounds: int, folder: Path | None) -> None:
    """A layer gives its output and its gradients. The transformer also takes a step of SGD."""
    folder, rows, ratios = race_folder(folder), [], []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for name in names or (*LAYERS, TRANSFORMER):
            if not (path := result_path(folder, name, seconds)).exists():
                path.write_text(json.dumps(pool.submit(_times, name, seconds, rounds).result()))
            ratio = speed_over(times := json.loads(path.read_text()), PEERS)
            rows.append([f"`{name}`", *(time_cell(times, x) for x in times), ratio_cell(ratio)])
            ratios += [ratio] * (name in LAYERS)
            click.echo(" ".join(rows[-1]), err=True)
    click.echo(table(["", "HARL", *PEERS, "Over the faster"], rows))
    click.echo(f"\nThe layers' geometric mean: {mean_cell(ratios)}")


def _times(name: str, seconds: float, rounds: int) -> dict[str, list[float]]:
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.set_num_threads(this_cpu()["num-cores"])
    with tempfile.TemporaryDirectory() as folder:
        options = {"time_limit_s": seconds} if seconds else {"max_trials": 0}
        given = options | {"work_dir": folder, "seed": 1, "verbose": False}
        steps = _transformer(given) if name == TRANSFORMER else _layer(name, given)
        found = {side: step() for side, step in steps.items()}
    for side, results in found.items():
        for ours, theirs in zip(results, found["Eager"], strict=True):
            check(side, ours.detach(), theirs.detach())
    return in_turn(steps, rounds)


def _layer(name: str, options: dict[str, Any]) -> Steps:
    function, inputs = LAYERS[name]()
    trained, gradient = [x for x in inputs if x.requires_grad], torch.randn_like(function(*inputs))

    def step(call: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        y = call(*inputs)
        return [y, *torch.autograd.grad(y, trained, gradient)]

    sides = harl.jit(function, **options), function, _inductor(function)
    return {x: partial(step, each) for x, each in zip(("HARL", *PEERS), sides, strict=True)}


def _transformer(options: dict[str, Any]) -> Steps:
    first, (tokens, labels) = Transformer(), torch.randint(1024, (2, 8, 128))

    def stepping(compiled: Callable[..., Any]) -> Callable[[], list[torch.Tensor]]:
        call = compiled(model := copy.deepcopy(first))
        optimiser = torch.optim.SGD(model.parameters(), lr=1e-4)

        def step() -> list[torch.Tensor]:
            optimiser.zero_grad()
            (loss := call(tokens, labels)).backward()
            optimiser.step()
            return [loss, *(each.grad for each in model.parameters() if each.grad is not None)]

        return step

    ours = partial(torch.compile, backend=backend, options=options)
    return {"HARL": stepping(ours), "Eager": stepping(lambda x: x), "Inductor": stepping(_inductor)}


def _inductor(model: Any) -> Any:
    return torch.compile(model, mode="max-autotune", dynamic=False)


if __name__ == "__main__":
    main()
