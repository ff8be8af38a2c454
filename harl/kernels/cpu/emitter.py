"""From a plan to a loop nest. Each group is one nest:

tasks: a few for each thread, which the pool hands out
  jobs: tiles of the group's last stage
    the stages whose region doesn't move as the tile slides, such as a packed operand
    steps along the sliding axis
      what is new of each other stage's region
      the last stage

In lockstep, the steps of a scan are outermost instead, so the threads meet after each.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from harl.core.dtypes import bits
from harl.kernels.builder import Builder
from harl.kernels.cpu.amx import Amx
from harl.kernels.cpu.memory import Accesses, Storage
from harl.kernels.cpu.stage import Block, Partial, StageWriter, scan_steps
from harl.kernels.expr import INDEX, Buffer, Expr, Var, index, least, most, select
from harl.kernels.nest import Memory, Nest, Value
from harl.kernels.plan import GroupPlan, Slot, Threads
from harl.kernels.regions import Reach
from harl.kernels.structure import Group, Member, Structure
from harl.kernels.tile import Span

_PARTS = 8
"""The most tasks for each thread, as in pool.c."""
_LINE_BYTES, _ALIASING_BYTES = 64, 512
"""Rows a multiple of the second apart would fall into few sets of a cache, so they get a gap."""


def emitted(
    structure: Structure,
    knobs: Mapping[Slot, int],
    cores: int,
    instructions: Collection[str] = (),
    *,
    backwards: bool = False,
) -> Nest:
    """`instructions` are those that `Builder` may use.

    With `backwards`, each thread takes its jobs and its vectors from the last to the first. Of two
    calls that alternate so, each starts with the operands that the other has left in the cache.
    """
    program, builder = structure.program, Builder(instructions)
    sizes = {each: Value(INDEX) for each in program.sizes}
    for size, value in sizes.items():
        builder.define(size, value)
    arguments = [Memory(each.name, each.dtype) for each in program.arguments]
    storages = {each.name: Storage(each) for each in arguments}
    decisions = {slot: np.array([value]) for slot, value in knobs.items()}
    amx = Amx(builder) if "amx" in instructions else None
    for group in structure.groups:
        for member in group.kept:
            for buffer in (each for each in member.stage.outputs if each.name not in storages):
                storages[buffer.name] = _allocated(builder, member, buffer, buffer.shape)
        plan = GroupPlan(program, group, decisions, 1)
        _GroupWriter(builder, amx, storages, plan, backwards).write(cores)
    return Nest(arguments, {size.value: value for size, value in sizes.items()}, builder.body)


def _allocated(
    builder: Builder, member: Member, buffer: Buffer, extents: Sequence[Expr]
) -> Storage:
    if member.stage.places is not None and buffer in member.stage.outputs:
        return Storage(builder.allocate(buffer.name, buffer.dtype, math.prod(extents, start=1)))
    item, pitches, size = bits(buffer.dtype) // 8, [index(1)] * len(buffer.shape), index(1)
    outer = range(len(member.layout), len(extents))
    for number in sorted([*outer, *member.layout], key=lambda n: n == member.style.vector)[::-1]:
        pitches[number], size = size, size * extents[number]
        if number == member.style.vector and size.high > member.lanes:
            size = (size + member.lanes - 1) // member.lanes * member.lanes
        if size.op == "const" and size.value * item % _ALIASING_BYTES == 0:
            size += _LINE_BYTES // item
    memory = builder.allocate(buffer.name, buffer.dtype, most(size, 1))
    return Storage(memory, pitches, [index(0)] * len(pitches))


class _GroupWriter:
    def __init__(
        self,
        builder: Builder,
        amx: Amx | None,
        storages: dict[str, Storage],
        plan: GroupPlan,
        backwards: bool,
    ) -> None:
        self._amx, self._backwards = amx, backwards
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
        last, self._partial = self._group.last, dict[Var, Partial]()
        for reduction in (
            last.reductions[0] if self._group.blocked and plan.steps.item() > 1 else ()
        ):
            free = reduction.results()[0].free
            for total in reduction.accumulators:
                name = f"{last.stage.name}.partial{len(self._partial)}"
                buffer = Buffer(name, total.dtype, (*self._sizes[:-1], index(2)))
                self._partial[total] = Partial(buffer, [a in free for a in last.stage.axes])

    def write(self, cores: int) -> None:
        if not self._group.in_lockstep or (slide := self._group.slide) is None:
            for tile in self._tiles(cores):
                self._members(tile, sliding=False)
                for step, turn in self._steps(tile):
                    self._members(step, sliding=True, turn=turn)
            return
        self._step[slide] = index(1)
        for turn in scan_steps(self._builder, _whole(self._sizes[slide])):
            for tile in self._tiles(cores):
                tile[slide] = Span(turn, index(1))
                self._members(tile, sliding=True)

    def _tiles(self, cores: int) -> Iterator[list[Span]]:
        builder, plan = self._builder, self._plan
        counts = [
            index(1) if tile is size else (size + tile - 1) // tile
            for size, tile in zip(self._sizes, self._tile, strict=True)
        ]
        jobs = math.prod(counts, start=index(1))
        threads = 1 if plan.threads.item() == Threads.ONE else int(min(cores, jobs.high))
        parts = 1 if threads == 1 else int(min(_PARTS, math.ceil(jobs.high / threads)))
        for task in builder.loop(threads * parts, parallel=True):
            self._allocate()
            if self._amx:
                self._amx.begin_task()
            thread, part = task // parts, task % parts
            if plan.threads.item() == Threads.TURNS:
                start, stride, count = thread, threads, (jobs - thread + threads - 1) // threads
            else:
                start, end = (_share(jobs, n, threads) for n in (thread, thread + 1))
                stride, count = 1, end - start
            first, end = (_share(count, n, parts) for n in (part, part + 1))
            for turn in builder.loop(end - first):
                place = count - 1 - first - turn if self._backwards else first + turn
                digits = self._digits(start + place * stride, counts)
                yield list(map(self._part, map(_whole, self._sizes), self._tile, digits))
            if self._amx:
                self._amx.end_task()

    def _allocate(self) -> None:
        group = self._group
        for buffer, varies in self._partial.values():
            extents = [n if own else index(1) for n, own in zip(self._tile, varies, strict=False)]
            extents.append(index(1 if all(varies) else 2))
            self._storages[buffer.name] = _allocated(self._builder, group.last, buffer, extents)
        for member, region, ring in zip(group.members, group.regions, group.rings, strict=True):
            if member in group.kept:
                continue
            axes, wraps = member.stage.axes, None
            needed = [
                index(reach.extent(self._step)) if reach else a.extent
                for reach, a in zip(region, axes, strict=True)
            ]
            pairs = zip(needed, axes, strict=True)
            extents = [a.extent if a is member.stage.scan else n for n, a in pairs]
            if ring is not None and needed[ring].op == "const":
                # A scan's last step may go over earlier ones again, and look back from those.
                count = needed[ring].value * (1 + (axes[ring] is member.stage.scan))
                wraps = ring, 1 << (count - 1).bit_length()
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
            wholes = [whole.extent.value] if whole.extent.op == "const" else whole.options
            options = {size.value, *(n % size.value for n in wholes)} - {0} if wholes else ()
            extent = least(size, whole.extent - number * size)
            return Span(whole.start + number * size, extent, min(options, default=1), (*options,))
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
            yield [*tile[:slide], part, *tile[slide + 1 :]], number

    def _members(self, tile: Sequence[Span], *, sliding: bool, turn: Expr | None = None) -> None:
        group = self._group
        for number, (member, plan) in enumerate(
            zip(group.members, self._plan.members, strict=True)
        ):
            if group.slides[number] != sliding:
                continue
            reaches = zip(group.regions[number], member.stage.axes, strict=True)
            needed = [_needed(reach, tile) if reach else _whole(a.extent) for reach, a in reaches]
            spans = list(needed)
            for buffer in member.stage.outputs if member not in group.kept else ():
                pairs = zip(needed, member.stage.axes, strict=True)
                self._move(buffer, [0 if a is member.stage.scan else x.start for x, a in pairs])
                if (wraps := self._storages[buffer.name].ring) and turn is not None:
                    ring = wraps[0]
                    spans[ring] = _new(needed[ring], plan.computed[ring].item(), turn < 1)
            if member is not group.last:
                spans = [
                    each if _is_inside(reach, a.extent, self._sizes) else _clipped(each, a.extent)
                    for each, a, reach in zip(
                        spans, member.stage.axes, group.regions[number], strict=True
                    )
                ]
            block = None
            if member is group.last and self._partial and turn is not None:
                block = Block(tile[-1], turn, self._partial)
                for buffer, varies in self._partial.values():
                    starts = (x.start if own else 0 for x, own in zip(spans, varies, strict=True))
                    self._move(buffer, [*starts, 0])
            writer = StageWriter(self._builder, self._accesses, self._amx, member, plan, block)
            writer.write(spans, group.streams[number], backwards=self._backwards)

    def _move(self, buffer: Buffer, starts: Sequence[Expr | int]) -> None:
        """From now on its scratch memory holds the region that starts here."""
        origins = list(map(index, starts))
        self._storages[buffer.name] = replace(self._storages[buffer.name], origins=origins)


def _share(count: Expr, number: Expr, parts: int) -> Expr:
    """Where that part of so many even ones starts. No product in it can overflow."""
    return count // parts * number + count % parts * number // parts


def _whole(extent: Expr) -> Span:
    return Span(index(0), extent)


def _fewest(span: Span) -> float:
    return max(span.fewest, span.extent.low)


def _needed(reach: Reach, tile: Sequence[Span]) -> Span:
    lasts = [each.start + each.extent - 1 for each in tile]
    first, last = map(index, reach.ends([each.start for each in tile], lasts))
    fewest = reach.extent([max(int(_fewest(each)), 1) for each in tile]) - 1
    extent = last - first + 1
    halos = ((each, extent - each.extent) for each in tile)
    options = (n + halo.value for each, halo in halos if halo.op == "const" for n in each.options)
    return Span(first, extent, fewest + (reach.denominator == 1), tuple(options))


def _new(span: Span, count: int, is_first: Expr) -> Span:
    """After the first step, a ring buffer holds all but the last `count` indices already."""
    extent = select(is_first, span.extent, least(span.extent, count))
    return Span(span.start + span.extent - extent, extent, min(_fewest(span), count))


def _is_inside(reach: Reach | None, size: Expr, sizes: Sequence[Expr]) -> bool:
    """Whether all that any tile needs lies inside its stage."""
    whole = _needed(reach, list(map(_whole, sizes))) if reach else _whole(size)
    return whole.start.low >= 0 and (whole.start + whole.extent - size).high <= 0


def _clipped(span: Span, size: Expr) -> Span:
    """A halo may reach outside its stage, where a test keeps it from being read."""
    end = span.start + span.extent
    before, after = most(-span.start, 0), most(end - size, 0)
    return Span(
        span.start + before, span.extent - before - after, _fewest(span) - before.high - after.high
    )
