"""A 3x3 convolution in Winograd's form, with its weights transformed once, as three kernels.

The data is cut into tiles, each is transformed, and the products for each place in a tile are one
matrix product. The last kernel is the end of the generator's rewrite, so it also has the image and
the weights, to sum an unsafe tile directly.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import te, tirx

from harl.core.dtypes import Array
from harl.core.hardware import Hardware
from harl.graph.kernels.fused import fused
from harl.graph.kernels.recipe import Recipe
from harl.graph.kernels.scalars import Expr
from harl.graph.ops.primitives import Contract, Pad, Shape, View
from harl.graph.ops.tensor import Tensor, constant, node, placeholder
from harl.graph.passes.fusion import Kernel
from harl.graph.settings import WINOGRAD
from harl.kernels import expr
from harl.kernels.cpu.emitter import emitted
from harl.kernels.program import Program
from harl.kernels.rewrites import rewritten, winograd_of
from harl.kernels.rewrites.toom_cook import transforms
from harl.kernels.rewrites.winograd import transformed_by
from harl.search_policies.sketches.cpu.plans.stored import StoredPlan, read
from harl.search_policies.sketches.cpu.plans.structures import first_structure
from harl.tir.printer import printed

_WINDOWS = View((0,) * 4, tuple(tuple(int(a == b) for b in range(4)) for a in (0, 1, 2, 1, 2, 3)))
_SIZES = 2, 4


def tile_for(output: Sequence[int], channels: int, hardware: Hardware) -> int | None:
    """The size of tile that promises most; None if it is not worth a trial."""
    batch, height, width, filters = output
    weight_cost = WINOGRAD.weight_cost * hardware.lanes(4)

    def cost(size: int) -> float:
        tiles = batch * math.ceil(height / size) * math.ceil(width / size)
        moving = tiles * WINOGRAD.transform_cost * (1 / channels + 1 / filters) / 2
        return (size + 2) ** 2 * (tiles + weight_cost + moving)

    best = min(_SIZES, key=cost)
    pays = cost(best) < WINOGRAD.min_saving * 9 * (batch * height * width + weight_cost)
    return best if pays and min(channels, filters) >= WINOGRAD.min_channels else None


def winograd(kernel: Kernel, hardware: Hardware) -> list[Recipe] | None:
    """A kernel whose product is a plain 3x3 convolution, as three. None if that doesn't promise."""
    product = next((t for t in kernel.members if isinstance(t.op, Contract)), None)
    if product is None or hardware.gpu is not None or (found := _image(product, kernel)) is None:
        return None
    (data, before), panels = found, product.operands[1]
    batch, *image, filters = product.shape
    if (size := tile_for(product.shape, channels := data.shape[-1], hardware)) is None:
        return None
    assert panels.value is not None
    tiles, span = [math.ceil(extent / size) for extent in image], size + 2
    shape = batch * math.prod(tiles), span**2, filters
    ending = _ending(func := fused(kernel), shape, size, hardware)
    if ending is None or not _is_spread(taps := _by_tap(panels.value)):
        return None
    _, of_weights, of_data = transforms(size, 3)
    weights = constant(np.tensordot(np.kron(of_weights, of_weights), taps, 1), "float32")

    transformed = placeholder("tiles", (batch, *tiles, span, span, channels), "float32")
    rows = transformed.reshape((-1, span**2, channels))
    op = Contract((0, 1, 2), (1, 2, 3), (0, 1, 3), panel=panels.shape[-1])
    products = node(op, [rows, weights], shape, "float32")

    def first() -> tirx.PrimFunc:
        x = te.placeholder(data.shape, "float32", "p0")
        return te.create_prim_func([x, _transform_data(x, of_data, before, tiles)])

    parameters = [tirx.decl_buffer(shape, "float32", "sums"), *func.params]
    empty = tirx.PrimFunc(parameters, tirx.Evaluate(0), attrs=func.attrs)
    last = empty.with_attr("tirx.is_scheduled", True)
    middle, key = Kernel([products], [rows, weights]), (kernel.key(), size)
    return [
        Recipe(
            "winograd_in", (data.shape, transformed.shape, before), first, [data], [transformed]
        ),
        Recipe("winograd", middle.key(), lambda: fused(middle), middle.parameters, [products]),
        Recipe(
            "winograd_out",
            key,
            lambda: last,
            [products, *kernel.parameters],
            [kernel.result],
            finish=lambda: _written(ending, size, last, hardware),
        ),
    ]


def is_favoured(way: Sequence[Recipe]) -> bool:
    """With few tiles, transforming the weights at each call would be much of the work."""
    return bool(way[1].results[0].shape[0] < WINOGRAD.few_tiles)


