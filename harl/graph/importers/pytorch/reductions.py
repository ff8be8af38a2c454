"""Sums, extremes, running results, sorting and statistics."""

from collections.abc import Sequence

import numpy as np

from harl.core.dtypes import is_float
from harl.graph.importers.pytorch.registry import ATEN, to_bool, to_common, to_result
from harl.graph.ops import arithmetic, indexing, reductions
from harl.graph.ops.tensor import Tensor, constant, full, iota, where

Dim = int | Sequence[int] | None
Pair = tuple[Tensor, Tensor]


def _axes(dim: Dim) -> reductions.Axes:
    """An empty list is all of them."""
    return [dim] if isinstance(dim, int) else dim or None


ATEN.add("sum", "dtype", to_result)(lambda x, *, dim: reductions.total(x, _axes(dim)))
ATEN.add("mean", "dtype", to_result)(lambda x, *, dim: reductions.mean(x, _axes(dim)))
ATEN.add("prod", "dtype", to_result)(lambda x, *, dim: reductions.reduce("multiply", x, _axes(dim)))
ATEN.add("cumsum", "dtype", to_result)(lambda x, *, dim: reductions.scan("add", x, dim))
ATEN.add("cumprod", "dtype", to_result)(lambda x, *, dim: reductions.scan("multiply", x, dim))
ATEN.add("linalg_vector_norm", "dtype", to_result)(
    lambda x, *, ord, dim: reductions.norm(x, ord, _axes(dim))
)
ATEN.add_all(
    {
        "amax max.default": lambda x, *, dim: reductions.amax(x, _axes(dim)),
        "amin min.default": lambda x, *, dim: reductions.amin(x, _axes(dim)),
        "logsumexp": lambda x, *, dim: reductions.logsumexp(x, _axes(dim)),
        "logcumsumexp": lambda x, *, dim: reductions.scan("logaddexp", x, dim),
        "dist": lambda a, b, *, p: reductions.norm(a - b, p, None),
    },
    to_result,
)
# For these two, an empty list is no axis.
ATEN.add_all(
    {
        "any": lambda x, *, dim: reductions.amax(x, [dim] if isinstance(dim, int) else dim),
        "all": lambda x, *, dim: reductions.amin(x, [dim] if isinstance(dim, int) else dim),
    },
    to_bool,
)


@ATEN.add("var", prepare=to_result)
def _var(x: Tensor, *, dim: Dim, correction: float = 1) -> Tensor:
    return reductions.variance(x, _axes(dim), correction)


@ATEN.add("var_mean", prepare=to_result)
def _var_mean(x: Tensor, *, dim: Dim, correction: float = 1) -> Pair:
    return reductions.variance(x, _axes(dim), correction), reductions.mean(x, _axes(dim))


def _along(x: Tensor, dim: int | None) -> tuple[Tensor, int]:
    return (x.reshape((x.size,)), 0) if dim is None or not x.rank else (x, x.axis(dim))


def _extremes(name: str, function: str) -> None:
    def both(x: Tensor, *, dim: int | None) -> Pair:
        x, axis = _along(x, dim)
        found = (reductions.amax if name == "max" else reductions.amin)(x, [axis])
        return found, reductions.position(x, found, axis)

    def running(x: Tensor, *, dim: int) -> Pair:
        x, axis = _along(x, dim)
        found = reductions.scan(function, x, axis)
        places = where(reductions.same(x, found), iota(x.shape[axis], axis, x.rank), 0)
        return found, reductions.scan("maximum", places, axis)

    ATEN.add(f"{name}.dim")(both)
    ATEN.add(f"arg{name}")(lambda x, *, dim: both(x, dim=dim)[1])
    ATEN.add(f"cum{name}")(running)


_extremes("max", "maximum")
_extremes("min", "minimum")


@ATEN.add("sort", "stable")
def _sort(x: Tensor, *, dim: int, descending: bool) -> Pair:
    return reductions.top(x, x.shape[dim] if x.rank else 1, dim, descending=descending)


@ATEN.add("topk", "sorted")
def _topk(x: Tensor, *, k: int, dim: int, largest: bool) -> Pair:
    return reductions.top(x, k, dim, descending=largest)


