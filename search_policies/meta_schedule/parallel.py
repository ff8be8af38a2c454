"""The count of parallel loops, as a decision.

A stock sketch annotates its root block with a fixed extent, and postprocessing fuses outer loops
until their product exceeds it. Writing one less than the product of `n` loops fuses just those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harl.core.sketch import Choice, Head, Ints, Kind, Stage

KEY = "meta_schedule.parallel"


@dataclass(frozen=True)
class ParallelKnob:
    """Counts the loops of one stage. The others, which are lighter, follow its extent."""

    slot: int
    stages: Sequence[Stage]
    anchor: int

    def choice(self) -> Choice:
        stage = self.stages[self.anchor]
        fixed = [s.attach.depth for s in self._guests() if s.attach and s.attach.slot is None]
        depths = {loop.depth for loop in stage.loops if loop.kind is Kind.PARALLEL}
        usable = sorted(depth for depth in depths if depth <= min(fixed, default=depth))
        needs = (None, *(stage.loop_extent(depth) for depth in usable))
        return Choice(self.slot, (0, *(depth + 1 for depth in usable)), Head.PARALLEL, needs)

    def annotation(self, decisions: Ints) -> int | None:
        """None leaves the program serial."""
        product = self._products(decisions, int(decisions[self.slot]))[-1][1]
        return product - 1 if product > 1 else None

    def count(self, decisions: Ints, annotation: int | None) -> int:
        """The loops that postprocessing fuses under an annotation."""
        if annotation is None:
            return 0
        products = self._products(decisions, math.inf)
        return next(
            (count for count, product in products[1:] if product > annotation), products[-1][0]
        )

    def _products(self, decisions: Ints, most: float) -> list[tuple[int, int]]:
        """Each count up to `most` that adds iterations, and the fused extent that it gives."""
        for guest in self._guests():
            # Fusion ends at a loop that holds another stage.
            if guest.attach and guest.attach.slot is not None and decisions[guest.attach.slot] >= 0:
                most = min(most, decisions[guest.attach.slot] + 1)
        choice = self.choice()
        products = [(0, 1)]
        for count, extent in zip(choice.values, choice.needs, strict=True):
            if extent is not None and count <= most and extent(decisions) > 1:
                products.append((count, products[-1][1] * int(extent(decisions))))
        return products

    def _guests(self) -> list[Stage]:
        return [s for s in self.stages if s.attach and s.attach.host == self.anchor]
