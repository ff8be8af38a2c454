"""The engine's search, among sketches that are MetaSchedule's traces."""

from collections.abc import Iterable

import numpy as np

from harl.core.trial import TraceJson
from harl.search_policies.engine.search import Point, Proposal, Search
from harl.search_policies.meta_schedule.sketch import TraceSketch, split_parallel
from harl.search_policies.meta_schedule.spaces import AnySketch
from harl.search_policies.sketches.plans.schedules import Scheduled
from harl.search_policies.sketches.plans.stored import plan_of
from harl.tir.traces import is_well_formed


class TraceSearch(Search[Scheduled]):
    sketches: list[AnySketch]  # type: ignore[assignment]

    def propose_stock(self) -> list[Proposal[Scheduled]]:
        """The most promising schedule that stock TVM can replay, if others can't be."""
        stock = np.array([isinstance(sketch, TraceSketch) for sketch in self.sketches], bool)
        return [] if stock.all() else self.propose(1, among=stock)

    def transferred(self, name: str, trace: TraceJson) -> Proposal[Scheduled] | None:
        """A schedule of this or a similar task, by the same decisions in a sketch of that name.

        A plan says its own sketch.
        """
        if not is_well_formed(trace):
            return None
        parts, names = split_parallel(trace), [each.description.name for each in self.sketches]
        alike = [
            n
            for n, own in enumerate(names)
            if own.partition(":")[2] == name.partition(":")[2] or plan_of(trace)
        ]
        for index in sorted(alike, key=lambda n: names[n] != name):
            if (decisions := self.sketches[index].decisions_like(trace, parts[1])) is not None:
                return self.propose_this(Point(index, decisions))
        return None

    def recall(self, records: Iterable[tuple[TraceJson, float | None]]) -> None:
        """Learn from stored traces and their latencies. Those of other sketches teach nothing."""
        results = []
        for trace, latency_s in (each for each in records if is_well_formed(each[0])):
            parts = split_parallel(trace)
            for index, sketch in enumerate(self.sketches):
                if (decisions := sketch.recover(trace, parts)) is not None:
                    results.append((Point(index, decisions), latency_s))
                    break
        self.observe(results)
