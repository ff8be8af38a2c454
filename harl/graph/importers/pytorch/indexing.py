"""Gathers and scatters. Only `x[i]` and `put` count a negative index from the end."""

import math
from collections.abc import Callable, Sequence

from harl.core.dtypes import is_float
from harl.graph.importers.converters import DATA_DEPENDENT, scaled
from harl.graph.importers.pytorch.registry import ATEN, Call
from harl.graph.ops import arithmetic, indexing, reductions
from harl.graph.ops.checks import forbid
from harl.graph.ops.tensor import Operand, Tensor, UnsupportedError, full, iota, picked, where

Index = Sequence[Tensor | None]
Put = Callable[[Tensor, Tensor, str | None], Tensor]
"""Writes updates into data, combining them by a function."""
_FUNCTIONS = {
    **dict.fromkeys(("add", "sum", "mean"), "add"),
    **dict.fromkeys(("multiply", "prod"), "multiply"),
    "amax": "maximum",
    "amin": "minimum",
}


def _vector(x: Tensor) -> Tensor:
    return x.of_rank(max(x.rank, 1))


def _inside(index: Tensor, x: Tensor, dim: int) -> Tensor:
    return indexing.checked(_vector(index), _vector(x).shape[dim], from_end=False)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in ("bool", "uint8")


def _from_start(x: Tensor, indices: Index) -> Index:
    if any(map(_is_mask, indices)):
        raise UnsupportedError(f"has a mask among its indices, which {DATA_DEPENDENT}")
    pairs = zip(indices, x.shape, strict=False)
    return [None if index is None else indexing.checked(index, size) for index, size in pairs]


@ATEN.add("embedding", "padding_idx scale_grad_by_freq sparse")
def _embedding(table: Tensor, index: Tensor) -> Tensor:
    return indexing.take(table, _inside(index, table, 0), 0)


@ATEN.add("index_select")
def _index_select(x: Tensor, *, dim: int, index: Tensor) -> Tensor:
    return indexing.take(_vector(x), _inside(index, x, dim), dim)


@ATEN.add("gather", "sparse_grad")
def _gather(x: Tensor, *, dim: int, index: Tensor) -> Tensor:
    return indexing.take_along(_vector(x), _inside(index, x, dim), dim)


@ATEN.add("index _unsafe_index")
def _index(x: Tensor, *, indices: Index) -> Tensor:
    return indexing.advanced(x, _from_start(x, indices))


def _clamped(x: Tensor, indices: Index) -> Index:
    pairs = zip(indices, x.shape, strict=False)
    return [None if index is None else arithmetic.clamp(index, -n, n - 1) for index, n in pairs]


@ATEN.add("_unsafe_masked_index")
def _masked_index(x: Tensor, mask: Tensor, indices: Index, fill: float, *, call: Call) -> Tensor:
    """PyTorch's decomposition takes a negative index for zero, and its kernel doesn't."""
    if not x.size:
        return full(call.shape, fill, x.dtype)
    return where(mask, _index(x, indices=_clamped(x, indices)), fill)


@ATEN.add("one_hot.default")
def _one_hot(index: Tensor, *, num_classes: int) -> Tensor:
    return indexing.one_hot(indexing.checked(index, num_classes, from_end=False), num_classes, -1)


@ATEN.add("index_put _unsafe_index_put")
def _index_put(x: Tensor, *, indices: Index, values: Tensor, accumulate: bool) -> Tensor:
    values, given = values.astype(x.dtype), [each for each in indices if each is not None]
    if len(given) == 1 and _is_mask(mask := given[0]):
        return _put_masked(x, mask, indices.index(mask), values, accumulate=accumulate)
    values = values.reshape(
        values.shape[next((a for a, n in enumerate(values.shape) if n != 1), values.rank) :]
    )
    return indexing.put(x, _from_start(x, indices), values, "add" if accumulate else None)


