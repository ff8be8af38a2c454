"""The top of the hierarchy: the bandit that picks the subgraph of the next round."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from harl.search_policies.engine.bandit import Bandit
from harl.search_policies.engine.settings import BANDIT


class SubgraphBandit:
    """A pull is a round. Its reward is the share of the subgraph's latency that may yet go.

    That is judged by the round's gain, and by the distance from the throughput of subgraphs of the
    same `kind`. What is at stake in an arm is its weight times its distance from its roofline.
    """

    def __init__(self, flops: Sequence[float], kinds: Sequence[Hashable]) -> None:
        self._flops, self._kinds = np.maximum(np.array(flops, float), 1), list(kinds)
        self._bandit = Bandit([1.0] * len(flops))
        self._rounds = np.zeros(len(flops), np.int64)
        self._best_s = np.full(len(flops), math.inf)

    def choose(
        self,
        weights: Sequence[float],
        available: Sequence[bool],
        estimates_s: Sequence[float] | None = None,
        rooflines_s: Sequence[float] | float = 0.0,
    ) -> int | None:
        """None if none is `available`. Each has a round first, by its estimate or else its size."""
        if not (usable := np.array(available, bool)).any():
            return None
        if (fresh := usable & (self._rounds == 0)).any():
            sizes = self._flops if estimates_s is None else np.nan_to_num(estimates_s, posinf=0)
            # A weight of 0 is a way that seems the slower, on the estimates alone.
            return int(np.argmax(np.where(fresh, np.maximum(weights, 0.5) * sizes, -1)))
        measured = np.isfinite(self._best_s)
        if (barren := usable & ~measured & (self._rounds < BANDIT.barren_rounds)).any():
            return int(np.argmax(barren))
        room_s = np.maximum(self._best_s - np.array(rooflines_s), 0)
        stakes = np.where(usable & measured, room_s, 0) * np.array(weights)
        if not stakes.any():
            return int(np.argmin(np.where(usable, self._rounds, math.inf)))
        # The root, so that rounds are shared about as the latency is: a bonus falls with theirs.
        return self._bandit.choose(1, stakes > 0, np.sqrt(stakes / stakes.max()))[0]

    def observe(self, subgraph: int, best_s: float) -> None:
        """After each of its rounds, also those of earlier runs. Infinity: it has no kernel."""
        before_s, self._best_s[subgraph] = self._best_s[subgraph], best_s
        self._rounds[subgraph] += 1
        if not math.isfinite(best_s):
            self._bandit.reward(subgraph, 0.0)
            return
        gain = max(1 - best_s / before_s, 0) if math.isfinite(before_s) else 0.0
        speeds = self._flops / self._best_s
        alike = [kind == self._kinds[subgraph] for kind in self._kinds]
        # A distance that outlasts many rounds is in the subgraph's nature.
        distance = (1 - speeds[subgraph] / speeds[alike].max()) / self._rounds[subgraph]
        self._bandit.reward(subgraph, min(gain / BANDIT.large_gain + distance, 1.0))
