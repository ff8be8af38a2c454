"""The agent's learning rate schedules itself, after Peng et al. (2018).

After each update a linear policy lowers, keeps or raises the rate, from the signs of training.
"""

from __future__ import annotations

import math

import numpy as np

from harl.core.sketch import Floats
from harl.search_policies.engine.agent import RATE, Update

FACTORS = (1 / 1.5, 1.0, 1.5)
LOWEST_RATE, HIGHEST_RATE = 5e-5, 2e-2
USUAL_KL = 0.02
SMOOTHING = 0.3
SIGNALS = 5


class RateController:
    """`weights` is indexed [factor, signal]."""

    def __init__(self, weights: Floats) -> None:
        self.weights = weights
        self._usual: Floats | None = None

    def next_rate(self, rate: float, update: Update) -> float:
        factor = FACTORS[self.choose(self._signals(rate, update))]
        return min(max(rate * factor, LOWEST_RATE), HIGHEST_RATE)

    def choose(self, signals: Floats) -> int:
        return int(np.argmax(self.weights @ signals))

    def _signals(self, rate: float, update: Update) -> Floats:
        """A constant, the KL divergence, the rate, and the trends of the loss and of the reward."""
        now = np.array([update.value_loss, update.reward])
        usual = now if self._usual is None else self._usual
        self._usual = usual + SMOOTHING * (now - usual)
        trends = (now - usual) / (abs(now) + abs(usual) + 1e-9)
        kl = math.log(max(update.kl, 1e-5) / USUAL_KL)
        return np.array([1.0, kl, math.log(rate / RATE), *trends])
