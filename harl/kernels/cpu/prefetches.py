"""What a stage's reductions fetch before they need it.

A network's weights come from memory, and the first register tile that reads a panel would wait for
all of it. So the tiles that share a panel take turns to fetch the vectors of the next. Rows that
are gathered from a table lie where no hardware can guess, so their indices are read early.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

from harl.kernels.builder import Builder, Lane
from harl.kernels.expr import (
    FALSE,
    INDEX,
    TRUE,
    Expr,
    Var,
    apply,
    flat,
    index,
    least,
    load,
    most,
    select,
    substituted,
    transformed,
)
from harl.kernels.nest import Address
from harl.kernels.plan import MemberPlan
from harl.kernels.structure import Member, Stream
from harl.kernels.tile import Piece, Span


class Prefetches:
    """`block` is the part of the reductions' first axis that is being taken, if not all is."""

    def __init__(
        self,
        builder: Builder,
        member: Member,
        plan: MemberPlan,
        streams: Sequence[Stream],
        region: Sequence[Span],
        block: Span | None,
    ) -> None:
        self._builder, self._member, self._plan = builder, member, plan
        self._streams, self._region, self._block = streams, region, block
        if streams and plan.prefetch.item():
            zero = builder.value(index(0))
            self._counter = Address(builder.allocate("turn", INDEX, 1, registers=True), zero)
            builder.write(self._counter, zero)

    def of(self, tile: Mapping[Var, Piece], *, backwards: Expr) -> list[tuple[Expr, int]]:
        """For a register tile: loads that depend on the steps, each with the level of its cache."""
        member, plan, found = self._member, self._plan, list[tuple[Expr, int]]()
        if plan.ahead.item():
            found += ((each, 2) for node in member.gathers for each in self._gathered(node, tile))
        if not self._streams or member.style.vector is None:
            return found
        column, steps = member.stage.axes[member.style.vector], member.reductions[0][0].axes
        place = {each: piece.first for each, piece in tile.items()}
        place[steps[0]] = steps[0] + (self._block.start if self._block else 0)
        turn = self._turn() if plan.prefetch.item() else index(0)
        for stream in self._streams:
            count = plan.fetches(member, stream).item()
            turns = (turn * count + n for n in range(count))
            found += ((self._next(stream, tile[column], x, place, backwards), 2) for x in turns)
            for vector in tile[column].places if plan.ahead.item() and not stream.copier else ():
                later = {column: _first_lane(vector)}
                later[steps[-1]] = place.get(steps[-1], steps[-1]) + plan.ahead.item()
                found.append((_picked(stream, index(0), place | later), 1))
        return found

    def _gathered(self, node: Expr, tile: Mapping[Var, Piece]) -> list[Expr]:
        """What a later step gathers. Past a row's last step, the next row's indices follow."""
        steps, ahead = self._member.reductions[0][0].axes, self._plan.ahead.item()

        def later(x: Expr) -> Expr:
            moving = [each for each in steps if each in x.free]
            if x.op != "load" or not moving:
                return x
            size = math.prod(x.value.shape, start=index(1))
            (place,) = substituted(
                [flat(x.args[1:], x.value.shape)], {moving[-1]: moving[-1] + ahead}
            )
            return load(x.value._replace(shape=(size,)), [most(least(place, size - 1), 0)])

        node = load(node.value, transformed(node.args[1:], later))
        start = {steps[0]: steps[0] + (self._block.start if self._block else 0)}
        places = itertools.product(*(map(_first_lane, each.places) for each in tile.values()))
        points = (dict(zip(tile, each, strict=True)) | start for each in places)
        return list(dict.fromkeys(substituted([node], each)[0] for each in points))

    def _next(
        self, stream: Stream, own: Piece, turn: Expr, place: dict[Var, Expr], backwards: Expr
    ) -> Expr:
        """One vector of the next block of steps, or else of the next columns."""
        member, lanes, vector = self._member, self._member.lanes, self._member.style.vector or 0
        column, steps = member.stage.axes[vector], member.reductions[0][0].axes
        span = self._region[vector]
        if self._plan.vector_outside.item() and not self._block and not stream.copier:
            span = Span(own.first, index(self._plan.vectors.item() * lanes))
        vectors = most((span.extent + lanes - 1) // lanes, 1)
        goes_on, later = FALSE, dict[Var, Expr]()
        if self._block:
            goes_on = (end := self._block.start + self._block.extent) < steps[0].extent
            later[steps[0]] = steps[0] + select(goes_on, end, 0)
        ahead = select(goes_on, 0, select(backwards, -vectors, vectors))
        later[column] = span.start + (turn % vectors + ahead) * lanes
        if steps[-1] in stream.loads[0].args[-1].free:  # Each step then takes another column.
            later[column] += steps[-1] % lanes
        return _picked(stream, turn // vectors % len(stream.loads), place | later)

    def _turn(self) -> Expr:
        """The number of this register tile in the region."""
        builder = self._builder
        turn = builder.bounded(builder.variable(builder.read(self._counter, 1), TRUE), 0, 2**27)
        builder.write(self._counter, builder.value(turn + 1))
        return turn


def _first_lane(place: Expr) -> Expr:
    return substituted([place], {x: index(0) for x in place.free if isinstance(x, Lane)})[0]


def _picked(stream: Stream, number: Expr, places: Mapping[Var, Expr]) -> Expr:
    """The stream's load of that number. Only constants are selected, outside the steps' loop."""
    first, *others = stream.loads
    offsets = [index(0)] * len(first.args[1:])
    for each, node in enumerate(others, 1):
        parts = zip(node.args[1:], first.args[1:], offsets, strict=True)
        offsets = [select(apply("eq", number, each), a - b, rest) for a, b, rest in parts]
    return load(first.value, map(Expr.__add__, substituted(first.args[1:], places), offsets))
