"""Sums of four products of bytes, which lie in words of 32 bits. Each form is exact.

The second word's bytes are signed. x86's `pmaddubsw` would saturate, so it is not used.
"""

import functools
import operator

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr

BYTES_KEY = "harl.bytes"
"""The attribute of a function whose sum is of words. It holds the type of the first one's bytes."""
_SIGNS = 0x80808080 - 2**32
_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def of_words(a: Expr, b: Expr, dtype: str) -> Expr:
    """For any target. `dtype` is that of `a`'s bytes."""
    x, y = (tirx.Var(name, str(a.ty.dtype)) for name in "xy")

    def byte(word: Expr, place: int, *, signed: bool) -> Expr:
        # Not by an arithmetic shift: LLVM 22 miscompiles a vector that mixes one with the mask.
        unsigned = ((word ^ _SIGNS if signed else word) >> (8 * place)) & 255
        return unsigned - 128 if signed else unsigned

    terms = (byte(x, n, signed=dtype == "int8") * byte(y, n, signed=True) for n in range(4))
    return tirx.Let(x, a, tirx.Let(y, b, functools.reduce(operator.add, terms)))


def dot_of(let: tirx.Let) -> tuple[str, Expr, Expr] | None:
    """The generator's operation and its words, if `of_words` has made this."""
    if not isinstance(let.body, tirx.Let) or {str(x.var.ty.dtype) for x in (let, let.body)} != {"int32"}:
        return None
    words = let.value, let.body.value
    found = (x for x in ("uint8", "int8") if tvm_ffi.structural_equal(let, of_words(*words, x)))
    return next(((f"dot_{dtype}", *words) for dtype in found), None)


def operand_registers(instruction: str, dtype: str) -> int:
    """Two, where a word's even and odd bytes are widened apart."""
    return 1 if (instruction, dtype) in (("vnni", "uint8"), ("sdot", "int8")) else 2


def added(instruction: str, dtype: str, sums: Expr, a: Expr, b: Expr, lanes: int) -> Expr:
    """Vectors of so many words, by a `Hardware.dot_product`."""
    result, width = f"int32x{lanes}", 32 * lanes

    def called(name: str, *operands: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin(result, f"llvm.{name}", *operands)

    def halves(word: Expr, *, signed: bool) -> list[Expr]:
        pairs = tirx.reinterpret(f"{'' if signed else 'u'}int16x{2 * lanes}", word)
        eight = tirx.Broadcast(tirx.const(8, "int16" if signed else "uint16"), 2 * lanes)
        return [tirx.reinterpret(f"int16x{2 * lanes}", x >> eight) for x in (pairs << eight, pairs)]

    octets = [tirx.reinterpret(f"int8x{4 * lanes}", each) for each in (a, b)]
    if (instruction, dtype) == ("vnni", "uint8") and lanes in _PAIRS:
        return called(f"x86.avx512.vpdpbusd.{width}", sums, *octets)
    if (instruction, dtype, lanes) == ("sdot", "int8", 4):
        return called("aarch64.neon.sdot", sums, *octets)
    if instruction not in ("vnni", "pmaddwd") or lanes not in _PAIRS:
        return sums + of_words(a, b, dtype)
    for pair in zip(halves(a, signed=dtype == "int8"), halves(b, signed=True), strict=True):
        if instruction == "vnni":
            sums = called(f"x86.avx512.vpdpwssd.{width}", sums, *pair)
        else:
            sums = sums + called(f"x86.{_PAIRS[lanes]}", *pair)
    return sums
