"""The suite beside the engines: `python -m benchmarks.architectures.race`."""

import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

import harl
from benchmarks.architectures.suite import MODELS, SUITE, case_of
from benchmarks.engines import engines_for
from benchmarks.networks.exports import write_onnx
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder
from benchmarks.turns import in_turn, paired, table


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--seconds", default=300, show_default=True, help="For each model. 0 is no trial.")
@click.option("--rounds", default=9, show_default=True)
@click.option("--inductor/--no-inductor", default=True, help="It takes minutes to compile each.")
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(names: tuple[str, ...], seconds: int, rounds: int, inductor: bool, folder: Path) -> None:
    """Every side is checked against eager PyTorch, and timed in turn."""
    threads, folder, rows, leads = this_cpu()["num-cores"], race_folder(folder), [], []
    for name in names or SUITE:
        if not (stored := folder / f"{name}-{seconds}.json").exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found = pool.submit(_race, name, seconds, folder, threads, rounds, inductor)
                stored.write_text(json.dumps(found.result()))
        ready_s, times = json.loads(stored.read_text())
        ours = times.pop("HARL")
        ratios = [paired(theirs, ours) for theirs in times.values()]
        leads.append(min(ratios))
        cells = [f"{statistics.median(ours) * 1e3:.3g} ms", *(f"{each:.2f}" for each in ratios)]
        rows.append([name, f"{ready_s:.0f} s", *cells])
        click.echo(" ".join(rows[-1]), err=True)
    click.echo(table(["", "Ready in", "HARL", *(f"Over {side}" for side in times)], rows))
    click.echo(f"Over the fastest: {statistics.geometric_mean(leads):.2f}, least {min(leads):.2f}")


def _race(
    name: str, seconds: int, folder: Path, threads: int, rounds: int, inductor: bool
) -> tuple[float, dict[str, list[float]]]:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    (model, inputs), began = case_of(name), time.monotonic()
    limit: Any = {"time_limit_s": seconds} if seconds else {"max_trials": 0}
    net = harl.tune_network(model, inputs, work_dir=folder / f"{name}-{seconds}", seed=1, **limit)
    ready_s = time.monotonic() - began
    if not (path := folder / f"{name}.onnx").exists():
        write_onnx(model, inputs, path)
    calls: dict[str, Callable[[], Any]] = {"HARL": lambda: [net(*inputs)]}
    feed = [each.numpy() for each in inputs]
    calls |= {side: partial(engine, feed) for side, engine in engines_for(path, threads).items()}
    if inductor:
        torch._inductor.config.freezing = True
        compiled = torch.compile(model, mode="max-autotune")
        calls["Inductor"] = lambda: [compiled(*inputs)]
    expected = model(*inputs).numpy()
    for side, call in calls.items():
        error = abs(np.asarray(call()[0]) - expected).max() / expected.std()
        assert error < 5e-3, f"{side} is off by {error} standard deviations"
    return ready_s, in_turn(calls, rounds)


if __name__ == "__main__":
    main()
