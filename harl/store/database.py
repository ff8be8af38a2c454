"""MetaSchedule's two JSON files: stock records come in from them, and the log goes out to them."""

import contextlib
import json
import warnings
from collections import defaultdict

import tvm
import tvm_ffi
from tvm import s_tir

from harl.core.collector import collector_paused
from harl.core.errors import HarlError
from harl.core.files import replacing
from harl.core.goal import Goal
from harl.core.json_lines import Json, lines_text
from harl.core.settings import INPUT
from harl.core.trial import TraceJson, generated_text, without_carrier
from harl.search_policies.sketches.plans.carried import Fallback, carry
from harl.search_policies.sketches.plans.stored import plan_of
from harl.store import stock_files
from harl.store.entries import (
    ScheduleEntry,
    StockEntry,
    StockRecord,
    TaskEntry,
    UnreadableEntry,
    WorkloadEntry,
)
from harl.store.history import History
from harl.store.log import FILE_NAME, Log
from harl.store.stock_files import RECORDS, WORKLOADS
from harl.store.tasks import digest, load_module, module_in, workload_id
from harl.targets.text import TargetConfig
from harl.tir.traces import TraceError, to_json


@collector_paused()
def import_stock(log: Log) -> None:
    """Copy into the log whatever the files hold that it doesn't, since an export replaces them."""
    if not log.writable:
        return
    try:
        _import_records(log, _exported(log), _import_workloads(log))
    except OSError as error:
        raise HarlError(
            f"Can't read {error.filename}: {error.strerror}. Make it readable, or move it away: "
            f"it is written again from {FILE_NAME}."
        ) from None


def _exported(log: Log) -> list[WorkloadEntry]:
    """In the order of their lines in an export."""
    return [each for each in log.entries.of(WorkloadEntry) if module_in(log, each) is not None]


def _import_workloads(log: Log) -> list[str | None]:
    """Each line's, or None for a damaged line."""
    workloads, unreadable = [], []
    for number, text, value in stock_files.lines(log.folder, WORKLOADS):
        mod = load_module(stock_files.module_text(value) or "")
        workloads.append(None if mod is None else workload_id(log, mod))
        unreadable += [(number, text)] * (mod is None)
    _keep_unreadable(log, WORKLOADS, unreadable)
    return workloads


def _import_records(log: Log, exported: list[WorkloadEntry], listed: list[str | None]) -> None:
    """A record names its workload by a line's number. If the file of workloads has lost that line,
    or its lines have moved, the log still tells what we wrote there."""
    # What we have exported ourselves is found by its decisions, and then compared in full.
    known: defaultdict[str, list[Json]] = defaultdict(list)
    arguments: defaultdict[str | None, list[Json]] = defaultdict(list)
    tasks = {task.id: task for task in log.entries.of(TaskEntry)}
    for entry in log.entries.of(ScheduleEntry):
        if task := tasks.get(entry.task):
            known[str(entry.trace[1])].append([task.workload, entry.trace, task.target])
    for task in tasks.values():
        arguments[task.workload].append(task.arguments)
    for stock in log.entries.of(StockEntry):
        arguments[stock.workload].append(stock.record[3])
    imported = {entry.id for entry in log.entries.of(StockEntry)}
    by_line, by_log = dict(enumerate(listed)), {n: each.id for n, each in enumerate(exported)}
    unreadable = []
    for number, text, value in stock_files.lines(log.folder, RECORDS):
        if (found := stock_files.record_of(value, max(len(listed), len(exported)))) is None:
            unreadable.append((number, text))
            continue
        trace, _, target, its_arguments = record = found[1]
        workload, ours = by_line.get(found[0]), by_log.get(found[0])
        timed = without_carrier(trace)
        if any(
            [each, timed, target] in known[str(timed[1])]
            or digest([each, trace, target]) in imported
            for each in (workload, ours)
        ):
            continue
        moved = workload in by_log.values() and its_arguments not in arguments[workload]
        if (workload is None or moved) and its_arguments in arguments[ours]:
            workload = ours
        if workload is None:
            unreadable.append((number, text))
        else:
            imported.add(key := digest([workload, trace, target]))
            log.append(StockEntry(id=key, workload=workload, record=record))
    _keep_unreadable(log, RECORDS, unreadable)


