"""The loss on the order of a program's kernels, and the measures of that order."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor

from harl.core.sketch import Floats
from training.cost_model.dataset import Task

TEMPERATURE = 0.08
"""Of two kernels whose logarithms differ by this, one is taken to be the faster 73% of the time."""
NEAR = 1.25
"""A kernel is near the best if it takes no more than so many times as long."""
MEASURES = "Rank correlation", "Near the best", "Regret of the top 1", "Of the top 8"


def padded(rows: Sequence[Floats]) -> Tensor:
    """[task, kernel], with zeros after a task's last kernel."""
    tensors = [torch.from_numpy(each.astype(np.float32)) for each in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)


def pair_weights(weights: Tensor) -> Tensor:
    """[task, kernel, kernel]. A pair counts as much as its faster kernel, and each task alike."""
    a, b = weights[:, :, None], weights[:, None]
    pairs = torch.maximum(a, b) * (a * b > 0)
    return pairs / pairs.sum((1, 2), keepdim=True)


def gaps(latencies: Tensor) -> Tensor:
    """[task, kernel, kernel]: the logit that the first is the slower."""
    return (latencies[:, :, None] - latencies[:, None]) / TEMPERATURE


def pairwise_loss(predicted: Tensor, measured: Tensor, weights: Tensor) -> Tensor:
    """RankNet's, with soft labels, so that a predicted gap keeps the size of a measured one."""
    losses = torch.nn.functional.binary_cross_entropy_with_logits(
        gaps(predicted), gaps(measured).sigmoid(), pair_weights(weights), reduction="sum"
    )
    return losses / len(weights)


def measures(tasks: Sequence[Task], predictions: Sequence[Floats]) -> Floats:
    """[task, measure]. Regret is the speed that is lost beside a task's fastest timing.

    Kernels whose prediction is NaN are left out.
    """
    found = []
    for task, every in zip(tasks, predictions, strict=True):
        predicted, measured = (each[~np.isnan(every)] for each in (every, task.measured))
        speeds = np.exp(measured.min() - measured)
        near, ranked = speeds > 1 / NEAR, speeds[np.argsort(predicted, kind="stable")]
        among_near = _correlation(predicted[near], measured[near])
        rank = _correlation(predicted, measured)
        found.append([rank, among_near, 1 - ranked[0], 1 - ranked[:8].max()])
    return np.array(found)


def _correlation(a: Floats, b: Floats) -> float:
    return float(spearmanr(a, b).statistic) if len(a) > 7 and np.ptp(a) and np.ptp(b) else np.nan


def judged(tasks: Sequence[Task], predictions: Sequence[Floats]) -> list[str]:
    """The mean of each of `MEASURES` over the tasks, with its standard error."""
    found = measures(tasks, predictions)
    means = np.nanmean(found, axis=0)
    errors = np.nanstd(found, axis=0) / np.sqrt(np.isfinite(found).sum(axis=0))
    forms = ".2f", ".2f", ".1%", ".1%"
    return [f"{m:{form}} ± {e:{form}}" for m, e, form in zip(means, errors, forms, strict=True)]
