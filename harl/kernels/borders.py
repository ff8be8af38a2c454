"""A stage's interior: where its tests of indices, its clamps and its wraps all go the same way."""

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

_SHORTEST = 48
"""Along a shorter axis, most register tiles would touch a border."""


@dataclass(frozen=True)
class Interior:
    values: tuple[Expr, ...]
    """The stage's, without those tests and clamps."""
    margins: tuple[Expr, ...]
    """Each of their terms rises or falls with one axis. The interior is where none is negative."""

    @classmethod
    def of(cls, program: Program, stage: Stage) -> Interior:
        """A test counts if it goes the same way over the middle half of each axis."""
        margins: dict[Expr, int] = {}
        long = (each for each in stage.axes if program.typical(each.extent) >= _SHORTEST)
        known = {*long, *program.sizes}
        loops = (node for node in nodes(stage.values) if node.op == "reduce")
        steps = {a for node in loops for a in node.value[0] if a.extent.op == "const"}
        sizes = {each: program.typical(each.extent) for each in stage.axes}
        middle = {a: (index(n // 4), index(n - 1 - n // 4)) for a, n in sizes.items()}

        def holds(margin: Expr) -> bool:
            if not all(_axis_of(atom) in known | steps for atom in terms_of(margin)[0]):
                return False
            margin = _lowest(margin, {a: (index(0), a.extent - 1) for a in margin.free & steps})
            if program.typical(_lowest(margin, middle)) < 0:
                return False
            constant = terms_of(margin)[1]
            margins[margin - constant] = min(constant, margins.get(margin - constant, constant))
            return True

        def change(node: Expr) -> Expr:
            if node.op == "floormod" and node.dtype == INDEX and node.free <= known | steps:
                (x, period), before = node.args, dict(margins)  # It wraps only at the borders.
                for turns in (0, 1, -1):
                    if holds(x - period * turns) and holds(period * (turns + 1) - 1 - x):
                        return x - period * turns
                    margins.clear()
                    margins.update(before)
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


def _axis_of(term: Expr) -> Expr:
    """A quotient rises with its axis, as a merged image's pixel does with its element."""
    is_quotient = term.op == "floordiv" and term.args[1].op == "const" and term.args[1].value > 0
    return term.args[0] if is_quotient else term


def _lowest(margin: Expr, corners: Mapping[Var, tuple[Expr, Expr]]) -> Expr:
    terms, constant = terms_of(margin)
    ends = [{a: corners[a][n < 0] for a in atom.free if a in corners} for atom, n in terms.items()]
    parts = (substituted([atom], end)[0] for atom, end in zip(terms, ends, strict=True))
    return linear(zip(parts, terms.values(), strict=True), constant)
