"""Stages that map or reduce, at any size: a softmax, a pooling, or what surrounds a product.

Stages that keep to the same rows share their loops, and pass one row from each to the next. A row's
last vector overlaps the one before it. In a reduction, the lanes that would count twice are masked.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx

from harl.search_policies.sketches.code import Code, Expr, Index, ceil, least
from harl.search_policies.sketches.contraction import use_of
from harl.search_policies.sketches.program import at, axes_by_dimension, is_exchangeable
from harl.search_policies.sketches.settings import RULES
from harl.tir.blocks import Block, identity

Axes = Mapping[int, Index]


@dataclass(frozen=True)
class Style:
    lanes: int
    vectors: int
    cores: int
    """1 for no threads."""


@dataclass(frozen=True)
class Group:
    blocks: Sequence[Block]
    shared: int
    """How many of their outputs' first dimensions name the row."""


def groups_of(blocks: Sequence[Block]) -> list[Group]:
    groups: list[Group] = []
    for block in blocks:
        rank = len(axes_by_dimension(block))
        if groups:
            members = [*groups[-1].blocks, block]
            ranks = [len(axes_by_dimension(each)) for each in members]
            shared = min(_shared(members), max(ranks) - 1)
            if shared >= max(min(ranks) - 1, 1):
                groups[-1] = Group(members, shared)
                continue
        groups.append(Group([block], rank - (reduces_along(block) is None)))
    return groups


def reduces_along(block: Block) -> int | None:
    """The reduction's axis, if that is the one to vectorise."""
    reads = block.accesses[1:]
    if not any(block.reductions) or not reads or not is_exchangeable(block):
        return None
    axis = use_of(block, max(reads, key=lambda each: math.prod(each.shape))).contiguous
    return axis if axis is not None and block.domain[axis][1] else None


def write_stage(code: Code, block: Block, lanes: int, cores: int) -> None:
    """One that stands beside a product."""
    large = block.at(block.variables.typical).iterations >= RULES.parallel_from
    write_group(code, groups_of([block])[0], Style(lanes, 1, cores if large else 1), [])


def write_group(code: Code, group: Group, style: Style, private: Sequence[tirx.Buffer]) -> None:
    """The `private` buffers are read by no other group, so only a row of each is kept."""
    first = group.blocks[0]
    order = axes_by_dimension(first)[: group.shared]
    extents = [first.limits[axis] for axis in order]
    usual = [first.at(first.variables.typical).domain[axis][0] for axis in order]
    enough = (n for n in range(len(usual)) if math.prod(usual[:n]) >= 4 * style.cores)
    split = next(enough, len(usual)) if style.cores > 1 else 0
    total = math.prod(extents[:split])
    parts = style.cores if split and (not isinstance(total, int) or total > 1) else 1
    for part in code.parallel(parts):
        rows = {
            identity(each): code.buffer("row", each.shape[group.shared :] or [1], str(each.dtype))
            for each in private
        }
        writer = _Writer(code, style, group.shared, rows)
        for (job,) in code.over(code.share(part, parts, total)):
            outer = code.split(job, extents[:split])
            for inner in code.grid(extents[split:]):
                for block in group.blocks:
                    writer.write(block, [*outer, *inner])


def _shared(blocks: Sequence[Block]) -> int:
    """The first dimensions that all have, and along which each reads the others' in place."""
    written = {identity(block.accesses[0].buffer) for block in blocks}
    shape = blocks[0].accesses[0].shape

    def agrees(block: Block, place: int) -> bool:
        order, ours = axes_by_dimension(block), block.accesses[0].shape
        if place >= min(len(shape), len(ours)) or ours[place] != shape[place]:
            return False
        reads = [each for each in block.accesses if identity(each.buffer) in written]
        var = block.axes[order[place]].var
        return shape[place] == 1 or all(
            place < len(each.indices) and var.same_as(each.indices[place]) for each in reads
        )

    return next(n for n in range(len(shape) + 1) if not all(agrees(b, n) for b in blocks))