def _put_masked(x: Tensor, mask: Tensor, axis: int, values: Tensor, *, accumulate: bool) -> Tensor:
    """The values have one row for each true element of the mask, or one for all."""
    merged = x.reshape((*x.shape[:axis], mask.size, *x.shape[axis + mask.rank :]))
    mask, values = mask.astype("bool").reshape((mask.size,)), values.of_rank(merged.rank)
    if (rows := values.shape[axis]) != 1:
        forbid(~_count(mask).eq(rows), f"is given {rows} values for another count of places")
        values = indexing.take(values, _running(mask) - 1, axis)
    updated = merged + values if accumulate else values
    return where(mask.along(axis, merged.rank), updated, merged).reshape(x.shape)


def _count(mask: Tensor) -> Tensor:
    return reductions.total(mask.astype("int64"), None)


def _running(mask: Tensor) -> Tensor:
    return reductions.scan("add", mask.astype("int64").reshape((mask.size,)), 0)


@ATEN.add("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor, *, call: Call) -> Tensor:
    mask = mask.expand(call.shape)
    forbid(_count(mask) > source.size, "has more places than values")
    values = indexing.take(source.reshape((source.size,)), _running(mask) - 1, 0)
    return where(mask, values.reshape(call.shape), x)


@ATEN.add("put")
def _put(x: Tensor, index: Tensor, source: Tensor, *, accumulate: bool) -> Tensor:
    flat, source = x.reshape((x.size,)), source.reshape(index.shape)
    return _index_put(flat, indices=[index], values=source, accumulate=accumulate).reshape(x.shape)


def _reduced(put: Put, x: Tensor, updates: Tensor, reduce: str | None, keep: bool) -> Tensor:
    """Unless `keep` is set, an element that has an update doesn't count itself."""
    function = None if reduce is None else _FUNCTIONS[reduce]
    if function is not None and not keep:
        x = put(x, full(updates.shape, reductions.identity(function, x.dtype), x.dtype), None)
    result = put(x, updates, function)
    if reduce != "mean":
        return result
    counts = put(full(x.shape, keep, x.dtype), full(updates.shape, 1, x.dtype), "add")
    counts = counts.map("maximum", 1)
    return result / counts if is_float(x.dtype) else arithmetic.floor_divide(result, counts)


def _scatters(names: str, default: str | None) -> None:
    @ATEN.add(names)
    def convert(
        x: Tensor,
        dim: int,
        index: Tensor,
        source: Operand,
        *,
        reduce: str | None = default,
        include_self: bool = True,
    ) -> Tensor:
        if not index.size:
            return x
        index = _inside(index, x, dim)
        updates = (
            _vector(source) if isinstance(source, Tensor) else full(index.shape, source, x.dtype)
        )

        def put(data: Tensor, values: Tensor, function: str | None) -> Tensor:
            return indexing.put_along(data, index, values, dim, function)

        return _reduced(put, _vector(x), updates, reduce, include_self)


_scatters("scatter scatter_reduce", None)
_scatters("scatter_add", "add")


def _scatters_rows(name: str, default: str | None) -> None:
    @ATEN.add(name)
    def convert(
        x: Tensor,
        dim: int,
        index: Tensor,
        source: Tensor,
        *,
        reduce: str | None = default,
        include_self: bool = True,
        alpha: float = 1,
    ) -> Tensor:
        places = [*[None] * x.axis(dim), _inside(index, x, dim)]

        def put(data: Tensor, values: Tensor, function: str | None) -> Tensor:
            return indexing.put(data, places, values, function)

        return _reduced(put, _vector(x), scaled(_vector(source), alpha), reduce, include_self)


_scatters_rows("index_copy index_reduce", None)
_scatters_rows("index_add", "add")


@ATEN.add("slice_scatter")
def _slice_scatter(
    x: Tensor, source: Tensor, *, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    (first, count), source = picked(x.shape[dim], start, end, step), source.astype(x.dtype)
    if step == 1 and count:
        parts = [x.slice(dim, 0, first), source, x.slice(dim, first + count, None)]
        return indexing.concat(parts, dim)
    places = iota(x.shape[dim]).slice(0, start, end, step)
    return indexing.put(x, [*[None] * x.axis(dim), places], source, None)


@ATEN.add("select_scatter")
def _select_scatter(x: Tensor, source: Tensor, *, dim: int, index: int) -> Tensor:
    index, source = index + x.shape[dim] * (index < 0), source.unsqueeze(x.axis(dim))
    return _slice_scatter(x, source, dim=dim, start=index, end=index + 1, step=1)


@ATEN.add("diagonal_scatter")
def _diagonal_scatter(x: Tensor, source: Tensor, *, offset: int, dim1: int, dim2: int) -> Tensor:
    places = indexing.diagonal(iota(x.size).reshape(x.shape), offset, dim1, dim2)
    return indexing.put(x.reshape((x.size,)), [places], source.astype(x.dtype), None).reshape(
        x.shape
    )


@ATEN.add("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, *, output_size: int) -> Tensor:
    ends = _running(repeats)
    forbid((repeats < 0) | ~_count(repeats).eq(output_size), "has repeats that don't fit its size")
    return reductions.searchsorted(ends, iota(output_size), right=True)


@ATEN.add("nonzero_static")
def _nonzero_static(x: Tensor, *, size: int, fill_value: int) -> Tensor:
    flat = reductions.searchsorted(_running(x.astype("bool")), iota(size), right=True)
    places = [flat / math.prod(x.shape[a + 1 :]) for a in range(x.rank)]
    places = [each.map("fmod", n) for each, n in zip(places, x.shape, strict=True)]
    return where((flat < x.size).unsqueeze(1), indexing.stack(places, 1), fill_value)


@ATEN.add("segment_reduce", "unsafe")
def _segment_reduce(
    x: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    initial: float | None,
    call: Call,
) -> Tensor:
    """What lies in no segment has an index out of range, and is dropped."""
    given = (
        offsets if lengths is None else indexing.pad(reductions.scan("add", lengths, -1), [1], [0])
    )
    assert given is not None
    edges, size = given.astype("int64"), x.shape[axis]
    counts = (edges.slice(-1, 1, None) - edges.slice(-1, 0, -1)).along(0, x.rank)
    forbid(counts < 0, "has a segment of negative length")
    forbid((edges < 0) | (edges > size), "has a segment beyond its data")
    places = iota(size).expand((*edges.shape[:-1], size))
    index = (reductions.searchsorted(edges, places, right=True) - 1).along(0, x.rank)
    function = _FUNCTIONS[{"max": "amax", "min": "amin"}.get(reduce, reduce)]
    start = full(
        call.shape, reductions.identity(function, x.dtype) if initial is None else initial, x.dtype
    )
    result = indexing.put_along(start, index.expand(x.shape), x, axis, function)
    if reduce != "mean":
        return result
    return result / (counts if initial is None else counts.map("maximum", 1)).astype(x.dtype)


@ATEN.add("_embedding_bag _embedding_bag_forward_only", "scale_grad_by_freq sparse")
def _embedding_bag(
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    *,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
) -> list[Tensor | None]:
    """Its other results serve the backward pass. Padding goes to a bag beyond the last."""
    bags = offsets.size - include_last_offset
    edges = indexing.pad(offsets, [0], [1], index.size)
    forbid(edges.slice(0, 1, None) < offsets, "has offsets that fall, or pass the last index")
    forbid(~edges.select(0, 0).eq(0), "has offsets that don't start at 0")
    rows = _embedding(table, index).widened()
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.widened().unsqueeze(1)
    bag = reductions.searchsorted(offsets.astype("int64"), iota(index.size), right=True) - 1
    bag = where(index.eq(padding_idx), bags, bag)

    def put(data: Tensor, values: Tensor, function: str | None) -> Tensor:
        return indexing.put(data, [bag], values, function)

    empty = full((bags, rows.shape[1]), 0, rows.dtype)
    return [_reduced(put, empty, rows, ("sum", "mean", "amax")[mode], keep=False), None, None, None]
