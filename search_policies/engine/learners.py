"""What all the tasks of a run share: one cost model, one agent and one source of chance."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from harl.cost_models import features
from harl.cost_models.model import CostModel
from harl.search_policies.engine.agent import Agent


class Learners:
    def __init__(self, seed: int | None) -> None:
        self.rng = np.random.default_rng(seed)
        self._pools = ThreadpoolController()
        self.model = CostModel(self.rng)
        with self.alone():
            self.agent = Agent(features.WIDTH, self.rng)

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
