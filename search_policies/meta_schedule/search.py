"""One tuning task of MetaSchedule, under the engine."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence

from tvm import s_tir

from harl.core.hardware import Hardware
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.search import Point, Proposal, Search
from harl.search_policies.meta_schedule.sketch import TraceSketch, split_parallel
from harl.tir.traces import TraceJson


class Task:
    """Sketches, and the search among them."""

    def __init__(
        self,
        sketches: Sequence[TraceSketch],
        hardware: Hardware,
        learners: Learners,
        admits: Callable[[s_tir.Schedule], bool] = lambda _: True,
    ) -> None:
        self.sketches = sketches
        self.search = Search(sketches, hardware, learners, admits)

    def transferred(self, name: str, trace: TraceJson) -> Proposal[s_tir.Schedule] | None:
        """A schedule of a like task, by the same decisions in the sketch of the same name."""
        for index, sketch in enumerate(self.sketches):
            if sketch.description.name.partition(":")[2] == name.partition(":")[2]:
                with contextlib.suppress(TypeError, ValueError, LookupError):
                    decisions = sketch.decisions_like(trace, split_parallel(trace)[1])
                    return self.search.propose_this(Point(index, decisions))
        return None

    def recall(self, records: Iterable[tuple[TraceJson, float | None]]) -> None:
        """Learn from stored traces and their latencies. Those of other sketches teach nothing."""
        results = []
        for trace, latency_s in records:
            with contextlib.suppress(TypeError, ValueError, LookupError):
                parts = split_parallel(trace)
                for index, sketch in enumerate(self.sketches):
                    if (decisions := sketch.recover(trace, parts)) is not None:
                        results.append((Point(index, decisions), latency_s))
                        break
        self.search.observe(results)
