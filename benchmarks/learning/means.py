"""A geometric mean over programs and seeds, with its standard error."""

from collections.abc import Sequence

import numpy as np


def mean_cell(logarithms: Sequence[Sequence[float]]) -> str:
    """They are [program, seed]. The error is that of the seeds, for these very programs."""
    values = np.array(logarithms)
    mean, seeds = np.exp(values.mean()), values.shape[1]
    if seeds == 1:
        return f"{mean:.2f}"
    return f"{mean:.2f} ± {mean * np.sqrt(values.var(axis=1, ddof=1).mean() / values.size):.2f}"
