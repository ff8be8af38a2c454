"""One subject in one host: each side is tuned, checked, and timed in turn with `harl.tune`'s."""

import contextlib
import json
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click
import tvm

import harl
from benchmarks.drop_in.subjects import subject
from benchmarks.peers import ROOT, peer_run, timed_run
from benchmarks.programs.heat import kernel_call, tuned
from benchmarks.programs.metaschedule import metaschedule_run
from benchmarks.programs.program import Program
from benchmarks.programs.suite import PROGRAMS
from benchmarks.race import this_cpu
from benchmarks.resuming import result_path
from benchmarks.suites import EARLY_TRIALS
from benchmarks.turns import ROUNDS, warmed_turn_s
from harl.search_policies.sketches.generated import replay
from harl.search_policies.sketches.plans.carried import fallback_of

TUNE_S, PROGRAM_S = 60.0, 30.0
Turns = dict[str, Callable[[], float]]


@contextlib.contextmanager
def _in_metaschedule(name: str, program: Program) -> Iterator[tuple[Turns, float]]:
    target = this_cpu()
    if name in PROGRAMS:
        theirs = metaschedule_run(name, target, PROGRAM_S).after(EARLY_TRIALS)
    else:
        theirs = peer_run(name, target, "warm", EARLY_TRIALS)
    ours = timed_run("benchmarks.drop_in.harl_search", name, json.dumps(target), str(EARLY_TRIALS))
    traces = {"drop-in": ours.trace, "no harl": (fallback_of(ours.trace) or ours).trace}
    traces |= {"host": theirs.trace} if theirs.trials > 1 else {}
    mod, turns = tvm.IRModule({"main": tvm.te.create_prim_func(program.definition)}), Turns()
    for side, trace in traces.items():
        built = tvm.compile(replay(mod, trace).mod, tvm.target.Target(target))
        turns[side] = partial(warmed_turn_s, kernel_call(program, side, built))
    yield turns, ours.wall_s


@contextlib.contextmanager
def _in_ansor(python: str, *arguments: str) -> Iterator[tuple[Turns, float]]:
    command, pipe = [python, "-m", "benchmarks.drop_in.ansor_kernels", *arguments], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT) as child:
        answers = child.stdout
        assert answers is not None

        def turn(side: str) -> float:
            print(side, file=child.stdin, flush=True)
            return float(answers.readline())

        sides, wall_s = json.loads(answers.readline())
        yield {side: partial(turn, side) for side in sides}, wall_s


@click.command()
@click.argument("name")
@click.argument("folder", type=Path)
@click.argument("output", type=Path)
@click.option("--ansor", "python")
@click.option("--long", is_flag=True)
def main(name: str, folder: Path, output: Path, python: str | None, long: bool) -> None:
    """Write each side's timings to OUTPUT. Both hosts share one run of `harl.tune`, in FOLDER."""
    program, work_dir = subject(name), result_path(folder, name).with_suffix("")
    if (done := work_dir / "done").exists():
        result = harl.tune(program.definition, max_trials=0, work_dir=work_dir, verbose=False)
    else:
        result = tuned(program, TUNE_S, str(work_dir))
        done.touch()
    with (
        _in_ansor(python, name, str(folder), *["--long"] * long)
        if python
        else _in_metaschedule(name, program)
    ) as (turns, wall_s):
        turns["harl.tune"] = partial(
            warmed_turn_s, kernel_call(program, "harl.tune", result.build())
        )
        seconds: dict[str, list[float]] = {side: [] for side in turns}
        for number in range(ROUNDS):
            for side in list(turns)[:: -1 if number % 2 else 1]:
                seconds[side].append(turns[side]())
    output.write_text(json.dumps({"wall_s": wall_s, "seconds": seconds}))


if __name__ == "__main__":
    main()
