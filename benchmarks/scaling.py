"""What ten times the stages, or an LSTM's steps, costs: `python -m benchmarks.scaling`."""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import click
import torch
from tvm import te

import harl
from benchmarks.turns import table


def _stencils(count: int, folder: str) -> None:
    def smoothed(x: te.Tensor, name: str) -> te.Tensor:
        shape = [int(size) - 2 for size in x.shape]
        cross = (0, 1), (2, 1), (1, 0), (1, 2)
        return te.compute(shape, lambda i, j: sum(x[i + a, j + b] for a, b in cross) / 4, name)

    image = given = te.placeholder((256 + 2 * count,) * 2, "float32", "image")
    for number in range(count):
        image = smoothed(image, f"stage{number}")
    harl.tune([given, image], max_trials=0, work_dir=folder, seed=1, verbose=False)


def _lstm(count: int, folder: str) -> None:
    model, x = torch.nn.LSTM(64, 128).eval().requires_grad_(False), torch.randn(count, 1, 64)
    harl.tune_network(model, [x], max_trials=0, work_dir=folder, seed=1, verbose=False)


CASES = {"Stencil stages": (_stencils, 20), "An LSTM's steps": (_lstm, 200)}


@click.command()
def main() -> None:
    """Each is compiled with no trial in a new process, after a tiny one that pays for imports."""
    rows = []
    for name, (compile_it, count) in CASES.items():
        costs = []
        for each in (count, 10 * count):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                costs.append(pool.submit(_costs, compile_it, each).result())
        (few_s, few_mib), (many_s, many_mib) = costs
        seconds = f"{few_s:.1f} s, {many_s:.1f} s", f"{many_s / few_s:.1f}"
        memory = f"{few_mib:.0f} MiB, {many_mib:.0f} MiB", f"{many_mib / few_mib:.1f}"
        rows.append([f"{name}: {count} and {10 * count}", *seconds, *memory])
    click.echo(table(["", "Time", "Ratio", "Peak memory", "Ratio"], rows))


def _costs(compile_it: Callable[[int, str], None], count: int) -> tuple[float, float]:
    for each in (2, count):
        with tempfile.TemporaryDirectory() as folder:
            began = time.monotonic()
            compile_it(each, folder)
    return time.monotonic() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    main()
