"""The top of the hierarchy: the bandit that picks the subgraph of the next round."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from harl.search_policies.engine.bandit import Bandit
from harl.search_policies.engine.settings import BANDIT


class SubgraphBandit:
    """A pull is a round. It goes where the network's latency is expected to fall most.

    Its reward is the share of the subgraph's latency that went, plus some of its distance from the
    throughput of subgraphs of the same `kind`. What the cost model expects counts as much.
    """

    def __init__(self, flops: Sequence[float], kinds: Sequence[Hashable]) -> None:
        self._flops, self._kinds = np.maximum(np.array(flops, float), 1), list(kinds)
        expected = [BANDIT.first_gain / BANDIT.large_gain] * len(flops)
        self._bandit = Bandit(expected, spreads=BANDIT.subgraph_spread, trust=BANDIT.trust)
        self._rounds = np.zeros(len(flops), np.int64)
        self._best_s = np.full(len(flops), math.inf)

    def choose(
        self,
        weights: Sequence[float],
        available: Sequence[bool],
        estimates_s: Sequence[float] | float = math.inf,
        rooflines_s: Sequence[float] | float = 0.0,
    ) -> int | None:
        """None if none is `available`. Those with no timing and no estimate go first."""
        if not (usable := np.array(available, bool)).any():
            return None
        latencies_s = np.where(self._rounds > 0, self._best_s, estimates_s)
        # A weight of 0 is an algorithm that seems the slower. An estimate alone can't say so.
        counts = np.maximum(weights, 0.5 * (self._rounds == 0))
        known = np.isfinite(latencies_s)
        if (fresh := usable & ~known & (self._rounds == 0)).any():
            return int(np.argmax(np.where(fresh, counts * self._flops, -1)))
        if (barren := usable & ~known & (self._rounds < BANDIT.barren_rounds)).any():
            return int(np.argmax(barren))
        room_s = np.clip((latencies_s - rooflines_s) / BANDIT.wide_room, 0, latencies_s)
        stakes = np.where(usable & known, room_s, 0) * counts
        if not stakes.any():
            return int(np.argmin(np.where(usable, self._rounds, math.inf)))
        return self._bandit.choose(1, stakes > 0, stakes)[0]

    def observe(self, subgraph: int, best_s: float, expected_gain: float | None = None) -> None:
        """After each of its rounds, also those of earlier runs. Infinity: it has no kernel.

        `expected_gain` is the share of `best_s` that a cost model expects the next round to save.
        """
        before_s, self._best_s[subgraph] = self._best_s[subgraph], best_s
        self._rounds[subgraph] += 1
        if expected_gain is None:
            expected_gain = BANDIT.first_gain / (1 + self._rounds[subgraph])
        self._bandit.expect(subgraph, min(expected_gain / BANDIT.large_gain, 1.0))
        if not math.isfinite(best_s):
            self._bandit.reward(subgraph, 0.0)
            return
        gain = max(1 - best_s / before_s, 0) if math.isfinite(before_s) else BANDIT.first_gain
        speeds = self._flops / self._best_s
        alike = [kind == self._kinds[subgraph] for kind in self._kinds]
        # A distance that outlasts many rounds is in the subgraph's nature.
        distance = (1 - speeds[subgraph] / speeds[alike].max()) / self._rounds[subgraph]
        gain += BANDIT.distance_share * distance
        self._bandit.reward(subgraph, min(gain / BANDIT.large_gain, 1.0))
