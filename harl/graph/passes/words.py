"""Products of bytes or of `bfloat16`, in words of 32 bits, as a CPU's instructions take them.

`sum((a - zero) * w)` is `sum(a * w) - zero * sum(w)`, and a border of zeros is one of `zero`. All
of that is exact.
"""

import math
from dataclasses import replace

import numpy as np

from harl.core.dtypes import bits, computed_as, extremes
from harl.core.hardware import Hardware
from harl.graph.graph import Alone, Graph, rewrite
from harl.graph.ops import indexing, reductions
from harl.graph.ops.primitives import Contiguous, Contract, Map, Pad, Permute, Reshape, View, Words
from harl.graph.ops.quantisation import BYTES
from harl.graph.ops.tensor import Tensor, constant, full, node
from harl.sizes.symbolic import highest, varies

_MOVES = Reshape | Permute | Contiguous | View


def in_words(graph: Graph, hardware: Hardware) -> Graph:
    """Arm multiplies signed bytes by signed ones, and x86 unsigned ones by signed ones."""
    dtype = "int8" if hardware.dot_product == "sdot" else "uint8"

    exact = dict[Tensor, Tensor]()

    def convert(t: Tensor, _: Alone) -> Tensor:
        if t.op == Map("cast") and t.dtype == "float32" and t.operands[0] in exact:
            return exact[t.operands[0]]
        if isinstance(t.op, Contract) and t.dtype == "bfloat16" and hardware.multiplies_bfloat16:
            if not _suits(t, t.op):
                return t
            return _product(t, _words(t.operands[0]), t.operands[1], "bfloat16").astype(t.dtype)
        if not isinstance(t.op, Contract) or t.dtype != "int32":
            return t
        found = _of_words(t, t.op, dtype)
        if found is None and (floats := _in_floats(t, t.op)) is not None:
            exact[found := floats.astype("int32")] = floats
        return t if found is None else found

    return graph if hardware.gpu is not None else rewrite(graph, convert)


def _suits(t: Tensor, op: Contract) -> bool:
    """Whether it has constant weights with columns, and its data's last axis is summed over."""
    data, weights = t.operands
    if weights.value is None or not op.result or op.result[-1] in op.left:
        return False
    sizes = dict(zip(op.right, weights.shape, strict=True))
    own = zip(op.left, data.shape, strict=True)
    return op.left[-1] in op.terms and all(sizes[x] == n for x, n in own if x in op.terms)


def _product(t: Tensor, words: Tensor, weights: Tensor, dtype: str) -> Tensor:
    """`t`, of words whose parts have this type, and of these weights."""
    op = t.op
    assert isinstance(op, Contract)
    order = [label for label in op.right if label != op.left[-1]] + [op.left[-1]]
    packed = _words(weights.permute(list(map(op.right.index, order))))
    shape = *t.shape[:-1], weights.shape[op.right.index(op.result[-1])]
    in_words = replace(op, right=tuple(order), bytes_of=dtype)
    return node(in_words, [words, packed], shape, computed_as(t.dtype))


def _of_words(t: Tensor, op: Contract, dtype: str) -> Tensor | None:
    data, weights = t.operands
    if weights.value is None or not _suits(t, op) or (split := _split(data, dtype)) is None:
        return None
    sizes = dict(zip(op.right, weights.shape, strict=True))
    axes = [op.right.index(label) for label in op.terms]
    # Weights that aren't signed bytes as they are lose an offset for each column.
    low, high = (f(weights.value, tuple(axes), keepdims=True) for f in (np.min, np.max))
    if (high.astype(np.int64) - low > 255).any():
        return None
    offsets = constant(np.maximum(high - 127, 0) + np.minimum(low + 128, 0), "int32")
    words, zero = _words(split[0]), split[1].of_rank(t.rank)

    def by_column(x: Tensor) -> Tensor:
        kept = [label for label in op.result if label in op.right]
        x = x.permute([*map(op.right.index, kept), *axes])
        return x.reshape([sizes[label] if label in kept else 1 for label in op.result])

    sums = _product(t, words, (weights - offsets).astype("int8"), dtype)
    if offsets.value is not None and offsets.value.any():
        ones = [1 if label == op.result[-1] else size for label, size in sizes.items()]
        sums = sums + _product(t, words, full(ones, 1, "int8"), dtype) * by_column(offsets)
    if zero.value is not None and not zero.value.any():
        return sums
    return sums - zero * by_column(reductions.total(weights, axes))


