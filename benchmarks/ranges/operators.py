"""Operators over ranges: `python -m benchmarks.ranges.operators`."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import tvm

import harl
from benchmarks.harl_run import watched
from benchmarks.libraries import as_array, library_calls
from benchmarks.race import this_cpu
from benchmarks.ranges.sizes import drawn, over_fastest, summed_up, timed
from benchmarks.resuming import race_folder, result_path
from benchmarks.turns import table
from harl.sizes.ranges import Sizes
from harl.workloads.names import parse

WORKLOADS = ("gemm:1..512x768x768", "batch_matmul:12x1..256x1..256x64", "conv2d:7..56x7..56x64x64")


@click.command()
@click.argument("workloads", nargs=-1)
@click.option("--seconds", default=120, show_default=True, help="For each range.")
@click.option("--trials", default=16, show_default=True, help="For each size alone.")
@click.option("--rounds", default=9, show_default=True)
@click.option("--seed", default=1, show_default=True, help="Of the sizes.")
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(
    workloads: tuple[str, ...], seconds: int, trials: int, rounds: int, seed: int, folder: Path
) -> None:
    """With no trial for a size alone, it gets the cost model's first choice."""
    threads, folder, rows = this_cpu()["num-cores"], race_folder(folder), []
    for workload in workloads or WORKLOADS:
        named, library = parse(workload), result_path(folder, workload).with_suffix(".so")
        if not library.exists():
            options = ["--work-dir", str(library.with_suffix("")), "--export", str(library)]
            watched(["tune", workload, "--time", str(seconds), "--seed", "1", *options])
        sizes = drawn(named.ranges, seed)
        alone = _apart(_alone, [str(named.at(each)) for each in sizes], trials, folder)
        own, theirs = _apart(_judge, workload, library, sizes, alone, threads, rounds)
        rows.append([f"`{workload}`", summed_up(own), summed_up(theirs)])
        for each, *ratios in zip(sizes, own, theirs, strict=True):
            click.echo(f"{each} {ratios[0]:.2f} {ratios[1]:.2f}", err=True)
    click.echo(table(["", "Over each size alone", "Over the library"], rows))
    click.echo(
        f"A call of a kernel with nine variants that do next to nothing: {_dispatch_s():.2g} s"
    )


def _apart(function: Any, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _alone(workloads: list[str], trials: int, folder: Path) -> list[Path]:
    paths = [result_path(folder, each, trials).with_suffix(".so") for each in workloads]
    for workload, path in zip(workloads, paths, strict=True):
        if not path.exists():
            options: Any = {"max_trials": trials, "work_dir": path.with_suffix(""), "seed": 1}
            harl.tune(workload, verbose=False, **options).export(path)
    return paths


def _judge(
    workload: str, library: Path, sizes: list[Sizes], alone: list[Path], threads: int, rounds: int
) -> tuple[list[float], list[float]]:
    random, heats = np.random.default_rng(0), []
    for each, path in zip(sizes, alone, strict=True):
        named = parse(workload).at(each)
        a, b = (random.standard_normal(list(map(int, t.shape)), "f") for t in named.tensors()[:2])
        calls = library_calls(named, a, b, threads)
        peers, expected = list(calls), as_array(calls["torch"]()).copy()
        tensors = [tvm.runtime.tensor(x) for x in (a, b, expected)]
        for side, file in (("range", library), ("alone", path)):
            tensors[-1].copyfrom(np.full(expected.shape, np.nan, np.float32))
            calls[side] = partial(tvm.runtime.load_module(str(file)).main, *tensors)
            calls[side]()
            np.testing.assert_allclose(tensors[-1].numpy(), expected, 1e-4, 1e-4 * expected.std())
        heats.append(calls)
    times = timed(heats, rounds)
    own, theirs = ([over_fastest(t, "range", each) for t in times] for each in (["alone"], peers))
    return own, theirs


def _dispatch_s() -> float:
    """By TVM's own timer. It includes the checks of the arguments, and the kernel."""
    with tempfile.TemporaryDirectory() as folder:
        result = harl.tune("gemm:1..64x1..64x1", max_trials=0, work_dir=folder, verbose=False)
    tensors = [tvm.runtime.tensor(np.ones((1, 1), np.float32)) for _ in range(3)]
    return float(result.build().time_evaluator("main", tvm.cpu(), 10**5, 5)(*tensors).median)


if __name__ == "__main__":
    main()
