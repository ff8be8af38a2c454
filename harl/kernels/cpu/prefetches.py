"""What a stage's reductions fetch before they need it.

A network's weights come from memory, and the first register tile that reads a panel would wait for
all of it. So the tiles that share a panel take turns to fetch the vectors of the next.
"""

from collections.abc import Mapping, Sequence

from harl.kernels.cpu.builder import Builder, Lane
from harl.kernels.cpu.tile import Piece, Span
from harl.kernels.expr import (
    FALSE,
    INDEX,
    TRUE,
    Expr,
    Var,
    apply,
    index,
    load,
    most,
    select,
    substituted,
)
from harl.kernels.nest import Address
from harl.kernels.plan import MemberPlan
from harl.kernels.structure import Member, Stream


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

    def of(self, tile: Mapping[Var, Piece], *, backwards: bool) -> list[tuple[Expr, int]]:
        """For a register tile: loads that depend on the steps, each with the level of its cache."""
        member, plan, found = self._member, self._plan, list[tuple[Expr, int]]()
        if not self._streams or member.style.vector is None:
            return found
        column, steps = member.stage.axes[member.style.vector], member.reductions[0][0].axes
        place = {each: piece.first for each, piece in tile.items()}
        place[steps[0]] = steps[0] + (self._block.start if self._block else 0)
        turn = self._turn() if plan.prefetch.item() else None
        for stream in self._streams:
            if turn is not None:
                found.append((self._next(stream, tile[column], turn, place, backwards), 2))
            for vector in tile[column].places if plan.ahead.item() and not stream.copier else ():
                lane = {each: index(0) for each in vector.free if isinstance(each, Lane)}
                later = {column: substituted([vector], lane)[0]}  # type: ignore[arg-type]
                later[steps[-1]] = place.get(steps[-1], steps[-1]) + plan.ahead.item()
                found.append((_picked(stream, index(0), place | later), 1))
        return found

    def _next(
        self, stream: Stream, own: Piece, turn: Expr, place: dict[Var, Expr], backwards: bool
    ) -> Expr:
        """One vector of the next block of steps, or else of the next columns."""
        member, lanes, vector = self._member, self._member.lanes, self._member.style.vector or 0
        column, steps = member.stage.axes[vector], member.reductions[0][0].axes
        span, sign = self._region[vector], -1 if backwards else 1
        if self._plan.vector_outside.item() and not self._block and not stream.copier:
            span = Span(own.first, index(self._plan.vectors.item() * lanes))
        vectors = most((span.extent + lanes - 1) // lanes, 1)
        goes_on, later = FALSE, dict[Var, Expr]()
        if self._block:
            goes_on = (end := self._block.start + self._block.extent) < steps[0].extent
            later[steps[0]] = steps[0] + select(goes_on, end, 0)
        later[column] = span.start + (turn % vectors + select(goes_on, 0, vectors) * sign) * lanes
        if steps[-1] in stream.loads[0].args[-1].free:  # Each step then takes another column.
            later[column] += steps[-1] % lanes
        return _picked(stream, turn // vectors % len(stream.loads), place | later)

    def _turn(self) -> Expr:
        """The number of this register tile in the region."""
        builder = self._builder
        turn = builder.bounded(builder.variable(builder.read(self._counter, 1), TRUE), 0, 2**29)
        builder.write(self._counter, builder.value(turn + 1))
        return turn


def _picked(stream: Stream, number: Expr, places: Mapping[Var, Expr]) -> Expr:
    """The stream's load of that number. Only constants are selected, outside the steps' loop."""
    first, *others = stream.loads
    offsets = [index(0)] * len(first.args[1:])
    for each, node in enumerate(others, 1):
        parts = zip(node.args[1:], first.args[1:], offsets, strict=True)
        offsets = [select(apply("eq", number, each), a - b, rest) for a, b, rest in parts]
    return load(first.value, map(Expr.__add__, substituted(first.args[1:], places), offsets))
