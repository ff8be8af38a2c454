"""Quantised values, and the types of 8 bits or fewer that TVM can't compute with.

Such a narrow type is held as its code: one uint8 an element, as `ml_dtypes` stores it.
"""

import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from harl.core.dtypes import Array, extremes, is_float, is_narrow, numpy_dtype
from harl.graph.ops import arithmetic, indexing, products, reductions
from harl.graph.ops.primitives import Constant, Contract, Dequantised, Map, Permute, Reshape, Unpack
from harl.graph.ops.tensor import Tensor, constant, node, where
from harl.graph.settings import GRAPH

BYTES = ("uint8", "int8")
_OFFSET = 1.5 * 2**23
"""A small integer plus this float has that integer in its low bits."""


@dataclass(frozen=True)
class Narrow:
    codes: Tensor
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape


def as_data(x: Tensor) -> Tensor:
    """A scale or a zero is passed to its kernel, which layers with other scales can then share."""
    return x if x.value is None or not x.is_literal else replace(x, op=Constant(x.value, False))


def decoded(x: Tensor | Narrow) -> Tensor:
    """As float32 or int32, if it is narrow."""
    if isinstance(x, Tensor):
        return x
    table = constant(_values(x.dtype), "float32" if is_float(x.dtype) else "int32")
    return indexing.take(table, x.codes.astype("int32"), 0)


def encoded(
    x: Tensor, dtype: str, *, saturate: bool = True, rounding: str = "up"
) -> Tensor | Narrow:
    """A cast to any type. `rounding` is for a type that holds only powers of two."""
    if not is_narrow(dtype):
        return x.astype(dtype)
    if not is_float(dtype):
        lowest, highest = extremes(dtype)
        return Narrow((x.astype("int32") & (highest - lowest)).astype("uint8"), dtype)
    x, kind = x.astype("float32"), numpy_dtype(dtype)
    table, nan = _values(dtype), np.array(np.nan, np.float32).astype(kind).view(np.uint8).item()
    sizes = table[: int(np.nanargmax(np.where(np.isfinite(table), table, 0))) + 1].astype(float)
    if table[0]:
        return Narrow(where(x.isnan(), nan, _power_code(x, sizes, saturate, rounding)), dtype)
    # Each midpoint belongs to its even neighbour. The last is the one to what would come next.
    middles = np.diff([*sizes, 2 * sizes[-1] - sizes[-2]]) / 2 + sizes
    edges = middles.astype(np.float32)
    edges[1::2] = np.nextafter(edges[1::2], np.float32(0))
    codes = reductions.searchsorted(constant(edges), abs(x), right=False).astype("uint8")
    beyond = np.array(np.inf, np.float32).astype(kind).view(np.uint8).item()
    codes = where(codes >= len(sizes), len(sizes) - 1 if saturate else beyond, codes)
    minus = 2 ** (ml_dtypes.finfo(kind).bits - 1)
    signed = arithmetic.signbit(x) & (~codes.eq(0) | (not math.isnan(table[minus])))
    return Narrow(where(x.isnan(), nan, where(signed, codes | minus, codes)), dtype)


def _power_code(x: Tensor, sizes: Array, saturate: bool, rounding: str) -> Tensor:
    steps = {"up": 1.0, "nearest": 1.5, "down": 2.0}[rounding]
    edges = constant(np.minimum(sizes * steps, np.finfo(np.float32).max), "float32")
    codes = reductions.searchsorted(edges, abs(x), right=rounding != "up")
    return codes.map("minimum", len(sizes) - saturate).astype("uint8")


