"""The matrices of Winograd's algorithm, after Lavin and Gray (2016), and their use in a stage."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from harl.core.dtypes import Array
from harl.kernels.expr import Expr, Var, apply, const, select

POINTS = {3: (0, 1), 4: (0, 1, -1), 5: (0.5, -0.5, 1.5, -1.5), 6: (0, 0.625, -0.625, 1.625, -1.625)}
"""For each length of a tile's input. They are exact in binary, and F(4, 3) rounds half as much with
them as with the usual 1 and 2."""


class Transforms(NamedTuple):
    """The paper's A transposed, G, and B transposed."""

    of_sums: Array
    of_weights: Array
    of_data: Array

    @property
    def amplification(self) -> float:
        """How much larger rounding errors are than in a plain sum."""
        sums, weights, data = (each**2 for each in self)
        variances = (sums * weights.sum(axis=1) * data.sum(axis=1)).sum(axis=1)
        return math.sqrt(variances.max() / weights.shape[1])


@functools.cache
def transforms(size: int, window: int) -> Transforms:
    """For a tile of `size` outputs. They interpolate at `POINTS` and at infinity."""
    points = np.array(POINTS[size + window - 1], float)
    others = [np.delete(points, i) for i in range(len(points))]
    scales = np.array([[np.prod(p - rest)] for p, rest in zip(points, others, strict=True)])

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    of_data = [[*polynomial.polyfromroots(rest), 0] for rest in others]
    of_weights = evaluation(window) / np.vstack([scales, [[1]]])
    of_data.append(polynomial.polyfromroots(points))  # type: ignore[arg-type]
    return Transforms(evaluation(size).T, of_weights, np.array(of_data))


def applied(
    matrices: Sequence[Array], axes: Sequence[Var], element: Callable[[tuple[int, ...]], Expr]
) -> Expr:
    """A tile times a matrix along each of its dimensions, at these axes, which are table axes."""

    @functools.cache
    def entry(rows: tuple[int, ...], columns: tuple[int, ...]) -> Expr:
        if not rows:
            return element(columns)
        weights = matrices[len(rows) - 1][rows[-1]]
        return _combination(weights, [entry(rows[:-1], (n, *columns)) for n in range(len(weights))])

    def table(rows: tuple[int, ...]) -> Expr:
        if len(rows) == len(axes):
            return entry(rows, ())
        *others, value = (table((*rows, n)) for n in range(len(matrices[len(rows)])))
        for number, each in enumerate(others):
            value = select(apply("eq", axes[len(rows)], number), each, value)
        return value

    return table(())


def _combination(weights: Array, values: Sequence[Expr]) -> Expr:
    """Rows for opposite points share their sums of even and of odd terms."""
    parts = []
    for parity in (0, 1):
        terms = [(float(w), x) for w, x in list(zip(weights, values, strict=True))[parity::2] if w]
        terms.sort(key=lambda term: abs(term[0]) != 1)
        if terms:
            (scale, total), *others = terms
            for weight, x in others:
                total = _added(total, weight / scale, x)
            parts.append((scale, total))
    (scale, total), *others = sorted(parts, key=lambda part: part[0] != 1)
    total = total if scale == 1 else total * scale
    return _added(total, *others[0]) if others else total


def _added(total: Expr, weight: float, x: Expr) -> Expr:
    if abs(weight) == 1:
        return total + x if weight > 0 else total - x
    return apply("fma", x, const(weight, x.dtype), total)
