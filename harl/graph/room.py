"""The memory that running and checking a network take, from its shapes alone."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from harl.core import units
from harl.core.dtypes import Array, numpy_dtype
from harl.core.errors import HarlError
from harl.core.room import shortage
from harl.graph.graph import Graph, is_weight
from harl.graph.ops.primitives import Contiguous, Permute, Reshape, View
from harl.graph.ops.tensor import Tensor
from harl.sizes.ranges import Sizes
from harl.sizes.shapes import shape_at, sizes_in, sources_of

Computation = tuple[Graph, Collection[Tensor]]
"""A graph, and those of its tensors that get memory of their own."""


def require_room(
    graph: Graph,
    example: Sequence[Array],
    *,
    examples: int = 1,
    others: Sequence[Sizes] = (),
    compiled: Computation | None = None,
    weight_bytes: int = 0,
) -> None:
    """For running the original on so many `examples` and at the `others`, and keeping it all.

    With its `compiled` form, that runs here too, and keeps its buffers and a copy of its weights.
    """
    own = sizes_in(sources_of([t.shape for t in graph.inputs]), [x.shape for x in example])
    runs = [(graph, _results_of_operators(graph)), *filter(None, [compiled])]
    data = [t for t in graph.inputs if not is_weight(t)]
    kept = [*data, *graph.outputs, *(graph.outputs if examples > 1 else ())]
    needed = weight_bytes + sum(bytes_at(t, s) for s in [own] * examples + [*others] for t in kept)
    needed += sum(max(_peak(*run, sizes) for sizes in (own, *others)) for run in runs)
    if short := shortage(needed):
        stored = [*kept, *(t for _, tensors in runs for t in tensors)]
        t, sizes = max(((t, s) for s in (own, *others) for t in stored), key=lambda p: bytes_at(*p))
        source = "an input" if t in graph.inputs else f"from {t.origin}"
        at = " At " + ", ".join(f"{name}={size}" for name, size in sizes.items()) + ", its"
        raise HarlError(
            f"The network is too large for memory: running and checking it takes {short}."
            f"{at if sizes else ' Its'} largest tensor, {source}, is {t.dtype} of shape "
            f"{shape_at(t.shape, sizes)}, or {units.size(bytes_at(t, sizes))}. "
            f"Give smaller {'sizes or narrower ranges' if sizes else 'sizes'}."
        )


def _results_of_operators(graph: Graph) -> list[Tensor]:
    """What the original stores. A step within one operator, such as attention's scores, is not."""
    passed, stored = set(graph.outputs), []
    for t in reversed(graph.tensors()):
        passed.update(each for each in t.operands if each.origin != t.origin)
        if t in passed and _is_view(t):
            passed.add(t.operands[0])
        elif t in passed and t.operands:
            stored.append(t)
    return stored


def _is_view(t: Tensor) -> bool:
    """Merging the axes of a broadcast makes a copy, as `repeat` does."""
    if isinstance(t.op, Reshape) and isinstance((source := t.operands[0]).op, View):
        return sum(size != 1 for size in t.shape) >= sum(size != 1 for size in source.shape)
    return isinstance(t.op, Reshape | Permute | View | Contiguous)


def _peak(graph: Graph, stored: Collection[Tensor], sizes: Sizes) -> int:
    """The most bytes at a time, if each tensor is freed after its last use."""
    order, own = graph.tensors(), set(stored)
    ends = dict.fromkeys(graph.results, len(order))
    changes = Counter[int]()
    for place, t in reversed(list(enumerate(order))):
        if t in own:
            changes.update({place: bytes_at(t, sizes), ends[t] + 1: -bytes_at(t, sizes)})
        # What isn't stored is computed where it is used, so its operands live until then.
        for each in t.operands:
            ends[each] = max(ends.get(each, 0), place if t in own else ends[t])
    held = peak = 0
    for place in sorted(changes):
        peak = max(peak, held := held + changes[place])
    return peak


def bytes_at(t: Tensor, sizes: Sizes) -> int:
    return math.prod(shape_at(t.shape, sizes)) * numpy_dtype(t.dtype).itemsize
