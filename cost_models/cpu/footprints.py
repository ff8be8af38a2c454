"""The cache lines that a stage touches in each of its loops."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from harl.core.dtypes import bits
from harl.core.sketch import Floats
from harl.cost_models.nest import LINE_BYTES, WAY_BYTES
from harl.kernels.expr import Buffer, Expr, Var, transformed
from harl.kernels.program import Program, loads_in
from harl.kernels.regions import Reach, reach_of
from harl.kernels.structure import Layout, Member
from harl.kernels.work import mean_extents, panel_of, steps, with_loops


class Footprints:
    """An access stands for all the loads of a buffer that move alike, such as a stencil's."""

    def __init__(
        self,
        program: Program,
        member: Member,
        layouts: Mapping[Buffer, Layout | None],
        blocked: Sequence[Var],
    ) -> None:
        """The `blocked` axes of its reductions count as one more axis of the stage."""
        stage, every = member.stage, with_loops(member.interior.values)
        known = {axis: Reach(((n, 1),)) for n, axis in enumerate(stage.axes)}
        for node in (node for node, _ in every if node.op == "reduce"):
            extents = zip(node.value[0], mean_extents(program, node), strict=True)
            known |= {axis: Reach((), 0, max(math.ceil(n) - 1, 0)) for axis, n in extents}
        known |= dict.fromkeys(blocked, Reach(((len(stage.axes), 1),)))
        count = len(stage.axes) + bool(blocked)
        known |= {size: Reach((), n, n) for size, n in program.sizes.items()}

        def reach(index: Expr, loops: tuple[Expr, ...]) -> Reach:
            if not loads_in([index]):
                (unwrapped,) = transformed([index], _unwrapped)
                return reach_of(unwrapped, known)
            rows = max(math.ceil(steps(program, loops)), 1)  # A gather finds new rows each time.
            return Reach(
                tuple((n, rows) for n, a in enumerate(stage.axes) if a in index.free), 1, rows
            )

        found: dict[tuple[Buffer, object], list[list[Reach]]] = {}
        places = [(stage.element(each), ()) for each in stage.outputs]
        loads = [x for x in every if x[0].op == "load" and steps(program, x[1])]
        in_panels = {x.value for x, _ in loads if panel_of(x) and layouts[x.value] is None}
        for node, loops in (*places, *loads):
            order = layouts[node.value] or range(len(node.value.shape))
            reaches = [reach(node.args[1 + n], loops) for n in order] or [Reach()]
            found.setdefault((node.value, tuple(each.slopes for each in reaches)), []).append(
                reaches
            )
        self.buffers = [buffer for buffer, _ in found]
        self.is_cold = np.array([each in in_panels for each in self.buffers])[:, None]
        """Panels are a network's weights, which its other layers have evicted from the caches."""
        rank = max(len(each[0]) for each in found.values())
        self._slopes = np.zeros((len(found), rank, count))
        """[access, dimension, axis]. A buffer's innermost dimension is the last."""
        self._widths, self._sizes = np.ones((2, len(found), rank, 1, 1))
        for number, (buffer, group) in enumerate(zip(self.buffers, found.values(), strict=True)):
            sizes = [
                program.typical(buffer.shape[n])
                for n in layouts[buffer] or range(len(buffer.shape))
            ]
            for place, alike in enumerate(zip(*group, strict=True), -len(group[0])):
                self._slopes[number, place] = [alike[0].slope(n) for n in range(count)]
                width = max(each.high for each in alike) - min(each.low for each in alike) + 1
                self._widths[number, place], self._sizes[number, place] = (
                    int(width),
                    (sizes or [1])[place],
                )
        self._items = np.array([bits(each.dtype) / 8 for each in self.buffers])[:, None, None]
        self.moves = np.asarray(self._slopes.any(axis=1))
        """[access, axis]: whether the access depends on the axis."""
        first = (self._sizes[..., 0, 0] > 1).argmax(axis=1)
        self.ends = self._slopes[range(len(found)), first] > 0, self._slopes[:, -1] > 0
        """The same, of its outermost dimension, and of its innermost."""
        self.rows = self._sizes[0, :-1].prod()
        """Of its output."""
        self.is_uneven = self._sizes[0, -1].item() * self._items[0].item() % LINE_BYTES > 0
        """Whether those start within a line."""
        self.whole_lines: Floats = (self._sizes.prod(axis=1) * self._items)[:, 0] / LINE_BYTES
        pitches = (self._sizes[:, -1] * self._items).astype(np.int64)
        is_argument = np.array([layouts[each] is None for each in self.buffers])[:, None, None]
        self._straddling = (1 - np.gcd(pitches, LINE_BYTES) / LINE_BYTES) * is_argument * (rank > 1)
        """The share of the rows whose part begins within a line."""
        self.page_share: Floats = (np.minimum(pitches / WAY_BYTES, 1) * is_argument)[:, 0]
        """The share of the rows that begin in another page than the row before."""
        self._aliasing = np.gcd(pitches, WAY_BYTES) * is_argument / LINE_BYTES
        self.set_share: Floats = self._aliasing[:, 0] * LINE_BYTES / WAY_BYTES
        """The share of the rows that begin in any one set of the first cache that they reach."""

    def __call__(self, extents: Floats) -> tuple[Floats, Floats, Floats]:
        """For boxes of these extents [axis, level, plan], each as [access, level, plan]:

        the lines that an access touches, how many of those lie in one stretch, and the room that
        they take in the first cache, where rows a power of two apart reach only some of its sets.
        """
        moved = (
            self._slopes @ (extents - 1).reshape(len(extents), math.prod(extents.shape[1:])) + 1e-9
        ).astype(np.int64)
        spans = moved.reshape(*moved.shape[:2], *extents.shape[1:]) + self._widths
        spans = np.minimum(spans, self._sizes)
        run = spans[:, -1] * self._items / LINE_BYTES
        is_whole = spans[:, -1] >= self._sizes[:, -1]
        run = np.where(is_whole, run, np.ceil(run) + self._straddling)
        lines = run * spans[:, :-1].prod(axis=1)
        room = lines * np.where(is_whole, 1, np.maximum(self._aliasing / run, 1))
        return lines, np.where(is_whole, lines, run), room


def _unwrapped(node: Expr) -> Expr:
    """A remainder moves as its dividend does, until it has covered its dimension."""
    return node.args[0] if node.op == "floormod" and node.args[1].op == "const" else node
