"""The driver of a run: from a request, through the search, to a stored winner."""

from __future__ import annotations

import contextlib
import time
import uuid

import tvm
from tvm.support import cc

from harl import __version__
from harl.core.errors import HarlError, brief
from harl.frontend.limits import require_count
from harl.frontend.operator import Operator, operator_of
from harl.frontend.target import expand_tag, local_target
from harl.frontend.target_text import target_config
from harl.frontend.threads import claim_threads
from harl.measure.contest import Contest
from harl.measure.reference import arguments_of
from harl.measure.workers import Workers
from harl.report import units
from harl.report.progress import Progress
from harl.report.summary import failures
from harl.result import Result
from harl.rounds import Rounds
from harl.search_policies.meta_schedule.sketch import REFUSALS
from harl.search_policies.meta_schedule.targets import config_of
from harl.search_policies.meta_schedule.traces import replay
from harl.store import database
from harl.store.folder import work_folder
from harl.store.history import History
from harl.store.log import Log
from harl.tuning import Interrupted, Request


def drive(request: Request, workers: Workers) -> Result:
    operator = operator_of(request.workload)
    arguments = arguments_of(operator.mod, request.inputs)
    config = expand_tag(target_config(request.target))
    require_count("The target's num-cores", config.get("num-cores"))
    threads = claim_threads(config.get("num-cores"))
    target = local_target(config, threads)
    if cc.get_cc() is None:
        raise HarlError("No C compiler was found to link kernels with. Install gcc or clang.")
    if request.limits.max_trials == 0 and request.work_dir is None:
        raise HarlError("max_trials=0 returns a stored winner, so it needs the work folder.")

    with contextlib.closing(Log(work_folder(request.work_dir, operator.name))) as log:
        database.import_stock(log)
        history = History.of(log, operator.name, operator.workload, target)
        most = request.limits.max_trials
        if most is not None and len(history.trial_entries) >= most and history.settled():
            database.export(log, config_of(target))
            return _result(request, operator, target, history, "the stored winner; no new trial")
        contest = Contest(workers, operator.mod, target, arguments)
        try:
            stopped = _search(request, operator, history, contest)
        except KeyboardInterrupt:
            if history.leader() is None:
                raise
            raise Interrupted(_result(request, operator, target, history, "by Ctrl-C")) from None
        finally:
            database.export(log, config_of(target))
        return _result(request, operator, target, history, stopped)


def _search(request: Request, operator: Operator, history: History, contest: Contest) -> str:
    """Run the rounds and the play-off, and say why the search stopped."""
    run = history.log.append(
        "run",
        id=uuid.uuid4().hex[:12],
        began_at=time.time() - (time.monotonic() - request.began),
        harl=__version__,
        tvm=tvm.__version__,
        seed=None if request.seed is None else int(request.seed),
    )
    threads, folder = history.task["threads"], history.log.path.parent
    progress = Progress(request.limits, operator.flops, verbose=request.verbose)
    with contextlib.closing(progress):
        progress.begin(
            f"Tuning {operator.name} for {history.task['target']['mcpu']}, "
            f"{units.count(threads, 'thread')}, in {folder}"
        )
        rounds = Rounds(request, run["id"], history, contest, progress)
        stopped = rounds.search()
        won = rounds.play_off()
    history.log.append("end", run=run["id"], stopped=stopped, seconds=rounds.seconds())
    if won:
        return stopped
    trials = history.trials()
    if not trials and request.limits.max_trials == 0:
        raise HarlError(
            f"{folder} holds no kernel for this workload, target and thread count. "
            "Tune it first, with a trial limit above 0."
        )
    if not trials:
        raise HarlError(f"TVM's sketches give no valid schedule for {operator.name}.")
    if all(trial.error for trial in trials):
        raise HarlError(f"Every trial failed:\n{failures(trials)}")
    raise HarlError(f"None of the fastest kernels in {folder} still builds, runs and is right.")


def _result(
    request: Request, operator: Operator, target: tvm.target.Target, history: History, stopped: str
) -> Result:
    leader = history.leader()
    assert leader is not None
    try:
        schedule = replay(operator.mod, leader[0].trace)
    except REFUSALS as error:
        raise HarlError(
            f"This TVM can't replay the stored winner ({brief(error)}). Tune on, with a higher "
            "trial limit."
        ) from None
    spelling = repr(request.workload) if isinstance(request.workload, str) else "workload"
    if request.target is not None:
        spelling += f", {request.target if isinstance(request.target, str) else str(target)!r}"
    return Result(
        latency_s=leader[1],
        schedule=schedule,
        target=target,
        threads=history.task["threads"],
        work_dir=history.log.path.parent,
        trials=history.trials(),
        _operator=operator,
        _records=database.ranked_records(history),
        _stopped=stopped,
        _spelling=spelling,
    )
