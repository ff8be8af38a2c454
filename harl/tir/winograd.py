"""Winograd's transforms, after Lavin and Gray (2016)."""

from collections.abc import Sequence

import numpy as np
from numpy.polynomial import polynomial

from harl.core.dtypes import Array


def transforms(size: int, window: int, places: Sequence[float]) -> tuple[Array, Array, Array]:
    """The paper's A transposed, G, and B transposed, for a tile of `size` outputs.

    They interpolate at the `places` and at infinity, by Toom and Cook's method.
    """
    points = np.array(places, float)
    others = [np.delete(points, i) for i in range(len(points))]
    scales = np.array([[np.prod(p - rest)] for p, rest in zip(points, others, strict=True)])

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    of_data = [[*polynomial.polyfromroots(rest), 0] for rest in others]
    of_weights = evaluation(window) / np.vstack([scales, [[1]]])
    return evaluation(size).T, of_weights, np.array([*of_data, polynomial.polyfromroots(points)])
