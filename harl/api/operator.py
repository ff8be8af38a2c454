"""The driver of an operator's run: from a request, through the search, to a stored winner."""

from __future__ import annotations

import contextlib
from typing import Any

import tvm

from harl.build.workers import Workers
from harl.core import units
from harl.core.errors import HarlError, brief
from harl.core.files import work_folder
from harl.driver import run as runs
from harl.driver.driver import Rounds
from harl.driver.request import Interrupted, Request
from harl.driver.task import Tuner
from harl.measure.device_runner import Bench
from harl.measure.devices import site_of
from harl.measure.reference import arguments_of
from harl.report.progress import Progress
from harl.report.summary import failures
from harl.results.operator import Result
from harl.runtime.threads import claim_threads
from harl.search_policies.meta_schedule.spaces import plain_sketches, sketches_for
from harl.store import database
from harl.store.history import History
from harl.store.log import Log
from harl.targets.cpu import architecture, expand_tag
from harl.targets.text import target_config
from harl.tir.operator import Operator, operator_of
from harl.tir.traces import REFUSALS, replay

_NAMING = ("kind", "mtriple", "mcpu", "mattr", "num-cores", "arch")
"""The attributes that tell one board's target from another's."""
STORED = "the stored winner; no new trial"


def drive(request: Request, workers: Workers) -> Result:
    operator = operator_of(request.workload)
    arguments = arguments_of(operator.mod, request.inputs)
    config = expand_tag(target_config(request.target))
    most = request.limits.max_trials
    if most == 0 and request.work_dir is None:
        raise HarlError("max_trials=0 returns a stored winner, so it needs the work folder.")
    if most == 0 and (stored := _from_elsewhere(request, operator, config)):
        return stored

    progress = Progress(request.limits, operator.flops, verbose=request.verbose)
    site = site_of(config, request.rpc, workers, progress.say, request.ends_at)
    with runs.opened(request, operator.name, site, workers, progress) as run:
        tuner = Tuner(run, operator, arguments, [sketches_for, plain_sketches])
        history = tuner.history
        if most is not None and len(history.trial_entries) >= most and history.settled():
            with contextlib.suppress(HarlError):  # If it can't be replayed, the next best may.
                return _result(request, operator, history, STORED)
        run.announce()
        try:
            with contextlib.closing(tuner):
                stopped = _search(run, tuner)
        except KeyboardInterrupt:
            if history.leader() is None:
                raise
            raise Interrupted(_result(request, operator, history, "by Ctrl-C")) from None
        return _result(request, operator, history, stopped)


def _from_elsewhere(request: Request, operator: Operator, config: dict[str, Any]) -> Result | None:
    """The winner for a GPU or a board, which needn't be at hand if the target says enough."""
    foreign = architecture(config.get("mtriple")) != architecture(None)
    if not (config["kind"] == "cuda" or foreign or {"mcpu", "num-cores"} <= config.keys()):
        return None
    if config["kind"] == "cuda":
        config = {key: config[key] for key in ("kind", "arch") if key in config}
    with contextlib.closing(Log(work_folder(request.work_dir, operator.name))) as log:
        database.import_stock(log)
        histories = History.matching(log, operator.workload, config, request.goal)
        # Where the target doesn't say which GPU, it means the one that is at hand.
        if len(histories) != 1 or not histories[0].settled() or config == {"kind": "cuda"}:
            return None
        database.export(log, histories[0].task["target"], request.goal)
        result = _result(request, operator, histories[0], STORED)
        if not result._remote and config["kind"] == "llvm":
            claim_threads(result.threads)
        return result


def _search(run: runs.Run, tuner: Tuner) -> str:
    """Run the rounds and the play-off, and say why the search stopped."""
    rounds, history, request = Rounds(run, [tuner]), tuner.history, run.request
    stopped = rounds.search()
    stranded = tuner.contest.stranded
    (won,) = rounds.play_offs()
    run.end(stopped)
    if won or (stranded and history.leader()):
        return stopped
    if stranded:
        raise HarlError(f"No board at {request.rpc} measured a kernel before the time limit.")
    folder, trials = history.log.path.parent, history.trials()
    needs = [t.workspace_bytes for t in trials if t.workspace_bytes is not None] + tuner.cap.needs
    if needs and not request.goal.admits(min(needs)):
        raise HarlError(
            f"No schedule keeps to {units.size(request.goal.max_workspace_bytes or 0)} of "
            f"workspace. The smallest need was {min(needs):,} bytes."
        )
    if not trials and request.limits.max_trials == 0:
        raise HarlError(
            f"{folder} holds no kernel for this workload, target and thread count. "
            "Tune it first, with a trial limit above 0."
        )
    if not trials:
        raise HarlError(f"TVM's sketches give no valid schedule for {tuner.operator.name}.")
    if all(trial.error for trial in trials):
        raise HarlError(f"Every trial failed:\n{failures(trials)}")
    raise HarlError(f"None of the fastest kernels in {folder} still builds, runs and is right.")


def _result(request: Request, operator: Operator, history: History, stopped: str) -> Result:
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
    target = tvm.target.Target(history.task["target"])
    devices = {entry["device"] for entry in history.trial_entries}
    remote = request.rpc is not None or (bool(devices) and Bench.name not in devices)
    if remote:
        typed = {k: v for k, v in history.task["target"].items() if k in _NAMING}
        spelling += f", {typed!r}"
    elif request.target is not None:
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
        _remote=remote,
        _spelling=spelling,
        _goal=request.goal,
    )