def _ranked(x: Tensor, axis: int, rank: Tensor) -> Pair:
    """The element at this place in sorted order, and where it stands."""
    shape = [1 if each == axis else size for each, size in enumerate(x.shape)]
    index = indexing.take_along(reductions.argsort(x, axis), rank.expand(shape), axis)
    return indexing.take_along(x, index, axis), index


@ATEN.add("kthvalue")
def _kthvalue(x: Tensor, *, k: int, dim: int) -> Pair:
    return _ranked(*_along(x, dim), constant(k - 1))


def _medians(name: str) -> None:
    @ATEN.add(name)
    def convert(x: Tensor, *, dim: int | None) -> Tensor | Pair:
        x, axis = _along(x, dim)
        if not x.size and dim is None:
            return constant(float("nan"), x.dtype)
        numbers = reductions.total((~x.isnan()).astype("int64"), [axis])
        rank = (numbers - 1).map("maximum", 0) / 2
        rank = where(numbers < x.shape[axis], numbers, rank) if name == "median" else rank
        found = _ranked(x, axis, rank)
        return found[0] if dim is None else found


_medians("median")
_medians("nanmedian")


@ATEN.add("mode")
def _mode(x: Tensor, *, dim: int) -> Pair:
    """The lowest of the commonest values, where it last stands."""
    x, axis = _along(x, dim)
    ordered = reductions.top(x, x.size, axis, descending=False)[0].move(axis, -1)
    first, end = (reductions.searchsorted(ordered, ordered, right=side) for side in (False, True))
    runs = end - first
    longest = reductions.position(runs, reductions.amax(runs, [-1]), -1)
    found = indexing.take_along(ordered, longest, -1).move(-1, axis)
    return found, reductions.position(x, found, axis, last=True)


@ATEN.add("searchsorted", "out_int32", to_common)
def _searchsorted(
    boundaries: Tensor, x: Tensor, *, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    if sorter is not None:
        order = indexing.checked(sorter, boundaries.shape[-1], from_end=False)
        boundaries = indexing.take_along(boundaries, order, -1)
    return reductions.searchsorted(boundaries, x, right=right or side == "right")


ATEN.add("bucketize", "out_int32", to_common)(
    lambda x, boundaries, *, right: reductions.searchsorted(boundaries, x, right=right)
)


@ATEN.add("histc", prepare=to_result)
def _histc(x: Tensor, *, bins: int, min: float, max: float) -> Tensor:
    x = x.reshape((x.size,))
    low, high = x.like(min), x.like(max)
    if min == max and x.size:
        low, high = reductions.amin(x, None), reductions.amax(x, None)
    same = low.eq(high).astype(x.dtype)
    low, high = low - same, high + same
    place = arithmetic.clamp(((x - low) * bins / (high - low)).astype("int64"), 0, bins - 1)
    counted = ((x >= low) & (x <= high)).astype(x.dtype)
    return indexing.put(full((bins,), 0, x.dtype), [place], counted, "add")


@ATEN.add("hash_tensor")
def _hash(x: Tensor, *, dim: Dim) -> Tensor:
    """The exclusive or of all elements, each widened to 64 bits."""
    x = x.astype("float64").bitcast("int64") if is_float(x.dtype) else x.astype("int64")
    for axis in reductions.axes_of(x, _axes(dim)):
        x = x.move(axis, -1)
        while x.shape[-1] != 1:
            left, right = indexing.pad(x, [0], [x.shape[-1] % 2 if x.shape[-1] else 2]).chunks(
                -1, 2
            )
            x = left ^ right
        x = x.move(-1, axis)
    return x.bitcast("uint64")


@ATEN.add("_cdist_forward", "compute_mode", to_result)
def _cdist(a: Tensor, b: Tensor, *, p: float) -> Tensor:
    return reductions.norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, [-1])


@ATEN.add("_pdist_forward")
def _pdist(x: Tensor, *, p: float) -> Tensor:
    first, second = (indexing.take(x, constant(i), 0) for i in np.triu_indices(x.shape[0], 1))
    return reductions.norm(first - second, p, [-1])
