"""An operator as a run of one task."""

import contextlib
from collections import Counter

from harl.build.workers import ForkServer
from harl.core import units
from harl.core.errors import HarlError
from harl.core.files import work_folder
from harl.core.task_weights import TaskWeights
from harl.driver.driver import Driver
from harl.driver.request import Request
from harl.driver.run import Run
from harl.driver.task import Task
from harl.measure.arguments import arguments_of
from harl.measure.check import digest_of_samples
from harl.measure.devices import device_for
from harl.report.progress import Progress
from harl.results import Interrupted
from harl.results.operator import Result
from harl.runtime.cpu import architecture
from harl.runtime.threads import claim_threads
from harl.search_policies.meta_schedule.spaces import plain_sketches, sketches_for
from harl.search_policies.sketches.generated import replay
from harl.store import database
from harl.store.entries import TrialEntry
from harl.store.history import History
from harl.store.log import Log
from harl.store.tasks import tasks_of
from harl.targets.cpu import expanded
from harl.targets.text import TargetConfig, allows_tf32
from harl.tir.operator import Operator, operator_of
from harl.tir.traces import TraceError


def tune_operator(request: Request, server: ForkServer, progress: Progress) -> Result:
    operator = operator_of(request.workload)
    arguments, config = arguments_of(operator.mod, request.inputs), expanded(request.target)
    recalls = request.limits.max_trials == 0 and request.work_dir is not None
    if recalls and (
        stored := _from_elsewhere(request, operator, config, digest_of_samples(arguments))
    ):
        return stored

    device = device_for(config, request.rpc, server, progress.say, request.ends_at)
    with contextlib.closing(Run(request, operator.name, device, server, progress)) as run:
        task = Task(run, operator, arguments, [sketches_for, plain_sketches], required=True)
        task.best()  # A stored winner that this TVM can't replay settles nothing.
        if recalls and not task.ranking.finalists() and run.log.entries.of(TrialEntry):
            run.say(
                f"{run.log.folder} holds no kernel for this workload, target and thread count, so "
                "the cost model's first choice is taken."
            )
        try:
            run.end(stopped := Driver(run, [task], TaskWeights(1, {0: 1})).tune())
        except KeyboardInterrupt:
            if not task.is_checked or (best := task.best()) is None:
                raise
            result = Result._of(request, operator, task.history, best, run.log.folder, "by Ctrl-C")
            raise Interrupted(result) from None
        if not task.settled or (best := task.best()) is None:
            raise HarlError(_why_none(run, task))
        return Result._of(request, operator, task.history, best, run.log.folder, stopped)


def _from_elsewhere(
    request: Request, operator: Operator, config: TargetConfig, inputs: str | None
) -> Result | None:
    """The winner for a GPU or a board, which needn't be at hand if the target says enough."""
    is_native = architecture(config.get("mtriple")) == architecture(None)
    tf32 = allows_tf32(config)
    if config["kind"] == "cuda":
        config = {key: config.get(key) for key in ("kind", "arch")}
    elif is_native and not {"mcpu", "num-cores"} <= config.keys():
        return None
    with contextlib.closing(Log(work_folder(request.work_dir, operator.name))) as log:
        database.import_stock(log)
        tasks = [t for t in tasks_of(log, operator.workload) if config.items() <= t.target.items()]
        tasks = [task for task in tasks if allows_tf32(task.target) == tf32]
        if not tasks or any(task.target != tasks[0].target for task in tasks):
            return None
        history = History(log.entries, tasks[-1], request.goal)
        best = history.ranking.incumbent
        if not (best and history.ranking.settled and history.is_checked_on(inputs)):
            return None
        try:
            schedule = replay(operator.mod, best.trace)
        except TraceError:
            return None
        database.export(log, history.task.target, request.goal)
        result = Result._of(request, operator, history, schedule, log.folder, "no new trial")
        if not result._remote and config["kind"] == "llvm":
            claim_threads(result.threads)
        return result


def _why_none(run: Run, task: Task) -> str:
    request, trials = run.request, task.history.trials.values()
    needs = [t.workspace_bytes for t in trials if t.workspace_bytes is not None] + task.cap.needs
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
