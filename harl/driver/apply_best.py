"""Picks a schedule for each subgraph, and an algorithm for each step that has several."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import s_tir

from harl.core import units
from harl.core.collector import collector_paused
from harl.driver.planning import plan_in_parallel
from harl.driver.run import Run
from harl.driver.settings import DRIVER
from harl.driver.task import Task
from harl.graph.catalogue import Subgraph
from harl.graph.program import Program
from harl.kernels.rewrites import winograd_sizes
from harl.measure.arguments import arguments_of
from harl.measure.check import Argument
from harl.measure.settings import TIMEOUTS
from harl.measure.ways import time_ways
from harl.search_policies.sketches.plans.schedules import first_choice
from harl.search_policies.sketches.plans.stored import plan_of
from harl.search_policies.sketches.settings import QUICK
from harl.store.entries import ChoiceEntry, EndEntry, NetworkEntry, Share, TrialEntry
from harl.tir import traces
from harl.tir.blocks import blocks_of

Schedules = dict[int, s_tir.Schedule]


@dataclass(frozen=True)
class Applied:
    picks: list[int]
    scheduled: dict[int, tvm.IRModule]
    used: list[int]
    """The subgraphs that are called, in the order of their `shares`."""
    shares: list[Share]
    warnings: list[str]
    misses: list[str]
    """A sentence for each subgraph that lacks a schedule, or a stored trial that was expected."""
    has_winograd: bool


@collector_paused()
def apply_best(
    run: Run, program: Program, tasks: dict[int, Task], *, build_each: bool, direct: bool
) -> Applied:
    """With `build_each`, a schedule from the prior is only taken once it has been built.

    With `direct`, no product uses either of Winograd's algorithms.
    """
    scheduled = {i: best for i, task in tasks.items() if (best := task.history.best_schedule())}
    known_s = [0.0] * len(program.subgraphs)  # A subgraph with no task counts as free.
    for index, task in tasks.items():
        known_s[index] = task.ranking.latency_s if index in scheduled else task.proposer.inherited_s
    weights = program.weights
    undecided = {i: tasks[i] for i in weights.undecided if i in tasks and known_s[i] == math.inf}
    plan_in_parallel(run, list(undecided.values()))
    expected_s = [undecided[i].expected_s if i in undecided else x for i, x in enumerate(known_s)]
    picks = [0] * len(weights.choices) if direct else weights.picks(expected_s)
    for number, algorithms in enumerate([] if direct else weights.choices):
        if latencies_s := _algorithm_latencies_s(run, program, algorithms, tasks, scheduled):
            latencies_s = weights.with_handovers(number, latencies_s)
            picks[number] = latencies_s.index(min(latencies_s))
    counts, measured = weights.counts(picks), set(scheduled)
    sizes = list(map(iterations_of, program.subgraphs))
    least = DRIVER.tiny_iterations if run.device.gpu is None else 0
    used = {
        i: task
        for i, task in tasks.items()
        if counts[i] and (sizes[i] >= least or task.operator.ranges)
    }
    waiting = {i: task for i, task in used.items() if i not in scheduled and task.error is None}
    scheduled |= untimed(run, waiting, build_each=build_each)
    winograd = [i for i, each in scheduled.items() if counts[i] and _is_winograd(each)]
    for index in winograd if direct else ():
        measured.discard(index)
        mod, effort = tasks[index].operator.mod, replace(QUICK, winograds=0)
        scheduled[index] = first_choice(mod, run.device.hardware, effort)

    work = [count * size for count, size in zip(counts, sizes, strict=True)]
    heavy, warnings = {i for i in used if work[i] > DRIVER.heavy_share * sum(work)}, []
    ids, tuned = {i: task.history.task.id for i, task in tasks.items()}, _tuned_tasks(run)
    missed = sum(known_s[index] == math.inf and ids[index] not in tuned for index in heavy)
    if missed and run.request.limits.max_trials == 0 and run.request.work_dir is not None:
        warnings.append(
            f"{run.log.folder} holds no trial for {units.count(missed, 'heavy subgraph')} of this "
            "network, target and thread count. The cost model has scheduled those."
        )
    misses = list(warnings)
    for index in sorted(used.keys() - scheduled.keys()):
        why = tasks[index].error or "No sketch gives a kernel for it."
        name = program.subgraphs[index].name
        misses.append(f"The subgraph {name} has no schedule. {why}")
        if index in heavy:
            warnings.append(f"The subgraph {name} is heavy, and stays unscheduled. {why}")

    called = [index for index, count in enumerate(counts) if count]
    shares = [
        Share(
            program.subgraphs[i].name, ids.get(i), counts[i], known_s[i] if i in measured else None
        )
        for i in called
    ]
    mods = {index: schedule.mod for index, schedule in scheduled.items()}
    has_winograd = not direct and (program.uses_winograd(picks) or bool(winograd))
    return Applied(picks, mods, called, shares, warnings, misses, has_winograd)


def iterations_of(subgraph: Subgraph) -> int:
    return sum(block.steps for block in blocks_of(tvm.IRModule({"main": subgraph.func})))


def _tuned_tasks(run: Run) -> set[str | None]:
    """Those of the log's runs with a trial, whose bandit may have passed some of them over."""
    found, has_trial = set[str | None](), False
    for entry in run.log.entries:
        if isinstance(entry, NetworkEntry) and has_trial:
            found.update(each.task for each in entry.subgraphs)
        elif isinstance(entry, TrialEntry | EndEntry):
            has_trial = isinstance(entry, TrialEntry)
    return found


