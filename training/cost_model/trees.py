"""Training the trees that correct what the learned costs leave."""

from collections.abc import Sequence

import numpy as np
import torch
import xgboost

from harl.core.sketch import Floats
from training.cost_model.dataset import Task
from training.cost_model.ranking import TEMPERATURE, gaps, padded, pair_weights

ROUNDS = 120
BOOSTER = {
    "eta": 0.04,
    "max_depth": 6,
    "min_child_weight": 300,
    "lambda": 300,
    "subsample": 0.8,
    "colsample_bynode": 0.3,
}


def fit(tasks: Sequence[Task], priors: Sequence[Floats], level: float = 0.0) -> xgboost.Booster:
    """By the gradient of `ranking.pairwise_loss`. Each prior must be of a network that has not
    seen its task. The loss ignores the `level`, which is added to each correction."""
    weights, start = padded([each.weights for each in tasks]), padded(priors)
    pairs, is_kernel = pair_weights(weights) * weights.sum(1)[:, None, None], weights > 0
    wanted = gaps(padded([each.measured for each in tasks])).sigmoid()

    def objective(corrections: Floats, _: xgboost.DMatrix) -> tuple[Floats, Floats]:
        added = torch.zeros_like(start).masked_scatter(is_kernel, torch.from_numpy(corrections))
        chances = gaps(start + added).sigmoid()
        slope = (pairs * (chances - wanted)).sum(2) / TEMPERATURE
        curvature = (pairs * (chances * (1 - chances)).clamp(min=0.05)).sum(2) / TEMPERATURE**2
        return slope[is_kernel].numpy(), curvature[is_kernel].numpy()

    data = xgboost.DMatrix(np.concatenate([each.features for each in tasks]))
    return xgboost.train({**BOOSTER, "base_score": level}, data, ROUNDS, obj=objective)
