"""The styles that are worth trying for one stage on a GPU, the likeliest first."""

import itertools
import math
from collections.abc import Collection, Iterator
from functools import cached_property

from msgspec.structs import replace

from harl.core.gpu import WARP, Gpu
from harl.kernels.expr import Expr, Var
from harl.kernels.gpu.traits import products_of
from harl.kernels.program import Program, Stage
from harl.kernels.regions import reads_across
from harl.kernels.structure import Style, packed_buffer, row_axes, slide_count, vector_axes
from harl.kernels.work import elements, outermost
from harl.search_policies.sketches.plans.styles import Styles
from harl.search_policies.sketches.settings import STRUCTURES

_FEWEST_ROWS = 4


class GpuStyles(Styles):
    """A warp's threads are the lanes of its vector axis."""

    def __init__(self, program: Program, stage: Stage, gpu: Gpu, computed: Collection[str]) -> None:
        super().__init__(program, stage, WARP, computed)
        self._gpu = gpu

    @cached_property
    def usual(self) -> list[Style]:
        """A product's come first: on tensor cores, and then on the others."""
        found = [replace(each, packs=()) for each in map(self._completed, self._vector_axes())]
        if (sides := self._outer_product()) is None:
            return found
        stage, plain = self._stage, Style(sides[1], row=sides[0], fused=True)
        slide = len(stage.axes) if slide_count(stage) > len(stage.axes) else None
        packs = tuple((name, False) for name in self.reused(plain) if name not in self._computed)
        plain = replace(plain, slide=slide, packs=packs)
        tensor = [replace(plain, tensor=True)] * self._has_tensor_cores(plain)
        return [*tensor, plain, *(each for each in found if each.vector != plain.vector)]

    def _vector_axes(self) -> list[Style]:
        """What is only held in shared memory is best written along the lines that it reads."""
        found, axes = super()._vector_axes(), self._stage.axes
        if outermost(self._stage.values) or self._stage.outputs[0] in self._program.arguments:
            return found
        ends = {x for each in self._loads for x in each.args[-1].free}
        return sorted(found, key=lambda x: x.vector is None or axes[x.vector] not in ends)

    def reused(self, _style: Style) -> list[str]:
        """The operands of which each element is loaded several times."""
        uses = dict[str, float]()
        for node, count in self._loads.items():
            if packed_buffer(self._stage, name := node.value.name):
                size = math.prod(map(self._program.typical, node.value.shape))
                share = elements(self._program, self._stage) * count / max(size, 1)
                is_frequent = count > 1 or len(node.value.shape) == len(self._stage.axes)
                uses[name] = uses.get(name, 0) + share * is_frequent
        return sorted(name for name, count in uses.items() if count >= STRUCTURES.pack_from)

    def other_packs(self, old: Style) -> Iterator[Style]:
        """A copy that serves all blocks would be a kernel of its own."""
        return (x for x in super().other_packs(old) if not any(once for _, once in x.packs))

    def other_slides(self, old: Style) -> Iterator[Style]:
        stage = self._stage
        lockstep = [stage.axes.index(stage.scan)] if reads_across(stage) else []
        slides = None, *range(len(stage.axes), slide_count(stage)), *lockstep
        return (replace(old, slide=each) for each in slides)

    def other_rows(self, old: Style) -> Iterator[Style]:
        return iter(()) if old.tensor else super().other_rows(old)

    def _rows(self, style: Style) -> list[int]:
        """A scan's steps come first: a thread then waits for the loads of several at once."""
        stage = self._stage
        scans = [n for n in row_axes(stage) if stage.axes[n] is stage.scan and n != style.vector]
        return list(dict.fromkeys([*scans, *super()._rows(style)]))

    def _has_tensor_cores(self, style: Style) -> bool:
        products, gpu = products_of(self._stage, style), self._gpu
        is_allowed = (gpu.tf32 or each.kinds[0] != "tf32" for each in products)
        is_there = (each.least_capability <= gpu.capability for each in products)
        return bool(products) and all(is_allowed) and all(is_there)

    def _outer_product(self) -> tuple[int, int] | None:
        """A row axis and a column axis, where its reductions load something for only each."""
        stage, most = self._stage, max(self._loads.values(), default=0)
        loads = [node for node, count in self._loads.items() if count == most > 1]

        def only(own: Var, other: Var) -> list[Expr]:
            return [each for each in loads if own in each.free and other not in each.free]

        def merit(sides: tuple[int, int]) -> tuple[float, ...]:
            sizes = [min(self._sizes[each], WARP) for each in sides]
            return math.prod(sizes), sides[1], sides[0]

        pairs = [
            (row, column)
            for row, column in itertools.product(row_axes(stage), vector_axes(stage))
            if only(stage.axes[row], stage.axes[column])
            and only(stage.axes[column], stage.axes[row])
            if min(self._sizes[row], self._sizes[column]) >= _FEWEST_ROWS
        ]
        return max(pairs, key=merit, default=None)
