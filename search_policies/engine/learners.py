"""What all the tasks of a run share: one cost model, one agent and one source of chance."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from harl.core.search_options import DEFAULT_SEARCH, SearchOptions
from harl.core.sketch import Floats
from harl.cost_models import features
from harl.cost_models.xgboost import CostModel
from harl.search_policies.engine.agent import Agent, Rollout, Update
from harl.search_policies.engine.rate import RateController
from harl.search_policies.engine.space import Space

PRETRAINED = Path(__file__).with_name("pretrained.npz")
"""Made by `python -m training.agent.pretrain`."""


def pretrained() -> dict[str, Floats]:
    """The agent's weights, and under `rate` those of its rate's controller."""
    with np.load(PRETRAINED, allow_pickle=False) as stored:
        return dict(stored)


@dataclass(frozen=True)
class Saved:
    """What a run has learned."""

    agent: dict[str, Floats]
    trees: bytes


class Learners:
    def __init__(
        self, seed: int | None, warm: Saved | None = None, options: SearchOptions = DEFAULT_SEARCH
    ) -> None:
        self.rng, self.options = np.random.default_rng(seed), options
        self._pools = ThreadpoolController()
        self.model = CostModel(self.rng, warm.trees if warm else b"")
        weights = pretrained()
        self.controller = RateController(weights.pop("rate"))
        with self.alone():
            self.agent = Agent(features.WIDTH, self.rng, warm.agent if warm else weights)

    def saved(self) -> Saved:
        return Saved(self.agent.weights(), self.model.trees())

    def train_agent(self, space: Space, rollout: Rollout) -> Update:
        update = self.agent.learn(space, rollout)
        if self.options.learned_rate:
            self.agent.rate = self.controller.next_rate(self.agent.rate, update)
        return update

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Compute on one thread, whatever the caller has set.

        The arrays are small, idle pool threads would spin while kernels are timed, and sums would
        depend on the machine's core count.
        """
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with self._pools.limit(limits=1, user_api="blas"), torch.inference_mode(False):
                yield
        finally:
            torch.set_num_threads(threads)
