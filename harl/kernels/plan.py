"""A group's knobs, and the sizes that they come to.

The emitter and the cost model both read their sizes here, the cost model for many plans at once.
"""

from __future__ import annotations

import enum
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from harl.core.sketch import Ints, ceil_div
from harl.kernels.expr import Reduction
from harl.kernels.program import Program
from harl.kernels.regions import Region
from harl.kernels.structure import Group, Member, Stream, Structure, is_unrolled
from harl.kernels.work import elements, mean_extents, scatter_of, table_axes, work

MOST_ROWS, MOST_VECTORS, MOST_UNROLL = 16, 8, 32
_LIGHT = 0.004
"""A stage with less of the heaviest's work need not have whole vectors in each tile."""


class Knob(str, enum.Enum):
    """Logs hold these names, so their meanings are fixed. The first five belong to a group."""

    TILE = "tile"
    """The extent of a job's tile along one axis of the group's last stage."""
    STEP = "step"
    """The extent of a step, along the axis on which a tile slides."""
    THREADS = "threads"
    """A `Threads`."""
    COLUMNS_FIRST = "columns_first"
    """Whether jobs are numbered with the last axis outermost."""
    CLIP = "clip"
    """Whether the last tile along an axis is smaller, instead of overlapping the one before."""
    ROWS = "rows"
    """Of a stage's register tile."""
    VECTORS = "vectors"
    UNROLL = "unroll"
    """The steps of a reduction in one iteration of its loop. Number 1 is for nested reductions."""
    VECTOR_OUTSIDE = "vector_outside"
    """Whether the loop over the vector axis is the stage's outermost, instead of its innermost."""
    OVERLAP = "overlap"
    """Whether the last register tile overlaps the one before, instead of being peeled."""
    PREFETCH = "prefetch"
    """Whether the register tiles take turns to fetch the next panel into the second cache."""
    AHEAD = "ahead"
    """So many steps ahead, a reduction's vectors are fetched into the first cache. Those that it
    gathers are fetched into the second."""

    WARPS = "warps"
    """This and the next five belong to a GPU's group. The fewest warps in its block."""
    STAGES = "stages"
    """The buffers of each copy that slides. With more than one, it is fetched ahead of its step."""
    ASYNC = "async"
    """Whether copies go to shared memory without passing through registers."""
    SPLIT = "split"
    """The blocks that share the steps of one tile. A second kernel combines their results."""
    BAND = "band"
    """The rows of blocks that run together, and so share the second cache."""
    RESIDENT = "resident"
    """The blocks for which a multiprocessor's registers must suffice."""
    TEAM = "team"
    """Of a GPU's stage: the threads that share the steps of one fold."""
    TRANSPOSE = "transpose"
    """Whether a copy has another innermost dimension in shared memory than its source has."""


class Threads(enum.IntEnum):
    ONE = 0
    RUNS = 1
    """Each thread takes a run of adjacent jobs."""
    TURNS = 2
    """The threads take the jobs in turn, which evens out a triangle's."""


class Slot(NamedTuple):
    """One knob of one stage."""

    stage: str
    knob: Knob
    number: int = 0

    def __str__(self) -> str:
        return f"{self.stage}:{self.knob.value}{self.number or ''}"


Decisions = Mapping[Slot, Ints]
"""Each slot's value in a batch of plans."""


@dataclass(frozen=True)
class MemberPlan:
    """Each field has a value for each plan of a batch."""

    held: list[Ints]
    """The extents of its scratch buffer's region."""
    computed: list[Ints]
    """What one call computes of those, once a ring buffer is full."""
    rows: Ints
    vectors: Ints
    unroll: list[Ints]
    vector_outside: Ints
    overlap: Ints
    prefetch: Ints
    ahead: Ints

    def turns(self, member: Member, stream: Stream) -> Ints:
        """The register tiles of one call that read the same vectors of a stream."""
        count, free = np.ones_like(self.rows), stream.loads[0].free
        for number, (own, extent) in enumerate(zip(member.stage.axes, self.computed, strict=True)):
            if own not in free and own not in table_axes(member.stage):
                count = count * ceil_div(extent, self.rows if number == member.style.row else 1)
        return count

    def fetches(self, member: Member, stream: Stream) -> Ints:
        """The vectors of the next panel that each of those prefetches at each step."""
        wanted = ceil_div(self.vectors * len(stream.loads), self.turns(member, stream))
        count: Ints = np.minimum(wanted, self.vectors) * self.prefetch
        return count


