"""A schedule for each subgraph of a network, and a way for each choice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tvm

from harl.core import units
from harl.driver.run import Run
from harl.driver.settings import DRIVER
from harl.driver.task import Task
from harl.graph.program import Program
from harl.measure.settings import TIMEOUTS
from harl.measure.ways import time_ways
from harl.store.entries import ChoiceEntry, Share
from harl.tir.blocks import blocks_of

Schedules = dict[int, tvm.IRModule]


@dataclass(frozen=True)
class Applied:
    picks: list[int]
    scheduled: Schedules
    shares: list[Share]
    warnings: list[str]


def apply_best(run: Run, program: Program, tasks: dict[int, Task], *, build_each: bool) -> Applied:
    """With `build_each`, a schedule from the prior is only taken once it has been built."""
    scheduled = {index: best.mod for index, task in tasks.items() if (best := task.best())}
    known_s = [math.inf] * len(program.subgraphs)
    for index, task in tasks.items():
        known_s[index] = task.ranking.latency_s if index in scheduled else task.inherited_s
    weights = program.weights
    picks = weights.picks(known_s)
    for number, ways in enumerate(weights.choices):
        if latencies_s := _timed_in_turn(run, ways, tasks, scheduled):
            picks[number] = latencies_s.index(min(latencies_s))
    counts, measured = weights.counts(picks), set(scheduled)
    sizes = [
        sum(block.iterations for block in blocks_of(tvm.IRModule({"main": subgraph.func})))
        for subgraph in program.subgraphs
    ]
    least = DRIVER.tiny_iterations if run.device.gpu is None else 0
    used = {
        i: task
        for i, task in tasks.items()
        if counts[i] and (sizes[i] >= least or task.operator.ranges)
    }
    waiting = {i: task for i, task in used.items() if i not in scheduled and task.trouble is None}
    scheduled |= _untimed(run, waiting, build_each=build_each)

    work = [count * size for count, size in zip(counts, sizes, strict=True)]
    heavy, warnings = {i for i in used if work[i] > DRIVER.heavy_share * sum(work)}, []
    missed = sum(known_s[index] == math.inf for index in heavy)
    if missed and run.request.limits.max_trials == 0 and run.request.work_dir is not None:
        warnings.append(
            f"{run.log.folder} holds no trial for {units.count(missed, 'heavy subgraph')} of this "
            "network, target and thread count. The cost model has scheduled those."
        )
    for index in sorted(heavy - scheduled.keys()):
        why = tasks[index].trouble or "No sketch gives a kernel for it."
        name = program.subgraphs[index].name
        warnings.append(f"The subgraph {name} is heavy, and stays unscheduled. {why}")

    ids = {index: task.history.task.id for index, task in tasks.items()}
    shares = [
        Share(subgraph.name, ids.get(i), counts[i], known_s[i] if i in measured else None)
        for i, subgraph in enumerate(program.subgraphs)
        if counts[i]
    ]
    return Applied(picks, scheduled, shares, warnings)


def _timed_in_turn(
    run: Run, ways: Sequence[Sequence[int]], tasks: dict[int, Task], scheduled: Schedules
) -> list[float] | None:
    """Each way's latency, as the log has it for these very kernels, or else as it is now."""
    if not all(index in scheduled for way in ways for index in way):
        return None
    ids = [[best.id for i in way if (best := tasks[i].ranking.incumbent)] for way in ways]
    for entry in run.log.entries.of(ChoiceEntry):
        if entry.ways == ids and len(entry.latencies_s) == len(ids):
            return entry.latencies_s
    if not run.device.at_hand or not run.log.writable:
        return None
    kernels = [[(scheduled[index], tasks[index].arguments) for index in way] for way in ways]
    if latencies_s := time_ways(kernels, run.pool, run.device, run.say):
        run.record(ChoiceEntry(ways=ids, latencies_s=latencies_s))
    return latencies_s


def _untimed(run: Run, tasks: dict[int, Task], *, build_each: bool) -> Schedules:
    """Each one's most promising schedule. The network's check judges them."""
    found: Schedules = {}
    for attempt in range(DRIVER.build_attempts):
        left = {i: t.untimed(another=attempt > 0) for i, t in tasks.items() if i not in found}
        mods = {index: schedule.mod for index, schedule in left.items() if schedule is not None}
        if not build_each:
            return mods
        builds = run.pool.build(list(mods.values()), run.device, TIMEOUTS.long_build_s)
        found |= {i: mods[i] for i, built in zip(mods, builds, strict=True) if not built.failure}
    return found
