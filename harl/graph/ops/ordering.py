"""Floats as integers of the same order, whose maximum is associative even with NaNs."""

from collections.abc import Callable

from harl.core.dtypes import bits, extremes
from harl.graph.ops.tensor import Tensor, where


def keys_of(x: Tensor) -> Tensor:
    """The highest integer stands for NaN."""
    pattern = x.bitcast(dtype := f"int{bits(x.dtype)}")
    return where(x.isnan(), extremes(dtype)[1], _turned(pattern))


def by_keys(choose: Callable[..., Tensor], *floats: Tensor) -> Tensor:
    """The floats whose keys `choose` picks from the keys of these."""
    wide = [each.widened() for each in floats]
    return _turned(choose(*map(keys_of, wide))).bitcast(wide[0].dtype).astype(floats[0].dtype)


def _turned(pattern: Tensor) -> Tensor:
    """Negative floats' bits count the wrong way round. This is its own inverse."""
    negative = pattern.map("shift_right", bits(pattern.dtype) - 1)
    return pattern ^ (negative & extremes(pattern.dtype)[1])
