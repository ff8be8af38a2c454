"""TVM's spelling of an operator beside HARL's: `python -m benchmarks.programs.spellings`."""

import json
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import tvm

import harl
from benchmarks.heats import limits, mean_cell, ratio_cell, speed_over, time_cell
from benchmarks.programs.heat import kernel_call, sketch_of
from benchmarks.programs.program import Program, shape_of
from benchmarks.programs.suite import program
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder, result_path
from benchmarks.turns import ROUNDS, in_turn, table
from harl.workloads.names import parse

OUR_NAMES = {
    "C1D": "conv1d:32x512x512",
    "C2D": "conv2d:14x14x256x256",
    "C3D": "conv3d:16x14x14x256x256",
    "GMM": "gemm:512x512x512",
    "DEP": "depthwise_conv2d:112x112x32",
    "T2D": "conv2d_transpose:8x8x256x128",
    "SFM": "softmax:1024x1024",
}
"""The other six have groups, a dilation, transposes or stages that no name of HARL's has."""
SPELT, NAMED = "HARL", "By name"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(OUR_NAMES)))
@click.option("--seconds", default=20.0, show_default=True, help="For each side. 0 is no trial.")
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(names: tuple[str, ...], seconds: float, folder: Path | None) -> None:
    """Tune each operator as TVM spells it and by its name, and time the winners in turn."""
    this_cpu()
    folder, rows, ratios = race_folder(folder), [], []
    for name in names or OUR_NAMES:
        if not (path := result_path(folder, "spellings", name, seconds)).exists():
            path.write_text(json.dumps(_heat(name, seconds)))
        times, searches = json.loads(path.read_text())
        ratios.append(speed_over(times, [NAMED]))
        cells = [ratio_cell(ratios[-1]), *(time_cell(times, side) for side in (SPELT, NAMED))]
        rows.append([name, f"`{OUR_NAMES[name]}`", *cells, *searches])
        click.echo(" ".join(rows[-1]), err=True)
    header = [
        "",
        "Name",
        "Over the named",
        "As TVM spells it",
        "By name",
        "Its sketch",
        "The name's",
    ]
    click.echo(f"{table(header, rows)}\n\nGeometric mean: {mean_cell(ratios)}")


def named(name: str) -> Program:
    """The program in HARL's spelling, on the same data. Only axes of extent 1 may differ."""
    theirs, tensors = program(name), parse(OUR_NAMES[name]).tensors()
    *shapes, last = map(shape_of, tensors)

    def function(*inputs: Any) -> Any:
        given = (x.view(like.shape) for x, like in zip(inputs, theirs.inputs, strict=True))
        return theirs.function(*given).reshape(last)

    inputs = [x.view(shape) for x, shape in zip(theirs.inputs, shapes, strict=True)]
    return replace(theirs, definition=tensors, function=function, inputs=inputs)


def _heat(name: str, seconds: float) -> tuple[dict[str, list[float]], list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        libraries = {side: Path(folder, f"{i}.so") for i, side in enumerate((SPELT, NAMED))}
        searches = [_apart(_tune, name, side, seconds, path) for side, path in libraries.items()]
        return _apart(_timed, name, libraries), searches


def _apart(function: Callable[..., Any], *arguments: object) -> Any:
    """In a new process, so that both sides' budgets include the same imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _tune(name: str, side: str, seconds: float, library: Path) -> str:
    workload = OUR_NAMES[name] if side == NAMED else program(name).definition
    result = harl.tune(workload, work_dir=library.with_suffix(""), **limits(seconds))
    result.export(library)
    return f"{sketch_of(result)}, {len(result.trials)} trials"


def _timed(name: str, libraries: dict[str, Path]) -> dict[str, list[float]]:
    subjects = {SPELT: program(name), NAMED: named(name)}
    modules = {side: tvm.runtime.load_module(str(path)) for side, path in libraries.items()}
    return in_turn(
        {side: kernel_call(subjects[side], side, modules[side]) for side in modules}, ROUNDS
    )


if __name__ == "__main__":
    main()
