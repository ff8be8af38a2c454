"""Random extents."""

import math

import numpy as np


def drawn_size(rng: np.random.Generator, low: int, high: int) -> int:
    """Most are round, as in real networks. Powers of two meet the caches' sets."""
    size = int(math.exp(rng.uniform(math.log(low), math.log(high))))
    step = int(rng.choice([1, 8, 32, 64, 2 ** int(math.log2(size))]))
    return max(round(size / step), 1) * step if 2 * size > step else size
