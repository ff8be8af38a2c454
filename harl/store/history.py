"""What a log holds about one task: a workload on a target with a thread count."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm.s_tir import meta_schedule as ms

from harl.core.trial import Trial, recorded_latency_s
from harl.search_policies.meta_schedule.targets import config_of, same_device
from harl.search_policies.meta_schedule.traces import TraceJson
from harl.store.log import Entry, Log


@dataclass(frozen=True)
class Record:
    """A stored schedule: a trial, or one of stock TVM's, which nobody has checked."""

    id: str
    trace: TraceJson
    latency_s: float | None


class History:
    def __init__(self, log: Log, task: Entry) -> None:
        self.log, self.task = log, task
        self.trial_entries = log.of_kind("trial", task=task["id"])

    @classmethod
    def of(cls, log: Log, name: str, mod: tvm.IRModule, target: tvm.target.Target) -> History:
        """Adds the workload and the task to the log, if they are new."""
        config = config_of(target)
        fields = {"workload": workload_id(log, mod, name), "target": config}
        fields["threads"] = config.get("num-cores", 1)
        if known := log.of_kind("task", **fields):
            return cls(log, known[0])
        arguments = [info.as_json() for info in ms.arg_info.ArgInfo.from_prim_func(mod["main"])]
        return cls(log, log.append("task", id=digest(fields), **fields, arguments=arguments))

    @classmethod
    def matching(cls, log: Log, mod: tvm.IRModule, config: dict[str, Any]) -> list[History]:
        """The workload's tasks whose targets have all these attributes."""
        return [
            cls(log, task)
            for workload in _equal_workloads(log, mod)
            for task in log.of_kind("task", workload=workload)
            if all(task["target"].get(key) == value for key, value in config.items())
        ]

    def add_trial(self, **fields: Any) -> Record:
        entry = self.log.append("trial", task=self.task["id"], **fields)
        self.trial_entries.append(entry)
        return _trial_record(entry)

    def trials(self) -> list[Trial]:
        return [
            Trial(e["latency_s"], e["error"], e["device"], e["finished_at_s"])
            for e in self.trial_entries
        ]

    def trial_records(self) -> list[Record]:
        return [_trial_record(entry) for entry in self.trial_entries]

    def stock_records(self) -> list[Record]:
        records = []
        for entry in self.log.of_kind("stock", workload=self.task["workload"]):
            trace, runs, target, _ = entry["record"]
            if target is None or same_device(target, self.task["target"]):
                records.append(Record(entry["id"], trace, recorded_latency_s(runs)))
        return records

    def winner(self) -> tuple[Record, float] | None:
        """The last play-off's winner, and its latency there."""
        records = {record.id: record for record in self.trial_records() + self.stock_records()}
        for entry in reversed(self.log.of_kind("winner", task=self.task["id"])):
            if entry["source"] in records:
                return records[entry["source"]], entry["latency_s"]
        return None

    def settled(self) -> bool:
        """Whether a play-off came after every record."""
        return self.winner() is not None and not self._since_play_off()

    def leader(self) -> tuple[Record, float] | None:
        """The best checked schedule: the winner, or a trial that has beaten it since."""
        winner = self.winner()
        to_beat_s = (winner[0].latency_s or winner[1]) if winner else math.inf
        entries = self._since_play_off() if winner else self.trial_entries
        for record in fastest([_trial_record(e) for e in entries if e["kind"] == "trial"]):
            if record.latency_s and record.latency_s < to_beat_s:
                return record, record.latency_s
        return winner

    def _since_play_off(self) -> list[Entry]:
        entries = []
        for entry in reversed(self.log.entries):
            ours = entry.get("task") == self.task["id"]
            if ours and entry["kind"] == "winner":
                break
            stock = entry["kind"] == "stock" and entry["workload"] == self.task["workload"]
            if stock or (ours and entry["kind"] == "trial"):
                entries.append(entry)
        return entries


def fastest(records: list[Record]) -> list[Record]:
    """Those that ran, fastest first."""
    return sorted((r for r in records if r.latency_s), key=lambda record: record.latency_s or 0)


def workload_id(log: Log, mod: tvm.IRModule, name: str | None = None) -> str:
    """Adds the workload if it is new."""
    for known in _equal_workloads(log, mod):
        return known
    module = tvm.ir.save_json(mod)
    return str(log.append("workload", id=digest(module), name=name, module=module)["id"])


def _equal_workloads(log: Log, mod: tvm.IRModule) -> Iterator[str]:
    """Modules are compared, since TVM's hashes may change."""
    for entry in log.of_kind("workload"):
        stored = load_module(entry["module"])
        if stored is not None and tvm_ffi.structural_equal(stored, mod):
            yield str(entry["id"])


def load_module(text: str) -> tvm.IRModule | None:
    """None if this TVM can't read it."""
    try:
        mod = tvm.ir.load_json(text)
    except (RuntimeError, ValueError, TypeError, KeyError, IndexError, AttributeError):
        return None
    return mod if isinstance(mod, tvm.IRModule) else None


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _trial_record(entry: Entry) -> Record:
    return Record(entry["id"], entry["trace"], entry["latency_s"])
