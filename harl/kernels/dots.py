"""Sums of the products of two words of 32 bits, each of which holds four bytes or two `bfloat16`.

Those of bytes are exact in every form. An instruction for `bfloat16` takes a subnormal number for
zero, and Arm's rounds to odd.
"""

from collections.abc import Collection, Sequence

from harl.core.dtypes import bits
from harl.kernels.expr import Expr, apply, bitcast, cast

OF_BYTES, OF_HALVES = ("dot_uint8", "dot_int8"), "dot_bfloat16"
OPERATIONS = (*OF_BYTES, OF_HALVES)
WORD = 4
SIGNS = 0x80808080 - 2**32
_VECTOR_FORMS = {
    "vnni": (OF_BYTES, (4, 8, 16)),
    "pmaddwd": (OF_BYTES, (4, 8, 16)),
    "sdot": (("dot_int8",), (4,)),
    "avx512bf16": ((OF_HALVES,), (4, 8, 16)),
    "bf16": ((OF_HALVES,), (4,)),
}
"""By a `Hardware.dot_product` or one of its `extensions`: the operations, and their lanes."""


def word_of(parts: Sequence[Expr]) -> Expr:
    width = bits(parts[0].dtype)
    word, *others = (cast(bitcast(each, f"uint{width}"), "int32") for each in parts)
    for place, each in enumerate(others, 1):
        word |= apply("shl", each, width * place)
    return word


def form_of(op: str, lanes: int, instructions: Collection[str]) -> str | None:
    """Which of these instructions takes such vectors, if any does."""
    forms = _VECTOR_FORMS.items()
    return next(
        (x for x, (ops, n) in forms if x in instructions and op in ops and lanes in n), None
    )


def is_one_instruction(op: str, form: str | None) -> bool:
    """Otherwise a word's even and odd parts are widened apart, and take two registers."""
    return form not in (None, "pmaddwd") and (op, form) != ("dot_int8", "vnni")


def expanded(node: Expr) -> Expr:
    """For any target."""

    def octet(word: Expr, place: int, *, signed: bool) -> Expr:
        # Not by an arithmetic shift: LLVM 22 miscompiles a vector that mixes one with the mask.
        unsigned = apply("shr", apply("xor", word, SIGNS) if signed else word, 8 * place) & 255
        return unsigned - 128 if signed else unsigned

    a, b, total = node.args
    if node.op == OF_HALVES:
        for pair in ([x & -(2**16) for x in (a, b)], [apply("shl", x, 16) for x in (a, b)]):
            total = apply("fma", *(bitcast(each, "float32") for each in pair), total)
        return total
    for n in range(WORD):
        total += octet(a, n, signed=node.op == "dot_int8") * octet(b, n, signed=True)
    return total
