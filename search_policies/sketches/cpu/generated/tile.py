"""A register tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from harl.core.blocking import Form
from harl.search_policies.sketches.code import Code, Index, least
from harl.search_policies.sketches.cpu.generated.plan import Plan


@dataclass(frozen=True)
class Vector:
    """A tile's accumulators for some columns. Each is small enough for TVM to use the stack."""

    first: int
    """Its first column in the panel."""
    start: Index
    """And among all the columns."""
    width: int
    sums: tirx.Buffer
    """[row, lane]"""

    @classmethod
    def all_of(
        cls, code: Code, plan: Plan, panel: Index, height: int, columns: int
    ) -> list[Vector]:
        vectors = []
        for first in range(0, columns, plan.lanes):
            width = min(plan.lanes, columns - first)
            lanes = (
                plan.product.lanes
                if plan.problem.form is Form.DOT or plan.product.bytes_of
                else width
            )
            sums = code.buffer("sums", [height, lanes], plan.product.dtype)
            start = plan.first_column(code, panel * plan.width + first // plan.lanes)
            vectors.append(cls(first, start, width, sums))
        return vectors


@dataclass(frozen=True)
class Tile:
    position: Index
    number: Index
    panel: Index
    line: Index
    first: Index
    """Its first row in its line."""
    height: int
    last: Index | None
    """If it may be higher than there are rows, the last of those, which it then repeats."""
    vectors: Sequence[Vector]

    def row(self, row: Index) -> Index:
        """In its line."""
        return self.first + row if self.last is None else least(self.first + row, self.last)