class GroupPlan:
    """A knob that asks for more than there is gets all there is."""

    def __init__(self, program: Program, group: Group, decisions: Decisions, count: int) -> None:
        self._decisions, self._one, self._program = decisions, np.ones(count, np.int64), program
        last, self.group = group.last, group
        self.extents = list(map(program.typical, group.extents))
        self.tile = [
            np.minimum(self._knob(last, Knob.TILE, size, n), size)
            if n in group.cut_axes
            else size * self._one
            for n, size in enumerate(self.extents)
        ]
        self.counts = list(map(ceil_div, self.extents, self.tile))
        self.jobs: Ints = math.prod(self.counts, start=self._one)
        self.step, self.steps = list(self.tile), self._one
        if (slide := group.slide) is not None:
            step = self._knob(last, Knob.STEP, 1 if group.in_lockstep else self.extents[slide])
            self.step[slide] = np.minimum(step, self.tile[slide])
            self.steps = ceil_div(self.tile[slide], self.step[slide])
        self.threads = self._knob(last, Knob.THREADS, Threads.ONE) * (self.jobs > 1)
        self.columns_first = self._knob(last, Knob.COLUMNS_FIRST, 0)
        # Where tiles overlap, two jobs would scatter into one element.
        must_clip = bool(scatter_of(last.stage)) or any(map(stays_aligned, group.members))
        self.clip = self._knob(last, Knob.CLIP, 0) | must_clip
        is_cut = [each > 1 for each in self.counts]
        self.columns_first = self.columns_first * (sum(is_cut) > 1)
        parts = zip(group.members, group.regions, group.rings, strict=True)
        self.members = [self._member(*each) for each in parts]

    @property
    def applied(self) -> dict[Slot, Ints]:
        """Its decisions as they take effect. Knobs that change nothing are at their lowest."""
        name, slide = self.group.last.stage.name, self.group.slide
        pairs = [
            *zip(self.extents, self.tile, strict=True),
            *zip(self.tile, self.step, strict=True),
        ]
        is_ragged = sum(whole % part > 0 for whole, part in pairs) > 0
        found = {
            Slot(name, Knob.THREADS): np.where(self.jobs > 1, self.threads, Threads.ONE),
            Slot(name, Knob.COLUMNS_FIRST): self.columns_first,
            Slot(name, Knob.CLIP): self.clip * is_ragged,
            **({} if slide is None else {Slot(name, Knob.STEP): self.step[slide]}),
        }
        for member, plan in zip(self.group.members, self.members, strict=True):
            style, name = member.style, member.stage.name
            sides = [(style.row, plan.rows), (style.vector, plan.vectors * member.lanes)]
            is_ragged = sum(plan.computed[n] % size > 0 for n, size in sides if n is not None) > 0
            found[Slot(name, Knob.ROWS)], found[Slot(name, Knob.VECTORS)] = plan.rows, plan.vectors
            found[Slot(name, Knob.OVERLAP)] = plan.overlap * is_ragged
        return found

    def _knob(self, member: Member, knob: Knob, default: int, number: int = 0) -> Ints:
        found = self._decisions.get(Slot(member.stage.name, knob, number))
        return default * self._one if found is None else found

    def _member(self, member: Member, region: Region, ring: int | None) -> MemberPlan:
        style, sizes = member.style, [self._program.typical(a.extent) for a in member.stage.axes]
        held = [
            (reach.extent(self.step) if reach else size) * self._one
            for reach, size in zip(region, sizes, strict=True)
        ]
        computed = list(map(np.minimum, held, sizes))
        if ring is not None and (reach := region[ring]) and (slide := self.group.slide) is not None:
            slope = reach.slope(slide)
            advance = ceil_div(self.step[slide] * slope.numerator, slope.denominator)
            computed[ring] = np.minimum(computed[ring], advance)
        transposes = member.is_pack and style.row is not None
        rows = self._knob(member, Knob.ROWS, member.lanes if transposes else 1)
        vectors = self._knob(member, Knob.VECTORS, 4 if member.is_pack and not transposes else 1)
        overlap = self._knob(member, Knob.OVERLAP, 0)
        # Where register tiles overlap, an accumulator in memory would take a step twice.
        resumes = scatter_of(member.stage) or (member is self.group.last and self.group.blocked)
        overlap = overlap * (not resumes)
        if style.row is not None:
            rows = _evened(rows, computed[style.row], overlap)
        if style.vector is not None:
            count = ceil_div(computed[style.vector], member.lanes)
            vectors = _evened(vectors, count, overlap * (not stays_aligned(member)))
        unroll = [self._knob(member, Knob.UNROLL, 1, depth) for depth in (0, 1)]
        outside = self._knob(member, Knob.VECTOR_OUTSIDE, int(transposes))
        fetches = (self._knob(member, each, 0) for each in (Knob.PREFETCH, Knob.AHEAD))
        return MemberPlan(held, computed, rows, vectors, unroll, outside, overlap, *fetches)


