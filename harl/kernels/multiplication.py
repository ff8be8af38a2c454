"""A reduction that sums products of two operands, which tensor cores may be able to take."""

from __future__ import annotations

from typing import NamedTuple

from harl.kernels import dots
from harl.kernels.expr import TRUE, Expr, Reduction, apply, cast
from harl.kernels.halves import narrow, wide
from harl.kernels.program import Fold


class Multiplication(NamedTuple):
    """Each operand has the narrowest type that holds it exactly, or is a word of four bytes."""

    reduction: Reduction
    operands: tuple[Expr, Expr]
    op: str
    """`mul`, or one of `dots.OPERATIONS`."""

    @classmethod
    def of(cls, reduction: Reduction) -> Multiplication | None:
        (total, *others), update = reduction.accumulators, reduction.updates[0]
        if others or not reduction.axes:
            return None
        if update.op in dots.OPERATIONS:
            a, b, start = update.args
            is_plain = start is total and total not in a.free | b.free
            return cls(reduction, (a, b), update.op) if is_plain else None
        fold = Fold.of(reduction)
        if fold is None or (fold.op, fold.term.op) != ("add", "mul") or fold.test is not TRUE:
            return None
        a, b = map(narrowest, fold.term.args)
        return cls(reduction, (a, b), "mul")

    def rebuilt(self) -> Reduction:
        """Its reduction, with the update that these operands make."""
        (total,) = self.reduction.accumulators
        a, b = (cast(wide(each), total.dtype) for each in self.operands)
        if self.op == "mul" and "float" not in total.dtype:
            return self.reduction._replace(updates=(total + a * b,))
        update = apply("fma" if self.op == "mul" else self.op, a, b, total)
        return self.reduction._replace(updates=(update,))


def narrowest(x: Expr) -> Expr:
    """The half or the byte that it was widened from, or else itself."""
    is_byte = x.op == "cast" and x.dtype == "int32" and x.args[0].dtype in ("int8", "uint8")
    return x.args[0] if is_byte else narrow(x)
