"""The tensor expressions that a network's heavy operators become.

Activations have their channels last. Constant weights are stored as panels: `[n // lanes, terms...,
n % lanes]`, so that a register tile of any width reads them in order, and no kernel packs any.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from harl.measure.arguments import Array


@dataclass(frozen=True)
class Window:
    """Each has a value for each axis of the image."""

    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]

    def taps(self, at: Sequence[Any], offsets: Sequence[Any]) -> list[Any]:
        steps = zip(at, offsets, self.strides, self.dilations, strict=True)
        return [x * stride + r * dilation for x, r, stride, dilation in steps]


def panels(weights: Array, width: int, *, batched: bool = False) -> Array:
    """Of weights whose last axis is the output's. It is padded with zeros to whole panels."""
    spare = [(0, 0)] * (weights.ndim - 1) + [(0, -weights.shape[-1] % width)]
    split = np.pad(weights, spare).reshape(*weights.shape[:-1], -1, width)
    return np.moveaxis(split, -2, int(batched))


def dense(data: te.Tensor, weights: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, data.shape[1]), "k")
    shape = data.shape[0], _columns(weights)
    return _sums(shape, lambda m, n: (data[m, k], _weight(weights, [k], n)), [k], "dense")


def convolution(
    data: te.Tensor, weights: te.Tensor, window: Window, image: Sequence[int]
) -> te.Tensor:
    source = bordered(data, window.before, window.after)
    terms = [te.reduce_axis((0, size), f"r{i}") for i, size in enumerate(weights.shape[1:-1])]

    def factors(*index: Any) -> tuple[Any, Any]:
        n, *at, c = index
        return source(n, *window.taps(at, terms[:-1]), terms[-1]), _weight(weights, terms, c)

    return _sums((data.shape[0], *image, _columns(weights)), factors, terms, "conv")


def depthwise(
    data: te.Tensor, weights: te.Tensor, window: Window, image: Sequence[int]
) -> te.Tensor:
    """Its weights are `[taps..., channel]`."""
    source = bordered(data, window.before, window.after)
    terms = [te.reduce_axis((0, size), f"r{i}") for i, size in enumerate(weights.shape[:-1])]

    def factors(*index: Any) -> tuple[Any, Any]:
        n, *at, c = index
        return source(n, *window.taps(at, terms), c), weights(*terms, c)

    return _sums((data.shape[0], *image, data.shape[-1]), factors, terms, "depthwise")


def matmul(a: te.Tensor, b: te.Tensor, orders: Sequence[Sequence[int]]) -> te.Tensor:
    """The permutations of both operands and of the product are done by indexing."""
    of_a, of_b, of_product = orders
    left, right = ([int(t.shape[axis]) for axis in o] for t, o in ((a, of_a), (b, of_b)))
    shape = [*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1]]
    k = te.reduce_axis((0, a.shape[of_a[-1]]), "k")

    def read(tensor: te.Tensor, order: Sequence[int], index: list[Any]) -> Any:
        sizes = [*shape[:-2], *(int(tensor.shape[d]) for d in order[-2:])][-len(order) :]
        placed = sorted(zip(order, sizes, index[-len(order) :], strict=True))
        return tensor(*(i if int(tensor.shape[d]) == size else 0 for d, size, i in placed))

    def factors(*index: Any) -> tuple[Any, Any]:
        *batch, m, n = (index[list(of_product).index(axis)] for axis in range(len(shape)))
        return read(a, of_a, [*batch, m, k]), read(b, of_b, [*batch, k, n])

    return _sums([_extent(shape[axis]) for axis in of_product], factors, [k], "matmul")


def softmax(x: te.Tensor, *, masked: bool = False) -> te.Tensor:
    """Along rows. If `masked`, a row of minus infinity gives zeros, as in PyTorch's attention."""
    j, k = (te.reduce_axis((0, x.shape[1]), name) for name in "jk")
    rows = x.shape[:1]
    peak = te.compute(rows, lambda i: te.max(_wide(x[i, j]), axis=j), "peak")
    exp = te.compute(x.shape, lambda i, c: te.exp(_wide(x[i, c]) - peak[i]), "exp")
    total = te.compute(rows, lambda i: te.sum(exp[i, k], axis=k), "total")
    zero, one = (tirx.const(value, str(exp.dtype)) for value in (0, 1))

    def element(i: Any, c: Any) -> Any:
        divisor = tirx.Select(total[i].equal(zero), one, total[i]) if masked else total[i]
        return (exp[i, c] * (one / divisor)).astype(str(x.dtype))

    return te.compute(x.shape, element, "softmax")


def layer_norm(x: te.Tensor, gain: te.Tensor, bias: te.Tensor, epsilon: float) -> te.Tensor:
    """Along rows, in two passes. TVM's takes the mean's square from the mean square."""
    j, k = (te.reduce_axis((0, x.shape[1]), name) for name in "jk")
    total = te.compute(x.shape[:1], lambda i: te.sum(_wide(x[i, j]), axis=j), "total")
    one, share, floor = (tirx.const(v, str(total.dtype)) for v in (1, 1 / int(x.shape[1]), epsilon))

    def centred(i: Any, c: Any) -> Any:
        return _wide(x[i, c]) - total[i] * share

    def element(i: Any, c: Any) -> Any:
        scale = one / te.sqrt(squares[i] * share + floor)
        return (centred(i, c) * scale * _wide(gain[c]) + _wide(bias[c])).astype(str(x.dtype))

    squares = te.compute(
        x.shape[:1], lambda i: te.sum(centred(i, k) * centred(i, k), axis=k), "squares"
    )
    return te.compute(x.shape, element, "layer_norm")


def bordered(data: te.Tensor, before: Sequence[int], after: Sequence[int]) -> te.Tensor:
    """Zeros around the image."""
    if not any(before) and not any(after):
        return data
    batch, *image, channels = data.shape

    def element(*index: Any) -> Any:
        n, *at, c = index
        at = [x - width for x, width in zip(at, before, strict=True)]
        inside = [te.all(x >= 0, x < size) for x, size in zip(at, image, strict=True)]
        return te.if_then_else(te.all(*inside), data(n, *at, c), tirx.const(0, str(data.dtype)))

    sizes = [sum(each) for each in zip(image, before, after, strict=True)]
    return te.compute((batch, *sizes, channels), element, "border")


def _sums(shape: Sequence[Any], factors: Any, terms: list[Any], name: str) -> te.Tensor:
    """16-bit floats are summed in float32, as PyTorch's are."""
    dtypes = []

    def element(*index: Any) -> Any:
        a, b = map(tirx.convert, factors(*index))
        dtypes.append(str(a.ty.dtype))
        return te.sum(_wide(a) * _wide(b), axis=terms)

    sums = te.compute([_extent(size) for size in shape], element, name)
    if str(sums.dtype) == dtypes[0]:
        return sums
    return te.compute(sums.shape, lambda *i: sums(*i).astype(dtypes[0]), "rounded")


def _weight(weights: te.Tensor, terms: Sequence[Any], column: Any) -> Any:
    count, width = int(weights.shape[0]), weights.shape[-1]
    return weights(
        *((column // width, *terms, column % width) if count > 1 else (0, *terms, column))
    )


def _columns(weights: te.Tensor) -> int:
    return math.prod(int(weights.shape[axis]) for axis in (0, -1))


def _extent(size: Any) -> Any:
    return tirx.IntImm("int64", int(size))


def _wide(value: Any) -> Any:
    value = tirx.convert(value)
    return value.astype("float32") if str(value.ty.dtype).endswith("float16") else value
