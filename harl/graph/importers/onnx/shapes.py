"""Constants, shapes, views, joins and pads."""

import math

import numpy as np

from harl.core.dtypes import Array
from harl.core.json_lines import Json
from harl.graph.importers.converters import OUT_OF_SCOPE
from harl.graph.importers.onnx.registry import (
    ONNX,
    Call,
    Given,
    Optional,
    Value,
    dtype_of,
    number,
    numbers,
    value_of,
)
from harl.graph.ops import indexing
from harl.graph.ops.tensor import (
    Operand,
    Tensor,
    UnsupportedError,
    broadcast_shape,
    constant,
    full,
    iota,
)
from harl.sizes.symbolic import most, varies

ONNX.add_all(
    {
        "Identity": lambda x: x,
        "Shape": lambda x, *, start, end: constant(x.shape[start:end], "int64"),
        "Size": lambda x: constant(math.prod(x.shape)),
        "Expand": lambda x, shape: x.expand(broadcast_shape(x.shape, tuple(numbers(shape)))),
        "Transpose": lambda x, *, perm: x.permute(perm or range(x.rank)[::-1]),
        "Concat": lambda *parts, axis: indexing.concat([p for p in parts if p.size] or parts, axis),
        "Tile": lambda x, repeats: indexing.tile(x, numbers(repeats)),
        "Trilu": lambda x, k=0, *, upper: indexing.triangle(x, k, upper=upper),
    }
)


@ONNX.add("Constant")
def _constant(
    *, value: Array | None, value_float: Json, value_floats: Json, value_int: Json, value_ints: Json
) -> Value:
    if value is not None:
        return value_of(value)
    floats = value_floats if value_float is None else value_float
    if floats is None:
        return constant(value_ints if value_int is None else value_int, "int64")
    return constant(floats, "float32")


@ONNX.add("ConstantOfShape")
def _filled(shape: Tensor, *, value: Array | None) -> Tensor:
    value = np.zeros(1, np.float32) if value is None else value
    return full(numbers(shape), value.item(), value.dtype.name)


@ONNX.add("EyeLike")
def _eye(x: Tensor, *, dtype: int | None, k: int) -> Tensor:
    return constant(np.eye(x.shape[0], x.shape[1], k), dtype_of(dtype) if dtype else x.dtype)


@ONNX.add("Range", "stash_type")
def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, step = number(start), number(delta)
    if varies(first, last := number(limit)):
        count = most(-((first - last) // step), 0)
        return (
            iota(count, dtype=start.dtype) * step + first
            if (first, step) != (0, 1)
            else iota(count, dtype=start.dtype)
        )
    count = max(math.ceil(number(limit.widened() - start.widened()) / step), 0)
    return constant(first + np.arange(count) * step, start.dtype)


@ONNX.add("Dropout", "seed")
def _dropout(
    x: Tensor, ratio: Given = 0.5, training_mode: Optional = None
) -> tuple[Tensor, Tensor]:
    if number(training_mode) and number(ratio):
        raise UnsupportedError(f"is in training mode, which {OUT_OF_SCOPE}")
    return x, full(x.shape, True, "bool")


@ONNX.add("Reshape")
def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = enumerate(numbers(shape))
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


@ONNX.add("Flatten")
def _flatten(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@ONNX.add("Squeeze")
def _squeeze(x: Tensor, axes: Given) -> Tensor:
    return x.squeeze(*(numbers(axes) or [a for a, size in enumerate(x.shape) if size == 1]))


@ONNX.add("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Given) -> Tensor:
    rank = x.rank + len(axes := numbers(axes))
    for axis in sorted(each % rank for each in axes):
        x = x.unsqueeze(axis)
    return x


@ONNX.add("Slice")
def _slice(x: Tensor, starts: Given, ends: Given, axes: Given, steps: Given) -> Tensor:
    starts = numbers(starts)
    axes, steps = numbers(axes) or range(len(starts)), numbers(steps) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, numbers(ends), steps, strict=True):
        # Going backwards from before the first element, ONNX takes that one, and Python none.
        x = x.slice(axis, most(start, -x.shape[axis]) if step < 0 else start, end, step)
    return x


@ONNX.add("Split")
def _split(
    x: Tensor, split: Given, *, axis: int, num_outputs: int | None, call: Call
) -> list[Tensor]:
    if sizes := numbers(split):
        return x.split(axis, sizes)
    count = num_outputs or len(call.used)
    size = -(-x.shape[axis] // count)
    return [x.slice(axis, part * size, (part + 1) * size) for part in range(count)]


@ONNX.add("Pad")
def _pad(x: Tensor, pads: Given, value: Operand = 0, axes: Optional = None, *, mode: str) -> Tensor:
    widths = np.zeros((2, x.rank), object)
    widths[:, slice(None) if axes is None else numbers(axes)] = np.array(
        numbers(pads), object
    ).reshape(2, -1)
    if mode == "constant":
        value = 0 if isinstance(value, Tensor) and not value.size else value
        return indexing.pad(x, widths[0].tolist(), widths[1].tolist(), value)
    cut, grown = widths.clip(max=0).tolist(), widths.clip(min=0).tolist()
    return indexing.pad_from_inside(indexing.pad(x, cut[0], cut[1]), grown[0], grown[1], mode)


@ONNX.add("DepthToSpace")
def _to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize, blocksize, -1)).move(3, 1)
    else:
        x = x.unflatten(1, (-1, blocksize, blocksize))
    return x.permute([0, 1, 4, 2, 5, 3]).flatten(4).flatten(2, 3)


@ONNX.add("SpaceToDepth")
def _to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return x.permute([0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]).flatten(1, 3)
