"""Sketches with no TVM behind them."""

from harl.core.sketch import (
    Access,
    Choice,
    Head,
    Kind,
    Loop,
    Realised,
    Sketch,
    Stage,
    Term,
    Tiling,
)


def gemm(m=96, n=128, k=64, limits=()):
    """Tiled as spatial, reduction, spatial, reduction, spatial. Slots: i 0-2, j 3-5, k 6-7."""
    tilings = (Tiling((0, 1, 2), m, 64), Tiling((3, 4, 5), n, 64), Tiling((6, 7), k, 64))
    loops = []
    for depth, slot in enumerate((0, 3, 6, 1, 4, 7, 2, 5)):
        axis = min(slot // 3, 2)
        kind = Kind.PARALLEL if depth < 2 else Kind.VECTOR if slot == 5 else Kind.SERIAL
        step = Term(slots=tuple(inner for inner in tilings[axis].slots if inner > slot))
        loops.append(Loop(depth, axis, Term(slots=(slot,)), step, axis == 2, kind))
    accesses = (
        Access("C", (m, n), 4, ((1, 0), (0, 1), (0, 0)), write=True),
        Access("A", (m, k), 4, ((1, 0), (0, 0), (0, 1))),
        Access("B", (k, n), 4, ((0, 0), (0, 1), (1, 0))),
    )
    choices = (
        Choice(8, (0, 1, 2), Head.PARALLEL, (None, Term(slots=(0,)), Term(slots=(3,)))),
        Choice(9, (0, 16, 64, 512), Head.UNROLL),
        Choice(10, (1, 2, 4), Head.OTHER),
    )
    stage = Stage("C", tuple(loops), accesses, 2, parallel_slot=8, unroll_slot=9, max_vector=64)
    return Sketch("gemm", tilings, choices, (stage,), limits)


class Host:
    """Its candidates are their own decisions."""

    def __init__(self, description, refuses=lambda decisions: False):
        self.description, self._refuses = description, refuses

    def realise(self, decisions):
        program = (self.description.name, *decisions.tolist())
        return None if self._refuses(decisions) else Realised(program, decisions, program)