def _values(dtype: str) -> Array:
    limits = (ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(numpy_dtype(dtype))
    return np.arange(2**limits.bits).astype(np.uint8).view(numpy_dtype(dtype)).astype(np.float32)


def quantised(
    x: Tensor, scale: Tensor, zero: Tensor, dtype: str, *, saturate: bool = True
) -> Tensor | Narrow:
    """Ties are rounded to even."""
    steps, zero = x.astype(scale.dtype) / as_data(scale), as_data(zero)
    if is_float(dtype):
        return encoded(steps.widened() + zero.astype("float32"), dtype, saturate=saturate)
    steps, zero, (low, high) = (
        steps.astype("float32").map("rint"),
        zero.astype("float32"),
        extremes(dtype),
    )
    if dtype not in BYTES:
        return encoded(arithmetic.clamp(steps + zero, low, high), dtype)
    offset = arithmetic.clamp(steps + (zero + _OFFSET), _OFFSET + low, _OFFSET + high)
    return offset.bitcast("int32").astype(dtype)


def dequantised(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    exact, (scale, zero) = "float32" if is_float(x.dtype) else "int32", map(as_data, (scale, zero))
    steps = (x.astype(exact) - zero.astype(exact)).astype(scale.widened().dtype)
    real = (steps * scale.widened()).astype(scale.dtype)
    if real.value is None or scale.value is None or x.dtype not in BYTES or real.dtype != "float32":
        return real
    assert steps.value is not None
    parts = steps.value.astype(np.int16), scale.value.reshape(scale.of_rank(real.rank).shape)
    return replace(real, op=Dequantised(real.value, False, *parts))


def as_integers(x: Tensor, weights: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor] | None:
    """If both are dequantised bytes: their integers, and the scale of their product's sums.

    The scale has an element for each place along that axis of the weights, or one for all.
    """
    if not isinstance(op := weights.op, Dequantised) or (found := _steps_of(x)) is None:
        return None
    if op.scale.size != op.scale.shape[axis]:
        return None
    return found[0], constant(op.steps, "int32"), found[1] * constant(op.scale.ravel())


def product(a: Tensor, b: Tensor, *, flip: bool = False) -> Tensor:
    """`a @ b`, or `a @ b.T`, which leaves dequantised bytes as bytes."""
    if not isinstance(op := b.op, Dequantised) or b.rank != 2:
        return products.matmul(a, products.flipped(b, flip))
    if found := as_integers(a, b, int(not flip)):
        return (
            products.matmul(found[0], products.flipped(found[1], flip)).astype(a.dtype) * found[2]
        )
    steps, scale = (each if flip else each.T for each in (op.steps, op.scale))
    if scale.shape[1] != 1 or a.dtype != b.dtype or a.shape[-1:] != steps.shape[1:]:
        return products.matmul(a, products.flipped(b, flip))
    low = steps.min(1, keepdims=True)
    return low_bit_product(a, steps - low, np.broadcast_to(scale, low.shape), -low, 8, a.shape[-1])


def low_bit_product(
    a: Tensor, codes: Array, scales: Array, zeros: Array, bits: int, block: int
) -> Tensor:
    """With weights that stay small in memory: a row of codes, and of blocks, for each column."""
    (columns, depth), per_byte, width = codes.shape, 8 // bits, GRAPH.low_bit_panel

    def in_panels(rows: Array, dtype: str) -> Tensor:
        filled = np.pad(rows, [(0, -columns % width), (0, 0)])
        return constant(filled.reshape(-1, width, rows.shape[1]).swapaxes(1, 2), dtype)

    groups = np.pad(codes.astype(np.uint8), [(0, 0), (0, -depth % per_byte)]).reshape(
        columns, -1, per_byte
    )
    packed = np.bitwise_or.reduce(groups << np.arange(0, 8, bits, dtype=np.uint8), -1)
    parts = in_panels(packed, "uint8"), in_panels(scales, a.dtype), in_panels(zeros, a.dtype)
    weights = Tensor(Unpack(bits, block), parts, (parts[0].shape[0], depth, width), a.dtype)
    rows, op = a.reshape((-1, depth)), Contract((0, 1), (1, 2), (0, 2), panel=width)
    return node(op, [rows, weights], (rows.shape[0], columns), a.dtype).reshape(
        (*a.shape[:-1], columns)
    )


def _steps_of(x: Tensor) -> tuple[Tensor, Tensor] | None:
    if isinstance(x.op, Reshape | Permute) and (found := _steps_of(x.operands[0])):
        return node(x.op, found[:1], x.shape, "int32"), found[1]
    if x.op != Map("multiply") or x.dtype != "float32" or x.operands[1].size != 1:
        return None
    wide, scale = x.operands
    if wide.op != Map("cast") or (steps := wide.operands[0]).op != Map("subtract"):
        return None
    raw = steps.operands[0]
    of_bytes = raw.op == Map("cast") and raw.operands[0].dtype in BYTES and raw.dtype == "int32"
    return (steps, scale.reshape(())) if of_bytes else None


def dynamically_quantised(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """To uint8, over the range of its values and zero: the result, its scale and its zero."""
    low = reductions.amin(x, None).reshape(()).map("minimum", 0)
    high = reductions.amax(x, None).reshape(()).map("maximum", 0)
    scale = where(high.eq(low), 1, (high - low) / 255)
    zero = arithmetic.clamp(-low / scale, 0, 255).map("rint").astype("uint8")
    return decoded(quantised(x, scale, zero, "uint8")), scale, zero
