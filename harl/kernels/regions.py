"""The part of each stage that a tile of its group's last stage needs, halo included."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from harl.kernels.expr import LARGEST, Expr, Var, terms_of
from harl.kernels.program import Stage, highest
from harl.kernels.work import scatter_of, table_axes

Rational: TypeAlias = Any
"""An `int` or a `Fraction`."""


class Reach(NamedTuple):
    """An index lies between `low` and `high`, plus multiples of the axes of the last stage.

    Each slope is given with its axis's number. An axis may have one of each sign, since two indices
    that follow it may come from opposite ends of a tile.
    """

    slopes: tuple[tuple[int, Rational], ...] = ()
    low: Rational = 0
    high: Rational = 0

    @property
    def denominator(self) -> int:
        parts = self.low, self.high, *(slope for _, slope in self.slopes)
        return math.lcm(*(each.denominator for each in parts))

    def extent(self, tile: Sequence[Any]) -> Any:
        """The most indices that a tile of these sizes needs. They may be arrays or expressions."""
        scale = self.denominator
        span = sum((tile[a] - 1) * int(abs(slope) * scale) for a, slope in self.slopes)
        return (span + int((self.high - self.low) * scale)) // scale + 1

    def ends(self, firsts: Sequence[Expr], lasts: Sequence[Expr]) -> tuple[Any, Any]:
        """The first and the last index for the tile between these corners."""
        scale = self.denominator
        first, last = (
            sum(
                (rising if slope > 0 else falling)[a] * int(slope * scale)
                for a, slope in self.slopes
            )
            for rising, falling in ((firsts, lasts), (lasts, firsts))
        )
        return (first + int(self.low * scale) + scale - 1) // scale, (
            last + int(self.high * scale)
        ) // scale

    def slope(self, number: int | None) -> Rational:
        """Along one axis, however that is signed."""
        return sum(abs(slope) for each, slope in self.slopes if each == number)


Region = tuple[Reach | None, ...]
"""For each axis of a stage. None stands for all of it."""


def regions(
    stages: Sequence[Stage],
    kept: Collection[Stage],
    blocked: Sequence[Var],
    slide: int | None,
    *,
    lockstep: bool,
) -> list[Region]:
    """Of a group's stages. Between them, the tiles compute all of each stage that is `kept`.

    The `blocked` axes of the last stage's reductions count as one more axis of that stage. In
    `lockstep`, that stage is a scan whose tiles all finish each step before the next.
    """
    needed: dict[str, list[Region]] = {}
    found = []
    for stage in reversed(stages):
        uses = [each for output in stage.outputs for each in needed.get(output.name, [])]
        if stage is stages[-1]:
            uses = [tuple(Reach(((n, 1),)) for n in range(len(stage.axes)))]
        elif stage in kept:
            uses.append(_share(stage, stages[-1], uses))
        whole = whole_axes(stage) | set(table_axes(stage))
        whole = set() if lockstep and stage is stages[-1] else whole
        unions = map(_union, zip(*uses, strict=True), (each.extent for each in stage.axes))
        may_pace = whole == {stage.scan} and stage is not stages[-1] and not lockstep
        paced = functools.partial(_in_step, stage, slide if may_pace else None, bool(blocked))
        region = tuple(
            paced(reach) if a in whole else reach
            for a, reach in zip(stage.axes, unions, strict=True)
        )
        found.append(region)
        known = {a: reach for a, reach in zip(stage.axes, region, strict=True) if reach}
        if stage is stages[-1]:
            known |= dict.fromkeys(blocked, Reach(((len(stage.axes), 1),)))
        for each in stage.loads if stage is not stages[0] else ():
            needed.setdefault(each.value.name, []).append(
                tuple(reach_of(index, known) for index in each.args[1:])
            )
    return found[::-1]


def _in_step(stage: Stage, slide: int | None, in_blocks: bool, reach: Reach | None) -> Reach | None:
    """A tile slides in order from its start, so a scan can keep pace with it. It then needs only
    those earlier steps that it or its readers look back to. In blocks, it holds them all."""
    if reach is None or slide is None or reach.slopes != ((slide, 1),):
        return None
    if in_blocks:
        return None if reach.low or reach.high else reach
    place = stage.axes.index(stage.scan)
    lags = [x.args[1 + place] - stage.axes[place] for x in stage.loads if x.value in stage.outputs]
    if any(each.op != "const" for each in lags) or reach.denominator > 1:
        return None
    return reach._replace(low=min(reach.low, 0) + min(each.value for each in lags))


def _share(stage: Stage, last: Stage, uses: Sequence[Region]) -> Region:
    """What falls to a tile, of a stage that is needed whole.

    Each of its axes is cut with the one that its readers follow, or else with that of its number.
    """
    free, found = set(range(len(last.axes))), list[Reach]()
    for number, own in enumerate(each.extent for each in stage.axes):
        slopes = (uses[0][number] or Reach()).slopes if uses else ((number, 1),)
        along = slopes[0][0] if slopes and slopes[0][0] in free else None
        slope = None if along is None else _ratio(own, last.axes[along].extent)
        if along is None or slope is None:
            found.append(Reach((), 0, min(int(own.high), LARGEST) - 1))
        else:
            found.append(Reach(((along, slope),), 0, max(slope - 1, 0)))
            free.remove(along)
    return tuple(found)


def _ratio(a: Expr, b: Expr) -> Rational | None:
    """Of two extents, if one is a multiple of the other."""
    if a is b:
        return 1
    if a.op != "const" or b.op != "const" or not a.value * b.value:
        return None
    if a.value % b.value == 0:
        return a.value // b.value
    return None if b.value % a.value else Fraction(a.value, b.value)


def whole_axes(stage: Stage) -> set[Var]:
    """Those that can't be cut into tiles: a scatter's places, and what a scan reads across."""
    own = [each.args[1:] for each in stage.loads if each.value in stage.outputs]
    crossed = {a for indices in own for a, i in zip(stage.axes, indices, strict=True) if i is not a}
    return crossed | set(scatter.places if (scatter := scatter_of(stage)) else ())


def reads_across(stage: Stage) -> bool:
    """Whether it is a scan whose step reads other elements of earlier steps, as an LSTM's does."""
    return stage.scan is not None and len(whole_axes(stage)) > 1


