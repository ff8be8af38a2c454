"""Quantised values, and the types of 8 bits or fewer that TVM can't compute with.

Such a narrow type is held as its code: one uint8 an element, as `ml_dtypes` stores it.
"""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from harl.core.dtypes import Array, extremes, is_float, is_narrow, numpy_dtype
from harl.graph.ops import arithmetic, indexing, reductions
from harl.graph.ops.tensor import Tensor, constant, where


@dataclass(frozen=True)
class Narrow:
    codes: Tensor
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape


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
    steps = x.astype(scale.dtype) / scale
    if is_float(dtype):
        return encoded(steps.widened() + zero.astype("float32"), dtype, saturate=saturate)
    steps = steps.astype("float32").map("rint") + zero.astype("float32")
    return encoded(arithmetic.clamp(steps, *extremes(dtype)), dtype)


def dequantised(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    exact = "float32" if is_float(x.dtype) else "int32"
    steps = (x.astype(exact) - zero.astype(exact)).astype(scale.widened().dtype)
    return (steps * scale.widened()).astype(scale.dtype)


def dynamically_quantised(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """To uint8, over the range of its values and zero: the result, its scale and its zero."""
    low = reductions.amin(x, None).reshape(()).map("minimum", 0)
    high = reductions.amax(x, None).reshape(()).map("maximum", 0)
    scale = where(high.eq(low), 1, (high - low) / 255)
    zero = arithmetic.clamp(-low / scale, 0, 255).map("rint").astype("uint8")
    return decoded(quantised(x, scale, zero, "uint8")), scale, zero
