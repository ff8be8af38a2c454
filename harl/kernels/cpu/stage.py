"""The loops of one stage over a region, in register tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from harl.kernels.builder import Builder, lane_of
from harl.kernels.cpu.amx import Amx
from harl.kernels.cpu.memory import Accesses
from harl.kernels.cpu.prefetches import Prefetches
from harl.kernels.cpu.tile import VectorTile
from harl.kernels.expr import (
    FALSE,
    TRUE,
    Buffer,
    Expr,
    Reduction,
    Var,
    apply,
    const,
    every,
    index,
    load,
    select,
    substituted,
    transformed,
)
from harl.kernels.plan import MemberPlan, stays_aligned
from harl.kernels.program import Scatter
from harl.kernels.regions import reads_across
from harl.kernels.structure import Member, Stream
from harl.kernels.tile import Piece, Span, pieces
from harl.kernels.work import branch_of, entries, scatter_of, table_axes

Point = dict[Var, Expr]


class Partial(NamedTuple):
    """Where an accumulator waits for the next block."""

    buffer: Buffer
    varies: Sequence[bool]
    """Along each of the stage's axes."""

    def element(self, axes: Sequence[Var], turn: Expr) -> Expr:
        """Register tiles that share one all write it, so it alternates between two places."""
        indices = (a if own else 0 for a, own in zip(axes, self.varies, strict=True))
        return load(self.buffer, [*indices, 0 if all(self.varies) else turn % 2])


class Block(NamedTuple):
    """Some steps of a stage's outermost reductions, along their first axis."""

    span: Span
    turn: Expr
    partial: Mapping[Var, Partial]


def scan_steps(builder: Builder, span: Span) -> Iterator[Expr]:
    """The first has code of its own, so that the others need no test for the scan's start."""
    for _ in builder.only_if(span.extent > 0):
        yield span.start
    for turn in builder.loop(span.extent - 1):
        yield span.start + 1 + turn


