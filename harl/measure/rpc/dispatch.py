"""Which of the free boards gets the work: a bandit over their speed, noise and failures."""

import statistics
from collections.abc import Sequence

import numpy as np

from harl.measure.settings import BOARDS
from harl.search_policies.engine.bandit import Bandit


class Dispatch:
    def __init__(self) -> None:
        self._bandit = Bandit([])
        self._arms: dict[str, int] = {}
        self._paces: dict[str, float] = {}

    def choose(self, free: Sequence[str], *, explore: bool) -> str:
        """`free` is in the order of their waiting. A re-timing should not `explore`."""
        arms = [self._arm(board) for board in free]
        available = np.isin(np.arange(len(self._arms)), arms)
        arm = self._bandit.choose(1, available)[0] if explore else self._bandit.best(available)
        return free[arms.index(arm)]

    def measured(self, board: str, pace: float, samples_s: Sequence[float]) -> None:
        """`pace` is the board's time for the best kernel, on any scale that all boards share."""
        self._paces[board] = pace
        noise = statistics.pstdev(samples_s) / statistics.mean(samples_s)
        speed = min(self._paces.values()) / pace
        self._bandit.reward(self._arm(board), speed / (1 + BOARDS.noise_cost * noise))

    def failed(self, board: str) -> None:
        self._bandit.reward(self._arm(board), 0.0)

    def _arm(self, board: str) -> int:
        if board not in self._arms:
            self._arms[board] = self._bandit.add_arm(1.0)
        return self._arms[board]
