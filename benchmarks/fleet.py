"""Tuning on real RPC servers whose measuring time is simulated: `python -m benchmarks.fleet`."""

from __future__ import annotations

import contextlib
import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import click
from tvm.s_tir import meta_schedule as ms

import harl
from benchmarks.rack import HOST, KEY, Rack, Simulation
from benchmarks.turns import table
from harl.build.pool import BuildPool
from harl.build.workers import Workers
from harl.measure.devices import site_of
from harl.measure.measurer import Contest
from harl.measure.reference import arguments_of
from harl.measure.rpc.dispatch import Dispatch
from harl.search_policies.engine.learners import Learners
from harl.search_policies.meta_schedule.search import Task
from harl.search_policies.meta_schedule.spaces import sketches_for
from harl.store import log
from harl.tir.operator import operator_of

WORKLOAD = "gemm:128x128x128"
KERNELS = 32
BOARDS = 8
SAMPLE_WAIT_S = 0.7
"""A trial takes three such samples."""
UNEQUAL = [Simulation(0.03, slow, noise) for slow, noise in [(4, 0.1), (1, 0.01)] * 4]


@click.command()
@click.option("--seconds", default=40.0, show_default=True, help="The time limit of each run.")
def main(seconds: float) -> None:
    """Measure a trial's overhead, how trials grow with boards, and what dispatch gains."""
    with contextlib.closing(Workers()) as workers:
        for part in (_overhead, _scaling, _dispatch):
            click.echo(part(workers, seconds) + "\n")


def _overhead(workers: Workers, _: float) -> str:
    """Timing takes no time on this board, so all that is left of a trial is overhead."""
    mod = operator_of(WORKLOAD).mod
    with _rack(workers, [Simulation(0)]) as rack:
        site = site_of({"kind": "llvm"}, rack.rpc, workers, print)
        task = Task(sketches_for(mod, site.target, site.hardware), site.hardware, Learners(0))
        mods = [proposal.candidate.mod for proposal in task.search.propose(KERNELS)]

        builder = harl.HarlBuilder()
        builds = builder.build([ms.builder.BuilderInput(each, site.target) for each in mods])
        arguments = ms.arg_info.ArgInfo.from_prim_func(mod["main"])
        inputs = [ms.runner.RunnerInput(each.artifact_path, "cpu", arguments) for each in builds]
        runner = ms.runner.RPCRunner(
            ms.runner.RPCConfig(HOST, rack.rpc.port, KEY, session_timeout_sec=60),
            ms.runner.EvaluatorConfig(number=1, repeat=1, min_repeat_ms=0),
            max_workers=1,
        )
        runner.run(inputs[:1])[0].result()  # Its worker's start isn't counted.
        began = time.monotonic()
        assert not any(future.result().error_msg for future in runner.run(inputs))
        stock_s = (time.monotonic() - began) / len(inputs)

        with contextlib.closing(
            Contest(BuildPool(workers), mod, site, arguments_of(mod), print)
        ) as contest:
            # As for the stock runner, every kernel is built before the clock starts.
            with mock.patch.object(contest.fleet, "enter") as held_back:
                for number, each in enumerate(mods):
                    contest.enter(str(number), each)
            entrants = [call.args[0] for call in held_back.call_args_list]
            assert all(entrant.build.result() for entrant in entrants)
            began = time.monotonic()
            for entrant in entrants:
                contest.fleet.enter(entrant)
            outcomes = list(contest.outcomes(lambda: math.inf, drain=True))
            ours_s = (time.monotonic() - began) / len(mods)
        assert sum(each.measured.latency_s is not None for each in outcomes) == len(mods)
    cells = [f"{stock_s * 1e3:.0f} ms", f"{ours_s * 1e3:.0f} ms", f"**{ours_s / stock_s:.2f}**"]
    return table(
        ["A trial's overhead", "`RPCRunner`", "HARL", "Ratio"], [[f"`{WORKLOAD}`", *cells]]
    )


def _scaling(workers: Workers, seconds: float) -> str:
    one, many, unbound = (
        len(_trials(workers, [Simulation(wait_s)] * count, seconds))
        for count, wait_s in ((1, SAMPLE_WAIT_S), (BOARDS, SAMPLE_WAIT_S), (BOARDS, 0))
    )
    rows = [
        [name, str(trials), f"{trials / one:.1f}"]
        for name, trials in (("1", one), (str(BOARDS), many), ("As many as needed", unbound))
    ]
    return table(["Boards", f"Trials in {seconds:.0f} s", "Over one board"], rows)


def _dispatch(workers: Workers, seconds: float) -> str:
    def first_come(self: Dispatch, free: Sequence[str], *, explore: bool) -> str:
        return free[0]

    rows = []
    for name, choose in (("Learned", Dispatch.choose), ("First come, first served", first_come)):
        with mock.patch.object(Dispatch, "choose", choose):
            trials = [t for t in _trials(workers, UNEQUAL, seconds) if t["latency_s"]]
        # Every kernel is as fast as every other here, so any difference is an error.
        error = statistics.pstdev(math.log(trial["latency_s"]) for trial in trials)
        on_board_s = statistics.mean(trial["seconds"]["timing"] for trial in trials)
        rows.append([name, str(len(trials)), f"{on_board_s:.2f} s", f"{error:.1%}"])
    header = ["Dispatch", f"Trials in {seconds:.0f} s", "A trial's time on its board"]
    return table([*header, "Scatter of the latencies"], rows)


def _trials(workers: Workers, boards: Sequence[Simulation], seconds: float) -> list[dict[str, Any]]:
    with _rack(workers, boards) as rack, tempfile.TemporaryDirectory() as folder:
        harl.tune(
            WORKLOAD, rpc=rack.rpc, time_limit_s=seconds, work_dir=folder, seed=1, verbose=False
        )
        return [
            entry for entry in log.read(Path(folder, log.FILE_NAME)) if entry["kind"] == "trial"
        ]


@contextlib.contextmanager
def _rack(workers: Workers, boards: Sequence[Simulation]) -> Iterator[Rack]:
    with contextlib.closing(Rack(workers)) as rack:
        for simulation in boards:
            rack.add(simulation)
        yield rack


if __name__ == "__main__":
    main()