def _split(x: Tensor, dtype: str) -> tuple[Tensor, Tensor] | None:
    """Bytes of this type, and the one number that they exceed `x` by."""
    if x.op == Map("cast") and (raw := x.operands[0]).dtype in BYTES:
        if raw.dtype == dtype:
            return raw, constant(0, "int32")
        shift = extremes(dtype)[0] - extremes(raw.dtype)[0]
        return (x + shift).astype(dtype), constant(shift, "int32")
    if x.op == Map("subtract") and x.operands[1].size == 1 and x.operands[0].op == Map("cast"):
        found = _split(x.operands[0], dtype) if _is_byte(x.operands[1], x.operands[0]) else None
        return found and (found[0], found[1] + x.operands[1].reshape(()))
    if not isinstance(x.op, _MOVES | Pad) or (found := _split(x.operands[0], dtype)) is None:
        return None
    if not isinstance(x.op, Pad):
        return node(x.op, [found[0]], x.shape, dtype), found[1]
    if x.operands[1].value is None or x.operands[1].value.any():
        return None
    return node(x.op, [found[0], found[1].astype(dtype)], x.shape, dtype), found[1]


def _is_byte(zero: Tensor, widened: Tensor) -> bool:
    """Whether the bytes' own type holds it, so that a border can."""
    dtype = widened.operands[0].dtype
    while isinstance(zero.op, Reshape):
        zero = zero.operands[0]
    if zero.value is not None:
        return dtype in BYTES and extremes(dtype)[0] <= zero.value.item() <= extremes(dtype)[1]
    return zero.op == Map("cast") and zero.operands[0].dtype == dtype


def _words(x: Tensor) -> Tensor:
    """Along the last axis, which is filled up. A window and its border are then of words too."""
    count = 32 // (width := bits(x.dtype))
    shape = (*x.shape[:-1], -(-x.shape[-1] // count))
    if isinstance(x.op, Pad) and x.operands[0].shape[-1] == x.shape[-1]:
        filler = x.operands[1].bitcast(f"uint{width}").astype("int32") * (2**32 // (2**width - 1))
        return node(x.op, [_words(x.operands[0]), filler], shape, "int32")
    if isinstance(x.op, View) and x.op.steps[-1] == (*[0] * (x.operands[0].rank - 1), 1):
        *others, last = x.op.steps
        jumps = [x.op.starts[-1], *(step[-1] for step in others)]
        if not varies(*jumps) and not any(jump % count for jump in jumps):
            steps = [(*step[:-1], step[-1] // count) for step in others]
            starts = (*x.op.starts[:-1], x.op.starts[-1] // count)
            return node(View(starts, (*steps, last)), [_words(x.operands[0])], shape, "int32")
    return node(Words(), [indexing.pad(x, [0], [-x.shape[-1] % count])], shape, "int32")


def _in_floats(t: Tensor, op: Contract) -> Tensor | None:
    """A short sum, as of a depthwise convolution, is exact in float32, which has quick kernels."""
    count = math.prod(
        n for label, n in zip(op.left, t.operands[0].shape, strict=True) if label in op.terms
    )
    sizes = [_largest(each) for each in t.operands]
    if highest(count) * math.prod(sizes) >= 2**24:
        return None
    return node(op, list(map(_as_floats, t.operands)), t.shape, "float32")


def _largest(x: Tensor) -> int:
    if x.value is not None:
        return int(abs(x.value.astype(np.int64)).max())
    return 2**31 if _split(x, "uint8") is None else 255


def _as_floats(x: Tensor) -> Tensor:
    if isinstance(x.op, _MOVES | Pad):
        return node(x.op, list(map(_as_floats, x.operands)), x.shape, "float32")
    return x.astype("float32")
