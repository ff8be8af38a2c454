"""The bandit that divides a batch among a task's sketches."""

from collections import Counter, deque
from collections.abc import Sequence

import numpy as np

from harl.core.sketch import Floats, Mask
from harl.search_policies.engine.bandit import Bandit
from harl.search_policies.engine.settings import BANDIT


class SketchBandit:
    """A trial earns a power of its share of the best speed so far, and a failure earns nothing.

    It keeps latencies, not rewards, so that a new best lowers what all earlier trials have earned.
    """

    def __init__(self) -> None:
        self._trials: deque[tuple[int, float]] = deque(maxlen=BANDIT.window)
        self._best_s = np.inf

    def observe(self, sketch: int, latency_s: float) -> None:
        """Infinity stands for a failure."""
        self._trials.append((sketch, latency_s))
        self._best_s = min(self._best_s, latency_s)

    def choose(
        self, count: int, available: Mask, scores: Floats, is_small: Sequence[bool]
    ) -> list[int]:
        """`scores` are those of each sketch's best untried schedule."""
        expected = np.exp(BANDIT.sharpness * np.minimum(scores - scores[available].max(), 0))
        right = {sketch for sketch, latency_s in self._trials if latency_s < np.inf}
        for sketch, failures in Counter(n for n, _ in self._trials if n not in right).items():
            expected[sketch] *= failures < BANDIT.failures  # Its estimate would keep it ahead.
        spreads = BANDIT.sketch_spread * np.where(is_small, BANDIT.listed_spread, 1)
        bandit = Bandit(expected.tolist(), spreads=spreads, trust=BANDIT.trust)
        for sketch, latency_s in self._trials:
            share = self._best_s / latency_s if latency_s < np.inf else 0.0
            bandit.reward(sketch, share**BANDIT.sharpness)
        return bandit.choose(count, available)
