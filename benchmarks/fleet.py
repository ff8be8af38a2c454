"""Tuning on real RPC servers whose measuring time is simulated: `python -m benchmarks.fleet`."""

from __future__ import annotations

import contextlib
import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import click
from tvm.s_tir import meta_schedule as ms

import harl
from benchmarks.measuring import Measuring
from benchmarks.turns import table
from harl.build.pool import BuildPool
from harl.build.workers import ForkServer
from harl.measure.device_runner import Timing
from harl.measure.devices import device_for
from harl.measure.measurer import MeasureCandidate
from harl.measure.rpc.dispatch import Dispatch
from harl.search_policies.engine.learners import Learners
from harl.search_policies.meta_schedule.search import TraceSearch
from harl.search_policies.meta_schedule.spaces import sketches_for
from harl.store import log
from harl.store.entries import TrialEntry
from harl.tir.operator import operator_of
from tests.rack import HOST, KEY, Rack, Simulation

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
    with contextlib.closing(ForkServer()) as server:
        for part in (_overhead, _scaling, _dispatch):
            click.echo(part(server, seconds) + "\n")


def _overhead(server: ForkServer, _: float) -> str:
    """Timing takes no time on this board, so all that is left of a trial is overhead."""
    mod = operator_of(WORKLOAD).mod
    with _rack(server, [Simulation(0)]) as rack:
        device = device_for({"kind": "llvm"}, rack.rpc, server, print)
        task = TraceSearch(
            sketches_for(mod, device.target, device.hardware), device.hardware, Learners(0)
        )
        mods = [proposal.candidate.mod for proposal in task.propose(KERNELS)]

        builder = harl.HarlBuilder()
        builds = builder.build([ms.builder.BuilderInput(each, device.target) for each in mods])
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

        with contextlib.closing(Measuring(BuildPool(server), device, mod)) as measuring:
            measuring.submit([MeasureCandidate(str(n), each) for n, each in enumerate(mods)])
            # As for the stock runner, every kernel is built before the clock starts.
            assert all(build.result() for build in measuring._builds.values())
            began = time.monotonic()
            outcomes = measuring.outcomes().values()
            ours_s = (time.monotonic() - began) / len(mods)
        assert sum(isinstance(each, Timing) for each in outcomes) == len(mods)
    cells = [f"{stock_s * 1e3:.0f} ms", f"{ours_s * 1e3:.0f} ms", f"**{ours_s / stock_s:.2f}**"]
    return table(
        ["A trial's overhead", "`RPCRunner`", "HARL", "Ratio"], [[f"`{WORKLOAD}`", *cells]]
    )


def _scaling(server: ForkServer, seconds: float) -> str:
    one, many, unbound = (
        len(_trials(server, [Simulation(wait_s)] * count, seconds))
        for count, wait_s in ((1, SAMPLE_WAIT_S), (BOARDS, SAMPLE_WAIT_S), (BOARDS, 0))
    )
    rows = [
        [name, str(trials), f"{trials / one:.1f}"]
        for name, trials in (("1", one), (str(BOARDS), many), ("As many as needed", unbound))
    ]
    return table(["Boards", f"Trials in {seconds:.0f} s", "Over one board"], rows)


def _dispatch(server: ForkServer, seconds: float) -> str:
    def first_come(self: Dispatch, free: Sequence[str], *, explore: bool) -> str:
        return free[0]

    rows = []
    for name, choose in (("Learned", Dispatch.choose), ("First come, first served", first_come)):
        with mock.patch.object(Dispatch, "choose", choose):
            trials = [t for t in _trials(server, UNEQUAL, seconds) if t.latency_s]
        # Every kernel is as fast as every other here, so any difference is an error.
        error = statistics.pstdev(math.log(trial.latency_s or 1) for trial in trials)
        on_board_s = statistics.mean(trial.seconds["timing"] for trial in trials)
        rows.append([name, str(len(trials)), f"{on_board_s:.2f} s", f"{error:.1%}"])
    header = ["Dispatch", f"Trials in {seconds:.0f} s", "A trial's time on its board"]
    return table([*header, "Scatter of the latencies"], rows)


def _trials(server: ForkServer, boards: Sequence[Simulation], seconds: float) -> list[TrialEntry]:
    with _rack(server, boards) as rack, tempfile.TemporaryDirectory() as folder:
        harl.tune(
            WORKLOAD, rpc=rack.rpc, time_limit_s=seconds, work_dir=folder, seed=1, verbose=False
        )
        return log.read(Path(folder)).of(TrialEntry)


@contextlib.contextmanager
def _rack(server: ForkServer, boards: Sequence[Simulation]) -> Iterator[Rack]:
    with contextlib.closing(Rack(server)) as rack:
        for simulation in boards:
            rack.add(simulation)
        yield rack


if __name__ == "__main__":
    main()
