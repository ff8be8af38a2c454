"""Rules that keep reshapes from coming between a kernel and its element-wise consumers.

A reshape costs nothing at run time, as a view. But TVM fuses nothing across one.
"""

from __future__ import annotations

import math
from typing import Any

from tvm import relax

from harl.frontend.network import folding
from harl.frontend.network.alternatives import CHOICE, choice_among, options_of
from harl.frontend.network.graph import Graph, Rule, shape_of, with_operands

ELEMENT_WISE = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "power", "negative", "abs"),
    *("exp", "erf", "tanh", "sigmoid", "sqrt", "rsqrt", "square", "log", "astype", "where"),
    *("nn.relu", "nn.leakyrelu", "nn.gelu", "nn.gelu_tanh", "nn.silu", "nn.softplus"),
)


def rules() -> dict[str, Rule]:
    return {
        **dict.fromkeys(folding.RESHAPES, _as_reshape),
        **dict.fromkeys(ELEMENT_WISE, _element_wise),
        "broadcast_to": _as_reshape,
        "permute_dims": _permutation,
        "reshape": _reshape,
    }


def _reshape(graph: Graph, call: Any) -> Any:
    if shape_of(source := call.args[0]) == shape_of(call):
        return source
    if (earlier := graph.producer(source, "reshape")) is not None:
        return graph.reshape(earlier.args[0], shape_of(call))
    return folding.constant_reshape(graph, call)


def _as_reshape(graph: Graph, call: Any) -> Any:
    same_size = math.prod(shape_of(call.args[0])) == math.prod(shape_of(call))
    return graph.reshape(call.args[0], shape_of(call)) if same_size else None


def _permutation(graph: Graph, call: Any) -> Any:
    shape = shape_of(call.args[0])
    moved = [axis for axis in folding.order_of(call) if shape[axis] > 1]
    return _as_reshape(graph, call) if moved == sorted(moved) else folding.permutation(graph, call)


def _element_wise(graph: Graph, call: Any) -> Any:
    """Move it up to the kernel that made its latest operand."""
    operands, shape = list(call.args), shape_of(call)
    latest = max(operands, key=graph.age)
    if shape_of(latest) != shape:
        return None
    if options := options_of(graph.producer(latest, CHOICE, alone=True)):
        calls = [[option if o.same_as(latest) else o for o in operands] for option in options]
        return choice_among(graph, [graph.emit(with_operands(call, each)) for each in calls])
    if (view := graph.producer(latest, "reshape")) is None:
        return None
    shapes = [_shape_beside(shape_of(each), shape, shape_of(view.args[0])) for each in operands]
    if None in shapes:
        return None
    moved = [graph.reshape(o, s or ()) for o, s in zip(operands, shapes, strict=True)]
    return graph.reshape(graph.emit(relax.Call(call.op, moved, call.attrs)), shape)


def _shape_beside(
    operand: tuple[int, ...], after: tuple[int, ...], before: tuple[int, ...]
) -> tuple[int, ...] | None:
    """What an operand must be viewed as, to meet the same elements before a reshape."""
    size = math.prod(operand)
    if size == 1:
        return ()
    if size == math.prod(after):
        return before
    return (size,) if operand[-1:] == after[-1:] == before[-1:] == (size,) else None
