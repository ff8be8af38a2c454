"""Operators that PyTorch computes for us at fixed sizes, as they are where the sizes vary."""

from collections.abc import Sequence

from harl.core.dtypes import is_float
from harl.graph.importers.pytorch.images import nearest
from harl.graph.importers.pytorch.registry import VARYING, Call, as_type
from harl.graph.ops import indexing
from harl.graph.ops.tensor import Operand, Tensor, iota
from harl.sizes.symbolic import VaryingError, varies


@VARYING.add("arange", "end dtype")
def _arange(*, start: Operand = 0, step: Operand = 1, call: Call) -> Tensor:
    dtype = "float64" if is_float(call.dtype) else "int64"
    places = iota(call.shape[0], dtype=dtype)
    places = places if step == 1 else places * as_type(step, dtype)
    return places if start == 0 else places + as_type(start, dtype)


@VARYING.add("eye", "n m dtype")
def _eye(*, call: Call) -> Tensor:
    return iota(call.shape[0], 0, 2).eq(iota(call.shape[1], 1, 2))


@VARYING.add(
    " ".join(
        f"{n}{r}d.vec" for n in ("upsample_nearest", "_upsample_nearest_exact") for r in "123"
    ),
    "output_size",
)
def _nearest(x: Tensor, *, scale_factors: Sequence[float] | None, call: Call) -> Tensor:
    """By whole factors, where no rounding matters."""
    if not varies(*x.shape[2:], *call.shape[2:]):
        return nearest(x, call=call)
    for axis, factor in enumerate(scale_factors or [None] * (x.rank - 2), 2):
        times = call.shape[axis] // x.shape[axis]
        if (
            varies(times)
            or times * x.shape[axis] != call.shape[axis]
            or factor not in (None, times)
        ):
            raise VaryingError(f"resizes {x.shape[axis]} to {call.shape[axis]}, by no whole factor")
        x = indexing.repeat_each(x, times, axis)
    return x
