"""A schedule for each subgraph of a network, and a way for each choice."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass

import tvm

from harl.core import units
from harl.driver.run import Run
from harl.driver.task import Tuner
from harl.graph.program import Program
from harl.runtime.network import Share
from harl.tir.blocks import blocks_of
from harl.tir.traces import REFUSALS, replay

HEAVY = 0.01
"""A subgraph with this share of the network's iterations is worth a warning."""
TINY = 256
"""A subgraph of fewer iterations takes no longer than its call, however it is scheduled."""
ATTEMPTS = 4
BUILD_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Settled:
    picks: list[int]
    scheduled: dict[int, tvm.IRModule]
    shares: list[Share]
    warnings: list[str]


def settle(run: Run, program: Program, tuners: dict[int, Tuner], *, build_each: bool) -> Settled:
    """With `build_each`, a schedule from the prior is only taken once it has been built."""
    scheduled, measured_s = {}, [math.inf] * len(program.subgraphs)
    for index, tuner in tuners.items():
        if (leader := tuner.history.leader()) is not None:
            with contextlib.suppress(*REFUSALS):
                scheduled[index] = replay(tuner.operator.mod, leader[0].trace).mod
                measured_s[index] = leader[1]
    # A way with an unmeasured subgraph loses. If all have one, the first is the plainest.
    inherited = {i: tuner.inherited_s for i, tuner in tuners.items() if i not in scheduled}
    known_s = [inherited.get(index, seconds) for index, seconds in enumerate(measured_s)]
    counts = program.mix.counts(known_s)
    sizes = [
        sum(block.iterations for block in blocks_of(tvm.IRModule({"main": subgraph.func})))
        for subgraph in program.subgraphs
    ]
    least = TINY if run.site.gpu is None else 0
    used = {i: tuner for i, tuner in tuners.items() if counts[i] and sizes[i] >= least}
    untimed = {i: tuner for i, tuner in used.items() if i not in scheduled}
    waiting = {i: tuner for i, tuner in untimed.items() if tuner.trouble is None}
    scheduled |= _built(run, waiting) if build_each else _unbuilt(waiting)

    work = [count * size for count, size in zip(counts, sizes, strict=True)]
    heavy, warnings = {i for i in used if work[i] > HEAVY * sum(work)}, []
    missed = sum(known_s[index] == math.inf for index in heavy)
    if missed and run.request.limits.max_trials == 0 and run.request.work_dir is not None:
        warnings.append(
            f"{run.log.path.parent} holds no trial for {units.count(missed, 'heavy subgraph')} of "
            "this network, target and thread count. The prior has scheduled those."
        )
    for index in sorted(heavy - scheduled.keys()):
        why = tuners[index].trouble or "No sketch gives a kernel for it."
        name = program.subgraphs[index].name
        warnings.append(f"The subgraph {name} is heavy, and stays unscheduled. {why}")

    tasks = {index: tuner.history.task["id"] for index, tuner in tuners.items()}
    shares = [
        Share(subgraph.name, tasks.get(i), counts[i], None if seconds == math.inf else seconds)
        for i, (subgraph, seconds) in enumerate(zip(program.subgraphs, measured_s, strict=True))
        if counts[i]
    ]
    return Settled(program.mix.picks(known_s), scheduled, shares, warnings)


def _unbuilt(waiting: dict[int, Tuner]) -> dict[int, tvm.IRModule]:
    return {i: found.mod for i, tuner in waiting.items() if (found := tuner.untimed()) is not None}


def _built(run: Run, waiting: dict[int, Tuner]) -> dict[int, tvm.IRModule]:
    """For each, the most promising schedule that builds. The network's check judges them."""
    found: dict[int, tvm.IRModule] = {}
    for _ in range(ATTEMPTS):
        builds = {
            index: (schedule.mod, run.pool.submit(tuner.job(schedule), BUILD_TIMEOUT_S))
            for index, tuner in waiting.items()
            if index not in found and (schedule := tuner.untimed()) is not None
        }
        for index, (mod, build) in builds.items():
            if (built := build.result()) is not None and not built.error:
                found[index] = mod
            else:
                waiting[index].reject_untimed()
    return found
