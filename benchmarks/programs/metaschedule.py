"""Warm MetaSchedule on a program, for ten times HARL's wall time. Each run is stored.

It stops after the first batch of trials that ends past its time, or once it finds no new schedule.
"""

import json
import sys
from pathlib import Path
from typing import Any

import click
import tvm
from tvm.s_tir import meta_schedule as ms

from benchmarks.metaschedule import NoWinner, tuned
from benchmarks.peers import PeerRun, store, stored_runs, timed_run
from benchmarks.programs.program import Program
from benchmarks.programs.suite import program
from harl.core.errors import brief, raised_by_tvm
from harl.tir.traces import SCHEDULE_ERRORS, replay

TIMES_OUR_BUDGET = 10
UNLIMITED_TRIALS = 10**6


def metaschedule_run(name: str, target: dict[str, Any], our_seconds: float) -> PeerRun:
    """The stored run, which is made now if this machine has none."""
    seconds = TIMES_OUR_BUDGET * our_seconds
    key = {"program": name, "peer": "warm", "seconds": seconds}
    for made, run in stored_runs(target):
        if made == key:
            return run
    print(f"Running MetaSchedule on {name} for {seconds:g} s, once for this CPU.", file=sys.stderr)
    store(target, key, run := timed_run(__name__, name, json.dumps(target), str(seconds)))
    return run


def rebuilt(subject: Program, run: PeerRun, target: dict[str, Any]) -> tvm.runtime.Module:
    mod = tvm.IRModule({"main": tvm.te.create_prim_func(subject.definition)})
    return tvm.tirx.build(replay(mod, run.trace).mod, target=tvm.target.Target(target))


def runner_for(subject: Program) -> ms.Runner:
    """The default one, but with the program's own integers: random indices would crash it."""
    numbered = enumerate(subject.inputs)
    integers = {number: x.numpy() for number, x in numbered if not x.is_floating_point()}

    # It is a local function so that it is pickled whole, and the worker need not import PyTorch.
    def allocate(*description: Any) -> Any:
        repeats = ms.runner.local_runner.default_alloc_argument(*description)
        for arguments in repeats:
            for number, array in integers.items():
                arguments[number].copyfrom(array)
        return repeats

    return ms.runner.LocalRunner(f_alloc_argument=allocate)


@click.command()
@click.argument("name")
@click.argument("target")
@click.argument("seconds", type=float)
@click.argument("output", type=Path)
def main(name: str, target: str, seconds: float, output: Path) -> None:
    """Tune the program NAME for TARGET (JSON), and write the winner, or why there is none."""
    subject, config = program(name), json.loads(target)
    try:
        func = tvm.te.create_prim_func(subject.definition)
        text = tuned(func, config, "warm", UNLIMITED_TRIALS, seconds, runner_for(subject))
    except SCHEDULE_ERRORS as error:
        if not (raised_by_tvm(error) or isinstance(error, NoWinner)):
            raise
        text = json.dumps({"trials": 0, "trace": None, "failure": brief(error)})
    output.write_text(text)


if __name__ == "__main__":
    main()
