"""What lies between quantised layers. Their activations stay bytes, and each reader widens them.

A product's sums are requantised with one multiply-add, as ONNX Runtime's fused operators do. That
rounds differently from a division, so a value at the very edge of a step may take the other side.
"""

from dataclasses import replace

import numpy as np

from harl.graph.graph import Alone, Graph, rewrite
from harl.graph.ops.primitives import Concat, Contract, Map, Pad, Reduce, Reshape, View
from harl.graph.ops.quantisation import BYTES
from harl.graph.ops.tensor import Tensor, node

WIDENING_READERS = Map, Reduce, Pad, View, Concat
"""The operations into which the widening of an operand can be written."""
_STEPS = Map("cast"), Map("subtract"), Map("multiply")


def is_widened(t: Tensor) -> bool:
    """Whether it is bytes in a wider type, but for a zero and a scale that are single numbers."""
    while t.op in _STEPS and t.dtype not in BYTES and all(x.size == 1 for x in t.operands[1:]):
        if (t := t.operands[0]).dtype in BYTES:
            return True
    return False


def requantised(graph: Graph) -> Graph:
    def rule(t: Tensor, alone: Alone) -> Tensor:
        if t.op == Map("rint") and (steps := t.operands[0]).op == Map("divide"):
            x, scale = steps.operands
            if _is_ordinary(scale) and _follows_integer_product(x):
                return replace(t, operands=(_scaled(x, 1 / scale, alone),))
        operands = (
            tuple(map(_widened_last, t.operands)) if isinstance(t.op, WIDENING_READERS) else ()
        )
        return t if operands in ((), t.operands) else replace(t, operands=operands)

    return rewrite(graph, rule)


def _is_ordinary(scale: Tensor) -> bool:
    """Whether it is a constant whose inverse can multiply other constants without harm."""
    size = None if scale.value is None or scale.dtype != "float32" else np.abs(scale.value)
    return size is not None and bool(((size > 2**-40) & (size < 2**40)).all())


def _follows_integer_product(x: Tensor) -> bool:
    seen, left = {x}, [x]
    while left:
        t = left.pop()
        if isinstance(t.op, Contract) and (t.dtype == "int32" or is_widened(_source(t))):
            return True
        new = [each for each in t.operands if isinstance(t.op, Map) and each not in seen]
        seen.update(new)
        left += new
    return False


def _source(product: Tensor) -> Tensor:
    data = product.operands[0]
    while isinstance(data.op, View | Pad | Reshape):
        data = data.operands[0]
    return data


def _scaled(x: Tensor, factor: Tensor, alone: Alone) -> Tensor:
    """The factor goes into the constants of a sum of multiples."""
    if x.value is None and x.op in (Map("add"), Map("multiply")) and alone(x):
        a, b = x.operands
        if x.op == Map("multiply") and b.value is not None:
            return a * (b * factor)
        if x.op == Map("add") and all(map(_has_constant, x.operands)):
            return _scaled(a, factor, alone) + _scaled(b, factor, alone)
    return x * factor


def _has_constant(x: Tensor) -> bool:
    return x.value is not None or (x.op == Map("multiply") and x.operands[1].value is not None)


def _widened_last(x: Tensor) -> Tensor:
    """A reshape's operand is stored, so the bytes are reshaped, and not their wider form."""
    if not isinstance(x.op, Reshape) or not is_widened(wide := x.operands[0]):
        return x
    source, *numbers = wide.operands
    numbers = [each.reshape((1,) * x.rank) for each in numbers]
    return node(wide.op, [_widened_last(source.reshape(x.shape)), *numbers], x.shape, x.dtype)
