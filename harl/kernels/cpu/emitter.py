"""From a plan to a loop nest. Each group is one nest:

threads
  jobs: tiles of the group's last stage
    the stages whose region doesn't move as the tile slides, such as a packed operand
    steps along the sliding axis
      what is new of each other stage's region
      the last stage
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from harl.core.dtypes import bits
from harl.kernels.cpu.builder import Builder
from harl.kernels.cpu.memory import Accesses, Storage
from harl.kernels.cpu.stage import Block, StageWriter
from harl.kernels.cpu.tile import Span
from harl.kernels.expr import INDEX, Buffer, Expr, Var, index, least, most, select
from harl.kernels.nest import Memory, Nest, Value
from harl.kernels.plan import GroupPlan, Slot, Threads
from harl.kernels.regions import Reach
from harl.kernels.structure import Group, Member, Structure

_LINE_BYTES, _ALIASING_BYTES = 64, 512
"""Rows a multiple of the second apart would fall into few sets of a cache, so they get a gap."""


def emitted(structure: Structure, knobs: Mapping[Slot, int], cores: int, *, ldexp: bool) -> Nest:
    """`ldexp` says that the target scales by a power of two in one instruction."""
    program, builder = structure.program, Builder(ldexp=ldexp)
    sizes = {each: Value(INDEX) for each in program.sizes}
    for size, value in sizes.items():
        builder.define(size, value)
    arguments = [Memory(each.name, each.dtype) for each in program.arguments]
    storages = {each.name: Storage(each) for each in arguments}
    decisions = {slot: np.array([value]) for slot, value in knobs.items()}
    for group in structure.groups:
        for buffer in (each for each in group.last.stage.outputs if each.name not in storages):
            storages[buffer.name] = _allocated(builder, group.last, buffer, buffer.shape)
        _GroupWriter(builder, storages, GroupPlan(program, group, decisions, 1)).write(cores)
    return Nest(arguments, {size.value: value for size, value in sizes.items()}, builder.body)


def _allocated(
    builder: Builder, member: Member, buffer: Buffer, extents: Sequence[Expr]
) -> Storage:
    item, pitches, size = bits(buffer.dtype) // 8, [index(1)] * len(buffer.shape), index(1)
    for number in sorted(member.layout, key=lambda n: n == member.style.vector)[::-1]:
        pitches[number], size = size, size * extents[number]
        if number == member.style.vector and size.high > member.lanes:
            size = (size + member.lanes - 1) // member.lanes * member.lanes
        if size.op == "const" and size.value * item % _ALIASING_BYTES == 0:
            size += _LINE_BYTES // item
    memory = builder.allocate(buffer.name, buffer.dtype, most(size, 1))
    return Storage(memory, pitches, [index(0)] * len(pitches))


class _GroupWriter:
    def __init__(self, builder: Builder, storages: dict[str, Storage], plan: GroupPlan) -> None:
        self._builder, self._storages, self._plan = builder, storages, plan
        self._group: Group = plan.group
        self._accesses = Accesses(builder, storages)
        self._sizes = self._group.extents
        self._tile, self._step = (
            [
                size if n.item() == usual else index(n.item())
                for n, usual, size in zip(each, plan.extents, self._sizes, strict=True)
            ]
            for each in (plan.tile, plan.step)
        )
        last, self._partial = self._group.last, dict[Var, Buffer]()
        if self._group.blocked and plan.steps.item() > 1:
            totals = (x for each in last.reductions[0] for x in each.accumulators)
            for n, total in enumerate(totals):
                self._partial[total] = Buffer(
                    f"{last.stage.name}.partial{n}", total.dtype, tuple(self._sizes[:-1])
                )

    def write(self, cores: int) -> None:
        builder, plan = self._builder, self._plan
        counts = [
            index(1) if tile is size else (size + tile - 1) // tile
            for size, tile in zip(self._sizes, self._tile, strict=True)
        ]
        jobs = math.prod(counts, start=index(1))
        threads = 1 if plan.threads.item() == Threads.ONE else int(min(cores, jobs.high))
        for thread in builder.loop(threads, parallel=True):
            self._allocate()
            if plan.threads.item() == Threads.TURNS:
                numbers = (
                    thread + n * threads
                    for n in builder.loop((jobs - thread + threads - 1) // threads)
                )
            else:
                first, end = (
                    jobs // threads * n + jobs % threads * n // threads
                    for n in (thread, thread + 1)
                )
                numbers = (first + n for n in builder.loop(end - first))
            for number in numbers:
                tile = list(
                    map(
                        self._part,
                        map(_whole, self._sizes),
                        self._tile,
                        self._digits(number, counts),
                    )
                )
                self._members(tile, sliding=False)
                for step, is_first in self._steps(tile):
                    self._members(step, sliding=True, is_first=is_first)

    def _allocate(self) -> None:
        group = self._group
        for buffer in self._partial.values():
            self._storages[buffer.name] = _allocated(self._builder, group.last, buffer, self._tile)
        for member, region, ring in list(
            zip(group.members, group.regions, group.rings, strict=True)
        )[:-1]:
            pairs = zip(region, member.stage.axes, strict=True)
            extents = [index(reach.extent(self._step)) if reach else a.extent for reach, a in pairs]
            wraps = None
            if ring is not None and extents[ring].op == "const":
                wraps = ring, 1 << (extents[ring].value - 1).bit_length()
                extents[ring] = index(wraps[1])
            for buffer in member.stage.outputs:
                storage = _allocated(self._builder, member, buffer, extents)
                self._storages[buffer.name] = Storage(storage.memory, storage.pitches, ring=wraps)

    def _digits(self, number: Expr, counts: Sequence[Expr]) -> list[Expr]:
        """As variables with bounds, from which a region is seen to lie inside its stage."""
        digits = [index(0)] * len(counts)
        order = range(len(counts))
        for place in order if self._plan.columns_first.item() else reversed(order):
            if counts[place] is not index(1):
                digits[place] = self._builder.bounded(
                    number % counts[place], 0, counts[place].high - 1
                )
                number //= counts[place]
        return digits

    def _part(self, whole: Span, size: Expr, number: Expr, *, clip: bool = False) -> Span:
        """The span's part of this size and number. The last is clipped, or is shifted back."""
        if size is whole.extent or (whole.extent % size) is index(0):
            return Span(whole.start + number * size, size)
        if clip or self._plan.clip.item() or whole.extent.op != "const":
            return Span(whole.start + number * size, least(size, whole.extent - number * size), 1)
        return Span(whole.start + least(number * size, whole.extent - size), size)

    def _steps(self, tile: Sequence[Span]) -> Iterator[tuple[list[Span], Expr]]:
        if (slide := self._group.slide) is None:
            return
        size, whole = self._step[slide], tile[slide]
        for number in self._builder.loop(
            1 if size is self._tile[slide] else (whole.extent + size - 1) // size
        ):
            part = (
                whole
                if size is self._tile[slide]
                else self._part(whole, size, number, clip=bool(self._group.blocked))
            )
            yield [*tile[:slide], part, *tile[slide + 1 :]], number < 1

    def _members(
        self, tile: Sequence[Span], *, sliding: bool, is_first: Expr | None = None
    ) -> None:
        group = self._group
        for number, (member, plan) in enumerate(
            zip(group.members, self._plan.members, strict=True)
        ):
            if group.slides[number] != sliding:
                continue
            pairs = zip(group.regions[number], member.stage.axes, strict=True)
            needed = [_needed(reach, tile) if reach else _whole(a.extent) for reach, a in pairs]
            spans = list(needed)
            for buffer in member.stage.outputs if member is not group.last else ():
                self._move(buffer, needed)
                if (wraps := self._storages[buffer.name].ring) and is_first is not None:
                    ring = wraps[0]
                    spans[ring] = _new(needed[ring], plan.computed[ring].item(), is_first)
            if member is not group.last:
                spans = [
                    _clipped(each, a.extent)
                    for each, a in zip(spans, member.stage.axes, strict=True)
                ]
            block = None
            if member is group.last and self._partial:
                block = Block(tile[-1], self._partial)
                for buffer in self._partial.values():
                    self._move(buffer, spans)
            StageWriter(self._builder, self._accesses, member, plan, block).write(spans)

    def _move(self, buffer: Buffer, region: Sequence[Span]) -> None:
        """From now on its scratch memory holds this region."""
        origins = [each.start for each in region]
        self._storages[buffer.name] = replace(self._storages[buffer.name], origins=origins)


def _whole(extent: Expr) -> Span:
    return Span(index(0), extent)


def _fewest(span: Span) -> float:
    return max(span.fewest, span.extent.low)


def _needed(reach: Reach, tile: Sequence[Span]) -> Span:
    lasts = [each.start + each.extent - 1 for each in tile]
    first, last = map(index, reach.ends([each.start for each in tile], lasts))
    fewest = reach.extent([max(int(_fewest(each)), 1) for each in tile]) - 1
    return Span(first, last - first + 1, fewest + (reach.denominator == 1))


def _new(span: Span, count: int, is_first: Expr) -> Span:
    """After the first step, a ring buffer holds all but the last `count` indices already."""
    extent = select(is_first, span.extent, least(span.extent, count))
    return Span(span.start + span.extent - extent, extent, min(_fewest(span), count))


def _clipped(span: Span, size: Expr) -> Span:
    """A halo may reach outside its stage, where a test keeps it from being read."""
    end = span.start + span.extent
    before, after = most(-span.start, 0), most(end - size, 0)
    return Span(
        span.start + before, span.extent - before - after, _fewest(span) - before.high - after.high
    )
