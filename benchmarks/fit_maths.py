"""The coefficients of harl/kernels/maths.py: `python -m benchmarks.fit_maths`."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial.polynomial import polyval, polyvander
from scipy import special

from harl.core.sketch import Floats
from harl.kernels import maths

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


def tail(x: Floats, y: Floats, factor: Floats, whole: Floats, degree: int) -> tuple[float, ...]:
    """A polynomial for `y`, whose error times `factor` is the fewest last places of `whole`."""
    rows = abs(factor / np.spacing(whole.astype(np.float32)))
    powers, weights = polyvander(x, degree), np.ones(len(x))
    for _ in range(300):
        scale = rows * np.sqrt(weights)
        solution = np.linalg.lstsq(powers * scale[:, None], y * scale, rcond=None)[0]
        weights *= abs(powers @ solution - y) * rows
        weights /= weights.sum()
    return tuple(float(f"{c:.9g}") for c in solution)


if __name__ == "__main__":
    r = POINTS * math.log(2) / 2
    print("EXP =", (1.0, 1.0, *tail(r, (np.expm1(r) - r) / r**2, r**2, np.exp(r), 4)))
    print("SHORT_EXP =", (1.0, *tail(r, np.expm1(r) / r, r, np.exp(r), 4)))
    f = np.expm1(r)
    print("LOG =", tail(f, (r - f) / f**2, f**2, r, 7))
    print("ERF =", odd(special.erf, maths.ERF_LIMIT, 5, 5))
    print("TANH =", odd(np.tanh, maths.TANH_LIMIT, 4, 4))
