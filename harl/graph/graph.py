"""A graph, and rewriting it by a rule from its inputs to its outputs."""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from harl.graph.ops.checks import Check
from harl.graph.ops.primitives import Input, Permute, Reshape
from harl.graph.ops.tensor import Tensor, in_order, made_for, node
from harl.graph.settings import GRAPH

_SAMPLES = 1024
Alone = Callable[[Tensor], bool]
"""Whether a tensor has a single use."""
Rule = Callable[[Tensor, Alone], Tensor]
"""Given a tensor on rewritten operands, it gives that tensor or what replaces it."""


@dataclass(frozen=True)
class Graph:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    checks: Sequence[Check] = ()

    @property
    def results(self) -> list[Tensor]:
        return [*self.outputs, *(check.failed for check in self.checks)]

    def tensors(self) -> list[Tensor]:
        """Each after its operands."""
        return in_order(self.results)

    def uses(self) -> Counter[Tensor]:
        return Counter([*self.results, *(each for t in self.tensors() for each in t.operands)])

    def fingerprint(self) -> bytes:
        """Of its operators, its shapes and a sample of each weight. It tells models apart."""
        digest = hashlib.sha256()
        for t in self.tensors():
            digest.update(f"{type(t.op).__name__} {t.shape} {t.dtype}".encode())
            if t.value is not None:
                digest.update(t.value.flat[:: t.value.size // _SAMPLES | 1].tobytes())
        return digest.digest()


def is_weight(t: Tensor) -> bool:
    """Whether it is compiled in or read at each call, it is out of the caches when it is needed."""
    if isinstance(t.op, Reshape | Permute):
        return is_weight(t.operands[0])
    return t.value is not None or (isinstance(t.op, Input) and t.op.is_weight)


def stored_as(t: Tensor) -> Tensor:
    """A reshape is only a view of this."""
    return stored_as(t.operands[0]) if isinstance(t.op, Reshape) else t


def rewrite(graph: Graph, rule: Rule) -> Graph:
    uses = graph.uses()
    new: dict[Tensor, Tensor] = {}
    shared: set[Tensor] = set()
    for old in graph.tensors():
        operands = tuple(new[each] for each in old.operands)
        with made_for(old.origin):
            same = operands == old.operands
            tensor = old if same else node(old.op, operands, old.shape, old.dtype)
            new[old] = rule(tensor, lambda each: each not in shared)
        if uses[old] > 1:
            shared.add(new[old])
    checks = [replace(check, failed=new[check.failed]) for check in graph.checks]
    return Graph(graph.inputs, [new[each] for each in graph.outputs], checks)


def without_repeats(graph: Graph) -> Graph:
    """What is computed twice is computed once."""
    known: dict[Hashable, Tensor] = {}

    def first_like(tensor: Tensor, _: Alone) -> Tensor:
        key: Hashable = tensor.op, tensor.operands
        if tensor.value is not None and tensor.value.nbytes <= GRAPH.small_bytes:
            key = tensor.is_literal, tensor.value.tobytes()
        elif tensor.value is not None:  # Views of one array, as of a weight that recurs.
            key = tensor.value.ctypes.data, tensor.value.strides
        return known.setdefault((key, tensor.shape, tensor.dtype), tensor)

    return rewrite(graph, first_like)
