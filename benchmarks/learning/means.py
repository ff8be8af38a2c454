"""A geometric mean over programs and seeds, with its standard error."""

import numpy as np
from numpy.typing import ArrayLike


def mean_cell(logarithms: ArrayLike) -> str:
    """They are [program, seed]. The error is that of the seeds, for these very programs."""
    values = np.array(logarithms)
    mean, seeds = np.exp(values.mean()), values.shape[1]
    if seeds == 1:
        return f"{mean:.3f}"
    return f"{mean:.3f} ± {mean * np.sqrt(values.var(axis=1, ddof=1).mean() / values.size):.3f}"
