"""What each kernel of a compiled network must do at the least."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harl.core.dtypes import bits
from harl.graph.catalogue import Call
from harl.graph.graph import is_weight
from harl.graph.ops.primitives import Contract, Gather, View
from harl.graph.ops.recurrent import Recurrence
from harl.graph.ops.tensor import Tensor
from harl.graph.passes.fusion import Kernel
from harl.sizes.symbolic import least


@dataclass(frozen=True)
class Work:
    """Of one call. Its counts may be sizes that vary."""

    name: str
    layers: list[str]
    calls: int
    products: int
    cost: float
    """Of one product, beside one of `float32`."""
    data_bytes: int
    weight_bytes: int
    distinct_weight_bytes: int
    """Of all its calls together."""


def work_of(name: str, uses: Sequence[tuple[Kernel, Call]]) -> Work:
    kernel, call = uses[0]
    sums = [t for t in _computed(kernel, call) if isinstance(t.op, Contract | Recurrence)]
    weights = {t for _, each in uses for t in each.arguments if is_weight(t)}
    layers = dict.fromkeys(_layer(each) for each, _ in uses)
    return Work(
        name=name,
        layers=list(filter(None, layers)),
        calls=len(uses),
        products=sum(map(_products, sums)),
        cost=max((max(bits(t.dtype) / 32, 1) for t in sums), default=1),
        data_bytes=sum(
            _bytes(t, kernel) for t in (*call.arguments, *call.results) if not is_weight(t)
        ),
        weight_bytes=sum(_bytes(t, kernel) for t in call.arguments if is_weight(t)),
        distinct_weight_bytes=sum(t.size * bits(t.dtype) // 8 for t in weights),
    )


def _computed(kernel: Kernel, call: Call) -> set[Tensor]:
    """A way of several calls shares out the kernel's members."""
    if call.routine.name.startswith("winograd_out"):
        return set()
    found, left = set[Tensor](), [call.results[0]]
    while left:
        found.add(t := left.pop())
        left += {*t.operands}.intersection(kernel.members) - found - {*call.arguments}
    return found


def _layer(kernel: Kernel) -> str:
    members = sorted(kernel.members, key=lambda t: not isinstance(t.op, Contract))
    return members[0].origin.place.partition(" (node")[0]


def _products(t: Tensor) -> int:
    if isinstance(op := t.op, Recurrence):
        return t.operands[op.states].size * t.shape[-1]
    assert isinstance(op, Contract)
    terms = zip(op.left, t.operands[0].shape, strict=True)
    return t.size * math.prod(size for label, size in terms if label in op.terms)


def _bytes(t: Tensor, kernel: Kernel) -> int:
    """A lookup or a slice reads no more than it gives."""
    readers = [each for each in kernel.members if t in each.operands]
    partly = readers and all(isinstance(each.op, Gather | View) for each in readers)
    count = least(t.size, sum(each.size for each in readers)) if partly else t.size
    return count * max(bits(t.dtype) // 8, 1)
