"""The sliding-window UCB bandit (Garivier and Moulines), which picks subgraphs and sketches."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from harl.core.sketch import Floats, Mask
from harl.search_policies.engine.settings import BANDIT


class Bandit:
    """Rewards lie in [0, 1]. Only the last `window` count, so the best arm may change.

    Each arm has one imagined pull that earned its entry in `expected`. A run may have fewer trials
    than a forced round over all arms would take.
    """

    def __init__(
        self,
        expected: Sequence[float],
        *,
        window: int = BANDIT.window,
        spreads: Floats | float = 1.0,
        trust: float = 0.0,
    ) -> None:
        """`spreads` scale each arm's bonus: they say how much its rewards may vary. `trust` is the
        share of an arm's mean that stays with what is `expected`, however often it is pulled."""
        self._trust = trust
        self._expected, self._exploration = np.array(expected, float), BANDIT.exploration * spreads
        self._pulls: deque[tuple[int, float]] = deque(maxlen=window)

    def choose(
        self, count: int, available: Mask | None = None, stakes: Floats | float = 1.0
    ) -> list[int]:
        """Arms for a batch. Each choice shrinks that arm's bonus, so a batch may mix arms.

        `stakes` are what a reward of 1 is worth for each arm.
        """
        pulls, means = self._window(available)
        chosen = []
        for _ in range(count):
            bounds = means + self._exploration * np.sqrt(np.log(pulls.sum()) / pulls)
            arm = int(np.argmax(bounds * np.where(np.isfinite(means), stakes, 1)))
            pulls[arm] += 1
            chosen.append(arm)
        return chosen

    def best(self, available: Mask) -> int:
        """The arm with the highest mean, for a pull that is not to explore."""
        return int(np.argmax(self._window(available)[1]))

    def add_arm(self, expected: float) -> int:
        self._expected = np.append(self._expected, expected)
        return len(self._expected) - 1

    def expect(self, arm: int, expected: float) -> None:
        self._expected[arm] = expected

    def reward(self, arm: int, reward: float) -> None:
        self._pulls.append((arm, reward))

    def _window(self, available: Mask | None) -> tuple[Floats, Floats]:
        """Each arm's pulls, and its mean reward."""
        pulls, totals = np.ones(len(self._expected)), self._expected.astype(float)
        for arm, reward in self._pulls:
            pulls[arm] += 1
            totals[arm] += reward
        means = self._trust * self._expected + (1 - self._trust) * totals / pulls
        return pulls, np.where(True if available is None else available, means, -np.inf)