def export(log: Log, target: TargetConfig, goal: Goal) -> None:
    """Write the records for a target. Stock TVM applies any record, whatever its target.

    Workloads keep their order, and are written first, so the two files agree at every moment.
    """
    if not log.writable:
        return
    log.sync()  # It has the only copy of some of what is replaced.
    workloads: list[list[str]] = []
    records = []
    tasks = {task.id: task for task in log.entries.of(TaskEntry) if task.target == target}
    used = (tasks.get(getattr(entry, "task", "")) for entry in log.entries)
    latest = {task.workload: task for task in used if task}
    for entry in _exported(log):
        task, mod = latest.get(entry.id), module_in(log, entry)
        rows = ranked_records(History(log.entries, task, goal), mod) if task else []
        # A workload that we haven't tuned for this target stays as stock TVM left it.
        rows = rows or [s.record for s in log.entries.of(StockEntry) if s.workload == entry.id]
        records += [[len(workloads), row] for row in rows]
        text = stock_files.encoded(entry.module)
        workloads.append([str(tvm_ffi.structural_hash(mod) % 2**64), text])
    for name, lines in ((WORKLOADS, workloads), (RECORDS, records)):
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        with replacing(log.folder / name) as draft:
            draft.write_text(text, encoding="utf-8")


def ranked_records(history: History, workload: tvm.IRModule) -> list[StockRecord]:
    """A task's records in stock's form. Stock ranks by time, so the incumbent gets the least.

    A winning plan is carried by the best stock schedule. Other generated kernels are left out:
    stock TVM would take their traces for the plain program's.
    """
    if (best := history.ranking.incumbent) is None:
        return []
    task, best_s = history.task, history.ranking.latency_s
    rows: dict[str, StockRecord] = {
        trial.id: (trial.trace, [s * best_s / best.latency_s], task.target, task.arguments)
        for trial in history.trials.values()
        if (s := trial.latency_s)
    }
    rows |= {entry.id: entry.record for entry in history.stock.values()}
    rows.pop(best.id, None)
    others = [
        (trace, runs and [max(run, best_s * 1.001) for run in runs], target, arguments)
        for trace, runs, target, arguments in rows.values()
    ]
    stock = history.stock.get(best.id)
    first = stock.record[0] if stock else _carried(best.trace, history, workload)
    records = [(first, [best_s], task.target, task.arguments), *others]
    return [record for record in records if generated_text(record[0]) is None]


def _carried(trace: TraceJson, history: History, workload: tvm.IRModule) -> TraceJson:
    """The trace itself, unless it is a plan's and a stock schedule has passed its check."""
    if (plan := plan_of(trace)) and (stock := history.best_stock) and stock.latency_s:
        with contextlib.suppress(TraceError):
            schedule = s_tir.Schedule(workload, seed=1)
            carry(schedule, Fallback(stock.trace, stock.latency_s), plan, workload["main"])
            return to_json(schedule.trace)
    return trace


def _keep_unreadable(log: Log, name: str, lines: list[tuple[int, str]]) -> None:
    most = INPUT.line_characters // 16  # Escaped, a character takes up to twelve in the log.
    for number, text in lines:
        for start in range(0, len(text), most):
            log.append(UnreadableEntry(file=name, line=number, text=text[start : start + most]))
    if lines:
        where = lines_text(dict.fromkeys(number for number, _ in lines))
        warnings.warn(
            f"{log.folder / name} can't be read in {where}. What is there is kept in {FILE_NAME}, "
            "and the file is written again.",
            stacklevel=2,
        )
