"""MetaSchedule's two JSON files: stock records come in from them, and the log goes out to them."""

from __future__ import annotations

import base64
import json
import struct
import warnings
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from harl.core.goal import Goal
from harl.core.json_lines import json_lines
from harl.search_policies.meta_schedule.targets import same_device
from harl.store.folder import replacing
from harl.store.history import LATENCY, History, digest, load_module, workload_id
from harl.store.log import Log

WORKLOADS = "database_workload.json"
RECORDS = "database_tuning_record.json"
RUNNER_UP = 1.001
_LENGTH = struct.Struct("<Q")
"""TVM puts a module's length before it."""


def import_stock(log: Log) -> None:
    """Copy into the log whatever the files hold that it doesn't, since an export replaces them."""
    if not log.writable:
        return
    workloads: list[str | None] = []
    for number, text, value in _lines(log, WORKLOADS):
        mod = _module(value)
        workloads.append(None if mod is None else workload_id(log, mod))
        if mod is None:
            _keep_unreadable(log, WORKLOADS, number, text)

    known = {entry["id"] for entry in log.of_kind("stock")}
    tasks = {task["id"]: task for task in log.of_kind("task")}
    lines = _lines(log, RECORDS)
    for trial in log.of_kind("trial") + log.of_kind("default") if lines else ():
        if task := tasks.get(trial["task"]):
            known.add(digest([task["workload"], trial["trace"], task["target"]]))
    for number, text, value in lines:
        match value:
            case [
                int(index),
                [[list(), list()] as trace, runs, dict() | None as target, _] as record,
            ] if 0 <= index < len(workloads) and workloads[index] and _are_timings(runs):
                if (key := digest([workloads[index], trace, target])) not in known:
                    known.add(key)
                    log.append("stock", id=key, workload=workloads[index], record=record)
            case _:
                _keep_unreadable(log, RECORDS, number, text)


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
        data = entry["module"].encode()
        text = base64.b64encode(_LENGTH.pack(len(data)) + data).decode()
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


def _lines(log: Log, name: str) -> list[tuple[int, str, Any]]:
    path: Path = log.path.with_name(name)
    return list(json_lines(path)) if path.is_file() else []


def _module(line: Any) -> tvm.IRModule | None:
    try:
        return load_module(base64.b64decode(line[1])[_LENGTH.size :].decode())
    except (ValueError, TypeError, LookupError):
        return None


def _are_timings(runs: Any) -> bool:
    return runs is None or (
        isinstance(runs, list) and all(isinstance(r, int | float) for r in runs)
    )


def _keep_unreadable(log: Log, name: str, number: int, text: str) -> None:
    log.append("unreadable", file=name, line=number, text=text)
    warnings.warn(
        f"{log.path.with_name(name)}, line {number}, can't be read. It is kept in {log.path.name}.",
        stacklevel=2,
    )
