"""Halves computed in `float32`, as a GPU's libraries compute them. That only rounds less."""

from collections.abc import Sequence
from dataclasses import replace

from harl.core.dtypes import HALVES
from harl.kernels.expr import Expr, Reduction, Var, apply, select, transformed
from harl.kernels.halves import narrow, rounded, unrounded, wide
from harl.kernels.program import Fold, Program
from harl.kernels.work import scatter_of

_NO_ARITHMETIC = "const", "var", "load", "result", "cast", "bitcast"


def wide_folds(program: Program) -> Program:
    """A fold of halves keeps its products and its result in `float32`, and rounds that once. A
    half that is only widened and rounded again, as a border's copy does, stays as it is."""

    def change(node: Expr) -> Expr:
        if node.dtype not in HALVES:
            return node
        if node.op != "result":
            return same if (same := narrow(wide(node))).dtype == node.dtype else node
        old, total = Reduction.of(node.args[0]), Var("total", "float32")
        if fold := Fold.of(old):
            is_product = fold.term.op == "mul"
            term = Expr.__mul__(*map(wide, fold.term.args)) if is_product else wide(fold.term)
            update = select(fold.test, apply(fold.op, total, term), total)
        else:  # That of a bfloat16 is in float32 already, but is rounded at each step.
            before = wide(old.accumulators[0])
            (update,) = transformed(
                [unrounded(old.updates[0])], lambda x: total if x is before else x
            )
        new = old._replace(accumulators=(total,), starts=(wide(old.starts[0]),), updates=(update,))
        is_fold = not old.accumulators[1:] and old.accumulators[0] not in update.free
        return rounded(new.results()[0], node.dtype) if is_fold and Fold.of(new) else node

    stages = (each if scatter_of(each) else each.changed(change) for each in program.stages)
    return replace(program, stages=tuple(stages))


def lifted(values: Sequence[Expr]) -> list[Expr]:
    """Each operation takes its operands as they were before they were rounded."""

    def change(node: Expr) -> Expr:
        if node.op in ("cast", "bitcast") and (half := narrow(node)) is not node:
            return unrounded(half)
        if node.dtype != "float16" or node.op in _NO_ARITHMETIC:
            return node
        args = list(map(unrounded, node.args))
        return rounded(select(*args) if node.op == "select" else apply(node.op, *args), node.dtype)

    return transformed(values, change)
