"""MetaSchedule's two JSON files: stock records come in from them, and the log goes out to them."""

import json
from collections import defaultdict

import tvm_ffi

from harl.core.collector import collector_paused
from harl.core.files import replacing
from harl.core.goal import Goal
from harl.core.json_lines import Json
from harl.core.trial import generated_text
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
from harl.store.tasks import digest, load_module, workload_id
from harl.targets.text import TargetConfig


@collector_paused()
def import_stock(log: Log) -> None:
    """Copy into the log whatever the files hold that it doesn't, since an export replaces them."""
    if not log.writable:
        return
    workloads: list[str | None] = []
    for number, text, value in stock_files.lines(log.folder, WORKLOADS):
        mod = load_module(stock_files.module_text(value) or "")
        workloads.append(None if mod is None else workload_id(log, mod))
        if mod is None:
            _keep_unreadable(log, WORKLOADS, number, text)

    # What we have exported ourselves is found by its decisions, and then compared in full.
    known: defaultdict[str, list[Json]] = defaultdict(list)
    tasks = {task.id: task for task in log.entries.of(TaskEntry)}
    for entry in log.entries.of(ScheduleEntry):
        if task := tasks.get(entry.task):
            known[str(entry.trace[1])].append([task.workload, entry.trace, task.target])
    imported = {entry.id for entry in log.entries.of(StockEntry)}
    for number, text, value in stock_files.lines(log.folder, RECORDS):
        found = stock_files.record_of(value, len(workloads))
        if found is None or (workload := workloads[found[0]]) is None:
            _keep_unreadable(log, RECORDS, number, text)
            continue
        trace, _, target, _ = record = found[1]
        whole = [workload, trace, target]
        if whole not in known[str(trace[1])] and (key := digest(whole)) not in imported:
            imported.add(key)
            log.append(StockEntry(id=key, workload=workload, record=record))


def export(log: Log, target: TargetConfig, goal: Goal) -> None:
    """Write the records for a target. Stock TVM applies any record, whatever its target.

    Workloads keep their order, and are written first, so the two files agree at every moment.
    """
    if not log.writable:
        return
    workloads: list[list[str]] = []
    records = []
    tasks = {task.id: task for task in log.entries.of(TaskEntry) if task.target == target}
    used = (tasks.get(getattr(entry, "task", "")) for entry in log.entries)
    latest = {task.workload: task for task in used if task}
    for entry in log.entries.of(WorkloadEntry):
        if (mod := load_module(entry.module)) is None:
            continue
        task = latest.get(entry.id)
        rows = ranked_records(History(log.entries, task, goal)) if task else []
        # A workload that we haven't tuned for this target stays as stock TVM left it.
        rows = rows or [s.record for s in log.entries.of(StockEntry) if s.workload == entry.id]
        records += [[len(workloads), row] for row in rows]
        text = stock_files.encoded(entry.module)
        workloads.append([str(tvm_ffi.structural_hash(mod) % 2**64), text])
    for name, lines in ((WORKLOADS, workloads), (RECORDS, records)):
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        with replacing(log.folder / name) as draft:
            draft.write_text(text, encoding="utf-8")


def ranked_records(history: History) -> list[StockRecord]:
    """A task's records in stock's form. Stock ranks by time, so the incumbent gets the least.

    Generated kernels are left out: stock TVM would take their traces for the plain program's.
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
    records = [(best.trace, [best_s], task.target, task.arguments), *others]
    return [record for record in records if generated_text(record[0]) is None]


def _keep_unreadable(log: Log, name: str, number: int, text: str) -> None:
    log.append(UnreadableEntry(file=name, line=number, text=text))
    stock_files.report_unreadable(log.folder / name, number, f" It is kept in {FILE_NAME}.")
