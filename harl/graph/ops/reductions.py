"""Sums, extremes, running results and sorting."""

import math
from collections.abc import Sequence

from harl.core.dtypes import bits, extremes, is_float
from harl.graph.ops import arithmetic, indexing
from harl.graph.ops.ordering import by_keys, keys_of
from harl.graph.ops.primitives import Argsort, Reduce, Scan
from harl.graph.ops.tensor import Tensor, full, iota, node, where
from harl.graph.settings import GRAPH
from harl.sizes.symbolic import highest, varies

Axes = Sequence[int] | None
"""None is all of them. Each reduction keeps its axes, with a size of one."""


def axes_of(x: Tensor, axes: Axes) -> tuple[int, ...]:
    chosen = range(x.rank) if axes is None else {x.axis(axis) for axis in axes}
    return tuple(sorted(axis for axis in chosen if axis < x.rank))


def count(x: Tensor, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, axes))


def dropped(reduced: Tensor, axes: Axes) -> Tensor:
    return reduced.squeeze(*axes_of(reduced, axes))


def identity(function: str, dtype: str) -> float:
    low, high = extremes(dtype)
    return {"add": 0, "multiply": 1, "maximum": low, "minimum": high}[function]


def reduce(function: str, x: Tensor, axes: Axes, *, careful: bool = True) -> Tensor:
    """As `Reduce` defines it. If `careful`, a sum that may be long is kept in float64."""
    live = tuple(axis for axis in axes_of(x, axes) if x.shape[axis] != 1)
    shape = [1 if axis in live else size for axis, size in enumerate(x.shape)]
    if not x.size:
        return full(shape, identity(function, x.dtype), x.dtype)
    if not live:
        return x
    long = function == "add" and is_float(x.dtype) and highest(count(x, live)) > GRAPH.long_sum
    terms = x.astype("float64") if long and careful else x.widened()
    # Narrow integers wrap round alike in a wider type, where TVM's simplifier can't misjudge them.
    terms = terms.astype("int32") if bits(terms.dtype) < 32 else terms
    if len(live) > 1 and math.prod(shape) == 1 and highest(x.size) > GRAPH.parallel_from:
        # Each row first, since one result has no axis for the threads to share.
        *others, last = live
        rows = [1 if axis == last else size for axis, size in enumerate(x.shape)]
        terms, live = node(Reduce(function, (last,)), [terms], rows, terms.dtype), tuple(others)
    return node(Reduce(function, live), [terms], shape, terms.dtype).astype(x.dtype)


def total(x: Tensor, axes: Axes) -> Tensor:
    return reduce("add", x, axes)


def mean(x: Tensor, axes: Axes) -> Tensor:
    return (total(x.widened(), axes) / count(x, axes)).astype(x.dtype)


def variance(x: Tensor, axes: Axes, correction: float = 0) -> Tensor:
    """In two passes. The mean square less the squared mean loses all digits far from zero."""
    centred = x.widened() - mean(x.widened(), axes)
    terms = count(x, axes)
    free = (
        (centred.like(terms) - correction).map("maximum", 0)
        if varies(terms)
        else max(terms - correction, 0)
    )
    return (total(centred * centred, axes) / free).astype(x.dtype)


def amax(x: Tensor, axes: Axes) -> Tensor:
    """NaN if any element is."""
    if not is_float(x.dtype) or not x.size or count(x, axes) == 1:
        return reduce("maximum", x, axes)
    return by_keys(lambda keys: reduce("maximum", keys, axes), x)


def amin(x: Tensor, axes: Axes) -> Tensor:
    """It shares no step with `amax`, since a shared one would be stored."""
    if not is_float(x.dtype) or not x.size or count(x, axes) == 1:
        return reduce("minimum", x, axes)
    return (-amax(-x.widened(), axes)).astype(x.dtype)


def same(a: Tensor, b: Tensor) -> Tensor:
    """Equal, or both NaN."""
    return a.eq(b) | (a.isnan() & b.isnan()) if is_float(a.dtype) else a.eq(b)


def position(x: Tensor, found: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """Where along an axis the element `found` first stands. Of `amax`, that is `argmax`."""
    if not x.rank:
        return full((), 0, "int64")
    places = iota(x.shape[axis], axis, x.rank)
    if last:
        return amax(where(same(x, found), places, 0), [axis])
    return amin(where(same(x, found), places, x.shape[axis] - 1), [axis])


def logsumexp(x: Tensor, axes: Axes) -> Tensor:
    wide = x.widened()
    peak = reduce("maximum", wide, axes)
    peak = where(arithmetic.isfinite(peak), peak, 0)
    return (total((wide - peak).map("exp"), axes).map("log") + peak).astype(x.dtype)


def norm(x: Tensor, order: float, axes: Axes) -> Tensor:
    sizes = abs(x.widened())
    if math.isinf(order):
        result = (amax if order > 0 else amin)(sizes, axes).map("maximum", 0)
    elif order == 0:
        result = total((~sizes.eq(0)).astype(sizes.dtype), axes)
    else:
        sums = total(arithmetic.power(sizes, sizes.like(order)), axes)
        result = arithmetic.power(sums, sums.like(1 / order))
    return result.astype(x.dtype)


def scan(function: str, x: Tensor, axis: int) -> Tensor:
    """Floats run in float64, as PyTorch's do."""
    if not x.rank or x.shape[axis] == 1:
        return x
    terms = indexing.around(x.astype("float64") if is_float(x.dtype) else x, axis)
    return node(Scan(function), [terms], terms.shape, terms.dtype).reshape(x.shape).astype(x.dtype)


def argsort(x: Tensor, axis: int, *, descending: bool = False) -> Tensor:
    """Stable. NaN is the highest value, and the two zeros are equal."""
    if not x.rank or x.shape[axis] == 1:
        return full(x.shape, 0, "int64")
    keys = x.astype("int32") if x.dtype == "bool" else x.widened()
    if is_float(x.dtype):
        keys = keys_of(where(keys.eq(0), 0, keys))
    moved = (~keys if descending else keys).move(axis, -1)
    rows = moved.reshape((-1, x.shape[axis]))
    return node(Argsort(), [rows], rows.shape, "int64").reshape(moved.shape).move(-1, axis)


def top(x: Tensor, k: int, axis: int, *, descending: bool) -> tuple[Tensor, Tensor]:
    """The first `k` in sorted order, and where they stood."""
    order = argsort(x, axis, descending=descending)
    if not x.rank:
        return x, order
    order = order.slice(axis, 0, k)
    return indexing.take_along(x, order, axis), order


def searchsorted(boundaries: Tensor, x: Tensor, *, right: bool) -> Tensor:
    """By bisection along the last axis, which a vector of boundaries needn't share with `x`."""
    start, end = (full(x.shape, place, "int64") for place in (0, boundaries.shape[-1]))
    for _ in range(highest(boundaries.shape[-1]).bit_length()):
        probe = (start + end).map("shift_right", 1)
        if boundaries.rank == 1:
            edge = indexing.take(boundaries, probe, 0)
        else:
            edge = indexing.take_along(boundaries, probe, -1)
        beyond = ~(edge > x) if right else ~(edge >= x)
        start, end = where(beyond & (start < end), probe + 1, start), where(beyond, end, probe)
    return start
