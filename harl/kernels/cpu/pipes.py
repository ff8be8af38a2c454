"""Keeps a core's multipliers busy in a reduction that mostly adds and compares.

Zen and recent Intel cores have pipes that only add, beside those that multiply and add. `a + b` is
exactly `b * 1 + a`, so a multiplier can take it. Where one kind of pipe does both, the cost is the
register that holds the 1.
"""

from collections.abc import Collection

from harl.kernels.builder import Builder
from harl.kernels.expr import TRUE, Expr, Reduction, apply, nodes, transformed
from harl.kernels.nest import Value
from harl.kernels.work import instructions

_SIGNS = {"add": 1.0, "sub": -1.0}
_ON_ADDERS = *_SIGNS, "min", "max"


def moved_sums(reduction: Reduction, available: Collection[str]) -> int:
    """How many of a step's sums and differences the multipliers take, on such a CPU."""
    steps = [x for x in nodes(reduction.updates) if not x.free.isdisjoint(reduction.axes)]
    if "fma" not in available or any(each.op == "reduce" for each in steps):
        return 0
    sums = sum(each.op in _ON_ADDERS and each.dtype.startswith("float") for each in steps)
    # A product usually takes a sum along with it.
    spare = sums - 2 * sum(cost for each in steps if (cost := instructions(each)) >= 1)
    return min(max(int(spare) // 2, 0), sum(_may_move(each, reduction) for each in steps))


def fills_adders(reduction: Reduction) -> bool:
    """Whether its steps multiply, and add, subtract or compare at least as often."""
    every = (x for x in nodes(reduction.updates) if not x.free.isdisjoint(reduction.axes))
    steps = [x.op for x in every if x.dtype == "float32"]
    products = sum(op in ("mul", "fma") for op in steps)
    return sum(op in _ON_ADDERS for op in steps) - steps.count("mul") >= products > 0


def balanced(builder: Builder, reduction: Reduction) -> list[Expr]:
    """Its updates, with the same values."""
    left = moved_sums(reduction, builder.instructions)

    def moved(node: Expr) -> Expr:
        nonlocal left
        if not left or not _may_move(node, reduction):
            return node
        left, sign = left - 1, Value(node.dtype, 1, _SIGNS[node.op])
        hidden = builder.once((node.op, node.dtype), lambda: builder.compute("hide", sign))
        return apply("fma", node.args[1], builder.variable(hidden, TRUE), node.args[0])

    return transformed(reduction.updates, moved) if left else list(reduction.updates)


def _may_move(node: Expr, reduction: Reduction) -> bool:
    """A multiplier is the slower to answer, so the next step mustn't wait for it."""
    is_sum = node.op in _SIGNS and node.dtype in ("float32", "float64")
    is_term = node.free.isdisjoint(reduction.accumulators)
    return is_sum and is_term and not node.free.isdisjoint(reduction.axes)