class Plan(Protocol):
    @property
    def applied(self) -> dict[Slot, Ints]: ...


class KnobSpace(ABC):
    """The knobs of some groups, as the columns of a decision vector."""

    def __init__(
        self, structure: Structure, groups: Sequence[Group], values: dict[Slot, list[int]]
    ) -> None:
        self.structure, self.groups = structure, groups
        self.values = values
        """Of each slot, in ascending order."""

    @abstractmethod
    def plans(self, decisions: Ints) -> Sequence[Plan]:
        """One for each group, of a batch of decision vectors."""

    def nearest(self, wanted: Mapping[Slot, int]) -> Ints:
        """The decision vector whose values are the nearest to these."""
        pairs = self.values.items()
        return np.array([min(own, key=lambda x: abs(x - wanted[slot])) for slot, own in pairs], int)

    def canonical(self, decisions: Ints) -> Ints:
        """The same kernels' decision vectors, with each knob at the value that takes effect."""
        rows = np.atleast_2d(decisions)
        applied = {x: n for plan in self.plans(rows) for x, n in plan.applied.items()}
        columns = np.array(list(map(applied.get, self.values, rows.T)), np.int64)
        return columns.T.reshape(decisions.shape)


class Knobs(KnobSpace):
    """A CPU's."""

    def __init__(self, structure: Structure, groups: Sequence[Group], cores: int) -> None:
        values = dict(x for each in groups for x in _knobs_of(structure.program, each, cores))
        super().__init__(structure, groups, values)

    def plans(self, decisions: Ints) -> list[GroupPlan]:
        by_slot, program = dict(zip(self.values, decisions.T, strict=True)), self.structure.program
        return [GroupPlan(program, each, by_slot, len(decisions)) for each in self.groups]


def _knobs_of(program: Program, group: Group, cores: int) -> Iterator[tuple[Slot, list[int]]]:
    """Those of a group that have more than one value, with their values in ascending order."""
    every = [(group.last, each) for each in _group_knobs(program, group, cores)]
    for member, streams in zip(group.members, group.streams, strict=True):
        if not member.is_pack and not is_unrolled(member.stage):
            every += [(member, each) for each in _member_knobs(program, member)]
        every += [(member, (Knob.PREFETCH, 0, [0, 1]))] * bool(streams)
        ahead = [8, 24] * any(not x.copier for x in streams) + [24, 48] * bool(member.gathers)
        every.append((member, (Knob.AHEAD, 0, [0, *ahead])))
    for member, (knob, number, values) in every:
        if len(set(values)) > 1:
            yield Slot(member.stage.name, knob, number), sorted(set(values))


