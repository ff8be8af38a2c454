"""Gathers and scatters. A negative index counts from the end."""

from harl.graph.importers.onnx.registry import ONNX, Optional, number
from harl.graph.ops import arithmetic, indexing
from harl.graph.ops.checks import forbid
from harl.graph.ops.tensor import Tensor, UnsupportedError, full, iota, where

_FUNCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def _function(reduction: str) -> str | None:
    if reduction not in _FUNCTIONS:
        raise UnsupportedError(f"has reduction={reduction!r}, which is not implemented")
    return _FUNCTIONS[reduction]


@ONNX.add("Gather")
def take(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    if index.value is not None and not index.rank:
        return x.select(axis, int(index.value))
    return indexing.take(x, indexing.checked(index, x.shape[axis]), axis)


@ONNX.add("GatherElements")
def _take_along(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    return indexing.take_along(x, indexing.checked(index, x.shape[axis]), axis)


@ONNX.add("ai.onnx.ml.ArrayFeatureExtractor")
def _features(x: Tensor, index: Tensor) -> Tensor:
    return take(x.of_rank(max(x.rank, 2)), index.reshape((index.size,)), axis=-1)


def _tuples(x: Tensor, index: Tensor, first: int) -> list[Tensor]:
    sizes = x.shape[first : first + index.shape[-1]]
    return [indexing.checked(index.select(-1, axis), size) for axis, size in enumerate(sizes)]


@ONNX.add("GatherND")
def _take_tuples(x: Tensor, index: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = [iota(size, axis, index.rank - 1) for axis, size in enumerate(x.shape[:batch_dims])]
    return indexing.advanced(x, [*batch, *_tuples(x, index, batch_dims)])


@ONNX.add("Scatter ScatterElements")
def _put_along(
    x: Tensor, index: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    index = indexing.checked(index, x.shape[axis])
    return indexing.put_along(x, index, updates, axis, _function(reduction))


@ONNX.add("ScatterND")
def _put_tuples(x: Tensor, index: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction == "sub":
        updates, reduction = -updates, "add"
    return indexing.put(x, _tuples(x, index, 0), updates, _function(reduction))


@ONNX.add("TensorScatter")
def _update_cache(
    cache: Tensor, update: Tensor, starts: Optional, *, mode: str, axis: int
) -> Tensor:
    starts = full(cache.shape[:1], 0, "int64") if starts is None else starts
    places = starts.along(0, cache.rank) + iota(update.shape[axis], axis, cache.rank)
    if mode == "circular":
        places = arithmetic.remainder(places, places.like(cache.shape[axis]))
    places = indexing.checked(places, cache.shape[axis], from_end=False)
    return indexing.put_along(cache, places.expand(update.shape), update, axis, None)


@ONNX.add("OneHot")
def _one_hot(index: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    index, size = index.astype("int64"), int(number(depth))
    hot = indexing.one_hot(where(index < 0, index + size, index), size, axis)
    return where(hot, values.select(0, 1), values.select(0, 0))


@ONNX.add("ReverseSequence")
def _reversed(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    forbid((lengths < 0) | (lengths > x.shape[time_axis]), "has a length beyond its sequence")
    steps, ends = iota(x.shape[time_axis], time_axis, x.rank), lengths.along(batch_axis, x.rank)
    places = where(steps < ends, ends - 1 - steps, steps)
    return indexing.gather(x, [places if a == time_axis else a for a in range(x.rank)], x.shape)
