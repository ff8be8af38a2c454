"""Which tensors are stored. Each of them is one kernel, which computes all the others it needs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from harl.core.dtypes import is_integer
from harl.graph.graph import Graph
from harl.graph.ops.primitives import (
    Concat,
    Constant,
    Contiguous,
    Contract,
    Gather,
    Input,
    Map,
    Pad,
    Permute,
    Reduce,
    Reshape,
    Unpack,
    View,
    Words,
)
from harl.graph.ops.scalars import APPROXIMATE
from harl.graph.ops.tensor import Tensor
from harl.graph.passes.attention import chain_of
from harl.graph.passes.requantisation import WIDENING_READERS, is_widened
from harl.graph.settings import GRAPH
from harl.kernels.maths import FORMS
from harl.sizes.symbolic import highest

_TESTED, _POLYNOMIAL = 4, 6
_COSTLY = {*APPROXIMATE, "divide", "sqrt"}
_Turn = tuple[int, int]
"""Of a product or a reduction: how many lie before it on its longest path, and its place."""
_FUSIBLE = (Map, Permute, Contiguous, View, Pad, Concat, Gather, Reduce, Contract)


@dataclass(frozen=True)
class Kernel:
    members: Sequence[Tensor]
    """What it computes, each after its operands. The last is its result."""
    parameters: Sequence[Tensor]
    stages: Sequence[Tensor] = ()
    """Of a region, the members that are stages of its program."""
    others: Sequence[Tensor] = ()
    """The earlier stages that are results too."""

    @property
    def result(self) -> Tensor:
        return self.members[-1]

    def key(self) -> Hashable:
        """Equal for kernels that are the same program."""
        numbers = {t: n for n, t in enumerate([*self.parameters, *self.members])}

        def name(t: Tensor) -> Hashable:
            return numbers[t] if t in numbers else (t.dtype, _number(t))

        steps = [(t.op, t.shape, t.dtype, *map(name, t.operands)) for t in self.members]
        return *((t.shape, t.dtype) for t in self.parameters), *steps, *map(name, self.others)


def _number(literal: Tensor) -> bytes:
    assert literal.value is not None
    return bytes(literal.value.flat[0].tobytes())


@dataclass(eq=False)
class _Group:
    root: Tensor
    size: int = 0
    parts: int = 0
    """Of its concatenations."""
    anchors: list[Tensor] = field(default_factory=list)
    """Its product, or its reductions."""


@dataclass(frozen=True)
class _Place:
    """Where a tensor is read: in which kernel, and through which changes of index."""

    group: _Group
    path: tuple[tuple[Tensor, int], ...] = ()
    views_only: bool = False
    """What is read here may be read many times, so nothing is computed here."""


def kernels_of(graph: Graph, *, recomputes: bool = False) -> list[Kernel]:
    """In the order in which they can run. If it `recomputes`, several may repeat a cheap step."""
    order = graph.tensors()
    stored = _stored(order, graph, recomputes=recomputes)
    for t in order:
        stored -= {*chain_of(t.operands[0])} if attends(t) else set()
        stored -= {t} if isinstance(t.op, Unpack) else set()
    return [kernel_of(t, stored.__contains__) for t in order if t in stored and _is_computed(t)]


def attends(t: Tensor) -> bool:
    return isinstance(t.op, Contract) and t.op.softmax is not None


def _is_computed(t: Tensor) -> bool:
    return not isinstance(t.op, Input | Constant | Reshape | Words)


def kernel_of(root: Tensor, is_stored: Callable[[Tensor], bool]) -> Kernel:
    members: dict[Tensor, None] = {}
    parameters: dict[Tensor, None] = {}

    def visit(t: Tensor) -> None:
        for each in t.operands:
            if each.is_literal and isinstance(t.op, Map | Pad | Concat):
                continue
            if is_stored(each):
                parameters[each] = None
            elif each not in members:
                visit(each)
        members[t] = None

    visit(root)
    return Kernel(list(members), list(parameters))


def _stored(order: Sequence[Tensor], graph: Graph, *, recomputes: bool) -> set[Tensor]:
    """From the outputs back, each tensor joins the kernel that reads it, if it may."""
    ends = _epilogues(order, graph)
    stored = {*graph.results, *ends.values()}
    cheap = _cheap(order, stored) if recomputes else set()
    places: defaultdict[Tensor, set[_Place]] = defaultdict(set)
    paths: Counter[Tensor] = Counter()
    for t in reversed(order):
        here = places.pop(t, set())
        crowded = paths[t] > GRAPH.most_paths and isinstance(t.op, Map)
        parts = (
            [{each} for each in here] if t in cheap and len(here) <= GRAPH.most_repeats else [here]
        )
        if t in stored or not (t in ends or (not crowded and all(_joins(t, x) for x in parts))):
            stored.add(t)
            paths[t] = 1
            here = {_Place(_Group(t, anchors=[ends[t]] if t in ends else []))}
        if not isinstance(t.op, _FUSIBLE):
            stored.update(t.operands)
            continue
        for position, operand in enumerate(t.operands):
            paths[operand] += 1 if isinstance(t.op, Reduce) else paths[t] * _reads(t, position)
        for place in here:
            place.group.size += 1
            place.group.parts += len(t.operands) if isinstance(t.op, Concat) else 0
            place.group.anchors += [t] if isinstance(t.op, Reduce | Contract) else []
            for position, operand in enumerate(t.operands):
                if (below := _below(t, position, place)) is None:
                    stored.add(operand)
                else:
                    places[operand].add(below)
    return stored


def _cheap(order: Sequence[Tensor], stored: set[Tensor]) -> set[Tensor]:
    """The element-wise steps that take less time to compute again than to store and to load."""
    steps: dict[Tensor, set[Tensor]] = {}
    for t in (each for each in order if isinstance(each.op, Map) and each not in stored):
        own = {t}.union(*(steps.get(x, ()) for x in t.operands if x.shape == t.shape))
        read = {x for each in own for x in each.operands if x.shape == t.shape} - own
        costly = sum(isinstance(x.op, Map) and x.op.function in _COSTLY for x in own)
        if (
            len(own) + GRAPH.costly_steps * costly <= GRAPH.cheap_steps
            and len(read) <= GRAPH.most_repeats
        ):
            steps[t] = own
    return set(steps)


def _reads(t: Tensor, position: int) -> int:
    """How often TVM visits an operand, which a condition tests or a polynomial repeats."""
    if not isinstance(t.op, Map):
        return 1
    if t.op.function in FORMS:
        return _POLYNOMIAL
    if t.op.function in ("cast", "divide", "abs", "fmod", "shift_left", "shift_right"):
        return _TESTED if is_integer(t.dtype) else 1
    return (
        _TESTED if t.op.function == "logaddexp" or (t.op.function, position) == ("where", 0) else 1
    )


def _below(t: Tensor, position: int, place: _Place) -> _Place | None:
    """Where an operand of `t` is read. None if it must be stored."""
    operand = t.operands[position]
    if isinstance(t.op, Map) or (isinstance(t.op, Reduce) and _along_rows(t, place.group)):
        return place
    if isinstance(t.op, Contract) and (position or not t.op.windowed):
        return None
    repeated = isinstance(t.op, Contract | Gather) or (
        isinstance(t.op, View) and highest(t.size) > highest(operand.size)
    )
    return _Place(place.group, (*place.path, (t, position)), place.views_only or repeated)


def _joins(t: Tensor, places: set[_Place]) -> bool:
    if not isinstance(t.op, _FUSIBLE) or isinstance(t.op, Contract | Contiguous):
        return False
    if any(place.group.size >= GRAPH.most_members for place in places):
        return False
    if isinstance(t.op, Permute | View):
        return all(_reads_in_place(t, place) for place in places)
    if is_widened(t):
        return all(not place.views_only or _is_by_channel(place) for place in places)
    place, *others = places
    group, reader = place.group, place.path[-1][0] if place.path else place.group.root
    in_product = any(isinstance(each.op, Contract) for each in (*group.anchors, group.root))
    if isinstance(t.op, Concat) and group.parts + len(t.operands) > GRAPH.most_joined:
        return False
    if isinstance(t.op, Pad | Concat | Gather):
        if isinstance(t.op, Pad) and all(_is_window(each) for each in places):
            return True
        indexed = isinstance(t.op, Gather) and isinstance(reader.op, Gather)
        computed = not place.views_only or (indexed and place.path[-1][1] == 0)
        # One step of a sequence is as plain a read as a bias.
        step = isinstance(t.op, Gather) and all(each.size == 1 for each in t.operands[1:])
        reduces = any(isinstance(each.op, Reduce) for each in group.anchors)
        free = not group.anchors or (step and not reduces and not place.path)
        return not others and free and computed and _keeps_rows(t)
    if others or place.views_only:
        return False
    if isinstance(t.op, Reduce):
        first = t.shape == group.root.shape and not group.anchors
        rows = _along_rows(t, group) and all(_along_rows(each, group) for each in group.anchors)
        return not place.path and not in_product and (first or rows)
    whole = reader.operands[place.path[-1][1]] if place.path else group.root
    per_row = not place.path and not in_product and _is_per_row(t, whole)
    return t.shape == whole.shape or per_row


def _reads_in_place(t: Tensor, place: _Place) -> bool:
    """A convolution's windows are read in place, but its image is a stored one."""
    return not any(isinstance(each.op, Contract) for each, _ in place.path[:-1]) or not isinstance(
        t.op, Permute
    )


