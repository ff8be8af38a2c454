"""A group's knobs on a GPU, and the sizes that they come to.

The emitter and the cost model both read their sizes here, the cost model for many plans at once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from harl.core.dtypes import bits
from harl.core.gpu import ASYNC_FROM, MOST_THREADS, VECTOR_BYTES, WARP
from harl.core.sketch import Ints, Mask, ceil_div
from harl.kernels.expr import Var
from harl.kernels.gpu.traits import FRAGMENT, Access, GroupTraits, Traits
from harl.kernels.plan import Decisions, Knob, KnobSpace, Slot
from harl.kernels.program import Program
from harl.kernels.structure import Group, Layout, Structure
from harl.kernels.work import mean_extents, with_loops

_LADDER = sorted(base << shift for base in (1, 3) for shift in range(14))
_COUNTS, _FRAGMENTS = (1, 2, 3, 4, 6, 8, 12, 16), (1, 2, 3, 4, 6, 8)
_SPLITS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32
_MOST_STEP, _MOST_UNROLL, _MOST_PARTS = 128, 64, 2**24
EXCHANGED_BYTES = 8
"""Of each partial result that a thread passes through shared memory."""


@dataclass
class MemberPlan:
    """Each array has a value for each plan of a batch, and each list has an item for each axis."""

    extents: list[Ints]
    """Of the region that one call computes."""
    counts: list[Ints]
    """The elements of a thread's tile, or of a warp's on tensor cores."""
    transposed: Mask
    unroll: list[Ints]
    """For the outermost reductions, and for those inside them."""
    runs: list[Ints] = field(init=False)
    """A thread's elements come in runs of so many, and its neighbour has the next run."""
    slots: list[Ints] = field(init=False)
    """The tiles along each axis. A thread takes a scan's steps, and a scatter's places, in turn."""
    team: Ints = field(init=False)
    """The threads that share a tile: a fold's team, or a warp on tensor cores."""
    step_run: Ints = field(init=False)
    """The adjacent steps of a fold that one of its team takes."""
    held: list[Ints] = field(init=False)
    """The extents of its buffers in shared memory, and then their pitches and their elements."""
    pitches: list[Ints] = field(init=False)
    size: Ints = field(init=False)

    @property
    def tasks(self) -> Ints:
        """The threads that would compute all its tiles at once."""
        tasks: Ints = math.prod(self.slots, start=self.team)
        return tasks


