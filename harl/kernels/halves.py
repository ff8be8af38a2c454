"""Floats of 16 bits beside `float32`: converting them, and finding those conversions again."""

import numpy as np

from harl.core.dtypes import HALVES, numpy_dtype
from harl.kernels.expr import Expr, apply, bitcast, cast, const, select


def wide(x: Expr) -> Expr:
    """The same value in `float32`, if it is a half."""
    if x.dtype not in HALVES:
        return x
    if x.op == "const":
        return const(x.value, "float32")
    if x.dtype == "float16":
        return cast(x, "float32")
    return bitcast(apply("shl", cast(bitcast(x, "uint16"), "uint32"), 16), "float32")


def rounded(x: Expr, dtype: str) -> Expr:
    """The half that is nearest to a `float32`."""
    if dtype == "float16":
        return cast(x, dtype)
    pattern = bitcast(x, "int32")
    nearest = apply("shr", pattern + 0x7FFF + (apply("shr", pattern, 16) & 1), 16)
    return bitcast(cast(select(apply("isnan", x), 0x7FC0, nearest), "uint16"), dtype)


def unrounded(x: Expr) -> Expr:
    """The `float32` from which a half was rounded, or else its own value."""
    inner = x
    for op in ("cast",) if x.dtype == "float16" else ("bitcast", "cast", "select", "isnan"):
        inner = inner.args[0] if inner.op == op else x
    is_found = x.dtype in HALVES and inner.dtype == "float32" and rounded(inner, x.dtype) is x
    return inner if is_found else wide(x)


def narrow(x: Expr) -> Expr:
    """The same value as a half, if it was widened from one."""
    if x.dtype != "float32":
        return x
    if x.op == "select":
        test, a, b = x.args[0], *map(narrow, x.args[1:])
        a, b = _like(a, b.dtype), _like(b, a.dtype)
        return select(test, a, b) if a.dtype == b.dtype != "float32" else x
    half = x
    for op in ("cast",) if x.op == "cast" else ("bitcast", "shl", "cast"):
        half = half.args[0] if half.op == op else x
    half = bitcast(half, "bfloat16") if half.dtype == "uint16" else half
    if half.dtype not in HALVES or wide(half) is not x:
        return x
    again = half if (source := unrounded(half)) is x else narrow(source)
    return again if again.dtype == half.dtype else half


def _like(x: Expr, dtype: str) -> Expr:
    """A constant in that type, if the type has it."""
    if x.op != "const" or dtype not in HALVES:
        return x
    with np.errstate(over="ignore"):
        is_exact = float(np.asarray(x.value).astype(numpy_dtype(dtype))) == x.value
    return const(x.value, dtype) if is_exact else x
