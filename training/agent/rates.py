"""Training the rate's controller, and the rules that it has to beat."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from harl.core.sketch import Floats
from harl.cost_models.features import WIDTH
from harl.search_policies.engine.adaptive_stopping import AdaptiveStopping
from harl.search_policies.engine.agent import Agent
from harl.search_policies.engine.rate import SIGNALS, RateController
from harl.search_policies.engine.settings import AGENT, SEARCH
from harl.search_policies.engine.walk import walk
from training.agent.landscapes import Landscape

FIXED = np.array([[0.0, 0, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]])
KL_RULE = np.array([[0, 1, 0, 0, 0], [math.log(2), 0, 0, 0, 0], [0, -1, 0, 0, 0]])
"""Lower the rate at twice the usual KL divergence, and raise it at half."""
ROUNDS = (6, 12, 24)
GROUP = 4
STEP = 0.3


class _Exploring(RateController):
    """Draws its choices, and sums the gradient of their log-probability."""

    def __init__(self, weights: Floats, rng: np.random.Generator) -> None:
        super().__init__(weights)
        self._rng, self.gradient = rng, np.zeros_like(weights)

    def choose(self, signals: Floats) -> int:
        chances = np.exp(self.weights @ signals)
        chances /= chances.sum()
        choice = int(self._rng.choice(len(AGENT.rate_factors), p=chances))
        self.gradient += np.outer(np.eye(len(AGENT.rate_factors))[choice] - chances, signals)
        return choice


def episode(
    landscape: Landscape,
    weights: Mapping[str, Floats],
    controller: RateController,
    *,
    rounds: int,
    seed: int,
    rate: float = AGENT.rate,
) -> float:
    """A run's mean score, as the agent adapts: that of the best tenth of what each walk visits."""
    agent = Agent(WIDTH, np.random.default_rng(seed), weights)
    agent.rate, rng, space, found = rate, np.random.default_rng(seed), landscape.space, []
    for _ in range(rounds):
        walked = walk(
            space, landscape.starts(SEARCH.tracks, rng), landscape.score, agent, AdaptiveStopping()
        )
        found.append(np.sort(walked.scores)[-len(walked.scores) // 10 :].mean())
        agent.rate = controller.next_rate(agent.rate, agent.learn(space, walked.rollout))
    return float(np.mean(found))


def train_controller(
    landscapes: Sequence[Landscape],
    weights: Mapping[str, Floats],
    groups: int,
    rng: np.random.Generator,
) -> Floats:
    """REINFORCE. The episodes of a group share their task, and are each other's baseline."""
    policy, total = (
        np.zeros((len(AGENT.rate_factors), SIGNALS)),
        np.zeros((len(AGENT.rate_factors), SIGNALS)),
    )
    for _ in range(groups):
        landscape = landscapes[int(rng.integers(len(landscapes)))].distorted(rng)
        rounds, seed = int(rng.choice(ROUNDS)), int(rng.integers(2**31))
        rate = AGENT.rate * math.exp(rng.uniform(-2, 2))
        explorers = [_Exploring(policy, rng) for _ in range(GROUP)]
        scores = np.array(
            [episode(landscape, weights, x, rounds=rounds, seed=seed, rate=rate) for x in explorers]
        )
        advantages = (scores - scores.mean()) / (scores.std() + 0.01)
        gradient = sum(a * x.gradient for a, x in zip(advantages, explorers, strict=True))
        policy = policy + STEP * gradient / GROUP / math.sqrt(rounds)
        total += policy
    return total / groups


def compare_controllers(
    landscapes: Sequence[Landscape],
    weights: Mapping[str, Floats],
    policies: Mapping[str, Floats],
    rng: np.random.Generator,
) -> dict[str, Floats]:
    """Each policy's score on each of the landscapes."""
    scores: dict[str, list[float]] = {name: [] for name in policies}
    for number, plain in enumerate(landscapes):
        landscape, rounds = plain.distorted(rng), ROUNDS[number % len(ROUNDS)]
        for name, policy in policies.items():
            controller = RateController(policy)
            scores[name].append(episode(landscape, weights, controller, rounds=rounds, seed=number))
    return {name: np.array(each) for name, each in scores.items()}
