"""The agent's learning rate schedules itself, after Peng et al. (2018).

After each update a linear policy lowers, keeps or raises the rate, from the signs of training.
"""

import math

import numpy as np

from harl.core.sketch import Floats
from harl.search_policies.engine.agent import Update
from harl.search_policies.engine.settings import AGENT

SIGNALS = 5


class RateController:
    """`weights` is indexed [factor, signal]."""

    def __init__(self, weights: Floats) -> None:
        self.weights = weights
        self._usual: Floats | None = None

    def next_rate(self, rate: float, update: Update) -> float:
        factor = AGENT.rate_factors[self.choose(self._signals(rate, update))]
        return min(max(rate * factor, AGENT.lowest_rate), AGENT.highest_rate)

    def choose(self, signals: Floats) -> int:
        return int(np.argmax(self.weights @ signals))

    def _signals(self, rate: float, update: Update) -> Floats:
        """A constant, the KL divergence, the rate, and the trends of the loss and of the reward."""
        now = np.array([update.value_loss, update.reward])
        usual = now if self._usual is None else self._usual
        self._usual = usual + AGENT.smoothing * (now - usual)
        trends = (now - usual) / (abs(now) + abs(usual) + 1e-9)
        kl = math.log(max(update.kl, 1e-5) / AGENT.usual_kl)
        return np.array([1.0, kl, math.log(rate / AGENT.rate), *trends])
