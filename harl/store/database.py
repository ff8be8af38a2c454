"""MetaSchedule's two JSON files: stock records come in from them, and the log goes out to them."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

import tvm_ffi

from harl.core.collector import collector_paused
from harl.core.files import replacing
from harl.core.goal import Goal
from harl.store import stock_files
from harl.store.history import LATENCY, History, digest, load_module, workload_id
from harl.store.log import Log
from harl.store.stock_files import RECORDS, WORKLOADS
from harl.targets.hardware import same_device

RUNNER_UP = 1.001


@collector_paused()
def import_stock(log: Log) -> None:
    """Copy into the log whatever the files hold that it doesn't, since an export replaces them."""
    if not log.writable:
        return
    workloads: list[str | None] = []
    for number, text, value in stock_files.lines(log.path.parent, WORKLOADS):
        mod = load_module(stock_files.module_text(value) or "")
        workloads.append(None if mod is None else workload_id(log, mod))
        if mod is None:
            _keep_unreadable(log, WORKLOADS, number, text)

    # What we have exported ourselves is found by its decisions, and then compared in full.
    known: defaultdict[str, list[Any]] = defaultdict(list)
    tasks = {task["id"]: task for task in log.of_kind("task")}
    for entry in log.of_kind("trial") + log.of_kind("default"):
        if task := tasks.get(entry["task"]):
            known[str(entry["trace"][1])].append([task["workload"], entry["trace"], task["target"]])
    imported = {entry["id"] for entry in log.of_kind("stock")}
    for number, text, value in stock_files.lines(log.path.parent, RECORDS):
        index, record = stock_files.record_of(value, len(workloads)) or (0, [])
        if not record or workloads[index] is None:
            _keep_unreadable(log, RECORDS, number, text)
            continue
        whole = [workloads[index], record[0], record[2]]
        if whole not in known[str(record[0][1])] and (key := digest(whole)) not in imported:
            imported.add(key)
            log.append("stock", id=key, workload=workloads[index], record=record)


def export(log: Log, target: dict[str, Any], goal: Goal = LATENCY) -> None:
    """Write the records for a target. Stock TVM applies any record, whatever its target.

    Workloads keep their order, and are written first, so the two files agree at every moment.
    """
    if not log.writable:
        return
    workloads: list[list[str]] = []
    records = []
    for entry in log.of_kind("workload"):
        if (mod := load_module(entry["module"])) is None:
            continue
        tasks = log.of_kind("task", workload=entry["id"], target=target)
        rows = ranked_records(History(log, tasks[0], goal)) if tasks else []
        if not rows:
            # A workload that we haven't tuned for this target stays as stock TVM left it.
            rows = [stock["record"] for stock in log.of_kind("stock", workload=entry["id"])]
        records += [[len(workloads), row] for row in rows]
        text = stock_files.encoded(entry["module"])
        workloads.append([str(tvm_ffi.structural_hash(mod) % 2**64), text])
    for name, lines in ((WORKLOADS, workloads), (RECORDS, records)):
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        with replacing(log.path.with_name(name)) as draft:
            draft.write_text(text, encoding="utf-8")


def ranked_records(history: History) -> list[list[Any]]:
    """A task's records in stock's form. Stock ranks by time, so the leader is given the least."""
    if (leader := history.leader()) is None:
        return []
    first, first_s = leader
    task = history.task
    trials = history.trial_records()
    trials += filter(None, [history.default_record()] if first == history.default_record() else [])
    scale = first_s / first.latency_s if first.latency_s and first in trials else 1
    rows = {
        record.id: [record.trace, [record.latency_s * scale], task["target"], task["arguments"]]
        for record in trials
        if record.latency_s
    }
    for entry in history.log.of_kind("stock", workload=task["workload"]):
        if entry["record"][2] is None or same_device(entry["record"][2], task["target"]):
            rows[entry["id"]] = list(entry["record"])
    best = rows.pop(first.id)
    best[1] = [first_s]
    for row in rows.values():
        row[1] = row[1] and [max(run, first_s * RUNNER_UP) for run in row[1]]
    return [best, *rows.values()]


def _keep_unreadable(log: Log, name: str, number: int, text: str) -> None:
    log.append("unreadable", file=name, line=number, text=text)
    stock_files.report_unreadable(
        log.path.with_name(name), number, f" It is kept in {log.path.name}."
    )
