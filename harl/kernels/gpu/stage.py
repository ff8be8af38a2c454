"""What a block's threads do for one member of its group."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from harl.core.gpu import WARP
from harl.kernels.expr import (
    TRUE,
    Expr,
    Reduction,
    Var,
    apply,
    axis,
    const,
    every,
    index,
    load,
    select,
    substituted,
    transformed,
)
from harl.kernels.gpu import instructions
from harl.kernels.gpu.builder import ThreadBuilder
from harl.kernels.gpu.guards import Guards
from harl.kernels.gpu.memory import Accesses
from harl.kernels.gpu.plan import BlockPlan
from harl.kernels.gpu.tensor_cores import TensorCores
from harl.kernels.gpu.threads import Place, Share, Team, place_of, shares
from harl.kernels.gpu.tile import ThreadTile
from harl.kernels.gpu.traits import tensor_products
from harl.kernels.program import Scatter
from harl.kernels.regions import reads_across
from harl.kernels.rewrites.reductions import identity
from harl.kernels.tile import Span, Totals, pieces

Point = dict[Var, Expr]


class StageWriter:
    """Of the member with that number. `block` is a plan of a batch of one."""

    def __init__(
        self,
        builder: ThreadBuilder,
        accesses: Accesses,
        block: BlockPlan,
        number: int,
        thread: Expr,
        capability: int,
    ) -> None:
        self._builder, self._accesses, self._block = builder, accesses, block
        self._own, self._plan = own, plan = block.traits.members[number], block.members[number]
        self._stage, self._guards = own.stage, Guards(own.stage, accesses)
        self._thread, self._threads = thread, block.threads.item()
        is_adjacent = own.member.style.along or bool(own.products or own.scatter)
        self._team = Team.of(thread, self._threads, plan.team.item(), is_adjacent=is_adjacent)
        team, unroll = self._team if own.folds else None, [each.item() for each in plan.unroll]
        self._tile = ThreadTile(
            builder, accesses.expect, unroll, None if own.scatter else team, plan.step_run.item()
        )
        self._cores = TensorCores(builder, accesses, self._tile, self._team.member, capability)
        self._values = self._guards.unbounded(own.stage.values)
        self._elements = self._guards.unbounded(list(map(own.stage.element, own.stage.outputs)))
        for n, buffer in enumerate(own.stage.outputs):
            if (depth := block.traits.padded.get(buffer.name)) is not None:
                is_inside = self._guards.axes[depth] < buffer.shape[depth]
                self._values[n] = select(is_inside, self._values[n], const(0, buffer.dtype))

    def write(self, region: Sequence[Span]) -> None:
        stage = self._stage
        if self._own.scatter:
            self._scatter(region, self._own.scatter)
        elif stage.scan is None:
            for share in self._shares(region):
                self._store(share, self._elements, self._computed(share, self._values))
        else:
            number = stage.axes.index(stage.scan)
            (self._scan_across if reads_across(stage) else self._scan)(region, number)

    def fetch(self, region: Sequence[Span], wanted: Expr = TRUE) -> Callable[[], None]:
        """Start to fill its buffers. What it returns ends that, and other code may come between."""
        places, values = list[Expr](), list[Expr]()
        for share in shares(
            self._builder, self._own, self._plan, self._team, region, unrolled=True
        ):
            safe = self._guards.safe(self._values, _outside(share), wanted)
            places += self._places(share, self._elements)
            values += [x for each in self._points(share) for x in substituted(safe, each)]
        return self._accesses.fetch(places, values, is_async=bool(self._block.is_async.item()))

    def blocked(
        self, region: Sequence[Span], blocks: Iterable[Span], parts: Sequence[Expr]
    ) -> None:
        """The outermost reductions take these blocks of their steps, and keep their accumulators
        in registers meanwhile. If there are `parts`, their results are stored there instead."""
        (share,) = shares(self._builder, self._own, self._plan, self._team, region, unrolled=True)
        nodes = [each.results()[0].args[0] for each in self._own.member.reductions[0]]
        reductions = list(map(Reduction.of, self._guards.unbounded(nodes)))
        points = self._points(share)
        results = [x for each in reductions for x in each.results()]
        starts = [x for each in reductions for x in each.starts]
        if parts:
            starts = list(map(identity, self._block.traits.split_operations, starts))
        # Points that differ only along axes that a reduction doesn't depend on share it.
        axes = self._guards.axes
        keys = [[(x, *(at[a] for a in axes if a in x.free)) for x in results] for at in points]
        held = {each: Var("held", each.dtype) for each in results}

        def by_key(values: Sequence[Sequence[Expr]]) -> dict[object, Expr]:
            rows = zip(keys, values, strict=True)
            return {key: x for row in rows for key, x in zip(*row, strict=True)}

        def resumed() -> list[Point]:
            now = dict(zip(first, totals.read(), strict=True))
            return [
                dict(zip(held.values(), map(now.__getitem__, row), strict=True)) for row in keys
            ]

        first = by_key(self._computed(share, starts))
        totals = Totals(self._builder, [(each, TRUE) for each in first.values()])
        for span in blocks:
            later = [x for each in reductions for x in _in_block(each, span, held)]
            totals.write(list(by_key(self._computed(share, later, resumed())).values()))
        values = transformed(results if parts else self._values, lambda x: held.get(x, x))
        elements = self._guards.unbounded(parts) or self._elements
        self._store(share, elements, self._computed(share, values, resumed()))

    def _shares(self, region: Sequence[Span], in_turn: Sequence[int] = ()) -> Iterator[Share]:
        """A thread with no work skips a pass, unless others need it for a shuffle or a barrier."""
        for share in shares(
            self._builder, self._own, self._plan, self._team, region, in_turn=in_turn
        ):
            is_warp = self._team.size == WARP and self._team.is_adjacent and not in_turn
            is_alone = self._team.size == 1 or is_warp or self._own.scatter
            for _ in self._builder.only_if(share.is_active if is_alone else TRUE):
                yield Share(share.sides, TRUE, share.corners) if is_alone else share

    def _points(self, share: Share) -> list[Point]:
        return list(map(self._guards.point, share.points))

    def _computed(
        self, share: Share, values: Sequence[Expr], given: Sequence[Point] = ()
    ) -> list[list[Expr]]:
        """The values at each point, with their reductions written. Each may be `given` more."""
        safe, points = self._guards.safe(values, _outside(share)), self._points(share)
        points = [a | b for a, b in zip(points, given, strict=True)] if given else points
        if share.corners:
            self._multiply(share, safe, points)
        found = [substituted(safe, each) for each in points]
        self._tile.prepare([x for each in found for x in each])
        return found

    def _multiply(self, share: Share, values: Sequence[Expr], points: Sequence[Point]) -> None:
        row, column = self._own.row or 0, self._own.column or 0
        corner = {self._guards.axes[n]: share.corners[n] for n in (row, column)}
        by_place = {tuple(each[a] for a in corner): each for each in points}
        grid = [[by_place[i.at, j.at] for j in share.sides[column]] for i in share.sides[row]]
        for product in tensor_products(tuple(values), *corner):
            if all(x in points[0] or self._builder.knows(x) for x in product.node.free):
                self._cores.multiply(product, grid, corner)

    def _places(self, share: Share, elements: Sequence[Expr]) -> list[Expr]:
        """Shared memory gets its whole region, since a test would cost more than the store."""
        found, is_first = [], self._team.member < 1 if self._own.folds else TRUE
        for places in share.points:
            tests = [each.in_region for each in places]
            tests += [each.in_stage for each in places] if self._own.is_last else []
            test = every([share.is_active, is_first, *tests])
            own = substituted(elements, self._guards.point(places))
            found += [load(x.value, x.args[1:], x.args[0] & test) if x.args else x for x in own]
        return found

    def _store(
        self, share: Share, elements: Sequence[Expr], values: Sequence[Sequence[Expr]]
    ) -> None:
        self._accesses.store(self._places(share, elements), [x for each in values for x in each])

    def _scan(self, region: Sequence[Span], number: int) -> None:
        """Each thread takes its own columns, and their latest values in registers if it can."""
        builder, span, count = self._builder, region[number], self._plan.counts[number].item()
        lags = range(1, (self._own.lag or 0) + 1) if self._own.ring is None else ()

        def earlier(share: Share, end: Expr) -> list[Expr]:
            before = share.along(number, [Place(end - each) for each in lags])
            return [x for at in self._points(before) for x in substituted(self._elements, at)]

        for share in self._shares(region, [number]):
            kept = Totals(builder, [(const(0, x.dtype), TRUE) for x in earlier(share, span.start)])
            for piece in pieces(builder, span, count):
                known = dict(zip(earlier(share, piece.first), kept.read(), strict=True))
                places = list(map(Place, piece.places))
                if self._own.ring is not None:  # A last block may end past the stage.
                    places = [
                        place_of(self._own, number, span, x - span.start) for x in piece.places
                    ]
                own = share.along(number, places)
                self._store(own, self._elements, self._forwarded(own, known))
                kept.write([known[each] for each in earlier(share, piece.places[-1] + 1)])
                if self._team.size > 1 and not lags and span.extent is not index(count):
                    builder.call(instructions.BARRIER)

    def _forwarded(self, share: Share, known: dict[Expr, Expr]) -> list[list[Expr]]:
        """A scan's values, which take the elements that are `known` from there, and join them."""

        def forwarded(node: Expr) -> Expr:
            is_own = node.op == "load" and node.value in self._stage.outputs
            return known.get(load(node.value, node.args[1:]), node) if is_own else node

        safe, found = self._guards.safe(self._values, _outside(share)), []
        for point in self._points(share):
            found.append(transformed(substituted(safe, point), forwarded))
            known.update(zip(substituted(self._elements, point), found[-1], strict=True))
        self._tile.prepare([x for each in found for x in each])
        return found

    def _scan_across(self, region: Sequence[Span], number: int) -> None:
        """A step reads what other threads have written, so they meet after each."""
        for turn in self._builder.loop(region[number].extent):
            for share in self._shares(region, [number]):
                own = share.along(number, [Place(region[number].start + turn)])
                self._store(own, self._elements, self._computed(own, self._values))
            self._builder.call(instructions.BARRIER)

    def _scatter(self, region: Sequence[Span], scatter: Scatter) -> None:
        """The region is set to its start. Then each step updates its element: atomically, if a team
        shares the steps."""
        builder, axes = self._builder, self._stage.axes
        alone = Team.of(self._thread, self._threads, 1, is_adjacent=True)
        starts = self._guards.unbounded(scatter.reduction.starts)
        for share in shares(builder, self._own, self._plan, alone, region):
            for _ in builder.only_if(share.is_active & _is_inside(share)):
                (point,) = self._points(share)
                self._tile.prepare(values := substituted(starts, point))
                self._accesses.store(substituted(self._elements, point), values)
        builder.call(instructions.BARRIER)
        for share in self._shares(region, [axes.index(each) for each in scatter.places]):
            given = {a: x.at for a, (x,) in zip(axes, share.sides, strict=True)}
            given = {a: x for a, x in given.items() if a not in scatter.places}
            for _ in builder.only_if(_is_inside(share)):
                for point in self._steps(scatter.reduction, given, 0):
                    self._update(scatter, point)

    def _steps(self, reduction: Reduction, point: Point, level: int) -> Iterator[Point]:
        if level == len(reduction.axes):
            yield point
            return
        self._tile.prepare(extents := substituted([reduction.extents[level]], point))
        size, first = (1, index(0)) if level else self._team[:2]
        span = Span(index(0), (extents[0] + size - 1 - first) // size)
        is_innermost = level == len(reduction.axes) - 1
        for piece in pieces(
            self._builder, span, self._plan.unroll[0].item() if is_innermost else 1
        ):
            for turn in piece.places:
                step = {reduction.axes[level]: turn * size + first}
                yield from self._steps(reduction, point | step, level + 1)

    def _update(self, scatter: Scatter, point: Point) -> None:
        builder, stage, fold = self._builder, self._stage, scatter.fold
        indices = substituted(list(scatter.places.values()), point)
        places = dict(zip(scatter.places, indices, strict=True))
        self._tile.prepare(indices)
        for _ in builder.only_if(every((i >= 0) & (i < a.extent) for a, i in places.items())):
            term, test = substituted([fold.term, fold.test], point | places)
            self._tile.prepare([term, test])
            place = load(stage.outputs[0], [(point | places)[a] for a in stage.axes])
            for _ in builder.only_if(test):
                if self._team.size > 1:
                    operands = self._accesses.address(place), builder.value(term)
                    builder.call(instructions.atomic(fold.op), *operands)
                else:
                    old = builder.variable(self._accesses.fresh(place), TRUE)
                    self._accesses.store([place], [apply(fold.op, old, term)])


def _outside(share: Share) -> list[int]:
    """The axes along which some of its places may lie outside the stage or the region."""
    tests = ([x.in_region & x.in_stage for x in each] for each in share.sides)
    return [number for number, each in enumerate(tests) if every(each) is not TRUE]


def _is_inside(share: Share) -> Expr:
    return every(x.in_region & x.in_stage for each in share.sides for x in each)


def _in_block(whole: Reduction, span: Span, held: Mapping[Expr, Var]) -> list[Expr]:
    """Its accumulators after a block of its first axis, from those that are `held` before."""
    first, *others = whole.axes
    starts = tuple(held[each] for each in whole.results())
    if span.extent is index(1) and not others:
        places: Point = {first: span.start, **dict(zip(whole.accumulators, starts, strict=True))}
        return substituted(whole.updates, places)
    step = axis(first.value, int(span.extent.high))
    places = {first: span.start + step}
    extents = span.extent, *substituted(whole.extents[1:], places)
    updates = tuple(substituted(whole.updates, places))
    return Reduction((step, *others), extents, whole.accumulators, starts, updates).results()
