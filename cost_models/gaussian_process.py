"""What one task's timings say about its other schedules, and how much doubt they leave."""

import numpy as np

from harl.core.sketch import Floats
from harl.cost_models.settings import PROCESS


class GaussianProcess:
    """Of an estimate's errors, with a Laplace kernel on the features.

    Latencies are logarithms. It works on their distance from the fastest, compressed, since it
    matters little how slow a slow schedule is.
    """

    def __init__(self, features: Floats, estimates: Floats, measured: Floats) -> None:
        self._features, self._best = features, measured.min()
        errors = self._compressed(measured) - self._compressed(estimates)
        distances = _distances(features, features)
        self._length = PROCESS.length * max(distances.mean(), PROCESS.least_distance)
        covariance = np.exp(-distances / self._length) + PROCESS.noise * np.eye(len(errors))
        self._whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        self._mean = errors.mean()
        self._whitened = self._whitening @ (errors - self._mean)
        squares = self._whitened @ self._whitened + PROCESS.deviation**2
        self._deviation = np.sqrt(squares / len(errors))

    def corrected(self, features: Floats, estimates: Floats, optimism: float) -> Floats:
        """The posterior mean, less so many of its standard deviations."""
        alike = self._whitening @ np.exp(-_distances(self._features, features) / self._length)
        doubt = self._deviation * np.sqrt(np.maximum(1 - (alike**2).sum(axis=0), 0))
        gap = self._compressed(estimates) + self._mean + self._whitened @ alike - optimism * doubt
        gap = np.where(gap > 0, PROCESS.knee * np.expm1(gap / PROCESS.knee), gap)
        found: Floats = self._best + gap
        return found

    def _compressed(self, latencies: Floats) -> Floats:
        gap = latencies - self._best
        found: Floats = np.where(gap > 0, PROCESS.knee * np.log1p(abs(gap) / PROCESS.knee), gap)
        return found


def _distances(a: Floats, b: Floats) -> Floats:
    from scipy.spatial.distance import cdist  # It is slow to load, and a run may have no trial.

    found: Floats = cdist(a, b, "cityblock")
    return found
