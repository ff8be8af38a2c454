"""The styles that are worth trying for one stage, the likeliest first."""

import math
from collections.abc import Collection, Iterator
from functools import cached_property

from msgspec.structs import replace

from harl.kernels.expr import Expr, Var, terms_of
from harl.kernels.program import Program, Stage
from harl.kernels.structure import (
    Style,
    folds_along,
    lane_axes,
    packed_buffer,
    row_axes,
    slide_count,
    strided_operands,
    vector_axes,
)
from harl.kernels.work import branched_axes, elements, panels_of, steps, with_loops
from harl.search_policies.sketches.settings import STRUCTURES

_SHORT = 6
_RARE = 16
"""A load that is so much rarer than another has no say in the vector axis."""


class Styles:
    """`computed` are the buffers that stages write, whose layouts follow those stages."""

    def __init__(
        self, program: Program, stage: Stage, lanes: int, computed: Collection[str]
    ) -> None:
        self._program, self._stage, self._lanes, self._computed = program, stage, lanes, computed
        self._sizes = [program.typical(each.extent) for each in stage.axes]
        loads = (each for each in with_loops(stage.values) if each[0].op == "load")
        self._loads = {node: steps(program, loops) for node, loops in loads if node.args[1:]}
        self._loads = {node: count for node, count in self._loads.items() if count}
        """Each with how often it is computed for one element."""

    @cached_property
    def usual(self) -> list[Style]:
        return list(map(self._completed, self._vector_axes()))

    def _vector_axes(self) -> list[Style]:
        """One for each vector axis. Lanes that are adjacent in memory are the likeliest."""
        stage, most = self._stage, max(self._loads.values(), default=0)
        ends = [x.args[-1].free for x, count in self._loads.items() if count * _RARE >= most]

        def merit(number: int) -> float:
            reads = sum(stage.axes[number] in each for each in ends) / max(len(ends), 1)
            writes = number == len(stage.axes) - 1
            return min(self._sizes[number] / self._lanes, 1) * (1 + reads + writes)

        axes = sorted(vector_axes(stage), key=merit)[::-1][: STRUCTURES.vector_axes]
        if columns := [n for n in vector_axes(stage) if stage.axes[n] in panels_of(stage)]:
            return [Style(each) for each in columns]
        found, along = [Style(each) for each in axes], Style(along=folds_along(stage))
        is_adjacent = any(lane_axes(stage, along) & each for each in ends)
        if is_adjacent or not found:
            reads_across = bool(axes) and any(stage.axes[axes[0]] in each for each in ends)
            found.insert(len(found) if reads_across else 0, along)
        elif stage.scan is stage.axes[-1]:  # Too few rows don't pay for being transposed.
            found.insert(len(found) if self._sizes[axes[0]] > self._lanes // 2 else 0, Style())
        return found

    @cached_property
    def is_settled(self) -> bool:
        """Whether it reads each element of an input about once, along its reductions."""
        inputs = any(each.value.name not in self._computed for each in self._loads)
        return inputs and self.usual[0].along and not any(map(self.reused, self.usual))

    def reused(self, style: Style) -> list[str]:
        """The operands that are loaded as vectors, each element several times."""
        across, uses = lane_axes(self._stage, style), dict[str, float]()
        for node, count in self._loads.items():
            if count > 1 and node.free & across and packed_buffer(self._stage, node.value.name):
                size = math.prod(map(self._program.typical, node.value.shape))
                share = elements(self._program, self._stage) * count / max(size, 1)
                uses[node.value.name] = uses.get(node.value.name, 0) + share
        return sorted(name for name, count in uses.items() if count >= STRUCTURES.pack_from)

    def other_fusion(self, old: Style) -> Iterator[Style]:
        yield replace(old, fused=old.kept or not old.fused, kept=False)
        if self._program.has_several_results and not old.kept:
            yield replace(old, kept=True)

    def other_packs(self, old: Style) -> Iterator[Style]:
        strided = (x for x in strided_operands(self._stage, old) if packed_buffer(self._stage, x))
        for name in dict.fromkeys([*self.reused(old), *sorted(strided)]):
            others = [each for each in old.packs if each[0] != name]
            for own in ([], [(name, False)], [(name, True)]):
                yield replace(old, packs=tuple(sorted([*others, *own])))

    def other_slides(self, old: Style) -> Iterator[Style]:
        axes = [n for n in range(len(self._sizes)) if n != old.vector and self._sizes[n] > _SHORT]
        blocked = range(len(self._sizes), slide_count(self._stage))
        slides = None, *blocked, *axes[: STRUCTURES.vector_axes]
        return (replace(old, slide=each) for each in slides)

    def other_vectors(self, old: Style) -> Iterator[Style]:
        others = (
            each for each in self.usual if (each.vector, each.tensor) != (old.vector, old.tensor)
        )
        return (replace(each, fused=old.fused, slide=old.slide) for each in others)

    def other_rows(self, old: Style) -> Iterator[Style]:
        return (replace(old, row=each) for each in self._rows(old)[: STRUCTURES.vector_axes])

    def _completed(self, style: Style) -> Style:
        """An input that is used many times is packed, if its lanes are not adjacent."""
        across = lane_axes(self._stage, style)
        apart = {x.value.name for x in self._loads if any(i.free & across for i in x.args[1:-1])}
        names = (x for x in self.reused(style) if x in apart and x not in self._computed)
        packs = tuple((name, False) for name in names)
        return replace(style, row=next(iter(self._rows(style)), None), fused=True, packs=packs)

    def _rows(self, style: Style) -> list[int]:
        """The axes along which rows share the most vectors, or can be transposed, come first."""
        stage, across = self._stage, lane_axes(self._stage, style)

        def merit(number: int) -> float:
            vectors = ((node, count) for node, count in self._loads.items() if node.free & across)
            saved = sum(
                count * _saving(node, stage.axes[number], across) for node, count in vectors
            )
            saved += number == len(stage.axes) - 1 and style.vector is not None
            return (saved + 0.01) * (1 - 1 / min(max(self._sizes[number], 1), 12))

        # A scalar scan's rows pass its state on in a register.
        tested = branched_axes(stage.values) - {None if across else stage.scan}
        rows = (n for n in row_axes(stage) if n != style.vector and stage.axes[n] not in tested)
        return sorted(rows, key=merit)[::-1]


def _saving(node: Expr, row: Var, across: frozenset[Var]) -> float:
    """About what share of a vector load's cost is saved by taking several rows together."""
    if row not in node.free:
        return 1
    if row in node.args[-1].free and node.args[-1].free.isdisjoint(across):
        return 0.7  # They are transposed together.
    indices = (terms_of(each) for each in node.args[1:] if row in each.free)
    return 0.5 * any(len(terms) + bool(offset) > 1 for terms, offset in indices)
