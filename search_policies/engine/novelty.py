"""Keeps a batch diverse. A tree model scores near-twins alike, and timing them teaches little."""

from collections import deque

import numpy as np

from harl.core.sketch import Floats
from harl.cost_models.features import REGISTER_TILE
from harl.search_policies.engine.settings import NOVELTY


class Novelty:
    def __init__(self) -> None:
        self._recent: deque[Floats] = deque(maxlen=NOVELTY.memory)

    def note(self, features: Floats) -> None:
        self._recent.append(features)

    def cost(self, features: Floats, pick: int) -> Floats:
        """For each schedule, the cost of resembling recent ones, as a whole or in register tile."""
        if not self._recent:
            return np.zeros(len(features))
        recent = np.array(self._recent)
        whole = _distances(features, recent)
        tile = _distances(features[:, REGISTER_TILE], recent[:, REGISTER_TILE])
        crowding = np.log1p(2 * np.exp(-whole / NOVELTY.radius).sum(axis=1))
        crowding += np.log1p(np.exp(-tile / NOVELTY.tile_radius).sum(axis=1))
        twin = (whole < 0.01).any(axis=1)
        costs: Floats = (
            NOVELTY.cost * NOVELTY.boldness[pick % len(NOVELTY.boldness)] * crowding
            + NOVELTY.twin_cost * twin
        )
        return costs


def _distances(a: Floats, b: Floats) -> Floats:
    a, b = a.astype(np.float64), b.astype(np.float64)
    distances: Floats = np.sqrt(np.maximum((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T, 0))
    return distances
