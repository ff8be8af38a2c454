"""What the features of a CPU and of a GPU have in common."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from harl.core.sketch import Floats


@dataclass(frozen=True)
class Estimate:
    """What is known of a batch of schedules before any has run."""

    columns: list[Floats]
    """The estimated share of the peak; the register tile's row, and its count of rows; the rest."""
    latency_s: Floats
    code_size: Floats
    traffic_bytes: Floats
    profile: Floats | None = None
    """Of a plan: see `Described.profile`."""


def scaled_log(values: ArrayLike) -> Floats:
    """Scaled to about [-1, 1], so that the agent can read it too."""
    scaled: Floats = np.log2(values) / 4
    return scaled
