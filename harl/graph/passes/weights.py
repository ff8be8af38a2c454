"""Rewrites round a product: what can be done to its weights once is not done at each call."""

import math
from dataclasses import replace

import numpy as np

from harl.core.dtypes import HALVES, bits, is_float
from harl.core.hardware import Hardware
from harl.graph.graph import Alone, Graph, rewrite
from harl.graph.ops import indexing
from harl.graph.ops.primitives import Contract, Map, Permute
from harl.graph.ops.recurrent import Recurrence
from harl.graph.ops.tensor import Tensor, node
from harl.graph.settings import GRAPH


def folded(graph: Graph) -> Graph:
    """A scale and a shift after a product, as of a batch norm, go into its weights and its bias."""
    return rewrite(graph, _fold)


def _fold(t: Tensor, alone: Alone) -> Tensor:
    if isinstance(t.op, Permute) and alone(t.operands[0]):
        return _written_in_place(t, t.op.order)
    if t.op not in (Map("add"), Map("multiply")) or not is_float(t.dtype):
        return t
    x, vector = t.operands
    if vector.value is None or vector.size == 1 or x.shape != t.shape or not alone(x):
        return t
    product, bias = x.operands if x.op == Map("add") else (x, None)
    known = bias is None or (bias.value is not None and product.shape == t.shape)
    if not isinstance(product.op, Contract) or not known or not alone(product):
        return t
    if t.op == Map("add"):
        return t if bias is None else product + (bias + vector)
    if (scaled := _scaled(product, product.op, vector)) is None:
        return t
    return scaled if bias is None else scaled + bias * vector


def _scaled(product: Tensor, op: Contract, scale: Tensor) -> Tensor | None:
    data, weights = product.operands
    varying = [label for label, size in zip(op.result, scale.shape, strict=True) if size > 1]
    sizes = dict(zip(op.result, scale.shape, strict=True))
    if weights.value is None or [label for label in op.right if label in varying] != varying:
        return None
    scaled = weights * scale.reshape([sizes.get(label, 1) for label in op.right])
    if scaled.value is None or not np.isfinite(scaled.value).all():
        return None
    return replace(product, operands=(data, scaled))


def _written_in_place(t: Tensor, order: tuple[int, ...]) -> Tensor:
    """Attention's heads are written straight to their places."""
    (product,) = t.operands
    if not isinstance(op := product.op, Contract) or op.windowed or order[-1] != t.rank - 1:
        return t
    result = tuple(op.result[axis] for axis in order)
    return replace(product, op=replace(op, result=result), shape=t.shape)


def packed(graph: Graph, hardware: Hardware) -> Graph:
    """Constant weights become panels: `[n // lanes, terms..., n % lanes]`.

    A register tile of any width then reads them in order, and no kernel packs any.
    """
    known: dict[object, Tensor] = {}

    def pack(t: Tensor, _: Alone) -> Tensor:
        op = t.op.product if isinstance(t.op, Recurrence) else t.op
        suits = is_float(t.dtype) or t.dtype == "int32"
        if not isinstance(op, Contract) or not op.result or not suits:
            return t
        (*data, weights), column = t.operands, op.result[-1]
        is_vector = t.shape[-1] == 1 and op is t.op and is_float(t.dtype)  # Its lanes are terms.
        if weights.value is None or column in op.left or is_vector:
            return t
        outer = [label for label in op.right if label in op.result[:-1]]
        # A register tile reads all the gates of a column together.
        outer, gates = ([], outer) if isinstance(t.op, Recurrence) else (outer, [])
        right = (*outer, *op.terms, *gates, column)
        width = _panel_width(columns := t.shape[-1], t.dtype, hardware)
        if (key := (weights, order := tuple(map(op.right.index, right)), len(outer))) not in known:
            filled = indexing.pad(weights.permute(order), [0], [-columns % width])
            known[key] = filled.unflatten(-1, (-1, width)).move(-2, len(outer))
        op = replace(op, right=right, panel=width)
        op = replace(t.op, product=op) if isinstance(t.op, Recurrence) else op
        # Only a generated kernel ends in a short vector.
        shape = (*t.shape[:-1], columns + (-columns % width) * (t.dtype in HALVES))
        return node(op, [*data, known[key]], shape, t.dtype).slice(-1, 0, columns)

    return rewrite(graph, pack)


def _panel_width(columns: int, dtype: str, hardware: Hardware) -> int:
    if hardware.gpu is not None:
        return columns
    lanes = hardware.lanes(max(bits(dtype) // 8, 4))
    if dtype not in HALVES:
        return min(lanes, max(1 << (columns - 1).bit_length(), 4))
    wasteful = math.ceil(columns / lanes) * lanes > GRAPH.max_waste * columns
    return lanes // 2 if wasteful and columns % max(lanes // 2, 4) == 0 else lanes