def _is_winograd(schedule: s_tir.Schedule) -> bool:
    plan = plan_of(traces.to_json(schedule.trace))
    return plan is not None and bool(winograd_sizes(plan.rewrites))


def _algorithm_latencies_s(
    run: Run,
    program: Program,
    algorithms: Sequence[Sequence[int]],
    tasks: dict[int, Task],
    scheduled: Schedules,
) -> list[float] | None:
    """Each algorithm's latency: from the log if it has these same kernels, or else timed now."""
    tuned = [[index for index in algorithm if index in tasks] for algorithm in algorithms]
    if not all(each and scheduled.keys() >= set(each) for each in tuned):
        return None
    ids = [[best.id for i in each if (best := tasks[i].ranking.incumbent)] for each in tuned]
    for entry in run.log.entries.of(ChoiceEntry):
        if entry.ways == ids and len(entry.latencies_s) == len(ids):
            return entry.latencies_s
    if not run.device.at_hand or not run.log.writable:
        return None

    def kernel(index: int) -> tuple[tvm.IRModule, Sequence[Argument]]:
        if index in tasks:
            return scheduled[index].mod, tasks[index].arguments
        func = program.subgraphs[index].untuned.with_attr("global_symbol", "main")
        return (mod := tvm.IRModule({"main": func})), arguments_of(mod)

    kernels = [list(map(kernel, algorithm)) for algorithm in algorithms]
    if latencies_s := time_ways(kernels, run.pool, run.device, run.say, run.request.ends_at):
        run.record(ChoiceEntry(ways=ids, latencies_s=latencies_s))
    return latencies_s


def untimed(run: Run, tasks: dict[int, Task], *, build_each: bool) -> Schedules:
    """Each task's most promising schedule. No trial has checked these."""
    found: Schedules = {}
    plan_in_parallel(run, list(tasks.values()))
    for attempt in range(DRIVER.build_attempts):
        left = {i: t.untimed(another=attempt > 0) for i, t in tasks.items() if i not in found}
        new = {index: schedule for index, schedule in left.items() if schedule is not None}
        if not build_each:
            return new
        builds = run.pool.build([s.mod for s in new.values()], run.device, TIMEOUTS.long_build_s)
        found |= {i: new[i] for i, built in zip(new, builds, strict=True) if not built.failure}
    return found