class StageWriter:
    """`plan` is of a batch of one."""

    def __init__(
        self,
        builder: Builder,
        accesses: Accesses,
        amx: Amx | None,
        member: Member,
        plan: MemberPlan,
        block: Block | None,
    ) -> None:
        self._builder, self._accesses, self._block = builder, accesses, block
        self._member, self._stage = member, member.stage
        self._plan, self._rows, self._vectors = plan, plan.rows.item(), plan.vectors.item()
        self._tables, self._backwards = table_axes(member.stage), FALSE
        self._order = member.loop_order(vector_outside=bool(plan.vector_outside.item()))
        # A masked store is slow on a Zen without AVX-512.
        self._shifts = not (block or member.is_pack or scatter_of(member.stage))
        spread = (member.lanes, self._vectors) if member.style.along else ()
        self._tile = VectorTile(builder, accesses, amx, [x.item() for x in plan.unroll], *spread)

    def write(self, region: Sequence[Span], streams: Sequence[Stream], *, backwards: bool) -> None:
        if scatter := scatter_of(self._stage):
            self._scatter(region, scatter)
            return
        if not reads_across(stage := self._stage):
            self._region(region, streams, const(backwards, "bool"))
            return
        # The steps go back and forth, so each starts with the weights that are still in the cache.
        number = stage.axes.index(stage.scan)
        for step in scan_steps(self._builder, region[number]):
            own = [*region[:number], Span(step, index(1)), *region[number + 1 :]]
            self._region(own, streams, apply("eq", step % 2, int(not backwards)))

    def _region(self, region: Sequence[Span], streams: Sequence[Stream], backwards: Expr) -> None:
        self._backwards = backwards
        span = self._block.span if self._block else None
        ahead = Prefetches(self._builder, self._member, self._plan, streams, region, span)
        for tile in self._tiles(region, self._order, self._rows, self._vectors):
            self._tile.prefetches = ahead.of(tile, backwards=backwards)
            self._write(tile)

    def _write(self, tile: dict[Var, Piece]) -> None:
        """A tile on the border is taken a vector at a time, so that few take the slow code."""
        builder, interior, axes = self._builder, self._member.interior, self._stage.axes
        inside = interior.holds({a: (each.first, each.last) for a, each in tile.items()})
        for _ in builder.only_if(inside):
            self._compute(self._points(tile), interior.values)
        for _ in builder.only_if(~inside):
            if all(len(each.places) == 1 for each in tile.values()):
                self._compute(self._points(tile), self._stage.values)
                continue
            region = [Span(tile[a].first, tile[a].last - tile[a].first + 1) for a in axes]
            for part in self._tiles(region, self._order, 1, 1):
                self._write(part)

    def _tiles(
        self, region: Sequence[Span], order: Sequence[int], rows: int, vectors: int
    ) -> Iterator[dict[Var, Piece]]:
        if not order:
            yield {}
            return
        number, member = order[0], self._member
        style, own, is_vector = (
            member.style,
            self._stage.axes[number],
            number == member.style.vector,
        )
        shapes = {style.row: (rows, 1), style.vector: (vectors, member.lanes)}
        shape = (own.extent.value, 1) if own in self._tables else shapes.get(number, (1, 1))
        is_free = not (is_vector and stays_aligned(member))
        for piece in pieces(
            self._builder,
            region[number],
            *shape,
            halve=bool(member.reductions[0]),
            overlap=is_free and bool(self._plan.overlap.item()),
            shift=is_free and self._shifts,
            backwards=self._backwards if is_vector else FALSE,
        ):
            for inner in self._tiles(region, order[1:], rows, vectors):
                yield {own: piece} | inner

    def _points(self, tile: dict[Var, Piece]) -> list[Point]:
        """The longer side comes first, so that registers hold the operands of the shorter one.

        A map's rows come last, since a stencil's rows share their loads.
        """
        row = None if self._member.style.row is None else self._stage.axes[self._member.style.row]
        reduces = bool(self._member.reductions[0])
        others = (each for each in tile if each not in self._tables)
        axes = sorted(others, key=lambda a: (a is row and not reduces, -len(tile[a].places)))
        axes += self._tables
        return [
            dict(zip(axes, x, strict=True))
            for x in itertools.product(*(tile[a].places for a in axes))
        ]

    def _compute(self, points: Sequence[Point], values: Sequence[Expr]) -> None:
        """In a block, the reductions go on from their partial results, and the last ends them.

        A branch that the whole tile takes is a jump, so that the other operand is not loaded.
        """
        branch = None if self._block or self._tables else branch_of(values)
        tests = set() if branch is None else {substituted([branch], x)[0] for x in points}
        if len(tests) == 1 and not lane_of(test := tests.pop()):
            for holds, value in zip((test, ~test), values[0].args[1:], strict=True):
                for _ in self._builder.only_if(holds):
                    self._compute(points, [value])
            return
        if self._block is None:
            self._store(points, self._elements, values)
            return
        (start, extent, *_), turn, partial = self._block
        axes, results, is_last = self._stage.axes, dict[Expr, Expr](), TRUE

        def in_block(node: Expr) -> Expr:
            nonlocal is_last
            if node.op != "reduce" or node.value[1][0] not in partial:
                return node
            old = Reduction.of(node)
            waiting = [partial[each] for each in old.accumulators]
            moved = {old.axes[0]: old.axes[0] + start}
            new = old._replace(
                extents=(extent, *substituted(old.extents[1:], moved)),
                starts=tuple(
                    select(start < 1, x, each.element(axes, turn + 1))
                    for x, each in zip(old.starts, waiting, strict=True)
                ),
                updates=tuple(substituted(old.updates, moved)),
            )
            results.update(
                zip((x.element(axes, turn) for x in waiting), new.results(), strict=True)
            )
            is_last = start + extent >= old.extents[0]
            return new.results()[0].args[0]

        values = transformed(values, in_block)
        self._tile.prepare(
            [x for point in points for x in substituted(list(results.values()), point)]
        )
        for _ in self._builder.only_if(~is_last):
            self._store(points, list(results), list(results.values()))
        for _ in self._builder.only_if(is_last):
            self._store(points, self._elements, values)

    @property
    def _elements(self) -> list[Expr]:
        return list(map(self._stage.element, self._stage.outputs))

    def _store(
        self, points: Sequence[Point], elements: Sequence[Expr], values: Sequence[Expr]
    ) -> None:
        stage, done = self._stage, dict[Expr, Expr]()

        def forwarded(node: Expr) -> Expr:
            """A scan's row takes the rows before it from registers."""
            is_own = node.op == "load" and node.value in stage.outputs
            return done.get(load(node.value, node.args[1:]), node) if is_own else node

        size = math.prod(each.extent.value for each in self._tables)
        every_entry = entries(stage, tuple(elements)), entries(stage, tuple(values))
        for point in points[::size]:
            places, own = (substituted(each, point) for each in every_entry)
            own = own if stage.scan is None else transformed(own, forwarded)
            done |= {x: value for x, value in zip(places, own, strict=True) if x.op == "load"}
        self._tile.prepare(list(done.values()))
        self._accesses.store(list(done), list(done.values()))

    def _scatter(self, region: Sequence[Span], scatter: Scatter) -> None:
        """The region is set to its start, and then each step updates its own element."""
        stage, vector, reduction = self._stage, self._member.style.vector, scatter.reduction
        for tile in self._tiles(region, self._order, 1, self._vectors):
            self._store(self._points(tile), self._elements, reduction.starts)
        outer = [n for n in self._order if stage.axes[n] not in scatter.places and n != vector]
        for tile in self._tiles(region, outer, self._rows, 1):
            for step in self._steps(scatter, {a: each.first for a, each in tile.items()}, 0):
                for inner in self._tiles(
                    region, [] if vector is None else [vector], 1, self._vectors
                ):
                    for point in self._points(tile | inner):
                        self._update(scatter, step | point)

    def _steps(self, scatter: Scatter, point: Point, level: int) -> Iterator[Point]:
        axes, extents = scatter.reduction[:2]
        if level == len(axes):
            yield point
            return
        for place in self._builder.loop(substituted([extents[level]], point)[0]):
            yield from self._steps(scatter, point | {axes[level]: place}, level + 1)

    def _update(self, scatter: Scatter, point: Point) -> None:
        builder, stage, fold = self._builder, self._stage, scatter.fold
        places = dict(
            zip(scatter.places, substituted(list(scatter.places.values()), point), strict=True)
        )
        self._tile.prepare(list(places.values()))
        for _ in builder.only_if(every((i >= 0) & (i < a.extent) for a, i in places.items())):
            term, test = substituted([fold.term, fold.test], point | places)
            self._tile.prepare([term, test])
            place = load(stage.outputs[0], [(point | places)[a] for a in stage.axes])
            old = builder.variable(self._accesses.fresh(place), place)
            self._accesses.store([place], [select(test, apply(fold.op, old, term), old)])
