"""Features of schedules, from their decision vectors alone.

A feature means the same for every operator and sketch on one kind of device, so what is learned on
one carries over.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Head, Ints, Sketch
from harl.cost_models.cpu import features as cpu_features
from harl.cost_models.estimate import scaled_log
from harl.cost_models.gpu.features import GpuFeatures

OTHER_KNOBS = 4
REGISTER_TILE = slice(1, 3)
"""The features that tell one register tile from another: its row, and its count of rows."""
WIDTH = cpu_features.WIDTH + OTHER_KNOBS


@dataclass(frozen=True)
class Described:
    """A batch of schedules, as the cost model sees them."""

    features: Floats
    prior: Floats
    """The logarithm of the estimated latency in seconds."""
    code_size: Floats
    """Instructions after unrolling. Build time grows with it."""
    traffic: Floats
    """The estimated bytes that miss a CPU's second cache, or move in a GPU's global memory."""

    def __getitem__(self, rows: Ints | slice) -> Described:
        return Described(*(column[rows] for column in vars(self).values()))

    @staticmethod
    def join(parts: list[Described]) -> Described:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return Described(*map(np.concatenate, columns))


class Featuriser:
    """Describes the schedules of one sketch."""

    def __init__(self, sketch: Sketch, hardware: Hardware) -> None:
        self._blind = not sketch.stages
        self._others = [c.slot for c in sketch.choices if c.head is Head.OTHER][:OTHER_KNOBS]
        self._estimate = (
            cpu_features.CpuFeatures(sketch, hardware)
            if hardware.gpu is None
            else GpuFeatures(sketch, hardware.gpu)
        )

    def __call__(self, decisions: Ints) -> Described:
        count = len(decisions)
        features = np.zeros((WIDTH, count), np.float32)
        for row, slot in enumerate(self._others):
            features[-1 - row] = scaled_log(1.0 + abs(decisions[:, slot]))
        if self._blind:
            return Described(features.T, *np.zeros((3, count)))
        estimate = self._estimate(decisions)
        for row, column in enumerate(estimate.columns):
            features[row] = column
        code_size = np.broadcast_to(estimate.code_size, count)
        traffic = np.broadcast_to(estimate.traffic_bytes, count)
        return Described(features.T.copy(), np.log(estimate.latency_s), code_size, traffic)