def _is_window(place: _Place) -> bool:
    kinds = [type(each.op) for each, _ in place.path]
    return kinds[-2:] in ([Contract, View], [Reduce, View])


def _is_by_channel(place: _Place) -> bool:
    """Whether it is read through the windows of a pool or of a depthwise convolution."""
    op = place.path[0][0].op
    is_depthwise = isinstance(op, Contract) and op.result[-1] in op.left
    is_plain = all(isinstance(t.op, View | Pad) and not n for t, n in place.path[1:])
    return is_plain and (is_depthwise or isinstance(op, Reduce))


def _keeps_rows(t: Tensor) -> bool:
    """Whether it leaves the last axis alone, so that what reads it can still be vectorised."""
    if isinstance(t.op, Gather):
        return t.op.axes[-1] == t.rank - 1 and all(i.shape[-1] == 1 for i in t.operands[1:])
    return t.operands[0].shape[-1] == t.shape[-1]


def _is_per_row(t: Tensor, whole: Tensor) -> bool:
    """Whether it has the shape of `whole`, but for ones on the last axes."""
    rest = next((a for a in range(t.rank, 0, -1) if t.shape[a - 1] != 1), 0)
    return t.shape[:rest] == whole.shape[:rest] and t.size != whole.size and rest < t.rank


