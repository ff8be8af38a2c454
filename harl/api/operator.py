"""An operator as a run of one task, or of one for each cell of its ranges."""

import contextlib
import math
import statistics
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import tvm

from harl.api.devices import device_of, with_folders_target
from harl.build.workers import ForkServer
from harl.core import units
from harl.core.errors import HarlError
from harl.core.files import warning_of_failure, work_folder
from harl.core.hardware import usable_cores
from harl.core.task_weights import TaskWeights
from harl.core.trial import is_outdated
from harl.driver.apply_best import untimed
from harl.driver.cached import CachedWinners
from harl.driver.driver import Driver
from harl.driver.request import Request
from harl.driver.run import Run
from harl.driver.settings import DRIVER
from harl.driver.task import Task
from harl.measure.arguments import arguments_of, checked_on
from harl.report.progress import Progress
from harl.results import Interrupted
from harl.results.operator import Result, Variant
from harl.runtime.cpu import architecture
from harl.runtime.threads import claim_threads
from harl.search_policies.meta_schedule.spaces import SketchFinder, plain_sketches, sketches_for
from harl.store import database
from harl.store.entries import TranslationEntry, TrialEntry
from harl.store.history import History
from harl.store.log import Log
from harl.store.tasks import tasks_of
from harl.store.translations import replay
from harl.targets.cpu import expanded
from harl.targets.text import TargetConfig, allows_tf32, host_triple
from harl.tir.blocks import blocks_of
from harl.tir.operator import Operator, operator_of
from harl.tir.traces import TraceError

_NO_GPU = "no GPU is at hand"
_UNCHECKED = (
    "The stored kernel is an earlier release's, and has been translated. Its latency is the old "
    "kernel's. To check and time the new one, make the same call with a device of that target."
)


def tune_operator(request: Request, server: ForkServer, progress: Progress) -> Result:
    request = with_folders_target(request)
    config = expanded(request.target)
    operator = operator_of(request.workload, request.ranges, config["kind"])
    variants = operator.variants()
    arguments = [arguments_of(each.mod, request.inputs) for each in variants]
    recalls = request.limits.max_trials == 0 and request.work_dir is not None
    inputs = checked_on(variants[0].mod, arguments[0])
    if recalls and (stored := _from_elsewhere(request, operator, config, inputs)):
        return stored

    device = device_of(request, server, progress, may_be_absent=config["kind"] == "cuda")
    device = replace(device, max_workspace_bytes=request.goal.max_workspace_bytes)
    _require_time(request, variants[-1])
    with contextlib.closing(Run(request, operator.name, device, server, progress)) as run:
        finders: list[SketchFinder] = [sketches_for, plain_sketches]
        pairs = zip(variants, arguments, strict=True)
        tasks = [Task(run, *each, finders, required=True) for each in pairs]
        _winners(tasks)  # A stored winner that this TVM can't replay settles nothing.
        (cached := CachedWinners(run, tasks)).recall()
        unknown = not all(task.ranking.finalists() for task in tasks)
        if recalls and unknown and run.log.entries.of(TrialEntry):
            run.say(
                f"{run.log.folder} holds no kernel for this workload, target and thread count, so "
                "the cost model's first choice is taken."
            )
        if not device.at_hand:
            return Result._of(request, operator, _compiled(run, tasks), run.log.folder, _NO_GPU)
        try:
            run.end(stopped := Driver(run, tasks, _weights(tasks)).tune())
        except KeyboardInterrupt:
            winners = _winners(tasks)
            if not all(task.is_checked for task in tasks) or len(winners) < len(tasks):
                raise
            result = Result._of(request, operator, winners, run.log.folder, "by Ctrl-C")
            raise Interrupted(result) from None
        for task in tasks:
            if not task.settled or task.history.best_schedule() is None:
                raise HarlError(_why_none(run, task))
        cached.store()
        return Result._of(request, operator, _winners(tasks), run.log.folder, stopped)


def _require_time(request: Request, largest: Operator) -> None:
    """The unscheduled program runs once, on the CPU, before any kernel can be checked."""
    count = sum(block.at(block.variables.largest).iterations for block in blocks_of(largest.mod))
    least_s = count / (DRIVER.most_steps_per_s * usable_cores())
    limit_s = request.limits.time_limit_s or math.inf
    if least_s > max(limit_s, DRIVER.least_refused_s) and request.limits.max_trials != 0:
        raise HarlError(
            f"{largest.name} takes {count:.1e} steps, so checking one kernel needs at least "
            f"{least_s:,.0f} s, and the time limit is {limit_s:g} s. Give more time, or less work."
        )


