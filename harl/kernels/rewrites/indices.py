"""An index that is computed with floats, as a resize's is, becomes plain where that is exact."""

from dataclasses import replace

import numpy as np

from harl.kernels.evaluator import evaluate
from harl.kernels.expr import INDEX, Buffer, Expr, cast, least, most, nodes, transformed
from harl.kernels.program import Program, Stage, guarded_load, loads_in

_LONGEST, _MOST_DIVISOR = 2**16, 16


def affine(program: Program) -> Program:
    def change(node: Expr) -> Expr:
        if node.op == "load" and any(x.op == "cast" for x in nodes(node.args[1:])):
            indices = transformed(node.args[1:], _fitted)
            return node if tuple(indices) == node.args[1:] else guarded_load(node.value, indices)
        return node

    return replace(program, stages=tuple(each.changed(change) for each in program.stages))


def _fitted(node: Expr) -> Expr:
    """As `(a * x + b) // c` between two limits, if it has that value at every `x`."""
    if node.op != "cast" or node.dtype != INDEX or len(node.free) != 1 or loads_in([node]):
        return node
    (x,) = node.free
    if x.extent.op != "const" or not 1 < x.extent.value <= _LONGEST:
        return node
    table = Buffer("table", "int64", (x.extent,))
    values = evaluate(Program((table,), (Stage((table,), (x,), (cast(node, "int64"),)),)), {})[
        "table"
    ]
    low, high, steps = int(values.min()), int(values.max()), np.arange(len(values))
    start, end = len(values) // 4, len(values) - 1 - len(values) // 4
    for divisor in range(1, _MOST_DIVISOR + 1):
        factor = round(float(values[end] - values[start]) / (end - start) * divisor)
        for rest in range(divisor):
            offset = int(values[start]) * divisor - factor * start + rest
            if np.array_equal(np.clip((factor * steps + offset) // divisor, low, high), values):
                return most(least((x * factor + offset) // divisor, high), low)
    return node
