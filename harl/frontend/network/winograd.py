"""Winograd's 3x3 convolution, F(2, 3) and F(4, 3), as three kernels.

After Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). The data is cut
into tiles, each is transformed, and the products for each place in a tile are one matrix product.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import polynomial
from tvm import te, tirx

from harl.core.hardware import Hardware
from harl.frontend.network import kernels
from harl.frontend.network.graph import OPAQUE, OUTPUT_FUSABLE, Graph, constant, shape_of
from harl.measure.arguments import Array

POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
"""Where each size of tile interpolates, beside infinity. The data's transforms stay whole."""
MIN_CHANNELS = 32
MIN_SAVING = 0.9
WEIGHT_COST = 0.75
"""Reading a weight from memory takes as long as this many multiplications of whole vectors."""
TRANSFORM_COST = 64
"""The multiplications that transforming and moving one element is worth."""


def tile_for(output: Sequence[int], channels: int, hardware: Hardware) -> int | None:
    """The size of tile that promises most; None if it is not worth a trial."""
    batch, height, width, filters = output
    weight_cost = WEIGHT_COST * hardware.lanes(4)

    def cost(size: int) -> float:
        tiles = batch * math.ceil(height / size) * math.ceil(width / size)
        moving = tiles * TRANSFORM_COST * (1 / channels + 1 / filters) / 2
        return (size + 2) ** 2 * (tiles + weight_cost + moving)

    best = min(POINTS, key=cost)
    pays = cost(best) < MIN_SAVING * 9 * (batch * height * width + weight_cost)
    return best if pays and min(channels, filters) >= MIN_CHANNELS else None


def convolve(
    graph: Graph,
    data: Any,
    weights: Array,
    before: Sequence[int],
    output: Sequence[int],
    size: int,
    width: int,
) -> Any:
    """`weights` are HWIO, and are stored as panels of `width`."""
    of_sums, of_weights, of_data = _transforms(size)
    batch, *image, filters = output
    tiles = [math.ceil(extent / size) for extent in image]
    span = size + 2
    spread = np.tensordot(np.kron(of_weights, of_weights), weights.reshape(9, -1, filters), 1)
    packed = constant(kernels.panels(spread.astype(weights.dtype), width, batched=True))

    transformed = graph.kernel(
        lambda x: _transform_data(x, of_data, before, tiles),
        data,
        name="winograd_in",
        pattern=OPAQUE,
    )
    rows = graph.reshape(transformed, (batch * math.prod(tiles), span**2, shape_of(data)[-1]))
    products = graph.kernel(_products, rows, packed, name="winograd", pattern=OPAQUE)
    return graph.kernel(
        lambda x: _transform_sums(x, of_sums, image),
        graph.reshape(products, (batch, *tiles, span, span, filters)),
        name="winograd_out",
        pattern=OUTPUT_FUSABLE,
    )


def _transforms(size: int) -> tuple[Array, Array, Array]:
    """The paper's A transposed, G, and B transposed, by Toom-Cook interpolation."""
    points = np.array(POINTS[size], float)
    others = [np.delete(points, i) for i in range(len(points))]
    scales = np.array([[np.prod(p - rest)] for p, rest in zip(points, others, strict=True)])

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    of_data = [[*polynomial.polyfromroots(rest), 0] for rest in others]
    of_weights = evaluation(3) / np.vstack([scales, [[1]]])
    return evaluation(size).T, of_weights, np.array([*of_data, polynomial.polyfromroots(points)])


def _transform_data(
    data: te.Tensor, matrix: Array, before: Sequence[int], tiles: Sequence[int]
) -> te.Tensor:
    span = len(matrix)
    size, (batch, *image, channels) = span - 2, data.shape
    after = [n * size + 2 - int(e) - b for n, e, b in zip(tiles, image, before, strict=True)]
    source = kernels.bordered(data, before, after)
    shape = [tirx.IntImm("int64", int(e)) for e in (batch, *tiles, span, span, channels)]

    def down(n: Any, y: Any, x: Any, a: Any, j: Any, c: Any) -> Any:
        return _row(matrix, a, lambda i: source[n, y * size + i, x * size + j, c])

    def across(n: Any, y: Any, x: Any, a: Any, b: Any, c: Any) -> Any:
        return _row(matrix, b, lambda j: columns[n, y, x, a, j, c])

    columns = te.compute(shape, down, "columns")
    return te.compute(shape, across, "tiles")


def _products(data: te.Tensor, weights: te.Tensor) -> te.Tensor:
    k, width = te.reduce_axis((0, data.shape[2]), "k"), weights.shape[-1]
    return te.compute(
        (*data.shape[:2], weights.shape[1] * width),
        lambda t, p, n: te.sum(data[t, p, k] * weights[p, n // width, k, n % width], axis=k),
        "winograd",
    )


def _transform_sums(sums: te.Tensor, matrix: Array, image: Sequence[int]) -> te.Tensor:
    batch, *tiles, span, _, channels = sums.shape
    size, height, width = (tirx.IntImm("int64", extent) for extent in (len(matrix), *image))

    def down(n: Any, y: Any, x: Any, i: Any, b: Any, c: Any) -> Any:
        return _row(matrix, i, lambda a: sums[n, y, x, a, b, c])

    def across(n: Any, y: Any, x: Any, i: Any, j: Any, c: Any) -> Any:
        return _row(matrix, j, lambda b: columns[n, y, x, i, b, c])

    columns = te.compute((batch, *tiles, size, span, channels), down, "columns")
    pixels = te.compute((batch, *tiles, size, size, channels), across, "tiles")
    return te.compute(
        (batch, height, width, channels),
        lambda n, y, x, c: pixels[n, y // size, x // size, y % size, x % size, c],
        "image",
    )


def _row(matrix: Array, row: Any, element: Callable[[int], Any]) -> Any:
    """A row of a matrix times a vector. Once `row` is unrolled, only its own terms are left."""

    def product(weights: Array) -> Any:
        terms = [element(i) * float(weight) for i, weight in enumerate(weights) if weight]
        return functools.reduce(operator.add, terms)

    value = product(matrix[-1])
    for index in reversed(range(len(matrix) - 1)):
        value = tirx.Select(row == index, product(matrix[index]), value)
    return value
