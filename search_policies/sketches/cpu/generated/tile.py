"""A register tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from harl.core.blocking import Form
from harl.search_policies.sketches.code import Code, Index
from harl.search_policies.sketches.cpu.generated.plan import Plan


@dataclass(frozen=True)
class Vector:
    """A tile's accumulators for some columns. Each is small enough for TVM to use the stack."""

    first: int
    """Its first column in the panel."""
    width: int
    sums: tirx.Buffer
    """[row, lane]"""

    @classmethod
    def all_of(cls, code: Code, plan: Plan, height: int, columns: int) -> list[Vector]:
        vectors = []
        for first in range(0, columns, plan.lanes):
            width = min(plan.lanes, columns - first)
            lanes = plan.product.lanes if plan.problem.form is Form.DOT else width
            vectors.append(
                cls(first, width, code.buffer("sums", [height, lanes], plan.product.dtype))
            )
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
    vectors: Sequence[Vector]
