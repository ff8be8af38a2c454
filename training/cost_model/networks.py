"""Training the networks that predict the costs of a stage's events."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from harl.core.sketch import Floats
from harl.cost_models.cpu.coefficients import FARTHEST, MOST, Networks, factors
from harl.cost_models.settings import CPU
from training.cost_model.dataset import Task
from training.cost_model.ranking import padded, pairwise_loss

COUNT = 5
"""Each is trained without one fifth of the programs."""
HIDDEN, EPOCHS, BATCH = 48, 20, 8
RATE, DECAY, DROPOUT = 4e-3, 1.0, 0.2
LEVEL_WEIGHT = 0.3
"""Of the error in a program's mean latency, which the choice among a network's kernels needs."""
CHANGE_WEIGHT = 0.01
"""Of a cost's distance from that set by hand, where it stays unless timings say otherwise."""


def fit(tasks: Sequence[Task]) -> Networks:
    every = np.concatenate([each.stage_features for each in tasks])
    mean, deviation = every.mean(axis=0), np.maximum(every.std(axis=0), 0.1)
    # Other priors, and the costs between kernels, are on the scale of the costs set by hand.
    level = np.median([np.average(x.measured - x.priced(), weights=x.weights) for x in tasks])
    examples = [_Example(each, mean, deviation, float(level)) for each in tasks]
    layers = [
        _trained([x for n, x in enumerate(examples) if n % COUNT != fold], fold)
        for fold in range(COUNT)
    ]
    return Networks(mean, deviation, *map(np.array, zip(*layers, strict=True)))


def predict(networks: Networks, task: Task) -> Floats:
    """[network, kernel]"""
    found = factors(task.stage_features.T[None], networks=networks)
    return np.array([task.priced(each[0].T) for each in found])


class _Example:
    def __init__(self, task: Task, mean: Floats, deviation: Floats, level: float) -> None:
        features = np.clip((task.stage_features - mean) / deviation, -FARTHEST, FARTHEST)
        self.features, self.owners = torch.from_numpy(features), torch.from_numpy(task.owners)
        self.seconds = torch.from_numpy(task.stage_cycles / CPU.clock_hz).float()
        self.measured, self.weights = task.measured - level, task.weights


def _trained(examples: Sequence[_Example], seed: int) -> list[Floats]:
    torch.manual_seed(seed)
    rng, widths = np.random.default_rng(seed), (examples[0].features.shape[1], HIDDEN, HIDDEN)
    first, second, last = (nn.Linear(*each) for each in itertools.pairwise((*widths, len(MOST))))
    network = nn.Sequential(nn.Dropout(DROPOUT), first, nn.ReLU(), second, nn.ReLU(), last)
    for each in last.parameters():
        nn.init.zeros_(each)
    optimiser = torch.optim.AdamW(network.parameters(), RATE, weight_decay=DECAY)
    batches = math.ceil(len(examples) / BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, EPOCHS * batches, pct_start=0.1)
    for _ in range(EPOCHS):
        for numbers in np.array_split(rng.permutation(len(examples)), batches):
            optimiser.zero_grad()
            torch.autograd.backward(_loss(network, [examples[n] for n in numbers]))
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimiser.step()
            schedule.step()
    return [torch.column_stack([x.weight, x.bias]).detach().numpy() for x in (first, second, last)]


def _loss(network: nn.Module, batch: Sequence[_Example]) -> Tensor:
    measured, weights = padded([x.measured for x in batch]), padded([x.weights for x in batch])
    changes = torch.from_numpy(MOST) * network(torch.cat([x.features for x in batch])).tanh()
    seconds = (torch.cat([x.seconds for x in batch]) * changes.exp()).sum(1)
    owners = torch.cat([x.owners + n * weights.shape[1] for n, x in enumerate(batch)])
    totals = torch.full([weights.numel()], 1e-12).index_add(0, owners, seconds)
    predicted = totals.log().view_as(weights)
    levels = ((predicted - measured) * weights).sum(1) / weights.sum(1)
    level_loss = nn.functional.smooth_l1_loss(levels, torch.zeros_like(levels), beta=0.2)
    loss = pairwise_loss(predicted, measured, weights) + LEVEL_WEIGHT * level_loss
    return torch.add(loss, changes.square().mean(), alpha=CHANGE_WEIGHT)
