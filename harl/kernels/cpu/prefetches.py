"""What a stage's reductions fetch before they need it.

A network's weights come from memory, and the first register tile that reads a panel would wait for
all of it. So the tiles that share a panel take turns to fetch the vectors of the next.
"""

from collections.abc import Mapping, Sequence

from harl.kernels.cpu.builder import Builder
from harl.kernels.cpu.tile import Piece, Span
from harl.kernels.expr import INDEX, TRUE, Expr, Var, index, load, most, select, substituted
from harl.kernels.nest import Address
from harl.kernels.plan import MemberPlan
from harl.kernels.structure import Member


class Prefetches:
    """`block` is the part of the reductions' first axis that is being taken, if not all is."""

    def __init__(
        self,
        builder: Builder,
        member: Member,
        plan: MemberPlan,
        streams: Sequence[Expr],
        region: Sequence[Span],
        block: Span | None,
    ) -> None:
        self._builder, self._member, self._plan = builder, member, plan
        self._streams = [load(each.value, each.args[1:]) for each in streams]
        self._region, self._block = region, block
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
        if plan.prefetch.item():
            span = self._region[member.style.vector]
            if plan.vector_outside.item() and not self._block:
                span = Span(tile[column].first, index(plan.vectors.item() * member.lanes))
            vectors = most((span.extent + member.lanes - 1) // member.lanes, 1)
            onward = vectors * member.lanes * (-1 if backwards else 1)
            later = {column: span.start + self._turn() % vectors * member.lanes + onward}
            if self._block:
                end = self._block.start + self._block.extent
                goes_on = end < steps[0].extent
                later[column] += (select(goes_on, vectors, 0) * member.lanes) * (2 * backwards - 1)
                later[steps[0]] = steps[0] + select(goes_on, end, 0)
            found += [(each, 2) for each in substituted(self._streams, place | later)]
        for vector in range(len(tile[column].places)) if plan.ahead.item() else ():
            later = {column: tile[column].first + vector * member.lanes}
            later[steps[-1]] = place.get(steps[-1], steps[-1]) + plan.ahead.item()
            found += [(each, 1) for each in substituted(self._streams, place | later)]
        return found

    def _turn(self) -> Expr:
        """The number of this register tile in the region."""
        builder = self._builder
        turn = builder.bounded(builder.variable(builder.read(self._counter, 1), TRUE), 0, 2**29)
        builder.write(self._counter, builder.value(turn + 1))
        return turn
