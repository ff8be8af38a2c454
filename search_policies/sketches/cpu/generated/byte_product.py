"""A sum of products of bytes, seen as one of words: a step of its last loop takes four terms."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace
from functools import cached_property

from tvm import tirx

from harl.core.blocking import Form, Operand, Problem
from harl.search_policies.sketches.code import Expr, Index, Indices
from harl.search_policies.sketches.cpu.generated.product import Product
from harl.sizes.ranges import Sizes

WORD = 4


@dataclass(frozen=True)
class ByteProduct(Product):
    """The left operand's words are read where they lie. The right one's are made by its copy."""

    @property
    def bytes_of(self) -> str:
        return str(self._loads[0].source.dtype)

    @property
    def applies(self) -> bool:
        if self.form is not Form.DIRECT or self.transformed or not self._has_columns:
            return False
        last, total = self._terms[-1], self.program.dtypes[0]
        kinds = total, self.bytes_of[-4:], str(self._loads[1].source.dtype)
        along = self._step(0, axis := self._depth[-1][-1]) == 1 and self._is_linear(0, axis)
        whole = isinstance(last, int) and last % WORD == 0
        return kinds == ("int32", "int8", "int8") and along and whole and self._is_small

    @cached_property
    def depth(self) -> list[Index]:
        *outer, last = self._terms
        return [*outer, last // WORD]

    def left(self, batch: Indices, rows: Indices, depth: Indices) -> Expr:
        load = super().left(batch, rows, [*depth[:-1], depth[-1] * WORD])
        *outer, last = load.indices
        step = tirx.const(1, str(last.ty.dtype))
        return tirx.reinterpret("int32", load.source[(*outer, tirx.Ramp(last, step, WORD))])

    def right(self, batch: Indices, taps: Indices, depth: Indices, column: Index) -> Expr:
        steps = ([*depth[:-1], depth[-1] * WORD + n] for n in range(WORD))
        loads = [Product.right(self, batch, taps, each, column) for each in steps]
        parts = ((load.astype("int32") & 255) << (8 * n) for n, load in enumerate(loads))
        return functools.reduce(operator.or_, parts)

    def _problem_at(self, sizes: Sizes) -> Problem:
        plain = super()._problem_at(sizes)
        left, right = plain.left, plain.right
        return replace(
            plain,
            depth=(*plain.depth[:-1], plain.depth[-1] // WORD),
            left=Operand(left.size // WORD, left.free_step // WORD, 1),
            right=replace(right, size=right.size // WORD),
            interleaved=True,
        )
