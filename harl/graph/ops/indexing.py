"""Joining, padding, gathering and scattering.

The functions take indices that are in range. An importer makes them so with `checked`.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from harl.core.dtypes import Array, is_float, is_integer
from harl.graph.ops.checks import forbid
from harl.graph.ops.ordering import by_keys
from harl.graph.ops.primitives import (
    Concat,
    Gather,
    Iota,
    Map,
    Pad,
    Permute,
    Reshape,
    Scatter,
    SizeValues,
    View,
)
from harl.graph.ops.tensor import (
    Operand,
    Tensor,
    UnsupportedError,
    broadcast_shape,
    constant,
    full,
    iota,
    node,
    where,
)
from harl.graph.settings import GRAPH
from harl.sizes.symbolic import highest, least, most


def checked(index: Tensor, size: int, *, from_end: bool = True) -> Tensor:
    """An index out of range is an error. With `from_end`, -1 is the last element."""
    if (span := _span(index)) and highest(-span[0]) <= 0 and highest(span[1] - size) < 0:
        return index.astype("int64")
    index, lowest = index.astype("int64"), -size * from_end
    forbid(
        (index < lowest) | (index >= size),
        f"looks up a table of {size} rows, and was given an index outside of {lowest}..{size - 1}",
    )
    return where(index < 0, index + size, index) if from_end else index


def at_least(a: Tensor, b: Tensor) -> Tensor:
    """Models start a mask from `position >= 0`, which would make it differ by query."""
    result = a >= b
    if result.value is None and (ours := _span(a)) and (theirs := _span(b)):
        return full(result.shape, True, "bool") if highest(theirs[1] - ours[0]) <= 0 else result
    return result


def _span(x: Tensor, depth: int = 8) -> tuple[int, int] | None:
    """The two ends of integers that follow from sizes alone, such as positions."""
    if not is_integer(x.dtype) or not depth or not x.size:
        return None
    if isinstance(x.op, Iota):
        return 0, x.size - 1
    if x.value is not None:
        return int(x.value.min()), int(x.value.max())
    if isinstance(x.op, SizeValues):
        return functools.reduce(least, x.op.values), functools.reduce(most, x.op.values)
    if isinstance(x.op, Reshape | Permute | View | Gather):
        return _span(x.operands[0], depth - 1)
    if x.op == Map("add") and x.dtype == "int64":
        a, b = (_span(each, depth - 1) for each in x.operands)
        small = (
            a and b and max(highest(-a[0]), highest(a[1]), highest(-b[0]), highest(b[1])) < 2**62
        )
        return (a[0] + b[0], a[1] + b[1]) if a and b and small else None
    return None


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = parts[0].axis(axis)
    if len({(p.shape[:axis], p.shape[axis + 1 :], p.dtype) for p in parts}) > 1:
        raise UnsupportedError(f"joins tensors of the shapes {[p.shape for p in parts]}")
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    while len(parts) > GRAPH.most_joined:
        starts = range(0, len(parts), GRAPH.most_joined)
        parts = [concat(parts[start : start + GRAPH.most_joined], axis) for start in starts]
    return parts[0] if len(parts) == 1 else node(Concat(axis), parts, shape, parts[0].dtype)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([part.unsqueeze(axis) for part in parts], axis)


def tile(x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x.of_rank(len(repeats))
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = x.reshape([n for _, size in pairs for n in (1, size)])
    return spread.expand([n for pair in pairs for n in pair]).reshape([r * s for r, s in pairs])


def repeat_each(x: Tensor, times: int, axis: int) -> Tensor:
    axis = x.axis(axis)
    shape = (*x.shape[: axis + 1], times, *x.shape[axis + 1 :])
    return x.unsqueeze(axis + 1).expand(shape).flatten(axis, axis + 1)


def pad(x: Tensor, before: Sequence[int], after: Sequence[int], value: Operand = 0) -> Tensor:
    """The widths are for the last axes. A negative one cuts."""
    before, after = ([0] * (x.rank - len(each)) + list(each) for each in (before, after))
    shape = [sum(each) for each in zip(x.shape, before, after, strict=True)]
    for axis, (size, start, end) in enumerate(zip(x.shape, before, after, strict=True)):
        x = x.slice(axis, most(-start, 0), None).slice(
            axis, 0, most(size + end - most(-start, 0), 0)
        )
    filler = x.like(value).reshape(())
    if x.shape == tuple(shape) or not x.size:
        return x if x.size else filler.expand(shape)
    return node(Pad(tuple(most(width, 0) for width in before)), [x, filler], shape, x.dtype)


def pad_from_inside(x: Tensor, before: Sequence[int], after: Sequence[int], mode: str) -> Tensor:
    """By NumPy's `reflect`, `edge` or `wrap`. The widths are for the last axes."""
    for axis, start, end in zip(range(-len(before), 0), before, after, strict=True):
        if start or end:
            places = np.pad(np.arange(x.shape[axis]), (max(start, 0), max(end, 0)), mode)  # type: ignore[call-overload]
            x = pick(x, places[max(-start, 0) : len(places) + min(end, 0)], axis)
    return x


def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    """It becomes the last axis."""
    first, second = x.axis(first), x.axis(second)
    units, starts = np.eye(x.rank, dtype=int), [0] * x.rank
    starts[first], starts[second] = max(-offset, 0), max(offset, 0)
    length = most(least(*(x.shape[axis] - starts[axis] for axis in (first, second))), 0)
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    steps = [*units[others].tolist(), (units[first] + units[second]).tolist()]
    return x.view([*(x.shape[axis] for axis in others), length], steps, starts)


