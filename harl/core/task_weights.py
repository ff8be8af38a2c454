"""How a network's latency follows from its subgraphs'."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

CONTENDER = 1.25
"""A way that is less than this much slower than the fastest may yet overtake it."""


@dataclass(frozen=True)
class Mix:
    """Subgraphs are numbered. Each method takes a latency for each."""

    size: int
    calls: Mapping[int, int]
    """How often each is called, outside of the choices."""
    choices: Sequence[Sequence[Sequence[int]]] = ()
    """For each place that can be computed in several ways, the subgraphs of each way."""

    def among(self, kept: Sequence[int]) -> Mix:
        """Only these subgraphs, numbered anew."""
        numbers = {old: new for new, old in enumerate(kept)}
        calls = {numbers[old]: count for old, count in self.calls.items() if old in numbers}
        choices = [[[numbers[s] for s in way if s in numbers] for way in c] for c in self.choices]
        return Mix(len(kept), calls, choices)

    def picks(self, latencies_s: Sequence[float]) -> list[int]:
        return [costs.index(min(costs)) for costs in self._costs(latencies_s)]

    def counts(self, latencies_s: Sequence[float]) -> list[int]:
        """The calls of each, with the fastest way at each choice."""
        counts = [self.calls.get(subgraph, 0) for subgraph in range(self.size)]
        for ways, pick in zip(self.choices, self.picks(latencies_s), strict=True):
            for subgraph in ways[pick]:
                counts[subgraph] += 1
        return counts

    def weights(self, latencies_s: Sequence[float]) -> list[float]:
        """What a gain in each is worth: its count, and a half for each way that is close behind."""
        weights = [float(count) for count in self.counts(latencies_s)]
        for ways, costs in zip(self.choices, self._costs(latencies_s), strict=True):
            for way, cost in zip(ways, costs, strict=True):
                for subgraph in way if min(costs) < cost < CONTENDER * min(costs) else ():
                    weights[subgraph] += 0.5
        return weights

    def total_s(self, latencies_s: Sequence[float]) -> float:
        pairs = zip(self.counts(latencies_s), latencies_s, strict=True)
        return sum(count * latency_s for count, latency_s in pairs if count)

    def _costs(self, latencies_s: Sequence[float]) -> list[list[float]]:
        return [[sum(latencies_s[each] for each in way) for way in ways] for ways in self.choices]
