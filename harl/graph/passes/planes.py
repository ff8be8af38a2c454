"""The planar layout, in which a tensor that passes between kernels has its last axis moved out.

With channels last, a vector's lanes are an image's channels, so few channels leave most lanes idle.
In planes, the lanes can be pixels. Neighbouring kernels must agree on a tensor's layout, so those
that pass such tensors to one another form a cluster, and a cluster takes one layout as a whole.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from scipy.cluster.hierarchy import DisjointSet

from harl.core.dtypes import bits
from harl.core.hardware import Hardware
from harl.graph.graph import Graph, stored_as
from harl.graph.kernels import serial
from harl.graph.ops.primitives import Contiguous, Permute, Reshape, Shape
from harl.graph.ops.tensor import Tensor, made_for, node, placeholder
from harl.graph.passes.fusion import Kernel, kernel_of
from harl.graph.passes.regions import is_plain
from harl.graph.settings import GRAPH

Cluster = dict[Tensor, Kernel | None]
"""By its result, each kernel of a cluster in the form that passes planes. None stands for a copy
that would then leave every byte in its place."""


def planar_clusters(
    kernels: Sequence[Kernel], graph: Graph, hardware: Hardware, fixed: Collection[Tensor]
) -> list[Cluster]:
    """The kernels whose results are `fixed` join none."""
    if hardware.gpu is not None:
        return []
    free = {x.result: x for x in kernels if x.result not in fixed and _can_change(x)}
    readers, shapes = defaultdict[Tensor, set[Tensor]](set), defaultdict[Tensor, list[Shape]](list)
    for kernel in kernels:
        for t in kernel.parameters:
            readers[stored_as(t)].add(kernel.result)
            shapes[stored_as(t)].append(t.shape)
    returned, views = set(map(stored_as, graph.results)), dict[Tensor, Shape]()
    for t in (each for each in free if each not in returned and readers[each] <= free.keys()):
        view = max([t.shape, *shapes[t]], key=len)
        if _is_narrow(view, t.dtype, hardware) and {x[-1:] for x in shapes[t]} == {t.shape[-1:]}:
            views[t] = view
    linked = DisjointSet(free)
    for t in views:
        for reader in readers[t]:
            linked.merge(t, reader)
    # A copy's result alone, such as a network's first image, is not worth tuning its readers twice.
    roots = dict.fromkeys(linked[t] for t in views if not _only_moves(free[t]))
    return [{t: _in_planes(free[t], views) for t in free if linked[t] is x} for x in roots]


def _only_moves(kernel: Kernel) -> bool:
    return all(isinstance(t.op, Permute | Contiguous | Reshape) for t in kernel.members)


def _can_change(kernel: Kernel) -> bool:
    return is_plain(kernel) and not kernel.others and not any(map(serial.is_stage, kernel.members))


def _is_narrow(shape: Shape, dtype: str, hardware: Hardware) -> bool:
    """Whether its last axis fills a vector badly, and the one before can fill it."""
    if len(shape) < 2 or dtype not in ("float32", "float64"):
        return False
    lanes, (*outer, rows, channels) = hardware.lanes(bits(dtype) // 8), shape
    is_large = math.prod(outer) * rows * channels >= GRAPH.parallel_from
    return is_large and 1 < channels <= GRAPH.narrow_share * lanes <= rows


def _in_planes(kernel: Kernel, views: Mapping[Tensor, Shape]) -> Kernel | None:
    parameters, new = list(kernel.parameters), dict[Tensor, Tensor]()
    with made_for(kernel.result.origin):
        for number, t in enumerate(kernel.parameters):
            if view := views.get(stored_as(t)):
                shape = _planes(placeholder("view", view, t.dtype)).shape
                parameters[number] = placeholder("planes", shape, t.dtype)
                new[t] = parameters[number].move(_place(view), -1).reshape(t.shape)
            elif isinstance(t.op, Permute | Reshape):  # It is stored, so it must not cancel.
                parameters[number] = new[t] = placeholder("stored", t.shape, t.dtype)
        for t in kernel.members:
            with made_for(t.origin):
                new[t] = _rebuilt(t, [new.get(each, each) for each in t.operands])
        result = new[kernel.result]
        result = _planes(result.reshape(views[kernel.result])) if kernel.result in views else result
    if stored_as(result) in parameters:
        return None
    members = kernel_of(result, parameters.__contains__).members
    stages = [new[each] for each in kernel.stages if new[each] in members[:-1]]
    return Kernel(members, parameters, [*stages, result] if kernel.stages else ())


def _place(shape: Shape) -> int:
    """The planes follow the batch, as in a model's own images."""
    return int(len(shape) > 2)


def _planes(x: Tensor) -> Tensor:
    return x.move(-1, _place(x.shape))


def _rebuilt(t: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """Permutations cancel."""
    if isinstance(t.op, Permute):
        return operands[0].permute(t.op.order)
    if isinstance(t.op, Reshape | Contiguous):
        return operands[0].reshape(t.shape)
    return node(t.op, operands, t.shape, t.dtype)