def triangle(x: Tensor, offset: Operand, *, upper: bool) -> Tensor:
    distance = iota(x.shape[-1], -1, 2) - iota(x.shape[-2], -2, 2)
    return where(distance >= offset if upper else distance <= offset, x, 0)


def gather(x: Tensor, index: Sequence[Tensor | int], shape: Sequence[int]) -> Tensor:
    """For each axis of `x`, its indices, or the axis of the result that walks it."""
    if not x.size:
        return full(shape, 0, x.dtype)
    given = [each.of_rank(len(shape)) for each in index if isinstance(each, Tensor)]
    axes = tuple(None if isinstance(each, Tensor) else each for each in index)
    return node(Gather(axes), [x, *given], shape, x.dtype)


def take(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """The index's axes take the place of `axis`."""
    return advanced(x, [*[None] * x.axis(axis), index])


def pick(x: Tensor, places: Array, axis: int) -> Tensor:
    """`take` with constant indices. Those at even steps are a view."""
    steps = np.unique(np.diff(places)) if places.ndim == 1 and places.size else np.zeros(2)
    if len(steps) > 1 or 0 in steps:
        return take(x, constant(places, "int32"), axis)
    step = int(steps[0]) if len(steps) else 1
    return x.slice(axis, int(places[0]), None, step).slice(axis, 0, len(places))


def take_along(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """The result has the index's shape, which may be smaller than the data's on any axis."""
    axis = x.axis(axis)
    if any(
        ours < size
        for a, (ours, size) in enumerate(zip(x.shape, index.shape, strict=True))
        if a != axis
    ):
        raise UnsupportedError(f"has indices of shape {index.shape} for data of shape {x.shape}")
    return gather(x, [index if each == axis else each for each in range(x.rank)], index.shape)


def advanced(x: Tensor, index: Sequence[Tensor | None]) -> Tensor:
    """NumPy's indexing by arrays. None keeps an axis whole."""
    index = [*index, *[None] * (x.rank - len(index))]
    picked, block, at = _placement(index)
    kept = [axis for axis in range(x.rank) if axis not in picked]
    shape = [x.shape[axis] for axis in kept]
    shape[at:at] = block
    places: list[Tensor | int] = [
        kept.index(axis) + len(block) * (kept.index(axis) >= at)
        if each is None
        else each.of_rank(len(block)).along(at, len(shape))
        for axis, each in enumerate(index)
    ]
    return gather(x, places, shape)


def _placement(index: Sequence[Tensor | None]) -> tuple[list[int], tuple[int, ...], int]:
    """The indexed axes, the shape of their indices, and where that goes in the result."""
    picked = [axis for axis, each in enumerate(index) if each is not None]
    block = broadcast_shape(*(each.shape for each in index if each is not None))
    adjacent = picked[-1] - picked[0] == len(picked) - 1
    return picked, block, picked[0] if adjacent else 0


def around(x: Tensor, axis: int) -> Tensor:
    """With one axis for all before `axis`, and one for all after it."""
    axis = x.axis(axis)
    return x.reshape((math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))


def put_along(x: Tensor, index: Tensor, updates: Tensor, axis: int, function: str | None) -> Tensor:
    """The inverse of `take_along`. `function` combines an element with its update."""
    axis = x.axis(axis)
    for each, size in enumerate(index.shape):
        updates = updates.slice(each, 0, size)
    if all(a == axis or size == x.shape[a] for a, size in enumerate(index.shape)):
        parts = (around(each, axis) for each in (x, index, updates))
        return _scatter(*parts, function=function).reshape(x.shape)
    places = [index if a == axis else iota(n, a, x.rank) for a, n in enumerate(index.shape)]
    return put(x, places, updates, function)


def put(x: Tensor, index: Sequence[Tensor | None], updates: Tensor, function: str | None) -> Tensor:
    """The inverse of `advanced`. Of several updates that replace one element, the last stays."""
    picked, block, at = _placement(index)
    kept = [axis for axis in range(x.rank) if axis not in picked]
    order = [*kept[:at], *picked, *kept[at:]]
    outer, inner = ([x.shape[axis] for axis in part] for part in (kept[:at], kept[at:]))
    flat = full((), 0, "int64")
    for axis, each in enumerate(index):
        flat = flat if each is None else flat * x.shape[axis] + each
    rows, columns, count = map(math.prod, (outer, inner, block))
    moved = x.permute(order)
    written = _scatter(
        moved.reshape((rows, math.prod(x.shape[axis] for axis in picked), columns)),
        flat.expand(block).reshape((1, count, 1)),
        updates.expand((*outer, *block, *inner)).reshape((rows, count, columns)),
        function=function,
    )
    return written.reshape(moved.shape).permute(np.argsort(order).tolist())


def _scatter(*operands: Tensor, function: str | None) -> Tensor:
    x, index, updates = operands
    if not updates.size:
        return x
    if x.dtype == "bool" and function is not None:
        function = "maximum" if function in ("add", "maximum") else "minimum"
        numbers = x.astype("int32"), index, updates.astype("int32")
        return _scatter(*numbers, function=function).astype("bool")
    if is_float(x.dtype) and function == "minimum":
        return -_scatter(-x, index, -updates, function="maximum")
    if is_float(x.dtype) and function == "maximum":
        return by_keys(lambda a, b: _scatter(a, index, b, function=function), x, updates)
    return node(Scatter(function), [x, index, updates], x.shape, x.dtype)


def one_hot(index: Tensor, depth: int, axis: int) -> Tensor:
    return index.unsqueeze(axis).eq(iota(depth, axis, index.rank + 1, index.dtype))
