"""A product, what is done to each of its sums, a softmax and another product become one kernel.

It is found by its arithmetic, so attention that a model has spelt out counts too.
"""

from collections import Counter
from dataclasses import replace

from harl.core.hardware import Hardware
from harl.core.softmax import Softmax
from harl.graph.graph import Graph, rewrite
from harl.graph.ops import layers
from harl.graph.ops.primitives import Contiguous, Contract, Map, Permute
from harl.graph.ops.tensor import Tensor, made_for, node, where
from harl.graph.settings import GRAPH
from harl.sizes.symbolic import highest


def fused_attention(graph: Graph, hardware: Hardware) -> Graph:
    """Where the queries can fill a vector."""
    uses, found = graph.uses(), dict[Tensor, tuple[Tensor, Softmax]]()
    for t in graph.tensors():
        if match := _matched(t, uses, hardware.lanes(4)):
            found[t] = match
    new: dict[Tensor, Tensor] = {}
    turned: dict[Tensor, Tensor] = {}
    olds = iter(graph.tensors())

    def fuse(t: Tensor, _: object) -> Tensor:
        new[old := next(olds)] = t
        if old in found:
            scores, mode = found[old]
            assert isinstance(t.op, Contract)
            own = new[scores] if hardware.gpu else _with_queries_last(new[scores], turned)
            operands = own, t.operands[1]
            new[old] = replace(t, op=replace(t.op, softmax=mode), operands=operands)
        return new[old]

    return rewrite(graph, fuse) if found else graph


def chain_of(scores: Tensor, depth: int = GRAPH.score_steps) -> list[Tensor]:
    """The element-wise steps from a product to these, with the product last. Empty if none is."""
    if isinstance(scores.op, Contract):
        return [scores]
    for operand in scores.operands if isinstance(scores.op, Map) and depth else ():
        if operand.shape == scores.shape and (below := chain_of(operand, depth - 1)):
            return [scores, *below]
    return []


def _matched(t: Tensor, uses: Counter[Tensor], lanes: int) -> tuple[Tensor, Softmax] | None:
    if not _is_plain(op := t.op) or not isinstance(op, Contract) or t.dtype != "float32":
        return None
    shares, values = t.operands
    if shares.rank < 2 or op.terms != op.left[-1:] or op.left[-2] in op.right:
        return None
    sizes = dict(zip(op.result, t.shape, strict=True))
    rows = tuple(sizes[label] for label in op.left[:-1])
    if t.rank != shares.rank or rows != shares.shape[:-1] or highest(rows[-1]) < lanes:
        return None
    if values.shape[op.right.index(op.left[-1])] != shares.shape[-1] or uses[shares] > 1:
        return None
    if (found := _softmax_of(shares)) is None or not (chain := chain_of(found[0])):
        return None
    product = chain[-1].op
    if not _is_plain(product) or not isinstance(product, Contract) or chain[-1].dtype != t.dtype:
        return None
    sides = [
        [label in each for label in product.result[-2:]] for each in (product.left, product.right)
    ]
    # The scores themselves are read for their peak, and for their shares.
    alone = uses[chain[0]] == 2 and all(uses[each] == 1 for each in chain[1:])
    return found if alone and sorted(sides) == [[False, True], [True, False]] else None


def _is_plain(op: object) -> bool:
    return isinstance(op, Contract) and not op.windowed and not op.panel and len(op.terms) == 1


def _softmax_of(shares: Tensor) -> tuple[Tensor, Softmax] | None:
    """By building each kind of softmax anew, and comparing."""
    cleaned = shares.op == Map("where")
    scores = shares.operands[2] if cleaned else shares
    for function in ("multiply", "exp", "subtract"):
        if scores.op != Map(function):
            return None
        scores = scores.operands[0]
    plain = layers.softmax(scores, -1)
    forms = {
        Softmax.PLAIN: plain,
        Softmax.MASKED: layers.softmax(scores, -1, masked=True),
        Softmax.CLEANED: where(plain.isnan(), 0, plain),
    }
    return next(((scores, mode) for mode, form in forms.items() if _same(form, shares)), None)


def _same(a: Tensor, b: Tensor) -> bool:
    if a is b or (a.shape, a.dtype) != (b.shape, b.dtype):
        return a is b
    if a.value is not None and b.value is not None:
        return bool((a.value == b.value).all())
    return a.op == b.op and bool(a.operands) and all(map(_same, a.operands, b.operands))


def _with_queries_last(scores: Tensor, turned: dict[Tensor, Tensor]) -> Tensor:
    """A mask or a bias that differs by query and by key is stored with its queries together."""
    *steps, result = chain_of(scores)
    below, order = result, (*range(scores.rank - 2), scores.rank - 1, scores.rank - 2)
    for step in reversed(steps):
        for side in step.operands:
            if side is not below and 1 not in side.shape[-2:] and side not in turned:
                with made_for(side.origin):
                    swapped = side.permute(order)
                    stored = node(Contiguous(), [swapped], swapped.shape, side.dtype)
                    turned[side] = Tensor(Permute(order), (stored,), side.shape, side.dtype)
        operands = tuple(result if x is below else turned.get(x, x) for x in step.operands)
        below, result = step, replace(step, operands=operands)
    return result
