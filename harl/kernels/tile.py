"""A register tile: copies of a stage's expression, at several rows and vectors, computed together.

The copies' reductions share their loops, and equal subexpressions are computed once. That is all
that makes an outer product of a matrix product's loads, and the same holds for any other term.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from harl.core.dtypes import is_float
from harl.kernels.builder import Builder, Lane, lane_count, lane_of
from harl.kernels.expr import (
    FALSE,
    INDEX,
    TRUE,
    Expr,
    Reduction,
    Var,
    apply,
    index,
    least,
    most,
    nodes,
    select,
    substituted,
)
from harl.kernels.nest import Address, Value
from harl.kernels.program import Fold

MOST_JOINED = 4
"""The vectors in the last piece of a span whose extent varies. Each count has code of its own."""


class Span(NamedTuple):
    start: Expr
    extent: Expr
    fewest: float = -math.inf
    """The least that the extent can be, where its own bounds don't show that."""
    options: tuple[int, ...] = ()
    """All that the extent can be, if it varies among a few numbers."""


class Piece(NamedTuple):
    """A register tile's part of an axis."""

    places: list[Expr]
    """The index of each row, or of each vector's lanes."""
    first: Expr
    last: Expr


def pieces(
    builder: Builder,
    span: Span,
    count: int,
    lanes: int = 1,
    *,
    overlap: bool = False,
    halve: bool = False,
    shift: bool = False,
    backwards: Expr = FALSE,
) -> Iterator[Piece]:
    """Loops over a span, `count` rows or vectors at a time. What is left has code of its own,
    unless the last piece can `overlap` the one before.

    A rest that varies is taken singly or, with `halve`, by its binary digits. Then its last few
    vectors are one piece. The last vector is masked, unless it may `shift` back over another.
    """

    def turns(count: Expr) -> Iterator[Expr]:
        return (select(backwards, count - 1 - turn, turn) for turn in builder.loop(count))

    def piece(first: Expr, size: int) -> Piece:
        widths = (index(min(size - n, lanes)) for n in range(0, size, lanes))
        own = [builder.lane(lanes, each) if each is not index(1) else index(0) for each in widths]
        return Piece(
            [first + n * lanes + lane for n, lane in enumerate(own)], first, first + size - 1
        )

    start, extent, step = span.start, span.extent, count * lanes
    rest = extent % step
    if overlap and rest is not index(0) and max(span.fewest, extent.low) >= step:
        for turn in turns((extent + step - 1) // step):
            yield piece(start + least(turn * step, extent - step), step)
        return
    for turn in turns(extent // step):
        yield piece(start + turn * step, step)
    if extent.op == "const":
        yield from (
            [piece(start + extent - rest, rest.value)] if rest.high and extent.value > 0 else []
        )
        return
    # A start is written as a multiple of the lanes, so that a vector is seen to lie in one panel.
    start += extent // step * step
    for size in sorted({each % step for each in span.options} - {0}):
        for _ in builder.only_if(apply("eq", rest, size)):
            yield piece(start, size)
    if span.options:
        return
    rest, joined = most(extent, 0) % step, min(count, MOST_JOINED) if halve and lanes > 1 else 1
    for size in (lanes << n for n in range((count - 1).bit_length() - 1, 0, -1) if halve):
        if size >= joined * lanes:
            for _ in builder.only_if(rest >= size):
                yield piece(start, size)
            start, rest = start + rest // size * size, rest % size
    end, is_long = start + rest, TRUE if span.fewest >= lanes else extent >= lanes
    is_shifted = is_long if shift and lanes > 1 else FALSE

    def last_vectors(first: Expr, whole: int, *, shifted: bool) -> Piece:
        at = least(first + whole, end - lanes) if shifted else first + whole
        width = index(lanes) if shifted else least(end - at, lanes)
        lane = builder.lane(lanes, width) if lanes > 1 else 0
        return Piece(
            [*piece(first, whole).places, at + lane], first if whole else at, at + width - 1
        )

    for shifted, test in ((True, is_shifted), (False, ~is_shifted)):
        for _ in builder.only_if(test):
            if joined == 1:
                for turn in builder.loop((rest + lanes - 1) // lanes):
                    yield last_vectors(start + turn * lanes, 0, shifted=shifted)
                continue
            for whole in range(0, lanes * (1 if shift and not shifted else joined), lanes):
                for _ in builder.only_if((rest > whole) & (rest <= whole + lanes)):
                    yield last_vectors(start, whole, shifted=shifted)


class Tile(ABC):
    """`unroll` has the steps in one iteration of the outermost reductions' loops, and of those
    inside them. `expect` is told which values come next, so that their loads can be merged."""

    def __init__(
        self, builder: Builder, expect: Callable[[Sequence[Expr]], None], unroll: Sequence[int]
    ) -> None:
        self._builder, self._expect, self._unroll = builder, expect, unroll

    def prepare(self, values: Sequence[Expr], depth: int = 0) -> None:
        """Write the loops of these values' reductions. The builder can compute what is left."""
        builder, waves = self._builder, dict[Expr, int]()
        bundles = defaultdict[tuple[int, object], list[Expr]](list)
        for node in nodes(values, lambda each: not builder.knows(each)):
            waves[node] = max((waves.get(each, 0) for each in node.args), default=0)
            if node.op == "reduce" and not builder.knows(node) and self._is_ready(node):
                waves[node] += 1
                first, *others = Reduction.of(node).extents or [index(1)]
                kind = first if first.op == "const" else None, *others, self._is_spread(node, depth)
                bundles[waves[node], kind].append(node)
        for key in sorted(bundles, key=lambda each: each[0]):
            (self._spread if self._is_spread(bundles[key][0], depth) else self._loop)(
                bundles[key], depth
            )
        self._expect(values)

    def _is_ready(self, node: Expr) -> bool:
        """It isn't if it depends on the steps of a reduction around it."""
        return all(isinstance(each, Lane) or self._builder.knows(each) for each in node.free)

    def _is_spread(self, node: Expr, depth: int) -> bool:
        reduction = Reduction.of(node)
        return self._spreads and not depth and bool(reduction.axes and Fold.of(reduction))

    @property
    @abstractmethod
    def _spreads(self) -> bool:
        """Whether the steps of an outermost fold are shared out, among lanes or among threads."""

    @abstractmethod
    def _spread(self, bundle: Sequence[Expr], depth: int) -> None:
        """Write such folds."""

    @abstractmethod
    def _guarded(self, values: Sequence[Expr], test: Expr) -> list[Expr]:
        """The same values where the test holds, and safe to compute where it doesn't."""

    def _updates(self, reduction: Reduction) -> list[Expr]:
        return list(map(_fused, reduction.updates))

    def _after_step(self, _places: Mapping[Var, Expr], _depth: int) -> None:  # noqa: B027
        """Write what else belongs to the step of a reduction whose axes have these values."""

    def _loop(self, bundle: Sequence[Expr], depth: int) -> None:
        """Each lane of each copy has a reduction of its own, whose steps are taken in order."""
        reductions = list(map(Reduction.of, bundle))
        totals = Totals(
            self._builder, [(x, node) for node in bundle for x in Reduction.of(node).starts]
        )
        updates = list(map(self._updates, reductions))
        unroll = self._unroll[depth] if depth < len(self._unroll) else 1
        for steps, tested in self._steps(reductions, unroll):
            current, every = totals.read(), list[Expr]()
            for step in steps:
                current = self._stepped(reductions, updates, current, step, tested)
                every += current
                self._after_step(dict(zip(reductions[0].axes, step, strict=True)), depth)
            self.prepare(every, depth + 1)
            for each in every:
                self._builder.value(each)
            totals.write(current)
        results = (result for each in reductions for result in each.results())
        self._finish(
            bundle, dict(zip(results, map(self._builder.value, totals.read()), strict=True))
        )

    def _stepped(
        self,
        reductions: Sequence[Reduction],
        updates: Sequence[Sequence[Expr]],
        totals: Sequence[Expr],
        step: Sequence[Expr],
        tested: bool,
    ) -> list[Expr]:
        """The accumulators of all the copies after one step."""
        places = {a: i for each in reductions for a, i in zip(each.axes, step, strict=True)}
        moved = iter(substituted([x for each in updates for x in each], places))
        new: list[Expr] = []
        for reduction in reductions:
            old = totals[len(new) : len(new) + len(reduction.accumulators)]
            own = [next(moved) for _ in old]
            test = step[0] < reduction.extents[0] if tested else TRUE
            own = self._guarded(own, test) if tested else own
            own = substituted(own, dict(zip(reduction.accumulators, old, strict=True)))
            new += [select(test, *each) for each in zip(own, old, strict=True)]
        return new

    def _finish(self, bundle: Sequence[Expr], results: dict[Expr, Value]) -> None:
        for node, value in (results | dict.fromkeys(bundle, Value("tuple"))).items():
            self._builder.define(node, value)

    def _steps(
        self, reductions: Sequence[Reduction], unroll: int, lanes: int = 1
    ) -> Iterator[tuple[Sequence[tuple[Expr, ...]], bool]]:
        """The steps of one iteration, each with an index for each axis.

        Where the copies' first extents differ, the steps beyond the shortest are `tested`.
        """
        if not reductions[0].axes:
            yield [()], False
            return
        firsts, builder = list(dict.fromkeys(each.extents[0] for each in reductions)), self._builder
        if {each.op for each in firsts} == {"spare"} and len({x.args[1] for x in firsts}) == 1:
            tests = (x.args[0] & builder.in_use(lane_of(x.args[0])) for x in firsts)
            wanted = builder.across("or", builder.value(functools.reduce(Expr.__or__, tests)))
            firsts = [select(builder.variable(wanted, TRUE), firsts[0].args[1], 0)]
        if len(firsts) == 1 and lane_of(firsts[0]) is None:
            spans = [(Span(index(0), firsts[0]), False)]
        else:
            shortest, longest = (self._extreme(op, firsts) for op in ("min", "max"))
            spans = [(Span(index(0), longest), True)]
            if not any(each.op == "select" for each in firsts):  # Else it is a rare fallback.
                common = most(shortest, 0)
                spans = [(Span(index(0), common), False), (Span(common, longest - common), True)]

        def nested(
            span: Span, place: tuple[Expr, ...], unroll: int
        ) -> Iterator[Sequence[tuple[Expr, ...]]]:
            axes, extents = reductions[0].axes, reductions[0].extents[len(place) + 1 :]
            inner = math.prod(each.value if each.op == "const" else math.inf for each in extents)
            if not extents:
                yield from (
                    [(x,) for x in each.places] for each in pieces(builder, span, unroll, lanes)
                )
                return
            for piece in pieces(
                builder, span, max(int(unroll // max(inner, 1)), 1) if lanes == 1 else 1
            ):
                outer = (*place, piece.first)
                (extent,) = substituted(extents[:1], dict(zip(axes, outer, strict=False)))
                for steps in nested(Span(index(0), extent), outer, unroll):
                    yield [(x, *step) for x in piece.places for step in steps]

        for span, tested in spans:
            yield from ((steps, tested) for steps in nested(span, (), 1 if tested else unroll))

    def _extreme(self, op: str, extents: Sequence[Expr]) -> Expr:
        """Over the copies, and over their lanes."""
        builder, found = self._builder, []
        for extent in extents:
            if lane := lane_of(extent):
                neutral = extent.low if op == "max" else extent.high
                value = builder.value(
                    select(builder.in_use(lane), extent, max(min(int(neutral), 2**30), 0))
                )
                builder.define(
                    scalar := Var("n", INDEX, (extent.low, extent.high)), builder.across(op, value)
                )
            found.append(scalar if lane else extent)
        return functools.reduce(functools.partial(apply, op), found)


class Totals:
    """Accumulators. Each is given by its start, and by an expression that has its lanes."""

    def __init__(self, builder: Builder, starts: Sequence[tuple[Expr, Expr]]) -> None:
        self._builder, self._likes = builder, [like for _, like in starts]
        self._lanes = list(map(lane_count, self._likes))
        zero = builder.value(index(0))
        self._addresses = [
            Address(builder.allocate("total", start.dtype, lanes, registers=True), zero)
            for (start, _), lanes in zip(starts, self._lanes, strict=True)
        ]
        self.write([start for start, _ in starts])

    def read(self) -> list[Expr]:
        values = map(self._builder.read, self._addresses, self._lanes)
        return list(map(self._builder.variable, values, self._likes))

    def write(self, values: Sequence[Expr]) -> None:
        builder = self._builder
        for address, lanes, value in zip(self._addresses, self._lanes, values, strict=True):
            builder.write(address, builder.spread(builder.value(value), lanes))


def has_two_products(update: Expr) -> bool:
    """Whether a step adds two products to its sum."""
    if update.op != "add" or not is_float(update.dtype) or update.args[0].op != "var":
        return False
    return update.args[1].op == "fma" and update.args[1].args[2].op == "mul"


def _fused(update: Expr) -> Expr:
    """Each product of a sum is added with one rounding."""
    if update.op == "select":
        return select(update.args[0], _fused(update.args[1]), update.args[2])
    if (
        update.op == "add"
        and is_float(update.dtype)
        and update.args[0].op == "var"
        and update.args[1].op == "mul"
    ):
        return apply("fma", *update.args[1].args, update.args[0])
    if has_two_products(update):
        total, (a, b, other) = update.args[0], update.args[1].args
        return apply("fma", a, b, apply("fma", *other.args, total))
    return update
