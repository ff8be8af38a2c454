"""The cost model: what a run's timings say that the prior gets wrong.

XGBoost learns from all of a run's tasks, and is saved. A Gaussian process for each task learns what
is left from its first timing on, and knows how much doubt remains.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from harl.core.sketch import Floats
from harl.cost_models.features import WIDTH, Described
from harl.cost_models.gaussian_process import GaussianProcess
from harl.cost_models.settings import MODEL, PROCESS

if TYPE_CHECKING:
    import xgboost

_BOOSTER = {
    "eta": 0.08,
    "max_depth": 4,
    "min_child_weight": 0.5,
    "lambda": 1.0,
    "subsample": 0.8,
    "colsample_bynode": 0.4,
    "max_bin": 32,
    "base_score": 0.0,
    "nthread": 1,
    "verbosity": 0,
}


@dataclass
class _Task:
    rows: list[Described] = field(default_factory=list)
    log_latencies: list[Floats] = field(default_factory=list)
    offsets: Floats = field(default_factory=lambda: np.zeros(2))
    """Each prior's error on this task's fast schedules. No tree learns it, as other tasks' differ.

    One of the two may be wrong by orders of magnitude, which must not spoil the other's estimates.
    """
    process: GaussianProcess | None = None

    def levelled(self, schedules: Described) -> Floats:
        found: Floats = schedules.prior + self.offsets[schedules.priors_kind]
        return found


class CostModel:
    """Predicts the logarithm of latency. One model serves any number of tasks."""

    def __init__(self, rng: np.random.Generator, trees: bytes = b"") -> None:
        """`trees` are another run's. They correct the prior, and new ones learn what is left."""
        self._rng = rng
        self._tasks: dict[Hashable, _Task] = {}
        self._inherited = _booster_of(trees) if trees else None
        self._booster = self._inherited
        self._stale = False

    def add(self, task: Hashable, schedules: Described, latencies_s: Floats) -> None:
        """Note measured latencies. Infinity stands for a failed trial."""
        history = self._tasks.setdefault(task, _Task())
        history.rows.append(schedules)
        history.log_latencies.append(np.log(latencies_s))
        self._stale = True

    def predict(self, task: Hashable, schedules: Described, optimism: float = 0.0) -> Floats:
        """Less so many standard deviations, once the task has a timing."""
        if self._stale:
            self._fit()
        own = self._tasks.get(task, _Task())
        if own.process is None and own.rows and (found := _timings(own, PROCESS.max_rows)):
            timed, measured = found
            estimates = self._estimates(own, timed, PROCESS.trees_share)
            own.process = GaussianProcess(timed, estimates, measured)
        if own.process is None:
            return self._estimates(own, schedules, 1.0)
        estimates = self._estimates(own, schedules, PROCESS.trees_share)
        return own.process.corrected(schedules, estimates, optimism)

    def expected_gain(self, task: Hashable, schedules: Described, count: int) -> float | None:
        """By timing `count` of these. None before the task has a timing."""
        self.predict(task, schedules[:1])
        own = self._tasks.get(task, _Task())
        if own.process is None:
            return None
        estimates = self._estimates(own, schedules, PROCESS.trees_share)
        return own.process.expected_gain(schedules, estimates, count)

    def trees(self) -> bytes:
        """In XGBoost's own format. A long line of warm runs keeps its first `MODEL.max_trees`."""
        if self._stale:
            self._fit()
        if self._booster is None:
            return b""
        count = min(self._booster.num_boosted_rounds(), MODEL.max_trees)
        return bytes(self._booster[:count].save_raw("ubj"))

    def _estimates(self, task: _Task, schedules: Described, trees_share: float) -> Floats:
        if self._booster is None:
            return task.levelled(schedules)
        learned: Floats = self._booster.inplace_predict(schedules.features, validate_features=False)
        return task.levelled(schedules) + trees_share * learned

    def _fit(self) -> None:
        self._stale = False
        for task in self._tasks.values():
            task.process = None
        share = max(MODEL.max_rows // len(self._tasks), 64)
        sets = [part for task in self._tasks.values() if (part := _training_set(task, share))]
        if sum(len(errors) for _, errors, _ in sets) < MODEL.min_rows:
            return
        import xgboost  # It is slow to load, and a short run may not need it.

        features, errors, weights = (np.concatenate(column) for column in zip(*sets, strict=True))
        data = xgboost.DMatrix(features, errors, weight=weights, nthread=1)
        # A new seed makes each round's model a new guess where the data leaves room for one.
        seed = int(self._rng.integers(2**31))
        self._booster = xgboost.train(
            {**_BOOSTER, "seed": seed}, data, MODEL.trees, xgb_model=self._inherited
        )


def _booster_of(trees: bytes) -> xgboost.Booster:
    import xgboost

    booster = xgboost.Booster({"nthread": 1}, model_file=bytearray(trees))
    if booster.num_features() != WIDTH:
        raise ValueError(f"its trees have {booster.num_features()} features, not {WIDTH}")
    return booster


def _timings(task: _Task, most: int) -> tuple[Described, Floats] | None:
    """Its fastest and its latest trials, with a failure as a slow one. None if all have failed."""
    rows, measured = Described.join(task.rows), np.concatenate(task.log_latencies)
    task.rows, task.log_latencies = [rows], [measured]
    best = measured.min()
    if not np.isfinite(best):
        return None
    keep = np.union1d(np.argsort(measured)[: most // 2], np.arange(len(measured))[-most // 2 :])
    rows, measured = rows[keep], measured[keep]
    failed = np.maximum(best + np.log(MODEL.failure_slowdown), task.levelled(rows))
    return rows, np.where(np.isfinite(measured), measured, failed)


def _training_set(task: _Task, most: int) -> tuple[Floats, Floats, Floats] | None:
    """Features, the prior's errors, and weights that favour fast schedules. Sets the offsets."""
    if (found := _timings(task, most)) is None:
        return None
    rows, measured = found
    weights = np.maximum(np.exp(measured.min() - measured), 0.2)
    errors, kinds = measured - rows.prior, rows.priors_kind
    timed = np.unique(kinds)
    offsets = [np.average(errors, weights=(kinds == kind) * weights**2) for kind in timed]
    task.offsets[:] = np.clip(offsets[0], -MODEL.shared_error, MODEL.shared_error)
    task.offsets[timed] = offsets
    return rows.features, np.clip(measured - task.levelled(rows), -1.5, 1.5), weights
