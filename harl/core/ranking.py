"""Which of a task's schedules is the best. Measuring, resuming, results and reports all ask here.

Latencies are on one scale: each is the incumbent's, times a ratio that was timed in turn with it.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from harl.core.goal import Goal
from harl.core.settings import RANKING
from harl.core.trial import TraceJson


@dataclass(frozen=True)
class Record:
    id: str
    trace: TraceJson = field(compare=False)
    latency_s: float = math.inf
    workspace_bytes: int | None = None
    traffic_bytes: int | None = None
    margin: float = 1.0
    """The factor by which noise may have flattered its latency."""
    quickest_s: float = math.inf
    """Its quickest single sample, as a plain time."""


class Ranking:
    def __init__(self, goal: Goal) -> None:
        self.goal = goal
        self.incumbent: Record | None = None
        self._final_s: float | None = None
        self._records: dict[str, Record] = {}
        self._unbeaten: dict[str, Record] = {}
        """Those that no final re-measurement has put behind its winner."""
        self._offered: dict[str, Record] = {}

    @property
    def latency_s(self) -> float:
        """The incumbent's: a plain time once it has been re-measured."""
        return self._final_s or (self.incumbent.latency_s if self.incumbent else math.inf)

    @property
    def settled(self) -> bool:
        """Whether the incumbent has won a final re-measurement since every other record came."""
        return self._final_s is not None and len(self._unbeaten) == 1 and not self._offered

    def cost(self, record: Record) -> float:
        """Of two results, the one with the lower cost is the better. Infinity: it can't win."""
        return self.goal.cost(record.latency_s, record.workspace_bytes, record.traffic_bytes)

    def ranked(self, records: Iterable[Record]) -> list[Record]:
        return sorted((each for each in records if self.cost(each) < math.inf), key=self.cost)

    def best(self, is_wanted: Callable[[Record], bool]) -> Record | None:
        """The incumbent, if it is wanted; or else the best that is."""
        records = filter(None, [self.incumbent, *self.ranked(self._records.values())])
        return next(filter(is_wanted, records), None)

    def add(self, record: Record) -> None:
        """Only a clear win counts: if lucky ties did, the scale would shrink without end."""
        self._records[record.id] = self._unbeaten[record.id] = record
        at_worst = replace(record, latency_s=record.latency_s * record.margin)
        if self.cost(at_worst) < (self.cost(self.incumbent) if self.incumbent else math.inf):
            self.incumbent, self._final_s = record, None

    def offer(self, record: Record) -> None:
        """One that was measured in another way. It can only win in a final re-measurement."""
        self._offered[record.id] = record

    def reject(self, record_id: str) -> None:
        for records in (self._records, self._unbeaten, self._offered):
            records.pop(record_id, None)
        if self.incumbent and self.incumbent.id == record_id:
            self._unbeaten, self._final_s = dict(self._records), None
            self.incumbent = next(iter(self.ranked(self._records.values())), None)

    def confirm(self, winner: Record, final_s: float) -> None:
        """It has beaten the incumbent, so a later trial must beat the latencies of both."""
        latency_s = self._records.get(winner.id, Record("", [])).latency_s
        if self.incumbent and (self.goal.by_latency or latency_s == math.inf):
            latency_s = min(latency_s, self.incumbent.latency_s)
        winner = replace(winner, latency_s=latency_s if latency_s < math.inf else final_s)
        self.incumbent = self._records[winner.id] = winner
        self._final_s, self._unbeaten, self._offered = final_s, {winner.id: winner}, {}

    def finalists(self) -> list[Record]:
        """The incumbent, and those that may really be better."""
        best = self.ranked(self._unbeaten.values())
        found = [r for r in best if self.cost(r) < RANKING.close * self.cost(best[0])]
        found = [*filter(None, [self.incumbent]), *found[: RANKING.finalists]]
        if self.goal.by_latency:
            quick = sorted(best, key=lambda each: each.quickest_s)[: RANKING.quickest]
            found += [r for r in quick if r.quickest_s < RANKING.close * quick[0].quickest_s]
        claimed = sorted(self._offered.values(), key=lambda each: each.latency_s)
        found += [replace(each, latency_s=math.inf) for each in claimed[: RANKING.finalists]]
        return list({each.id: each for each in found}.values())
