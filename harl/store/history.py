"""What a log holds about one task: a workload on a target with a thread count."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm.s_tir import meta_schedule as ms

from harl.core.goal import Goal
from harl.core.trial import Trial, recorded_latency_s, trial_of
from harl.store.log import Entry, Log
from harl.targets.hardware import config_of, same_device
from harl.tir.traces import TraceJson

LATENCY = Goal()


@dataclasses.dataclass(frozen=True)
class Record:
    """A stored schedule: a trial, the default, or one of stock TVM's, which nobody has checked."""

    id: str
    trace: TraceJson = dataclasses.field(compare=False)
    latency_s: float | None
    workspace_bytes: int | None = None
    traffic_bytes: int | None = None


class History:
    """Trials serve every goal. A winner is one goal's."""

    def __init__(self, log: Log, task: Entry, goal: Goal = LATENCY) -> None:
        self.log, self.task, self.goal = log, task, goal
        self.trial_entries = log.of_kind("trial", task=task["id"])

    @classmethod
    def of(
        cls, log: Log, name: str, mod: tvm.IRModule, target: tvm.target.Target, goal: Goal = LATENCY
    ) -> History:
        """Adds the workload and the task to the log, if they are new."""
        config = config_of(target)
        fields = {"workload": workload_id(log, mod, name), "target": config}
        fields["threads"] = config.get("num-cores", 1)
        if known := log.of_kind("task", **fields):
            return cls(log, known[0], goal)
        arguments = [info.as_json() for info in ms.arg_info.ArgInfo.from_prim_func(mod["main"])]
        return cls(log, log.append("task", id=digest(fields), **fields, arguments=arguments), goal)

    @classmethod
    def matching(
        cls, log: Log, mod: tvm.IRModule, config: dict[str, Any], goal: Goal
    ) -> list[History]:
        """The workload's tasks whose targets have all these attributes."""
        return [
            cls(log, task, goal)
            for workload in _equal_workloads(log, mod)
            for task in log.of_kind("task", workload=workload)
            if all(task["target"].get(key) == value for key, value in config.items())
        ]

    def add_trial(self, **fields: Any) -> Record:
        entry = self.log.append("trial", task=self.task["id"], **fields)
        self.trial_entries.append(entry)
        return _record(entry)

    def trials(self) -> list[Trial]:
        return [trial_of(entry) for entry in self.trial_entries]

    def trial_records(self) -> list[Record]:
        return [_record(entry) for entry in self.trial_entries]

    def predecessor(self) -> tuple[str, Record] | None:
        """The best trial, and its sketch, of the tasks whose arguments are as large as this one's.

        So a work folder still serves after a release has changed how a network's kernels are cut.
        """
        alike = [
            History(self.log, task, self.goal)
            for task in self.log.of_kind("task", target=self.task["target"])
            if task["id"] != self.task["id"] and _sizes(task) == _sizes(self.task)
        ]
        sketches = {e["id"]: str(e.get("sketch")) for each in alike for e in each.trial_entries}
        leaders = [found[0] for each in alike if (found := each.leader())]
        best = self.ranked([record for record in leaders if record.id in sketches])
        return (sketches[best[0].id], best[0]) if best else None

    def default_record(self) -> Record | None:
        return next(map(_record, self.log.of_kind("default", task=self.task["id"])), None)

    def stock_records(self) -> list[Record]:
        records = []
        for entry in self.log.of_kind("stock", workload=self.task["workload"]):
            trace, runs, target, _ = entry["record"]
            if target is None or same_device(target, self.task["target"]):
                records.append(Record(entry["id"], trace, recorded_latency_s(runs)))
        return records

    def fastest_stock(self) -> list[Record]:
        ran = [record for record in self.stock_records() if record.latency_s]
        return sorted(ran, key=lambda record: record.latency_s or 0)

    def cost(self, record: Record) -> float:
        return self.goal.cost(record.latency_s, record.workspace_bytes, record.traffic_bytes)

    def lesson(self, record: Record) -> float | None:
        """What the search is to make of a record. None: avoid its like."""
        return cost if (cost := self.cost(record)) < math.inf else None

    def ranked(self, records: list[Record]) -> list[Record]:
        """Those that can win, the best first."""
        return sorted((r for r in records if self.cost(r) < math.inf), key=self.cost)

    def winner(self) -> tuple[Record, float] | None:
        """The last play-off's winner, and its latency there."""
        winners = [e for e in self.log.of_kind("winner", task=self.task["id"]) if self._ours(e)]
        records = [*self.trial_records(), *self.stock_records(), self.default_record()]
        by_id = {record.id: record for record in records if record} if winners else {}
        for entry in reversed(winners):
            if entry["source"] in by_id:
                return by_id[entry["source"]], entry["latency_s"]
        return None

    def settled(self) -> bool:
        """Whether a play-off came after every record."""
        return self.winner() is not None and not self._since_play_off()

    def leader(self) -> tuple[Record, float] | None:
        """The best checked schedule: the winner, or a trial that has beaten it since."""
        winner = self.winner()
        entries = self._since_play_off() if winner else self.trial_entries
        for record in self.ranked([_record(e) for e in entries if e["kind"] == "trial"])[:1]:
            if record.latency_s and (winner is None or self.cost(record) < self.cost(winner[0])):
                return record, record.latency_s
        return winner

    def _ours(self, winner: Entry) -> bool:
        return bool(
            winner.get("goal", dataclasses.asdict(LATENCY)) == dataclasses.asdict(self.goal)
        )

    def _since_play_off(self) -> list[Entry]:
        entries = []
        for entry in reversed(self.log.entries):
            ours = entry.get("task") == self.task["id"]
            if ours and entry["kind"] == "winner" and self._ours(entry):
                break
            stock = entry["kind"] == "stock" and entry["workload"] == self.task["workload"]
            if stock or (ours and entry["kind"] == "trial"):
                entries.append(entry)
        return entries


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


@functools.lru_cache(maxsize=512)
def load_module(text: str) -> tvm.IRModule | None:
    """None if this TVM can't read it."""
    try:
        mod = tvm.ir.load_json(text)
    except (RuntimeError, ValueError, TypeError, KeyError, IndexError, AttributeError):
        return None
    return mod if isinstance(mod, tvm.IRModule) else None


def _sizes(task: Entry) -> list[tuple[str, int]] | None:
    try:
        return sorted((dtype, math.prod(shape)) for _, dtype, shape in task["arguments"])
    except (TypeError, ValueError):
        return None


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _record(entry: Entry) -> Record:
    sizes = entry.get("workspace_bytes"), entry.get("traffic_bytes")
    return Record(entry["id"], entry["trace"], entry["latency_s"], *sizes)