def _along_rows(t: Tensor, group: _Group) -> bool:
    """Whether a reduction runs over the rows of the kernel's result, as in a softmax."""
    return t.operands[0].shape == group.root.shape and _is_per_row(t, group.root)


def _epilogues(order: Sequence[Tensor], graph: Graph) -> dict[Tensor, Tensor]:
    """For each product and each element-wise step that follows it at once, the last such step.

    The widening of bytes is left to the readers, where they can all do it.
    """
    uses, whole = graph.uses(), {*graph.results}
    whole.update(x for t in order if not isinstance(t.op, WIDENING_READERS) for x in t.operands)
    latest: dict[Tensor, _Turn] = {}
    chains: dict[_Turn, list[Tensor]] = {}
    follows: dict[Tensor, _Turn] = {}
    for place, t in enumerate(order):
        latest[t] = max((latest[each] for each in t.operands), default=(0, -1))
        number = latest[t][0] + 1, place
        if isinstance(t.op, Contract) and not attends(t):
            chains[number], follows[t], latest[t] = [t], number, number
        elif isinstance(t.op, Reduce | Contract) or (
            t.operands and not isinstance(t.op, (*_FUSIBLE, Reshape, Unpack, Words))
        ):
            latest[t] = number
        elif isinstance(t.op, Map) and _continues(t, latest, follows):
            follows[t] = latest[t]
            chains[latest[t]].append(t)
    ends: dict[Tensor, Tensor] = {}
    for chain in chains.values():
        owed, length, paths = 0, 1, Counter[Tensor]()
        for count, t in enumerate(chain[: GRAPH.most_members], 1):
            paths[t] = max(sum(_reads(t, n) * paths[x] for n, x in enumerate(t.operands)), 1)
            if paths[t] > GRAPH.most_paths:
                break
            owed -= sum(follows.get(each) == follows[t] for each in t.operands)
            if not owed and (
                t in whole or not is_widened(t)
            ):  # No earlier step is needed elsewhere.
                length = count
            owed += uses[t]
        ends |= dict.fromkeys(chain[:length], chain[length - 1])
    return ends


def _continues(t: Tensor, latest: dict[Tensor, _Turn], follows: dict[Tensor, _Turn]) -> bool:
    """Whether all that it takes from the latest product comes element by element."""
    newest = [each for each in t.operands if latest[each] == latest[t]]
    return all(follows.get(each) == latest[t] and each.shape == t.shape for each in newest)
