"""The loops of one stage over a region, in register tiles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from harl.kernels.cpu.builder import Builder
from harl.kernels.cpu.memory import Accesses
from harl.kernels.cpu.tile import Piece, Span, Tile, Unrolling, pieces
from harl.kernels.expr import (
    TRUE,
    Buffer,
    Expr,
    Reduction,
    Var,
    apply,
    every,
    load,
    select,
    substituted,
    transformed,
)
from harl.kernels.plan import MemberPlan
from harl.kernels.program import Scatter
from harl.kernels.structure import Member
from harl.kernels.work import scatter_of

Point = dict[Var, Expr]


class Block(NamedTuple):
    """Some steps of a stage's outermost reductions, along their first axis."""

    span: Span
    partial: Mapping[Var, Buffer]
    """Where each accumulator waits for the next block."""


class StageWriter:
    """`plan` is of a batch of one."""

    def __init__(
        self,
        builder: Builder,
        accesses: Accesses,
        member: Member,
        plan: MemberPlan,
        block: Block | None,
    ) -> None:
        self._builder, self._accesses, self._block = builder, accesses, block
        self._member, self._stage = member, member.stage
        self._rows, self._vectors = plan.rows.item(), plan.vectors.item()
        self._overlap = bool(plan.overlap.item())
        self._order = member.loop_order(vector_outside=bool(plan.vector_outside.item()))
        spread = (member.lanes, self._vectors) if member.style.along else ()
        self._tile = Tile(builder, accesses, Unrolling([x.item() for x in plan.unroll], *spread))

    def write(self, region: Sequence[Span]) -> None:
        if scatter := scatter_of(self._stage):
            self._scatter(region, scatter)
            return
        self._write(region, self._rows, self._vectors)

    def _write(self, region: Sequence[Span], rows: int, vectors: int) -> None:
        """A tile on the border is taken a vector at a time, so that few take the slow code."""
        builder, interior, axes = self._builder, self._member.interior, self._stage.axes
        for tile in self._tiles(region, self._order, rows, vectors):
            inside = interior.holds({a: (each.first, each.last) for a, each in tile.items()})
            for _ in builder.only_if(inside):
                self._compute(self._points(tile), interior.values)
            for _ in builder.only_if(~inside):
                if all(len(each.places) == 1 for each in tile.values()):
                    self._compute(self._points(tile), self._stage.values)
                else:
                    self._write(
                        [Span(tile[a].first, tile[a].last - tile[a].first + 1) for a in axes], 1, 1
                    )

    def _tiles(
        self, region: Sequence[Span], order: Sequence[int], rows: int, vectors: int
    ) -> Iterator[dict[Var, Piece]]:
        if not order:
            yield {}
            return
        number, style = order[0], self._member.style
        shapes = {style.row: (rows, 1), style.vector: (vectors, self._member.lanes)}
        for piece in pieces(
            self._builder, region[number], *shapes.get(number, (1, 1)), overlap=self._overlap
        ):
            for inner in self._tiles(region, order[1:], rows, vectors):
                yield {self._stage.axes[number]: piece} | inner

    def _points(self, tile: dict[Var, Piece]) -> list[Point]:
        """The longer side comes first, so that registers hold the operands of the shorter one.

        A map's rows come last, since a stencil's rows share their loads.
        """
        row = None if self._member.style.row is None else self._stage.axes[self._member.style.row]
        reduces = bool(self._member.reductions[0])
        axes = sorted(tile, key=lambda a: (a is row and not reduces, -len(tile[a].places)))
        return [
            dict(zip(axes, x, strict=True))
            for x in itertools.product(*(tile[a].places for a in axes))
        ]

    def _compute(self, points: Sequence[Point], values: Sequence[Expr]) -> None:
        """In a block, the reductions go on from their partial results, and the last ends them."""
        if self._block is None:
            self._store(points, self._stage.outputs, values)
            return
        (start, extent, _), partial = self._block
        axes = self._stage.axes
        results, is_last = dict[Buffer, Expr](), TRUE

        def in_block(node: Expr) -> Expr:
            nonlocal is_last
            if node.op != "reduce" or node.value[1][0] not in partial:
                return node
            old = Reduction.of(node)
            buffers = [partial[each] for each in old.accumulators]
            moved = {old.axes[0]: old.axes[0] + start}
            new = old._replace(
                extents=(extent, *substituted(old.extents[1:], moved)),
                starts=tuple(
                    select(start < 1, x, load(b, axes))
                    for x, b in zip(old.starts, buffers, strict=True)
                ),
                updates=tuple(substituted(old.updates, moved)),
            )
            results.update(zip(buffers, new.results(), strict=True))
            is_last = start + extent >= old.extents[0]
            return new.results()[0].args[0]

        values = transformed(values, in_block)
        self._tile.prepare(
            [x for point in points for x in substituted(list(results.values()), point)]
        )
        for _ in self._builder.only_if(~is_last):
            self._store(points, list(results), list(results.values()))
        for _ in self._builder.only_if(is_last):
            self._store(points, self._stage.outputs, values)

    def _store(
        self, points: Sequence[Point], outputs: Sequence[Buffer], values: Sequence[Expr]
    ) -> None:
        stage, done = self._stage, dict[Expr, Expr]()

        def forwarded(node: Expr) -> Expr:
            """A scan's row takes the rows before it from registers."""
            is_own = node.op == "load" and node.value in stage.outputs
            return done.get(load(node.value, node.args[1:]), node) if is_own else node

        for point in points:
            own = substituted(values, point)
            own = own if stage.scan is None else transformed(own, forwarded)
            places = (load(each, [point[a] for a in stage.axes]) for each in outputs)
            done |= dict(zip(places, own, strict=True))
        self._tile.prepare(list(done.values()))
        self._accesses.store(list(done), list(done.values()))

    def _scatter(self, region: Sequence[Span], scatter: Scatter) -> None:
        """The region is set to its start, and then each step updates its own element."""
        stage, vector, reduction = self._stage, self._member.style.vector, scatter.reduction
        for tile in self._tiles(region, self._order, 1, self._vectors):
            self._store(self._points(tile), stage.outputs, reduction.starts)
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
