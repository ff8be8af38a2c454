"""A sum over a product's rows or columns is taken before the product, which then has only one.

It changes the order of the additions, so its error has the bound of the plain double sum.
"""

from harl.graph.graph import Alone, Graph, rewrite
from harl.graph.ops import reductions
from harl.graph.ops.primitives import Contract, Map, Reduce, Shape
from harl.graph.ops.tensor import Tensor, node

_WIDE = "float32", "float64"
_MOST_STEPS = 8
"""From a product to its sum."""


def summed_first(graph: Graph) -> Graph:
    def rule(t: Tensor, alone: Alone) -> Tensor:
        if not isinstance(t.op, Reduce) or t.op.function != "add":
            return t
        found = _total(t.operands[0], t.op.axes, t.shape, alone, _MOST_STEPS)
        return t if found is None else found

    return rewrite(graph, rule)


def _total(x: Tensor, axes: Shape, shape: Shape, alone: Alone, steps: int) -> Tensor | None:
    """None unless `x` is a product, perhaps scaled and shifted, that nothing else needs."""
    if x.dtype not in _WIDE or not alone(x) or not steps:
        return None
    if isinstance(x.op, Contract):
        return None if x.op.windowed or x.op.panel else _of_product(x, x.op, axes, shape)
    if x.op not in (Map("cast"), Map("add"), Map("multiply"), Map("divide")):
        return None
    inner, other = x.operands[0], x.operands[-1]
    if inner.shape != x.shape or (total := _total(inner, axes, shape, alone, steps - 1)) is None:
        return None
    if x.op == Map("cast"):
        return total.astype(x.dtype)
    if x.op == Map("add"):
        return total + reductions.total(other.expand(x.shape), axes)
    is_even = other.value is not None and all(other.shape[each] == 1 for each in axes)
    return node(x.op, [total, other], shape, x.dtype) if is_even else None


def _of_product(x: Tensor, op: Contract, axes: Shape, shape: Shape) -> Tensor | None:
    labels = {op.result[each] for each in axes}
    if labels & {*op.left} & {*op.right}:
        return None
    operands = [
        reductions.total(each, [axis for axis, label in enumerate(own) if label in labels])
        for each, own in zip(x.operands, (op.left, op.right), strict=True)
    ]
    return node(op, operands, shape, x.dtype)
