"""The learned cost of each counted event, after Adams et al. (2019).

A small network reads a stage's features, and scales the cost that was set by hand for each of its
events. Several are shipped, each trained on other programs, and their estimates are averaged.
`python -m training.cost_model.train` makes them from real timings.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harl.core.sketch import Floats
from harl.cost_models.settings import PLAN

FILE = Path(__file__).with_name("coefficients.npz")
FARTHEST = 4.0
"""In deviations from the training set's mean. A feature is cut off there, so that a CPU or a
program unlike any in that set is priced as the nearest that is in it."""
MOST = np.array([0 if kind == "neighbours_line" else 2.5 for kind in vars(PLAN)], np.float32)
"""The most that the logarithm of each cost may change. One shows in no timing of a kernel."""


class Networks(NamedTuple):
    """Each layer is [network, output, input], and its last input is a constant 1."""

    mean: Floats
    deviation: Floats
    first: Floats
    second: Floats
    last: Floats


def factors(features: Floats, networks: Networks | None = None) -> Floats:
    """From [member, feature, plan] to [network, member, kind, plan]."""
    mean, deviation, *layers = networks or shipped()
    x = np.clip((features - mean[:, None]) / deviation[:, None], -FARTHEST, FARTHEST)
    for number, layer in enumerate(each[:, None] for each in layers):
        x = layer[..., :-1] @ (np.maximum(x, 0) if number else x) + layer[..., -1:]
    found: Floats = np.exp(MOST[:, None] * np.tanh(x))
    return found


@functools.cache
def shipped() -> Networks:
    with np.load(FILE, allow_pickle=False) as stored:
        return Networks(**stored)