class BlockPlan:
    """A knob that asks for more than there is gets all there is."""

    def __init__(self, traits: GroupTraits, decisions: Decisions, count: int) -> None:
        self.traits, self._decisions, self._one = traits, decisions, np.ones(count, np.int64)
        group, last = traits.group, traits.last
        self.extents = list(map(traits.program.typical, group.extents))
        self.tile = [self._side(number, size) for number, size in enumerate(self.extents)]
        """Along each axis of the last stage, and then a step of its blocked reductions."""
        self.counts = list(map(ceil_div, self.extents, self.tile))
        steps = self.counts.pop() if group.blocked else self._one
        if group.in_lockstep and group.slide is not None:
            self.counts[group.slide] = self._one
        self.turns = ceil_div(steps, self._knob(last, Knob.SPLIT))
        """The steps that one block takes."""
        self.split = ceil_div(steps, self.turns)
        self.blocks: Ints = math.prod(self.counts, start=self.split)
        is_fixed = bool(group.blocked) and group.extents[-1].op == "const"
        stages = self._knob(last, Knob.STAGES)
        self.buffers = np.minimum(stages, self.turns) if is_fixed else stages
        self.is_async = self._knob(last, Knob.ASYNC, 0) > 0
        self.resident, self.band = self._knob(last, Knob.RESIDENT), self._knob(last, Knob.BAND)
        self.band = self.band if last.row is None else np.gcd(self.band, self.counts[last.row])
        self.members = list(map(self._member, traits.members))
        self._plans = dict(zip(traits.members, self.members, strict=True))
        for pair in self._plans.items():
            self._lay_out(*pair)
            self._share_out(*pair)
        needed = ceil_div(self.members[-1].tasks, WARP) if group.blocked else self._one
        self._fewest_warps = needed
        self.threads = WARP * np.maximum(self._knob(last, Knob.WARPS), needed)
        for own, plan in self._plans.items():
            if own.folds:
                plan.team = np.gcd(self._knob(own, Knob.TEAM), self.threads)

    @property
    def applied(self) -> dict[Slot, Ints]:
        """Its decisions as they take effect, where those are values of their knobs."""
        name, warps = self.traits.last.stage.name, self.threads // WARP
        found = {
            Slot(name, Knob.WARPS): np.where(warps > self._fewest_warps, warps, 1),
            Slot(name, Knob.STAGES): self.buffers,
            Slot(name, Knob.BAND): self.band,
        }
        return found | {Slot(x.stage.name, Knob.TEAM): own.team for x, own in self._plans.items()}

    @functools.cached_property
    def buffer_bytes(self) -> dict[str, Ints]:
        """Of each buffer in shared memory, with all its stages."""
        found = {}
        for name, writer in self.traits.writers.items():
            item = next(bits(x.dtype) // 8 for x in writer.stage.outputs if x.name == name)
            stages = self.buffers if writer in self.traits.fetched_ahead else 1
            found[name] = _rounded_up(self._plans[writer].size * item, VECTOR_BYTES) * stages
        return found

    @functools.cached_property
    def exchange_bytes(self) -> Ints:
        """For the partial results of teams that span several warps."""
        most = 0 * self._one
        for own, plan in self._plans.items():
            if own.folds and not own.scatter:
                spans = plan.team > (WARP if own.member.style.along else 1)
                most = np.maximum(most, spans * math.prod(plan.counts, start=len(own.folds)))
        size: Ints = most * self.threads * EXCHANGED_BYTES
        return size

    @property
    def shared_bytes(self) -> Ints:
        return sum(self.buffer_bytes.values(), self.exchange_bytes)

    def stride(self, access: Access, along: Var) -> Ints | int:
        """The elements of a step along the axis, if it stays in one line of the buffer."""
        plain, transposed = self.traits.strides(access, along)
        if plain == transposed:
            return plain
        writer = self.traits.writers[access.buffer.name]
        return np.where(self._plans[writer].transposed, transposed, plain)

    def _knob(self, own: Traits, knob: Knob, default: int = 1, number: int = 0) -> Ints:
        found = self._decisions.get(Slot(own.stage.name, knob, number))
        return default * self._one if found is None else found

    def _count(self, own: Traits, number: int, size: Ints | int) -> Ints:
        if number not in (own.row, own.column):
            return size * self._one if own.stage.axes[number] in own.tables else self._one
        unit = FRAGMENT if own.products else 1
        wanted = self._knob(own, Knob.ROWS if number == own.row else Knob.VECTORS)
        count: Ints = unit * np.minimum(wanted, ceil_div(size, unit))
        return count

    def _side(self, number: int, size: int) -> Ints:
        """A block's tile is a whole number of its threads' tiles."""
        group, last = self.traits.group, self.traits.last
        if number == group.slide:
            return self._knob(last, Knob.STEP)
        if number not in group.cut_axes:
            return size * self._one
        wanted = np.minimum(self._knob(last, Knob.TILE, 1, number), size)
        return _rounded_up(wanted, self._count(last, number, wanted))

    def _member(self, own: Traits) -> MemberPlan:
        sizes = [self.traits.program.typical(each.extent) for each in own.stage.axes]
        pairs = zip(own.region, sizes, strict=True)
        extents = [(reach.extent(self.tile) if reach else n) * self._one for reach, n in pairs]
        counts = [self._count(own, number, each) for number, each in enumerate(extents)]
        unroll = [self._knob(own, Knob.UNROLL, 1, depth) for depth in (0, 1)]
        return MemberPlan(extents, counts, self._knob(own, Knob.TRANSPOSE, 0) > 0, unroll)

    def _lay_out(self, own: Traits, plan: MemberPlan) -> None:
        """A line is an odd multiple of 16 bytes, so that any eight lie in different banks."""
        plan.held = list(plan.extents)
        if own.ring is not None:
            needed = plan.extents[own.ring] + (
                own.lag or own.program.typical(own.stage.axes[own.ring].extent)
            )
            plan.held[own.ring] = 2 ** np.ceil(np.log2(needed)).astype(np.int64)
        unit = VECTOR_BYTES * 8 // min(bits(each.dtype) for each in own.stage.outputs)
        # Tensor cores read 32-bit elements across their steps in eight columns of four lines.
        readers = (x for each in self.traits.members for x in each.products if x.item == 4)
        operands = [(x, each.node.value[0][-1]) for each in readers for x in each.operands]
        operands = [(x, k) for x, k in operands if x.op == "load" and x.value in own.stage.outputs]

        def laid_out(innermost: int | None) -> list[Ints]:
            if innermost is None:
                return [self._one]
            is_across = any(k not in x.args[1 + innermost].free for x, k in operands)
            line, gap = plan.held[innermost], unit * (1 + is_across)
            is_padded = (line >= unit) & (math.prod(plan.held) > line)
            size = np.where(is_padded, (ceil_div(line, gap) | 1) * gap, line)
            pitches = [self._one] * len(plan.held)
            for number in (n for n in reversed(range(len(pitches))) if n != innermost):
                pitches[number], size = size, size * plan.held[number]
            return [*pitches, size]

        found = laid_out(own.innermost)
        if own.transposed is not None:
            pairs = zip(laid_out(own.transposed), found, strict=True)
            found = [np.where(plan.transposed, *each) for each in pairs]
        *plan.pitches, plan.size = found

    def _share_out(self, own: Traits, plan: MemberPlan) -> None:
        axes = own.stage.axes
        in_turn = {own.stage.scan, *(own.scatter.places if own.scatter else ())}
        sides = zip(axes, plan.extents, plan.counts, strict=True)
        plan.slots = [self._one if a in in_turn else ceil_div(n, count) for a, n, count in sides]
        plan.team, plan.runs = self._one * (WARP if own.products else 1), list(plan.counts)
        for number in {own.row, own.column} - {None} if not own.products else ():
            assert number is not None
            is_window = any(each.window(axes[number]) > 1 for each in own.frequent)
            run = self._run(own, axes[number], plan.counts[number])
            is_whole = axes[number] is own.stage.scan or own.is_fetch
            plan.runs[number] = np.where(
                is_whole | is_window & (run == 1), plan.counts[number], run
            )
        plan.step_run = self._one
        if own.folds and own.member.style.along:
            sizes = [each.extents[-1] for each in own.folds]
            sizes = [each.args[1] if each.op == "spare" else each for each in sizes]
            even = math.gcd(*(each.value if each.op == "const" else 1 for each in sizes))
            runs = (self._run(own, each.axes[-1], plan.unroll[0]) for each in own.folds)
            plan.step_run = np.gcd(functools.reduce(np.maximum, runs), even)

    def _run(self, own: Traits, along: Var, count: Ints) -> Ints:
        """The most of so many steps along an axis that one vector of any frequent access holds."""
        widths = ((self.stride(x, along) == 1) * (VECTOR_BYTES // x.item) for x in own.frequent)
        run: Ints = np.gcd(count, functools.reduce(np.maximum, widths, self._one))
        return run


def _rounded_up(size: Ints, unit: Ints | int) -> Ints:
    return ceil_div(size, unit) * unit


class BlockKnobs(KnobSpace):
    """A GPU's."""

    def __init__(self, structure: Structure, groups: Sequence[Group], capability: int) -> None:
        self.traits = [traits_of(structure, each) for each in groups]
        values = {
            Slot(own.stage.name, knob, number): sorted({*options})
            for each in self.traits
            for own, (knob, number, options) in _knobs_of(each, capability)
            if len({*options}) > 1
        }
        super().__init__(structure, groups, values)

    def plans(self, decisions: Ints) -> list[BlockPlan]:
        by_slot = dict(zip(self.values, decisions.T, strict=True))
        return [BlockPlan(each, by_slot, len(decisions)) for each in self.traits]


def traits_of(structure: Structure, group: Group) -> GroupTraits:
    names = {x.value.name for each in group.members for x in each.stage.loads}
    names |= {each.name for each in group.last.stage.outputs}
    layouts = tuple(sorted(each for each in structure.layouts.items() if each[0] in names))
    return _traits(structure.program, group, layouts)


@functools.lru_cache(maxsize=256)
def _traits(program: Program, group: Group, layouts: tuple[tuple[str, Layout], ...]) -> GroupTraits:
    by_name: Mapping[str, Layout] = dict(layouts)
    return GroupTraits(program, group, by_name)


_Values = tuple[Knob, int, Sequence[int]]
"""A knob that has only one value has its default, which is the lowest."""


def _knobs_of(traits: GroupTraits, capability: int) -> Iterator[tuple[Traits, _Values]]:
    yield from ((traits.last, each) for each in _group_knobs(traits, capability))
    for own in traits.members:
        yield from ((own, each) for each in _member_knobs(own))


def _group_knobs(traits: GroupTraits, capability: int) -> Iterator[_Values]:
    group, last = traits.group, traits.last
    sizes = list(map(traits.program.typical, group.extents))
    for number in group.cut_axes:
        size = sizes[number]
        even = [size // n for n in (1, 2, 4, 8) if size % n == 0 and size <= _LADDER[-1]]
        yield Knob.TILE, number, [*(n for n in _LADDER if n < size), *filter(None, even)]
    yield Knob.WARPS, 0, [n for n in _LADDER if n * WARP <= MOST_THREADS]
    if any(each.is_fetch for each in traits.members) and capability >= ASYNC_FROM:
        yield Knob.ASYNC, 0, [0, 1]
    yield Knob.RESIDENT, 0, [1, 2, 3, 4]
    if not group.blocked:
        return
    # Tensor cores take a product inside a blocked reduction only one block at a time.
    is_nested = any(
        x.node is node and loops
        for x in last.products
        for node, loops in with_loops(last.stage.values)
    )
    powers = [n for n in _LADDER if n.bit_count() == 1 and n <= _MOST_STEP and n < 2 * sizes[-1]]
    yield Knob.STEP, 0, [1] if is_nested else [*powers, *sizes[-1:] * (0 < sizes[-1] < 8)]
    if traits.fetched_ahead:
        yield Knob.STAGES, 0, range(1, 6 if capability >= ASYNC_FROM else 3)
    if traits.split_operations:
        most = min(sizes[-1], _MOST_PARTS // max(math.prod(sizes[:-1]), 1))
        yield Knob.SPLIT, 0, [n for n in _SPLITS if n <= most]
    if last.row in group.cut_axes and group.extents[last.row or 0].op == "const":
        yield Knob.BAND, 0, [1, 2, 4, 8]


def _member_knobs(own: Traits) -> Iterator[_Values]:
    program = own.program
    sizes = [program.typical(each.extent) for each in own.stage.axes]
    for knob, number in ((Knob.ROWS, own.row), (Knob.VECTORS, own.column)):
        if number is not None:
            counts = _FRAGMENTS if own.products else _COUNTS
            counts = [n for n in counts if n.bit_count() == 1] if own.is_fetch else counts  # type: ignore[assignment]
            most = sizes[number] / (FRAGMENT if own.products else 1)
            yield knob, 0, _up_to(counts, most)
    if own.transposed is not None:
        yield Knob.TRANSPOSE, 0, [0, 1]
    for depth, reductions in enumerate([] if own.products else own.member.reductions):
        if reductions:
            extents = mean_extents(program, reductions[0].results()[0].args[0])[::-1]
            wholes = [math.prod(map(math.ceil, extents[: n + 1])) for n in range(len(extents))]
            options = [*_up_to([1, 2, 4, 8, 16, 32], max(wholes, default=1)), *wholes]
            yield Knob.UNROLL, depth, [n for n in options if 0 < n <= _MOST_UNROLL]
    if own.folds:
        extents = mean_extents(program, own.folds[0].results()[0].args[0])
        most = MOST_THREADS if own.member.style.along or own.scatter else WARP
        powers = [n for n in _LADDER if n.bit_count() == 1 and n <= most]
        yield Knob.TEAM, 0, _up_to(powers, extents[0 if own.scatter else -1])


def _up_to(values: Sequence[int], size: float) -> list[int]:
    """As far as the first that covers the size."""
    return [value for value, before in zip(values, (0, *values), strict=False) if before < size]
