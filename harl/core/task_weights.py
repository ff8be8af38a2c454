"""How a network's latency follows from its tasks'."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harl.core.settings import RANKING


@dataclass(frozen=True)
class TaskWeights:
    """Tasks are numbered. `latencies_s` has an entry for each."""

    size: int
    calls: Mapping[int, float]
    """How often each is called, outside of the choices. A variant has its share of the calls."""
    choices: Sequence[Sequence[Sequence[int]]] = ()
    """For the steps that can be computed in several ways, the tasks of each way."""
    favourites: Sequence[int | None] = ()
    """For each choice, the way to take until that has been timed. By default it is the first.
    With None, it is the one whose tasks' estimates add up to the least."""
    handovers_s: Sequence[Sequence[float]] = ()
    """For each way of a choice, what its tasks lose together, and not when each is timed."""

    @property
    def undecided(self) -> set[int]:
        """The tasks of the choices that have no favourite."""
        pairs = zip(self.choices, self.favourites, strict=False)
        return {task for ways, n in pairs if n is None for way in ways for task in way}

    def among(self, kept: Sequence[int]) -> TaskWeights:
        """Only these tasks, numbered anew."""
        numbers = {old: new for new, old in enumerate(kept)}
        calls = {numbers[old]: count for old, count in self.calls.items() if old in numbers}
        choices = [[[numbers[s] for s in way if s in numbers] for way in c] for c in self.choices]
        return TaskWeights(len(kept), calls, choices, self.favourites, self.handovers_s)

    def picks(self, latencies_s: Sequence[float]) -> list[int]:
        """At each choice, the way that seems the fastest. The favourite stays until it is timed."""
        pairs = zip(
            self._costs(latencies_s), self.favourites or [0] * len(self.choices), strict=True
        )
        return [
            costs.index(min(costs)) if n is None or costs[n] < math.inf else n for costs, n in pairs
        ]

    def with_handovers(self, choice: int, latencies_s: Sequence[float]) -> list[float]:
        """The latency of each of its ways, from the sum of that way's tasks'."""
        extras_s = (self.handovers_s and self.handovers_s[choice]) or [0] * len(latencies_s)
        return [a + b for a, b in zip(latencies_s, extras_s, strict=True)]

    def counts(self, picks: Sequence[int]) -> list[float]:
        counts = [self.calls.get(task, 0) for task in range(self.size)]
        for ways, pick in zip(self.choices, picks, strict=True):
            for task in ways[pick]:
                counts[task] += 1
        return counts

    def weights(self, latencies_s: Sequence[float]) -> list[float]:
        """What a gain in each is worth: its count, and a half for each way that is close behind."""
        weights = [float(count) for count in self.counts(self.picks(latencies_s))]
        for ways, costs in zip(self.choices, self._costs(latencies_s), strict=True):
            for way, cost in zip(ways, costs, strict=True):
                for task in way if min(costs) < cost < RANKING.close_way * min(costs) else ():
                    weights[task] += 0.5
        return weights

    def total_s(self, latencies_s: Sequence[float]) -> float:
        pairs = zip(self.counts(self.picks(latencies_s)), latencies_s, strict=True)
        return sum(count * latency_s for count, latency_s in pairs if count)

    def _costs(self, latencies_s: Sequence[float]) -> list[list[float]]:
        sums = ([sum(latencies_s[each] for each in way) for way in ways] for ways in self.choices)
        return [self.with_handovers(number, each) for number, each in enumerate(sums)]
