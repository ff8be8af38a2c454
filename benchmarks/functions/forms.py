"""PyTorch functions beside the same programs in TE: `python -m benchmarks.functions.forms`."""

import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

import harl
from benchmarks.heats import check, mean_cell, ratio_cell, speed_over
from benchmarks.programs.heat import PYTORCH, pytorch_calls
from benchmarks.programs.suite import chosen, program
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder, result_path
from benchmarks.turns import in_turn, table

FUNCTIONS = (
    *("blur", "unsharp", "two_products", "gated_mlp", "attention"),
    *("distances", "kernel_sum", "cumulative_sum", "rms_rope", "conv_norm_pool"),
)


@click.command()
@click.argument("names", nargs=-1)
@click.option("--seconds", default=30.0, show_default=True, help="For each form. 0 is no trial.")
@click.option("--rounds", default=9, show_default=True)
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(names: tuple[str, ...], seconds: float, rounds: int, folder: Path | None) -> None:
    """NAMES are programs or families of `benchmarks.programs`."""
    folder, ratios = race_folder(folder), {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for name in chosen(names or FUNCTIONS):
            if not (path := result_path(folder, name, seconds)).exists():
                path.write_text(json.dumps(pool.submit(_times, name, seconds, rounds).result()))
            times = json.loads(path.read_text())
            ratios[name] = [speed_over(times, peers) for peers in (["TE"], PYTORCH)]
            click.echo(" ".join([name, *map(ratio_cell, ratios[name])]), err=True)
    rows = [[f"`{name}`", *map(ratio_cell, each)] for name, each in ratios.items()]
    rows.append(["Geometric mean", *map(mean_cell, zip(*ratios.values(), strict=True))])
    click.echo(table(["The function, over", "Its TE form", "PyTorch"], rows))


def _times(name: str, seconds: float, rounds: int) -> dict[str, list[float]]:
    subject, calls = program(name), {}
    limit: Any = {"time_limit_s": seconds} if seconds else {"max_trials": 0}
    given = {"inputs": list(subject.inputs)} if subject.decided_by_data else {}
    forms: dict[str, Any] = {
        "HARL": {"workload": subject.function, "example_inputs": tuple(subject.inputs)},
        "TE": {"workload": subject.definition, **given},
    }
    for side, form in forms.items():
        with tempfile.TemporaryDirectory() as folder:
            result = harl.tune(**form, work_dir=folder, seed=1, verbose=False, **limit)
        calls[side] = partial(result, *subject.inputs)
        check(side, calls[side](), subject.expected())
    torch.set_num_threads(this_cpu()["num-cores"])
    with torch.no_grad():
        return in_turn({**calls, **pytorch_calls(subject)}, rounds)


if __name__ == "__main__":
    main()
