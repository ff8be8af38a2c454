"""After the search: a schedule for each subgraph of a network, and a way for each choice."""

from __future__ import annotations

import contextlib
import math

import tvm

from harl.driver.run import Run
from harl.driver.tuner import Tuner
from harl.frontend.network.subgraphs import Lowered
from harl.network import Share
from harl.report import units
from harl.search_policies.meta_schedule.blocks import blocks_of
from harl.search_policies.meta_schedule.traces import REFUSALS, replay

HEAVY = 0.01
"""A subgraph with this share of the network's iterations is worth a warning."""
ATTEMPTS = 4
BUILD_TIMEOUT_S = 120.0


def settle(
    run: Run, lowered: Lowered, tuners: dict[int, Tuner]
) -> tuple[tvm.IRModule, list[Share]]:
    """The module to compile, and each subgraph's part in it."""
    scheduled, measured_s = {}, [math.inf] * len(lowered.subgraphs)
    for index, tuner in tuners.items():
        if (leader := tuner.history.leader()) is not None:
            with contextlib.suppress(*REFUSALS):
                scheduled[index] = replay(tuner.operator.mod, leader[0].trace).mod
                measured_s[index] = leader[1]
    # A way with an unmeasured subgraph loses. If all have one, the first is the plainest.
    counts = lowered.mix.counts(measured_s)
    untimed = {i: tuner for i, tuner in tuners.items() if counts[i] and i not in scheduled}
    scheduled |= _from_the_prior(run, {i: t for i, t in untimed.items() if t.trouble is None})

    heavy = _heavy(lowered, counts)
    missed = len(heavy & untimed.keys())
    if missed and run.request.limits.max_trials == 0 and run.request.work_dir is not None:
        run.progress.say(
            f"{run.log.path.parent} holds no trial for {units.count(missed, 'heavy subgraph')} of "
            "this network, target and thread count. The prior has scheduled those."
        )
    for index in sorted(heavy - scheduled.keys()):
        why = (index in tuners and tuners[index].trouble) or "No sketch gives a kernel for it."
        name = lowered.subgraphs[index].name
        run.progress.say(f"The subgraph {name} is heavy, and stays unscheduled. {why}")

    tasks = {index: tuner.history.task["id"] for index, tuner in tuners.items()}
    shares = [
        Share(subgraph.name, tasks.get(i), counts[i], None if seconds == math.inf else seconds)
        for i, (subgraph, seconds) in enumerate(zip(lowered.subgraphs, measured_s, strict=True))
        if counts[i]
    ]
    return lowered.assemble(lowered.mix.picks(measured_s), scheduled), shares


def _from_the_prior(run: Run, waiting: dict[int, Tuner]) -> dict[int, tvm.IRModule]:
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
    return found


def _heavy(lowered: Lowered, counts: list[int]) -> set[int]:
    sizes = [
        count * sum(block.iterations for block in blocks_of(tvm.IRModule({"main": subgraph.func})))
        for count, subgraph in zip(counts, lowered.subgraphs, strict=True)
    ]
    return {index for index, size in enumerate(sizes) if size > HEAVY * sum(sizes)}