def _winners(tasks: Sequence[Task]) -> list[Variant]:
    return [Variant(t.operator, t.history, s) for t in tasks if (s := t.history.best_schedule())]


def _compiled(run: Run, tasks: Sequence[Task]) -> list[Variant]:
    """For a GPU that isn't at hand: each stored winner, or else the first choice that compiles."""
    stored = {n: best for n, task in enumerate(tasks) if (best := task.history.best_schedule())}
    incumbents = ((task.history, task.ranking.incumbent) for task in tasks if not task.settled)
    if any(
        best and isinstance(own.schedule(best.id), TranslationEntry) for own, best in incumbents
    ):
        warnings.warn(_UNCHECKED, stacklevel=2)
    left = {n: task for n, task in enumerate(tasks) if n not in stored}
    found = stored | untimed(run, left, build_each=True)
    if len(found) < len(tasks):
        raise HarlError(f"None of the first choices for {run.name} compiles for this GPU.")
    return [Variant(task.operator, task.history, found[n]) for n, task in enumerate(tasks)]


def _weights(tasks: Sequence[Task]) -> TaskWeights:
    """A gain of a tenth is worth as much in any cell, however small its sizes are."""
    if len(tasks) == 1:
        return TaskWeights(1, {0: 1})
    latencies_s = [task.expected_s for task in tasks]
    latencies_s = [each if 0 < each < math.inf else 1 for each in latencies_s]
    part_s = statistics.geometric_mean(latencies_s) / len(tasks)
    return TaskWeights(len(tasks), {n: part_s / each for n, each in enumerate(latencies_s)})


def _from_elsewhere(
    request: Request, operator: Operator, config: TargetConfig, inputs: str | None
) -> Result | None:
    """The winner for a GPU or a board, which needn't be at hand if the target says enough."""
    is_native = architecture(config.get("mtriple")) == architecture(None)
    tf32, host = allows_tf32(config), (triple := host_triple(config)) and architecture(triple)
    if config["kind"] == "cuda":
        config = {key: config.get(key) for key in ("kind", "arch")}
    elif is_native and not {"mcpu", "num-cores"} <= config.keys():
        return None
    with contextlib.closing(Log(work_folder(request.work_dir, operator.name))) as log:
        database.import_stock(log)
        winners = []
        for variant in operator.variants():
            tasks = [
                t for t in tasks_of(log, variant.workload) if config.items() <= t.target.items()
            ]
            tasks = [task for task in tasks if allows_tf32(task.target) == tf32]
            tasks = [t for t in tasks if host in (None, architecture(host_triple(t.target)))]
            if not tasks or any(task.target != tasks[0].target for task in tasks):
                return None
            history = History(log.entries, tasks[-1], request.goal)
            best = history.ranking.incumbent
            if not (best and history.ranking.settled and history.is_checked_on(inputs)):
                return None
            try:
                schedule = replay(variant.mod, best.trace, history.task.target)
            except TraceError:
                return None
            if is_outdated(best.trace):
                is_here = config.get("mcpu") == tvm.target.codegen.llvm_get_system_cpu()
                if request.rpc or config["kind"] == "cuda" or (is_native and is_here):
                    return None
                warnings.warn(_UNCHECKED, stacklevel=2)
            winners.append(Variant(variant, history, schedule))
        with warning_of_failure(lambda text: warnings.warn(text, stacklevel=2)):
            database.export(log, history.task.target, request.goal)
        result = Result._of(request, operator, winners, log.folder, "no new trial")
        if not result._remote and config["kind"] == "llvm":
            claim_threads(result.threads)
        return result


def _why_none(run: Run, task: Task) -> str:
    request, trials = run.request, task.history.trials.values()
    needs = [t.workspace_bytes for t in trials if t.workspace_bytes is not None]
    needs += task.proposer.cap.needs
    if needs and not request.goal.admits(min(needs)):
        return (
            f"No schedule keeps to {units.size(request.goal.max_workspace_bytes or 0)} of "
            f"workspace. The smallest need was {min(needs):,} bytes."
        )
    if trials and all(trial.error for trial in trials):
        reasons = Counter(trial.error for trial in trials).most_common(3)
        return "Every trial failed:" + "".join(f"\n  {n} x {reason}" for reason, n in reasons)
    if task.measurer.stranded:
        return f"No board at {request.rpc} measured a kernel before the time limit."
    if not trials and request.limits.max_trials == 0:
        return "The first choices all fail. With a trial limit above 0, their reasons are kept."
    if not trials:
        return f"TVM's sketches give no valid schedule for {task.operator.name}."
    return (
        f"No kernel in {run.log.folder} still builds, runs and is right. Tune on, with a higher "
        "trial limit."
    )