def _union(reaches: Sequence[Reach], size: Expr) -> Reach | None:
    low, high = min(each.low for each in reaches), max(each.high for each in reaches)
    is_whole = high - low >= min(size.high - 1, LARGEST // 4)
    if is_whole or any(each.slopes != reaches[0].slopes for each in reaches):
        return None
    return Reach(reaches[0].slopes, low, high)


def reach_of(index: Expr, known: Mapping[Any, Reach]) -> Reach:
    """Of an index, from those of some of its axes. The others may have any of their values."""
    terms, constant = terms_of(index)
    slopes: dict[tuple[int, bool], Rational] = {}
    low: Rational = constant
    high: Rational = constant
    for atom, factor in terms.items():
        part = known.get(atom) or _reach_of_atom(atom, known)
        for number, slope in part.slopes:
            key = number, slope * factor > 0
            slopes[key] = slopes.get(key, 0) + slope * factor
        low += factor * (part.low if factor > 0 else part.high)
        high += factor * (part.high if factor > 0 else part.low)
    return Reach(tuple(sorted((number, slope) for (number, _), slope in slopes.items())), low, high)


def _reach_of_atom(atom: Expr, known: Mapping[Any, Reach]) -> Reach:
    if atom.op == "floordiv" and atom.args[1].op == "const" and atom.args[1].value > 0:
        inner, by = reach_of(atom.args[0], known), atom.args[1].value
        slopes = tuple((number, Fraction(slope, by)) for number, slope in inner.slopes)
        return Reach(slopes, Fraction(inner.low - by + 1, by), Fraction(inner.high, by))
    if atom.op in ("min", "max"):  # A clamp moves an index by as much as it can be outside.
        free, limit = sorted(atom.args, key=lambda each: each.free.isdisjoint(known))
        moved = int(max(highest(limit - free if atom.op == "max" else free - limit).high, 0))
        inner = reach_of(free, known)
        if moved < atom.high - atom.low:
            down, up = (0, moved) if atom.op == "max" else (moved, 0)
            return Reach(inner.slopes, inner.low - down, inner.high + up)
    return Reach((), int(atom.low), int(atom.high))
