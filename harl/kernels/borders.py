"""A stage's interior: where its tests of indices and its clamps all go the same way."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from harl.kernels.expr import (
    INDEX,
    Expr,
    Var,
    const,
    every,
    index,
    linear,
    nodes,
    substituted,
    terms_of,
    transformed,
)
from harl.kernels.program import Program, Stage


@dataclass(frozen=True)
class Interior:
    values: tuple[Expr, ...]
    """The stage's, without those tests and clamps."""
    margins: tuple[Expr, ...]
    """Linear in the stage's axes. The interior is where none is negative."""

    @classmethod
    def of(cls, program: Program, stage: Stage) -> Interior:
        """A test counts if it goes the same way over the middle half of each axis."""
        margins: dict[Expr, int] = {}
        known = {*stage.axes, *program.sizes}
        loops = (node for node in nodes(stage.values) if node.op == "reduce")
        steps = {a for node in loops for a in node.value[0] if a.extent.op == "const"}
        sizes = {each: program.typical(each.extent) for each in stage.axes}
        middle = {a: (index(n // 4), index(n - 1 - n // 4)) for a, n in sizes.items()}

        def holds(margin: Expr) -> bool:
            if not terms_of(margin)[0].keys() <= known | steps:
                return False
            margin = _lowest(margin, {a: (index(0), a.extent - 1) for a in margin.free & steps})
            if program.typical(_lowest(margin, middle)) < 0:
                return False
            constant = terms_of(margin)[1]
            margins[margin - constant] = min(constant, margins.get(margin - constant, constant))
            return True

        def change(node: Expr) -> Expr:
            if node.op not in ("lt", "min", "max") or node.args[0].dtype != INDEX:
                return node
            a, b = node.args
            for is_less, margin in ((True, b - a - (node.op == "lt")), (False, a - b)):
                if holds(margin):
                    picked = a if is_less == (node.op == "min") else b
                    return const(is_less, "bool") if node.op == "lt" else picked
            return node

        values = tuple(transformed(stage.values, change))
        return cls(values, tuple(terms + constant for terms, constant in margins.items()))

    def holds(self, corners: Mapping[Var, tuple[Expr, Expr]]) -> Expr:
        """Whether it contains the tile that has this first and last index along each axis."""
        return every(_lowest(each, corners) >= 0 for each in self.margins)


def _lowest(margin: Expr, corners: Mapping[Var, tuple[Expr, Expr]]) -> Expr:
    terms, constant = terms_of(margin)
    ends = {a: corners[a][terms[a] < 0] for a in margin.free if a in corners}
    return linear(zip(substituted(list(terms), ends), terms.values(), strict=True), constant)