def _image(product: Tensor, kernel: Kernel) -> tuple[Tensor, Shape] | None:
    """The image and the zeros before it, if the product is a 3x3 convolution with steps of one."""
    windows = product.operands[0]
    packed = isinstance(product.op, Contract) and product.op.panel is not None
    if not packed or product.dtype != "float32" or windows.op != _WINDOWS:
        return None
    (data,) = windows.operands
    before: Shape = (0, 0, 0, 0)
    if windows.shape[3:5] != (3, 3) or windows not in kernel.members:
        return None
    if isinstance(data.op, Pad) and data in kernel.members:
        (inner, filler), before = data.operands, data.op.before
        if filler.value != 0 or inner.shape[::3] != data.shape[::3]:
            return None
        data = inner
    return (data, before[1:3]) if data in kernel.parameters else None


def _ending(func: tirx.PrimFunc, shape: Shape, size: int, hardware: Hardware) -> Program | None:
    """From the sums, as [tile, place, filter], through the convolution's epilogue."""
    if isinstance(direct := read(tvm.IRModule({"main": func})), str):
        return None
    sums = expr.Buffer("sums", "float32", tuple(map(expr.index, shape)))

    def total(tile: expr.Expr, place: Sequence[int], column: expr.Expr) -> expr.Expr:
        return expr.load(sums, [tile, place[0] * (size + 2) + place[1], column])

    plain = rewritten(direct, (), hardware.cores, hardware.vector_bytes)
    found = transformed_by(plain, (size, size), hardware.vector_bytes, total)
    if not found.readers[sums.name]:
        return None
    return Program((sums, *found.arguments), found.stages)


def _written(
    ending: Program, size: int, signature: tirx.PrimFunc, hardware: Hardware
) -> tirx.PrimFunc:
    """It isn't tuned."""
    found = first_structure(ending, (winograd_of((size, size)),), hardware)
    instructions = StoredPlan.of(found, hardware).instructions
    nest = emitted(found.structure, found.knobs, hardware.cores, instructions)
    return printed(nest, signature)["main"]


def _is_spread(taps: Array) -> bool:
    """Whether all are finite, and none outweighs the rest of its filter together."""
    sizes = abs(taps.astype("float64"))
    return bool(np.isfinite(sizes).all() and (2 * sizes.max((0, 2)) <= sizes.sum((0, 2))).all())


def _by_tap(panels: Array) -> Array:
    """From [panel, row, column, channel, lane] to [tap, panel, channel, lane]."""
    return np.moveaxis(panels.reshape(len(panels), 9, *panels.shape[3:]), 1, 0)


def _transform_data(
    data: te.Tensor, matrix: Array, before: Sequence[int], tiles: Sequence[int]
) -> te.Tensor:
    span = len(matrix)
    size, (batch, *image, channels) = span - 2, data.shape
    after = [n * size + 2 - int(e) - b for n, e, b in zip(tiles, image, before, strict=True)]
    source = _bordered(data, before, after)
    shape = batch, *tiles, span, span, channels

    def down(n: Expr, y: Expr, x: Expr, a: Expr, j: Expr, c: Expr) -> Expr:
        return _row(matrix, a, lambda i: source[n, y * size + i, x * size + j, c])

    def across(n: Expr, y: Expr, x: Expr, a: Expr, b: Expr, c: Expr) -> Expr:
        return _row(matrix, b, lambda j: columns[n, y, x, a, j, c])

    columns = te.compute(shape, down, "columns")
    return te.compute(shape, across, "tiles")


def _bordered(data: te.Tensor, before: Sequence[int], after: Sequence[int]) -> te.Tensor:
    """Zeros around the image."""
    if not any(before) and not any(after):
        return data
    batch, *image, channels = data.shape

    def element(*index: Expr) -> Expr:
        n, *at, c = index
        at = [x - width for x, width in zip(at, before, strict=True)]
        inside = [te.all(x >= 0, x < size) for x, size in zip(at, image, strict=True)]
        return te.if_then_else(te.all(*inside), data(n, *at, c), tirx.const(0, str(data.dtype)))

    sizes = [sum(each) for each in zip(image, before, after, strict=True)]
    return te.compute((batch, *sizes, channels), element, "border")


def _row(matrix: Array, row: Expr, element: Callable[[int], Expr]) -> Expr:
    """A row of a matrix times a vector. Once `row` is unrolled, only its own terms are left."""

    def product(weights: Array) -> Expr:
        terms = [element(i) * float(weight) for i, weight in enumerate(weights) if weight]
        return functools.reduce(operator.add, terms)

    value = product(matrix[-1])
    for index in reversed(range(len(matrix) - 1)):
        value = tirx.Select(row == index, product(matrix[index]), value)
    return value
