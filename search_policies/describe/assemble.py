"""The last step of a description: what follows from the stages and the hardware."""

from collections.abc import Mapping
from dataclasses import replace

from harl.core.hardware import Hardware
from harl.core.sketch import Head, Sketch
from harl.search_policies.describe.gpu_limits import gpu_limits
from harl.search_policies.describe.parallel import ParallelKnob


def assemble(
    sketch: Sketch,
    parallel: ParallelKnob | None,
    max_vector: int,
    fetch_slots: Mapping[str, int],
    hardware: Hardware,
) -> Sketch:
    """Add the parallel knob and the device's limits, and tell each stage its annotations."""
    stages = tuple(
        replace(
            stage,
            parallel_slot=parallel.slot if parallel else None,
            unroll_slot=next((c.slot for c in sketch.choices if c.head is Head.UNROLL), None),
            max_vector=max_vector,
            fetch_slot=fetch_slots.get(stage.name),
        )
        for stage in sketch.stages
    )
    choices = (*sketch.choices, parallel.choice) if parallel else sketch.choices
    sketch = replace(sketch, choices=choices, stages=stages)
    return replace(sketch, limits=gpu_limits(sketch, hardware.gpu)) if hardware.gpu else sketch
