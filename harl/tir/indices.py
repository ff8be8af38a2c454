"""Arithmetic on indices that are Python's integers or TVM's expressions."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import tvm
from tvm import tirx

Expr: TypeAlias = "tvm.ir.Expr"
Index: TypeAlias = "tvm.ir.Expr | int"
Indices: TypeAlias = "Sequence[Index]"


def digits(number: Index, extents: Indices) -> list[Index]:
    """The indices of a grid's place."""
    found: list[Index] = []
    for axis, extent in enumerate(extents):
        pitch = math.prod(extents[axis + 1 :])
        digit = number // pitch if isinstance(pitch, int) else tirx.truncdiv(number, pitch)
        if is_one(extent) or all(map(is_one, extents[:axis])):
            found.append(0 if is_one(extent) else digit)
        else:
            found.append(
                digit % extent if isinstance(extent, int) else tirx.truncmod(digit, extent)
            )
    return found


def flat(index: Indices, extents: Indices) -> Index:
    number: Index = 0
    for each, extent in zip(index, extents, strict=True):
        number = number * extent + each
    return number


def is_one(extent: Index) -> bool:
    return isinstance(extent, int) and extent == 1
