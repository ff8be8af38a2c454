"""One program: tuned, checked against PyTorch in float64, and timed in turn with its peers."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

import harl
from benchmarks.heats import check, limits
from benchmarks.programs.program import Program, shape_of
from benchmarks.programs.suite import program
from benchmarks.race import this_cpu
from benchmarks.turns import ROUNDS, in_turn
from harl.results.operator import Result

PYTORCH = ("Eager", "Inductor")
HALIDE = ("Mullapudi2016", "Adams2019")
METASCHEDULE = "MetaSchedule"
Call = Callable[[], object]


def tuned(subject: Program, seconds: float, folder: str) -> Result:
    """The `seconds` count from the start of the process."""
    inputs = list(subject.inputs) if subject.decided_by_data else None
    options = {"inputs": inputs, "work_dir": folder, **limits(seconds)}
    result: Result = harl.tune(subject.definition, **options)
    return result


def sketch_of(result: Result) -> str:
    """The name of the winner's sketch, or else where the winner came from."""
    return result._origin.rpartition("in sketch ")[2]


def checked_call(subject: Program, side: str, bind: Callable[..., Call]) -> Call:
    """`bind` takes the inputs and the output, which PyTorch has allocated, and gives the call."""
    last = subject.definition[-1]
    output = torch.full(shape_of(last), 7, dtype=getattr(torch, str(last.dtype)))
    (call := bind(*subject.inputs, output))()
    check(side, output, subject.expected())
    return call


def kernel_call(subject: Program, side: str, module: Any) -> Call:
    return checked_call(subject, side, lambda *tensors: partial(module["main"], *tensors))


def pytorch_calls(subject: Program) -> dict[str, Call]:
    compiled = torch.compile(subject.function, mode="max-autotune", dynamic=False)
    calls: dict[str, Call] = {}
    for side, function in zip(PYTORCH, (subject.function, compiled), strict=True):
        calls[side] = partial(function, *subject.inputs)
        check(side, calls[side](), subject.expected())
    return calls


def _halide_calls(name: str, subject: Program, threads: int) -> dict[str, Call]:
    from benchmarks.programs.halide_peer import halide_call

    binds = {side: partial(halide_call, name, side, threads) for side in HALIDE}
    return {side: checked_call(subject, side, bind) for side, bind in binds.items()}


def _metaschedule_call(name: str, subject: Program, seconds: float) -> Call | str:
    """The call of its stored winner, or why there is none."""
    from benchmarks.programs.metaschedule import metaschedule_run, rebuilt

    run = metaschedule_run(name, target := this_cpu(), seconds)
    if run.trials <= 1:
        return run.failure or "It has only one schedule, so there is nothing to tune."
    try:
        return kernel_call(subject, METASCHEDULE, rebuilt(subject, run, target))
    except AssertionError:
        return "Its winner's output is wrong."


@click.command()
@click.argument("name")
@click.argument("seconds", type=float)
@click.argument("output", type=Path)
@click.option("--halide", is_flag=True)
@click.option("--metaschedule", is_flag=True)
def main(name: str, seconds: float, output: Path, halide: bool, metaschedule: bool) -> None:
    """Race on the program NAME, and write each side's timings to OUTPUT."""
    subject, threads, absent = program(name), this_cpu()["num-cores"], {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = tuned(subject, seconds, folder)
        except harl.HarlError as error:
            output.write_text(json.dumps({"failure": f"Refused: {str(error).partition('. ')[0]}"}))
            return
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    calls = {"HARL": kernel_call(subject, "HARL", result.build()), **pytorch_calls(subject)}
    if halide:
        calls |= _halide_calls(name, subject, threads)
    if metaschedule:
        found = _metaschedule_call(name, subject, seconds)
        if isinstance(found, str):
            absent[METASCHEDULE] = found
        else:
            calls[METASCHEDULE] = found
    search = {"trials": len(result.trials), "sketch": sketch_of(result)}
    output.write_text(json.dumps({"seconds": in_turn(calls, ROUNDS), "absent": absent, **search}))


if __name__ == "__main__":
    main()
