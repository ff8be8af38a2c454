"""A stage's values, made safe to compute at places outside the stage or its region.

A load there tests the bounds of its own memory, and not whether its place is wanted. So the rows of
a stencil still share their loads.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from harl.kernels.expr import (
    INDEX,
    LARGEST,
    TRUE,
    Expr,
    Reduction,
    Var,
    every,
    index,
    load,
    select,
    spare,
    substituted,
    transformed,
)
from harl.kernels.gpu.memory import Accesses, zero_filled
from harl.kernels.gpu.threads import Place
from harl.kernels.program import Stage


class Guards:
    """Each axis is replaced by one with no bounds, from which no test can be seen to hold."""

    def __init__(self, stage: Stage, accesses: Accesses) -> None:
        self._stage, self._accesses = stage, accesses
        self.axes = [Var(a.value, INDEX, (-LARGEST, 2 * LARGEST)) for a in stage.axes]
        self._inside = [Var("inside", "bool") for _ in stage.axes]

    def unbounded(self, values: Sequence[Expr]) -> list[Expr]:
        """The stage's values, over `axes`."""
        return substituted(values, dict(zip(self._stage.axes, self.axes, strict=True)))

    def point(self, places: Sequence[Place]) -> dict[Var, Expr]:
        """What to substitute into safe values."""
        indices = zip(self.axes, (each.at for each in places), strict=True)
        tests = zip(self._inside, (x.in_region & x.in_stage for x in places), strict=True)
        return dict([*indices, *tests])

    def safe(
        self, values: Sequence[Expr], outside: Collection[int], wanted: Expr = TRUE
    ) -> list[Expr]:
        """For places that may be `outside` along those axes. Where they are not `wanted`, they read
        no global memory."""
        loose, accesses = {self.axes[n]: self._inside[n] for n in outside}, self._accesses

        def extent(x: Expr) -> Expr:
            if x.op == "spare":
                return spare(x.args[0], extent(x.args[1]))
            return select(every(test for a, test in loose.items() if a in x.free), x, 0)

        def change(node: Expr) -> Expr:
            if node.op == "reduce":
                old = Reduction.of(node)
                return old._replace(extents=tuple(map(extent, old.extents))).results()[0].args[0]
            if node.op == "word":
                return accesses.as_word(node)
            if node.op == "select" and (source := node.args[1]).op == "load":
                is_outer = (
                    not accesses.is_shared(source) and source.value not in self._stage.outputs
                )
                return zero_filled(node) if is_outer else node
            if node.op != "load":
                return node
            guard, *indices = node.args
            storage, tested = (
                accesses.storages[node.value.name],
                [i.free & loose.keys() for i in indices],
            )
            places, sizes = indices, node.value.shape
            if storage.is_shared:  # All of its region may be read, so that is all that it tests.
                places, sizes = storage.within(indices), tuple(map(index, storage.extents))
                tested, guard = [each or guard is not TRUE for each in tested], TRUE  # type: ignore[misc]
            ends = zip(places, sizes, tested, strict=True)
            guard &= every((i >= 0) & (i < size) for i, size, is_tested in ends if is_tested)
            return load(node.value, indices, guard & wanted)

        return transformed(values, change)
