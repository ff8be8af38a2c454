"""The generator's Winograd rewrite, cut at its product, so that weights are transformed only once.

The stages before the product transform the image's tiles, and are one kernel. The product is a
kernel that is tuned like any other, with the transformed weights as a constant. The stages after
it also get the image and the weights, to sum an unsafe tile directly.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from harl.core.dtypes import Array
from harl.core.hardware import Hardware
from harl.graph.kernels.fused import fused, program_of
from harl.graph.kernels.planned import planned
from harl.graph.kernels.recipe import Recipe
from harl.graph.ops.primitives import Contract, Pad, Shape, View
from harl.graph.ops.tensor import Tensor, constant, node, placeholder
from harl.graph.passes.fusion import Kernel
from harl.graph.settings import WINOGRAD
from harl.kernels import expr
from harl.kernels.program import Program
from harl.kernels.rewrites import rewritten, winograd_of
from harl.kernels.rewrites.toom_cook import transforms
from harl.kernels.rewrites.winograd import after_product, before_product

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
    sizes, tiles = (size, size), batch * math.prod(math.ceil(extent / size) for extent in image)
    if isinstance(direct := program_of(kernel), str):
        return None
    direct = rewritten(direct, (), hardware.cores, hardware.vector_bytes)
    sums = expr.Buffer("sums", "float32", tuple(map(expr.index, (tiles, (size + 2) ** 2, filters))))
    ending = after_product(direct, sizes, hardware.vector_bytes, sums)
    if ending is None or not _is_spread(taps := _by_tap(panels.value)):
        return None
    of_weights = transforms(size, 3).of_weights
    weights = constant(np.tensordot(np.kron(of_weights, of_weights), taps, 1), "float32")
    rows = placeholder("tiles", (tiles, (size + 2) ** 2, channels), "float32")
    op = Contract((0, 1, 2), (1, 2, 3), (0, 1, 3), panel=panels.shape[-1])
    products = node(op, [rows, weights], (*rows.shape[:2], filters), "float32")
    middle, place = Kernel([products], [rows, weights]), kernel.parameters.index(data)

    def beginning() -> Program:
        found = before_product(direct, sizes, hardware.vector_bytes)
        return replace(found, arguments=(found.arguments[place], found.arguments[-1]))

    def part(name: str, key: Hashable, program: Callable[[], Program], *tensors: Tensor) -> Recipe:
        return planned(name, key, program, tensors, hardware, (winograd_of(sizes),))

    last = products, *kernel.parameters, kernel.result
    return [
        part("winograd_in", (data.shape, product.shape[:3], before, size), beginning, data, rows),
        Recipe("winograd", middle.key(), lambda: fused(middle), middle.parameters, [products]),
        part("winograd_out", (kernel.key(), size), lambda: ending, *last),
    ]


def is_favoured(way: Sequence[Recipe]) -> bool:
    """With few tiles, transforming the weights at each call would be much of the work."""
    return bool(way[1].results[0].shape[0] < WINOGRAD.few_tiles)


def _image(product: Tensor, kernel: Kernel) -> tuple[Tensor, Shape] | None:
    """The image and the zeros before it, if the product is a 3x3 convolution with steps of one."""
    windows = product.operands[0]
    packed = isinstance(product.op, Contract) and product.op.panel is not None
    if not packed or windows.dtype != "float32" or windows.op != _WINDOWS:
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


def _is_spread(taps: Array) -> bool:
    """Whether all are finite, and none outweighs the rest of its filter together."""
    sizes = abs(taps.astype("float64"))
    return bool(np.isfinite(sizes).all() and (2 * sizes.max((0, 2)) <= sizes.sum((0, 2))).all())


def _by_tap(panels: Array) -> Array:
    """From [panel, row, column, channel, lane] to [tap, panel, channel, lane]."""
    return np.moveaxis(panels.reshape(len(panels), 9, *panels.shape[3:]), 1, 0)
