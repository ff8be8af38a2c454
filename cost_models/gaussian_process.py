"""What one task's timings say about its other schedules, and how much doubt they leave."""

import numpy as np

from harl.core.sketch import Floats
from harl.cost_models.features import Described
from harl.cost_models.settings import PROCESS


class GaussianProcess:
    """Of an estimate's errors, with a Laplace kernel on the features and the profile.

    Latencies are logarithms. It works on their distance from the fastest, compressed, since it
    matters little how slow a slow schedule is.
    """

    def __init__(self, timed: Described, estimates: Floats, measured: Floats) -> None:
        self._places, self._best = _places(timed), measured.min()
        errors = self._compressed(measured) - self._compressed(estimates)
        distances = _distances(self._places, self._places)
        self._length = PROCESS.length * max(distances.mean(), PROCESS.least_distance)
        covariance = np.exp(-distances / self._length) + PROCESS.noise * np.eye(len(errors))
        self._whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        self._mean = errors.mean()
        self._whitened = self._whitening @ (errors - self._mean)
        squares = self._whitened @ self._whitened + PROCESS.deviation**2
        self._deviation = np.sqrt(squares / len(errors))

    def corrected(self, schedules: Described, estimates: Floats, optimism: float) -> Floats:
        """The posterior mean, less so many of its standard deviations."""
        gap, doubt = self._posterior(schedules, estimates)
        gap = gap - optimism * doubt
        gap = np.where(gap > 0, PROCESS.knee * np.expm1(gap / PROCESS.knee), gap)
        found: Floats = self._best + gap
        return found

    def expected_gain(self, schedules: Described, estimates: Floats, count: int) -> float:
        """The share of the best latency that goes, if the `count` most promising are timed."""
        gap, doubt = self._posterior(schedules, estimates)
        timed = np.argsort(gap - 2 * doubt)[:count]
        draws = np.random.default_rng(0).normal(gap[timed], doubt[timed], (256, len(timed)))
        return float(-np.expm1(draws.min(axis=1, initial=0)).mean())

    def _posterior(self, schedules: Described, estimates: Floats) -> tuple[Floats, Floats]:
        """The mean and the deviation of each one's compressed distance from the fastest."""
        distances = _distances(self._places, _places(schedules))
        alike = self._whitening @ np.exp(-distances / self._length)
        doubt = self._deviation * np.sqrt(np.maximum(1 - (alike**2).sum(axis=0), 0))
        return self._compressed(estimates) + self._mean + self._whitened @ alike, doubt

    def _compressed(self, latencies: Floats) -> Floats:
        gap = latencies - self._best
        found: Floats = np.where(gap > 0, PROCESS.knee * np.log1p(abs(gap) / PROCESS.knee), gap)
        return found


def _places(schedules: Described) -> Floats:
    profile = PROCESS.profile_weight * schedules.profile
    return np.hstack([schedules.features, *profile.transpose(1, 0, 2)])


def _distances(a: Floats, b: Floats) -> Floats:
    from scipy.spatial.distance import cdist  # It is slow to load, and a run may have no trial.

    used = a.any(axis=0) | b.any(axis=0)  # Most columns belong to other kinds of schedule.
    found: Floats = cdist(np.compress(used, a, axis=1), np.compress(used, b, axis=1), "cityblock")
    return found
