"""Which elements of a member's region each thread of a block computes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from harl.core.gpu import WARP
from harl.kernels.expr import TRUE, Expr, every, index, least
from harl.kernels.gpu.builder import ThreadBuilder
from harl.kernels.gpu.plan import MemberPlan
from harl.kernels.gpu.traits import FRAGMENT, Traits
from harl.kernels.rewrites.products import digits
from harl.kernels.tile import Span

WARP_SHAPE = 4, 8
"""A product's lanes lie in so many rows and columns, so that each load serves several of them."""


class Place(NamedTuple):
    """An index along one axis. Threads and blocks come in whole tiles, so it may lie outside."""

    at: Expr
    in_region: Expr = TRUE
    in_stage: Expr = TRUE


@dataclass(frozen=True)
class Share:
    """A thread's tile in one pass of the block over a region."""

    sides: Sequence[Sequence[Place]]
    """For each axis."""
    is_active: Expr
    """Whether the pass has work for it. If not, its tile is another thread's."""
    corners: Mapping[int, Expr] = field(default_factory=dict)
    """On tensor cores, the first row and the first column of its warp's tile."""

    @property
    def points(self) -> list[tuple[Place, ...]]:
        return list(itertools.product(*self.sides))

    def along(self, number: int, places: Sequence[Place]) -> Share:
        sides = [places if n == number else each for n, each in enumerate(self.sides)]
        return Share(sides, self.is_active, self.corners)


class Team(NamedTuple):
    """The threads that share one tile."""

    size: int
    member: Expr
    """This thread's number among them."""
    number: Expr
    teams: int
    """This team's number, among so many in the block."""
    is_adjacent: bool

    @classmethod
    def of(cls, thread: Expr, threads: int, size: int, *, is_adjacent: bool) -> Team:
        count = threads // size
        if is_adjacent:
            return cls(size, thread % size, thread // size, count, is_adjacent)
        return cls(size, thread // count, thread % count, count, is_adjacent)

    def thread(self, member: int) -> Expr:
        """The number in the block of one of its members."""
        if self.is_adjacent:
            return self.number * self.size + member
        return self.number + member * self.teams


def shares(
    builder: ThreadBuilder,
    own: Traits,
    plan: MemberPlan,
    team: Team,
    region: Sequence[Span],
    *,
    in_turn: Collection[int] = (),
    unrolled: bool = False,
) -> Iterator[Share]:
    """One for each pass. Along an axis that is taken `in_turn`, it has only the first place."""
    counts = [each.item() for each in plan.counts]
    slots = [
        index(1) if number in in_turn else (span.extent + count - 1) // count
        for number, (span, count) in enumerate(zip(region, counts, strict=True))
    ]
    total = math.prod(slots, start=index(1))
    passes = (total + team.teams - 1) // team.teams
    for turn in map(index, range(passes.value)) if unrolled else builder.loop(passes):
        number = turn * team.teams + team.number
        places = _slots_of(own, least(number, total - 1), slots)
        sides, corners = [], {}
        for n, (span, count) in enumerate(zip(region, counts, strict=True)):
            run = plan.runs[n].item()
            if own.products and n in (own.row, own.column):
                corners[n] = span.start + places[n] * count
                offsets = _fragments(places[n] * count, count, team.member, is_row=n == own.row)
            else:
                firsts = ((slots[n] * each + places[n]) * run for each in range(count // run))
                offsets = [first + each for first in firsts for each in range(run)]
            sides.append(
                [place_of(own, n, span, x) for x in offsets[: 1 if n in in_turn else None]]
            )
        yield Share(sides, number < total, corners)


def _slots_of(own: Traits, number: Expr, slots: Sequence[Expr]) -> list[Expr]:
    """Neighbouring threads have neighbouring columns, and then neighbouring rows."""
    order = sorted(range(len(slots)), key=lambda n: (n == own.column, n == own.row))
    sizes, (high, wide) = [slots[n] for n in order], WARP_SHAPE
    if not is_shaped(own) or any(
        (n % by).high for n, by in zip(sizes[-2:], WARP_SHAPE, strict=True)
    ):
        found = digits(number, sizes)
    else:
        sizes[-2:] = sizes[-2] // high, sizes[-1] // wide, index(high), index(wide)
        *found, row, column, down, across = digits(number, sizes)
        found += row * high + down, column * wide + across
    return [found[order.index(n)] for n in range(len(slots))]


def is_shaped(own: Traits) -> bool:
    """Whether its warps have `WARP_SHAPE`, where their tiles come in multiples of that."""
    has_both = own.row is not None and own.column is not None
    return has_both and bool(own.member.reductions[0]) and not own.products


def _fragments(first: Expr, count: int, lane: Expr, *, is_row: bool) -> list[Expr]:
    """Of the tensor cores' sums, a lane has one row in eight and two columns in eight."""
    own = [lane // (WARP // 8)] if is_row else [lane % 4 * 2, lane % 4 * 2 + 1]
    return [first + eight + each for eight in range(0, count, FRAGMENT // 2) for each in own]


def place_of(own: Traits, number: int, span: Span, offset: Expr) -> Place:
    place, extent = span.start + offset, own.stage.axes[number].extent
    return Place(place, offset < span.extent, every([place >= 0, place < extent]))