def stays_aligned(member: Member) -> bool:
    """Whether a last tile that is shifted back would have its vectors across two panels."""
    vector = member.style.vector
    is_ragged = vector is not None and (member.stage.axes[vector].extent % member.lanes).high > 0
    return member.is_aligned and is_ragged


def _evened(most: Ints, count: Ints, overlap: Ints) -> Ints:
    """Register tiles that overlap are no larger than their number requires."""
    evened: Ints = np.where(
        overlap, ceil_div(count, ceil_div(count, most)), np.minimum(most, count)
    )
    return evened


def _group_knobs(
    program: Program, group: Group, cores: int
) -> Iterator[tuple[Knob, int, list[int]]]:
    sizes = list(map(program.typical, group.extents))
    cut = [number for number in group.cut_axes if sizes[number] > 1]
    works = [work(program, x.stage) * elements(program, x.stage) for x in group.members]
    is_heavy = [each >= _LIGHT * max(works) for each in works]
    heavy = [*itertools.compress(zip(group.members, group.regions, strict=True), is_heavy)]
    for number in range(len(sizes)):
        granule = 1
        for member, region in heavy:
            reach = None if member.style.vector is None else region[member.style.vector]
            if reach and (slope := reach.slope(number)):
                granule = max(granule, math.ceil(member.lanes / slope))
        values = _extents(sizes[number], granule, cores)
        if number in cut:
            yield Knob.TILE, number, values
        if number == group.slide and not group.in_lockstep:
            yield Knob.STEP, 0, values
    if cut:
        yield Knob.THREADS, 0, list(range(len(Threads) if cores > 1 else 1))
        yield Knob.COLUMNS_FIRST, 0, [0, int(len(cut) > 1)]
        yield Knob.CLIP, 0, [0, 1]


def _extents(size: int, granule: int, cores: int) -> list[int]:
    """Multiples of the granule that grow by about half, and those that share the size evenly."""
    ladder = [base << shift for base in (1, 3) for shift in range(30)]
    ladder += [5, 7, 10, 14, 28] * (granule == 1)  # Register tiles often have so many rows.
    counts = [2 * cores, 4 * cores, *(n for n in range(2, cores + 1) if cores % n == 0)]
    shares = [math.ceil(size / granule / count) for count in counts]
    shares += [size // count for count in (5, 7) if size % count == 0 and granule == 1]
    return [size, *(n * granule for n in (*ladder, *shares) if 0 < n * granule < size)]


def _member_knobs(program: Program, member: Member) -> Iterator[tuple[Knob, int, list[int]]]:
    style, sizes = member.style, [program.typical(each.extent) for each in member.stage.axes]
    if style.row is not None:
        yield Knob.ROWS, 0, list(range(1, min(MOST_ROWS, sizes[style.row]) + 1))
    if style.vector is not None:
        most = min(MOST_VECTORS, math.ceil(sizes[style.vector] / member.lanes))
        yield Knob.VECTORS, 0, list(range(1, most + 1))
        yield Knob.VECTOR_OUTSIDE, 0, [0, int(len(sizes) > 1)]
    elif style.along:
        yield Knob.VECTORS, 0, [1, 2, 3, 4, 6, 8]
    for depth, reductions in enumerate(member.reductions):
        if reductions and not (style.along and depth == 0):
            yield Knob.UNROLL, depth, _unrollings(program, reductions[0], member, depth)
    if style.row is not None or style.vector is not None:
        yield Knob.OVERLAP, 0, [0, 1]


def _unrollings(program: Program, reduction: Reduction, member: Member, depth: int) -> list[int]:
    """Short inner loops are unrolled whole. A square of steps lets strided loads be transposed."""
    values, whole = [1], 1
    for extent in reversed(mean_extents(program, reduction.results()[0].args[0])):
        parts = [2, 3, 4, 6, 8, member.lanes] if whole == 1 and depth == 0 else [2, 4]
        values += [whole * n for n in parts if n < extent]
        whole *= max(math.ceil(extent), 1)
        values.append(whole)
    return [each for each in values if each <= MOST_UNROLL]
