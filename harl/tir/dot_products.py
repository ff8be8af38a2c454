"""Sums of the products of two words of 32 bits, as a program spells them.

A word holds two `bfloat16`, or four bytes. The second word's bytes are signed.
"""

import functools
import operator

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr

from harl.kernels.dots import SIGNS

BYTES_KEY = "harl.bytes"
"""The attribute of a function whose sum is of words. It holds the type of the first one's parts.
Stored workloads have it, so it is part of what finds them again."""


def of_words(a: Expr, b: Expr, dtype: str) -> Expr:
    """For any target. `dtype` is that of `a`'s parts."""
    x, y = (tirx.Var(name, str(a.ty.dtype)) for name in "xy")

    def byte(word: Expr, place: int, *, signed: bool) -> Expr:
        # Not by an arithmetic shift: LLVM 22 miscompiles a vector that mixes one with the mask.
        unsigned = ((word ^ SIGNS if signed else word) >> (8 * place)) & 255
        return unsigned - 128 if signed else unsigned

    def half(word: Expr, place: int) -> Expr:
        return tirx.reinterpret("float32", word & -(2**16) if place else word << 16)

    if dtype == "bfloat16":
        terms = [half(x, n) * half(y, n) for n in range(2)]
    else:
        terms = [byte(x, n, signed=dtype == "int8") * byte(y, n, signed=True) for n in range(4)]
    return tirx.Let(x, a, tirx.Let(y, b, functools.reduce(operator.add, terms)))


def dot_of(let: tirx.Let) -> tuple[str, Expr, Expr] | None:
    """The generator's operation and its words, if `of_words` has made this."""
    if not isinstance(let.body, tirx.Let) or {str(x.var.ty.dtype) for x in (let, let.body)} != {
        "int32"
    }:
        return None
    words = let.value, let.body.value
    kinds = "uint8", "int8", "bfloat16"
    found = (x for x in kinds if tvm_ffi.structural_equal(let, of_words(*words, x)))
    return next(((f"dot_{dtype}", *words) for dtype in found), None)
