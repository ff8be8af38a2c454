"""The count of parallel loops, as a decision.

TVM's tuners fuse each stage's outer loops until their product exceeds a threshold, which their
sketches fix. A threshold of one less than the product of `n` loops fuses just those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from harl.core.sketch import Choice, Head, Ints, Kind, Sketch, Stage


class ParallelKnob:
    """Counts the loops of one stage, the anchor. The others, which are lighter, follow it."""

    def __init__(self, slot: int, stages: Sequence[Stage], anchor: int) -> None:
        self.slot, self.anchor = slot, anchor
        guests = [s.attach for s in stages if s.attach and s.attach.host == anchor]
        self._guest_slots = [guest.slot for guest in guests if guest.slot is not None]
        # Fusion ends at a loop that holds another stage.
        last = min((guest.depth for guest in guests if guest.slot is None), default=math.inf)
        loops = stages[anchor].loops
        depths = sorted({x.depth for x in loops if x.kind is Kind.PARALLEL and x.depth <= last})
        needs = (None, *map(stages[anchor].loop_extent, depths))
        self.choice = Choice(slot, (0, *(depth + 1 for depth in depths)), Head.PARALLEL, needs)

    @classmethod
    def for_sketch(cls, sketch: Sketch) -> ParallelKnob | None:
        """A knob in the next free slot, on the heaviest stage that has a loop to share."""
        anchors = [
            index
            for index, stage in enumerate(sketch.stages)
            if any(loop.kind is Kind.PARALLEL for loop in stage.loops)
        ]
        if not anchors:
            return None
        anchor = max(anchors, key=lambda index: sketch.work(sketch.stages[index]))
        return cls(sketch.width, sketch.stages, anchor)

    def threshold(self, decisions: Ints) -> int | None:
        """None leaves the program serial."""
        product = self._products(decisions, int(decisions[self.slot]))[-1][1]
        return product - 1 if product > 1 else None

    def count(self, decisions: Ints, threshold: int | None) -> int:
        """The loops that a threshold fuses."""
        if threshold is None:
            return 0
        products = self._products(decisions, math.inf)
        return next((n for n, product in products[1:] if product > threshold), products[-1][0])

    def _products(self, decisions: Ints, most: float) -> list[tuple[int, int]]:
        """Each count up to `most` that adds iterations, and the fused extent that it gives."""
        most = min([most, *(decisions[s] + 1 for s in self._guest_slots if decisions[s] >= 0)])
        products = [(0, 1)]
        for count, extent in zip(self.choice.values, self.choice.needs, strict=True):
            if extent is not None and count <= most and extent(decisions) > 1:
                products.append((count, products[-1][1] * int(extent(decisions))))
        return products
