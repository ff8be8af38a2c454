"""What a log holds about one task. No TVM, so that a report can read it."""

from __future__ import annotations

import math
from collections.abc import Iterator

from msgspec.structs import replace

from harl.core.goal import Goal
from harl.core.ranking import Ranking, Record
from harl.core.trial import (
    Failure,
    Origin,
    TraceJson,
    Trial,
    generated_text,
    is_outdated,
    recorded_latency_s,
    without_carrier,
)
from harl.store.entries import (
    CachedEntry,
    DefaultEntry,
    Entry,
    PredictionEntry,
    RejectionEntry,
    ScheduleEntry,
    StockEntry,
    TaskEntry,
    TranslationEntry,
    TrialEntry,
    WinnerEntry,
)
from harl.store.log import Entries
from harl.targets.text import same_device


class History:
    """Trials serve every goal. A winner is one goal's."""

    def __init__(self, entries: Entries, task: TaskEntry, goal: Goal) -> None:
        self.entries, self.task, self.ranking = entries, task, Ranking(goal)
        self.trials: dict[str, TrialEntry] = {}
        """One that was rejected later stands here as failed."""
        self.stock: dict[str, StockEntry] = {}
        self.default: DefaultEntry | None = None
        self.cached: CachedEntry | None = None
        self.winner: WinnerEntry | None = None
        self.gains: dict[str, float] = {}
        """The trials that became the incumbent, with their latencies."""
        self._rejected: set[str] = set()
        for entry in [each for each in entries if getattr(each, "task", task.id) == task.id]:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        match entry:
            case TrialEntry():
                self.trials[entry.id] = entry
                self.ranking.add(record := record_of(entry))
                if self.ranking.incumbent is record:
                    self.gains[entry.id] = record.latency_s
            case PredictionEntry():
                self.ranking.add(record_of(entry))
            case CachedEntry():
                self.cached = entry
                self.ranking.add(record_of(entry))
            case TranslationEntry():
                outdated = (e for e in self.entries.of(ScheduleEntry) if is_outdated(e.trace))
                for each in (e.id for e in outdated if e.task == entry.task):
                    self._rejected.add(each)
                    self.ranking.reject(each)
                self.ranking.add(record_of(entry))
            case DefaultEntry():
                self.default = entry
                if entry.workspace_bytes is not None:  # Else it was never timed in turn.
                    self.ranking.add(record_of(entry))
            case StockEntry(workload=self.task.workload, record=(_, runs, target, _)):
                if target is None or same_device(target, self.task.target):
                    self.stock[entry.id] = entry
                    if recorded_latency_s(runs):
                        self.ranking.offer(record_of(entry))
            case RejectionEntry(source=source):
                self._rejected.add(source)
                self.ranking.reject(source)
                self.stock.pop(source, None)
                self.gains.pop(source, None)
                if trial := self.trials.get(source):
                    failed = {"latency_s": None, "error": entry.error, "check": None}
                    self.trials[source] = replace(trial, **failed, transient=False)
            case WinnerEntry(goal=self.ranking.goal) if entry.source not in self._rejected:
                if found := self.schedule(entry.source):
                    self.winner = entry
                    self.ranking.confirm(record_of(found), entry.latency_s)

    def schedule(self, record_id: str) -> ScheduleEntry | StockEntry | None:
        every = (e for e in self.entries if isinstance(e, ScheduleEntry | StockEntry))
        return self.trials.get(record_id) or next((e for e in every if e.id == record_id), None)

    @property
    def best_stock(self) -> TrialEntry | None:
        """The fastest trial that stock TVM can replay."""
        right = (t for t in self.trials.values() if t.latency_s and not generated_text(t.trace))
        return min(right, key=lambda trial: trial.latency_s or 0, default=None)

    @property
    def stock_share(self) -> float | None:
        """That trial's speed over the incumbent's, if that is a generated kernel."""
        best, stock = self.ranking.incumbent, self.best_stock
        if best is None or generated_text(best.trace) is None:
            return None
        return min(best.latency_s / stock.latency_s, 1) if stock and stock.latency_s else 0.0

    def origin(self, record_id: str) -> str:
        """Where a schedule came from, in words."""
        match self.schedule(record_id):
            case TrialEntry(task=task) if task != self.task.id:
                return Origin.INHERITED.value
            case TrialEntry(origin=origin, sketch=sketch):
                known = Origin.__members__.get((origin or "").upper())
                number = list(self.trials).index(record_id) + 1
                words = [f"trial {number}", known and f"from {known.value}"]
                return ", ".join(filter(None, [*words, sketch and f"in sketch {sketch}"]))
            case PredictionEntry(sketch=sketch):
                return f"the cost model's first choice, in sketch {sketch}"
            case CachedEntry(sketch=sketch):
                return f"the tuning cache, in sketch {sketch}"
            case TranslationEntry(source=source):
                return f"a translation of an earlier release's {self.origin(source)}"
            case DefaultEntry():
                return "the default schedule"
        return "a record of stock TVM's"

    def is_checked_on(self, inputs: str | None) -> bool:
        """Whether the last winner was checked on the sample inputs with this digest."""
        return inputs is None or (self.winner is not None and self.winner.inputs == inputs)

    def public_trials(self) -> list[Trial]:
        return [
            Trial(t.latency_s, t.error, t.device, t.finished_at_s, *_costs(t))
            for t in self.trials.values()
        ]

    def timed(self) -> list[tuple[TraceJson, float]]:
        """The trials that were right, with their latencies."""
        return [(each.trace, each.latency_s) for each in self.trials.values() if each.latency_s]

    def conclusive_trials(self) -> list[TrialEntry]:
        """The others failed for a passing cause, and may be tried again."""
        return [trial for trial in self.trials.values() if not is_transient(trial)]

    def label(self, entry: TrialEntry | StockEntry) -> float | None:
        """What the search is to learn from it. None: avoid its like."""
        return cost if (cost := self.ranking.cost(record_of(entry))) < math.inf else None

    def labelled_traces(self) -> Iterator[tuple[TraceJson, float | None]]:
        yield from ((trial.trace, self.label(trial)) for trial in self.conclusive_trials())
        yield from ((record_of(entry).trace, self.label(entry)) for entry in self.stock.values())

    def alike(self) -> list[History]:
        """The other tasks of its target whose arguments are as large, if they have a kernel."""
        others = [
            History(self.entries, task, self.ranking.goal)
            for task in self.entries.of(TaskEntry)
            if task.id != self.task.id
            and (task.target, _sizes(task)) == (self.task.target, _sizes(self.task))
        ]
        found = [each for each in others if each.ranking.incumbent]
        found.sort(key=lambda each: each.ranking.latency_s)
        return sorted(found, key=lambda each: each.task.workload != self.task.workload)


def is_transient(trial: TrialEntry) -> bool:
    """A line without the field is judged by its error."""
    return Failure.of(trial.error or "").transient if trial.transient is None else trial.transient


def record_of(entry: ScheduleEntry | StockEntry) -> Record:
    if isinstance(entry, StockEntry):
        trace, runs_s, *_ = entry.record
        return Record(entry.id, without_carrier(trace), recorded_latency_s(runs_s) or math.inf)
    latency_s, quickest_s = entry.latency_s or math.inf, min(entry.samples_s, default=math.inf)
    return Record(entry.id, entry.trace, latency_s, *_costs(entry), entry.margin, quickest_s)


def _costs(entry: ScheduleEntry) -> tuple[int | None, int | None]:
    return entry.workspace_bytes, entry.traffic_bytes


def _sizes(task: TaskEntry) -> list[tuple[str, int]]:
    sizes = []
    for argument in task.arguments:
        match argument:
            case [_, str(dtype), list(shape)] if all(isinstance(size, int) for size in shape):
                sizes.append((dtype, math.prod(shape)))
    return sorted(sizes)