class _Writer:
    def __init__(
        self, code: Code, style: Style, shared: int, rows: Mapping[int, tirx.Buffer]
    ) -> None:
        self._code, self._shared, self._rows = code, shared, rows
        self._lanes, self._wide = style.lanes, style.lanes * style.vectors

    def write(self, block: Block, row: Sequence[Index]) -> None:
        code, order = self._code, axes_by_dimension(block)
        along, rest = reduces_along(block), order[self._shared :]
        last = rest.pop() if rest and along is None else None
        for place in code.grid([block.limits[axis] for axis in rest]):
            axes = dict(zip(order, [*row, *place], strict=False))
            if along is not None:
                self._store(block, axes, self._reduced(block, axes, along))
            elif last is None:
                self._across(block, lambda _, axes=axes: axes, 1)  # type: ignore[misc]
            else:
                for start, width in self._pieces(block, last):

                    def axes_at(lane: Index, axes: Axes = axes, start: Index = start) -> Axes:
                        return {**axes, last: start + lane}

                    self._across(block, axes_at, width)

    def _pieces(self, block: Block, axis: int) -> Iterator[tuple[Index, int]]:
        """The start and the width of each, in the widest vectors that the row has room for."""
        code, size = self._code, block.limits[axis]
        if isinstance(size, int):
            whole, rest = divmod(size, self._wide)
            yield from ((step * self._wide, self._wide) for step in code.loop(whole))
            yield from [(size - rest, rest)] * bool(rest)
            return

        def in_widths(width: int, *narrower: int) -> Iterator[tuple[Index, int]]:
            known = not narrower or block.variables.fewest(size) >= width
            for fits in code.either(known or size >= width):
                if not fits:
                    yield from in_widths(*narrower)
                for step in code.loop(ceil(size, width)) if fits else ():
                    yield (
                        code.opaque(least(step * width, size - width)) if width > 1 else step,
                        width,
                    )

        yield from in_widths(*dict.fromkeys([self._wide, self._lanes, 1]))

    def _across(self, block: Block, axes_at: Callable[[Index], Axes], width: int) -> None:
        """Each lane is another element of the output."""
        code, store = self._code, block.node.body
        if not any(block.reductions):
            for lane in code.lanes(width):
                self._store(block, axes_at(lane), self._value(block, store.value, axes_at(lane)))
            return
        sums = code.buffer("sums", [width], str(store.buffer.dtype))
        for lane in code.lanes(width):
            code.store(sums, [lane], self._value(block, block.node.init.value, axes_at(lane)))
        for terms in self._terms(block):
            for lane in code.lanes(width):
                value = self._value(block, store.value, {**axes_at(lane), **terms}, sums[lane])
                code.store(sums, [lane], value)
        for lane in code.lanes(width):
            self._store(block, axes_at(lane), sums[lane])

    def _reduced(self, block: Block, axes: Axes, along: int) -> Expr:
        """Each lane is another term."""
        code, lanes, size = self._code, self._lanes, block.limits[along]
        combine, neutral = type(block.node.body.value), block.node.init.value
        widths = list(dict.fromkeys([self._wide, lanes, 1]))
        sums = {width: code.buffer("sums", [width], str(neutral.ty.dtype)) for width in widths}
        for width, buffer in sums.items():
            for lane in code.lanes(width):
                code.store(buffer, [lane], neutral)

        def add(terms: Axes, start: Index, width: int, unless_before: Index | None = None) -> None:
            for lane in code.lanes(width):
                term = self._value(block, block.node.body.value.b, {**terms, along: start + lane})
                if unless_before is not None:
                    term = tirx.Select(tirx.convert(start + lane) >= unless_before, term, neutral)
                code.store(sums[width], [lane], combine(sums[width][lane], term))

        for terms in self._terms(block, along):
            done: Index = 0
            for width in dict.fromkeys([self._wide, lanes]):
                for (step,) in code.over((done // width, size // width)):
                    add({**axes, **terms}, step * width, width)
                done = size // width * width
            fits = block.variables.fewest(size) >= lanes or size >= lanes
            for left in code.either(done < size) if lanes > 1 else ():
                for overlaps in code.either(fits) if left else ():
                    if overlaps:
                        add({**axes, **terms}, code.opaque(size - lanes), lanes, done)
                    for step in () if overlaps else code.loop(size):
                        add({**axes, **terms}, step, 1)
        for part in range(self._wide // lanes if self._wide > lanes else 0):
            for lane in code.lanes(lanes):
                other = sums[self._wide][part * lanes + lane]
                code.store(sums[lanes], [lane], combine(sums[lanes][lane], other))
        if lanes == 1:
            return sums[1][0]
        return combine(code.folded(sums[lanes][tirx.Ramp(0, 1, lanes)], lanes, combine), sums[1][0])

    def _terms(self, block: Block, but: int | None = None) -> Iterator[Axes]:
        axes = [axis for axis, (_, reduces) in enumerate(block.domain) if reduces and axis != but]
        for place in self._code.grid([block.limits[axis] for axis in axes]):
            yield dict(zip(axes, place, strict=True))

    def _value(self, block: Block, expr: Expr, axes: Axes, total: Expr | None = None) -> Expr:
        def moved(load: Expr) -> Expr:
            if total is not None and load.source.same_as(block.node.body.buffer):
                return total
            if (row := self._rows.get(identity(load.source))) is None:
                return load
            return row[tuple(load.indices[self._shared :]) or (0,)]

        return tvm_ffi.structural_map(at(block, expr, axes), (tvm.ir.TensorLoad, moved))

    def _store(self, block: Block, axes: Axes, value: Expr) -> None:
        store = block.node.body
        place = self._value(block, store.buffer[tuple(store.indices)], axes)
        self._code.store(place.source, place.indices, value)
