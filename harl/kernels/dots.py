"""Sums of four products of bytes, which lie in words of 32 bits. Each form is exact."""

from collections.abc import Sequence

from harl.kernels.expr import Expr, apply, cast

OPERATIONS = ("dot_uint8", "dot_int8")
WORD = 4
SIGNS = 0x80808080 - 2**32


def word_of(octets: Sequence[Expr]) -> Expr:
    """LLVM makes one load of four that are adjacent."""
    word, *others = (cast(cast(each, "uint8"), "int32") for each in octets)
    for place, each in enumerate(others, 1):
        word |= apply("shl", each, 8 * place)
    return word


def has_instruction(instruction: str, op: str, lanes: int) -> bool:
    """`instruction` is a `Hardware.dot_product`."""
    if instruction == "sdot":
        return (op, lanes) == ("dot_int8", 4)
    return bool(instruction) and lanes in (4, 8, 16)


def is_one_instruction(instruction: str, op: str) -> bool:
    """Otherwise a word's even and odd bytes are widened apart, and take two registers."""
    return (instruction, op) in (("vnni", "dot_uint8"), ("sdot", "dot_int8"))


def expanded(node: Expr) -> Expr:
    """For any target."""

    def octet(word: Expr, place: int, *, signed: bool) -> Expr:
        # Not by an arithmetic shift: LLVM 22 miscompiles a vector that mixes one with the mask.
        unsigned = apply("shr", apply("xor", word, SIGNS) if signed else word, 8 * place) & 255
        return unsigned - 128 if signed else unsigned

    a, b, total = node.args
    for n in range(WORD):
        total += octet(a, n, signed=node.op == "dot_int8") * octet(b, n, signed=True)
    return total
