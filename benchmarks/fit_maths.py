"""The coefficients of harl/measure/maths.py: `python -m benchmarks.fit_maths`."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial.polynomial import polyval, polyvander
from scipy import special

from harl.core.sketch import Floats
from harl.tir import maths

POINTS = np.cos(np.pi * (np.arange(4000) + 0.5) / 4000)


def fit(x: Floats, y: Floats, above: int, below: int) -> tuple[list[float], list[float]]:
    """A ratio of polynomials with about the least relative error, by Lawson's reweighting."""
    scale, weights, divisor = abs(x).max(), np.ones(len(x)), np.ones(len(x))
    tops, bottoms = polyvander(x / scale, above), polyvander(x / scale, below)
    for step in range(200):
        rows = np.sqrt(weights) / (y * divisor)
        system = np.hstack([tops, -y[:, None] * bottoms[:, 1:]]) * rows[:, None]
        solution = np.linalg.lstsq(system, y * rows, rcond=None)[0]
        p, q = solution[: above + 1], np.r_[1, solution[above + 1 :]]
        divisor = polyval(x / scale, q)
        if step > 10:
            weights *= abs(polyval(x / scale, p) / divisor / y - 1)
            weights /= weights.sum()
    p, q = (c / scale ** np.arange(len(c)) for c in (p, q))
    return [float(f"{c:.9g}") for c in p], [float(f"{c:.9g}") for c in q]


def odd(function: Callable[[Floats], Floats], limit: float, above: int, below: int) -> object:
    x = limit * POINTS[POINTS > 0]
    return tuple(map(tuple, fit(x * x, function(x) / x, above, below)))


if __name__ == "__main__":
    r = POINTS * math.log(2) / 2
    print("EXP =", tuple(fit(r, (np.expm1(r) - r) / r**2, 4, 0)[0]))
    print("ERF =", odd(special.erf, maths.ERF_LIMIT, 5, 5))
    print("TANH =", odd(np.tanh, maths.TANH_LIMIT, 4, 4))
