"""Resizing images, and sampling them at given places."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from harl.core.dtypes import Array, is_float
from harl.graph.ops import arithmetic, indexing, reductions
from harl.graph.ops.tensor import Tensor, UnsupportedError, constant, where
from harl.graph.settings import GRAPH

Filter = Callable[[Array], Array]
"""A pixel's weight, by its distance."""
Distance = TypeVar("Distance", Array, Tensor)


def triangle(distance: Array) -> Array:
    return np.maximum(1 - abs(distance), 0)


def cubic(a: float) -> Filter:
    """Keys's, with the slope `a` at a distance of one."""

    def weight(distance: Array) -> Array:
        d = abs(distance)
        return np.where(d <= 1, _inner(d, a), np.where(d < 2, _outer(d, a), 0))

    return weight


def _inner(d: Distance, a: float) -> Distance:
    return ((a + 2) * d - (a + 3)) * d * d + 1


def _outer(d: Distance, a: float) -> Distance:
    weight: Distance = ((d - 5) * d + 8) * d * a - 4 * a
    return weight


def interpolate(
    x: Tensor,
    axis: int,
    centres: Array,
    weight: Filter,
    radius: int,
    *,
    stretch: float = 1,
    inside_only: bool = False,
) -> Tensor:
    """Along one axis, at these places. `stretch` widens the filter, against aliasing.

    Pixels beyond the edge repeat the edge. With `inside_only` they have no weight.
    """
    size, reach = x.shape[axis], math.ceil(radius * stretch)
    places = np.floor(centres).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    weights = weight((places - centres[:, None].astype(float)) / stretch)
    if inside_only:
        weights = weights * ((places >= 0) & (places < size))
    if inside_only or stretch != 1:
        sums = weights.sum(1, keepdims=True)
        weights = weights / np.where(sums == 0, 1, sums)
    places = places.clip(0, size - 1)
    x = x.widened() if is_float(x.dtype) else x.astype("float32")
    if 2 * reach > GRAPH.few_taps:
        # A pixel outside of the filter would still spread its NaN.
        places = np.where(weights == 0, places[:, reach - 1 : reach], places)
        terms = indexing.pick(x, places, axis) * constant(weights, x.dtype).along(axis, x.rank + 1)
        return reductions.total(terms, [axis + 1]).squeeze(axis + 1)
    first, *rest = (
        indexing.take(x, constant(tap, "int32"), axis)
        * constant(share, x.dtype).along(axis, x.rank)
        for tap, share in zip(places.T, weights.T, strict=True)
    )
    return sum(rest, first)


def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, *, corners: bool) -> Tensor:
    """The grid's last axis holds a place from -1 to 1 for each of the image's, the last first."""
    if mode not in ("nearest", "linear", "cubic") or padding not in (
        "zeros",
        "border",
        "reflection",
    ):
        raise UnsupportedError(f"has the mode {mode!r} with the padding {padding!r}")
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        unit = grid.widened().select(-1, -1 - axis) + 1
        place = unit / 2 * (size - 1) if corners else (unit * size - 1) / 2
        if mode == "cubic":
            taps.append([(_folded(p, size, padding, corners), w) for p, w in _taps(place, mode)])
        else:
            taps.append(_taps(_folded(place, size, padding, corners), mode))
    return sample(x.widened(), taps).astype(x.dtype)


def bilinear(x: Tensor, places: Sequence[Tensor]) -> Tensor:
    """At these places in pixels, with zeros beyond the edges."""
    return sample(x, [_taps(place, "linear") for place in places])


def sample(x: Tensor, taps: Sequence[Sequence[tuple[Tensor, Tensor]]]) -> Tensor:
    """For each axis of the image, whole places and their weights, each as [batch, points...]."""
    batch, *points = taps[0][0][0].shape
    terms = []
    for corner in itertools.product(*taps):
        index: list[Tensor | int] = [0, 1]
        weight, inside = constant(1, x.dtype), constant(True)
        for (place, share), size in zip(corner, x.shape[2:], strict=True):
            index.append(place.astype("int32").unsqueeze(1))
            weight, inside = weight * share.astype(x.dtype), inside & (place >= 0) & (place < size)
        values = indexing.gather(x, index, (batch, x.shape[1], *points))
        terms.append(where(inside.unsqueeze(1), values, 0) * weight.unsqueeze(1))
    return sum(terms[1:], terms[0])


def _taps(place: Tensor, mode: str) -> list[tuple[Tensor, Tensor]]:
    if mode == "nearest":
        return [(place.map("rint"), place.like(1).expand(place.shape))]
    low = place.map("floor")
    t = place - low
    if mode == "linear":
        return [(low, 1 - t), (low + 1, t)]
    weights = _outer(t + 1, -0.75), _inner(t, -0.75), _inner(1 - t, -0.75), _outer(2 - t, -0.75)
    return [(low + offset, weight) for offset, weight in enumerate(weights, -1)]


def _folded(place: Tensor, size: int, padding: str, corners: bool) -> Tensor:
    """A place beyond the edge, brought to the one whose value it has."""
    if padding == "zeros":
        return place
    low, span = (0.0, size - 1) if corners else (-0.5, size)
    if padding == "reflection" and span:
        place = span - abs(abs(place - low).map("fmod", 2 * span) - span) + low
    return arithmetic.clamp(place, 0, size - 1)
