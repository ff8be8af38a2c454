"""Some of a GEMM's generated kernels, all timed: `python -m benchmarks.agent.subspace`."""

from __future__ import annotations

import contextlib
import json
import math
import statistics
from dataclasses import asdict, replace
from pathlib import Path

import click
import numpy as np

from benchmarks.measuring import Measuring
from harl.build.pool import BuildPool
from harl.build.workers import ForkServer
from harl.core.blocking import Knob
from harl.core.hardware import Hardware
from harl.core.sketch import Ints, Realised, Sketch
from harl.measure.device_runner import Timing
from harl.measure.settings import TIMING
from harl.measure.timing import Noise
from harl.runtime.threads import claim_threads
from harl.search_policies.engine.space import Space
from harl.search_policies.sketches.generated import generated_sketches
from harl.targets.cpu import local_target
from harl.targets.device import DeviceSpec
from harl.targets.hardware import hardware_of
from harl.tir.operator import operator_of

WORKLOAD = "gemm:200x520x360"
TIMINGS = Path(__file__).with_name("subspace.json")
_BOTH = {Knob.ROWS: (1, 2, 4), Knob.ROW_TILES_FIRST: (0, 1), Knob.COLUMN_BLOCKS: (1, 2, 4)}
KNOBS = (
    _BOTH | {Knob.VECTORS: (2, 3, 4), Knob.PACK_COLUMNS: (1, 2), Knob.ROW_BLOCKS: (1, 2)},
    _BOTH
    | {Knob.VECTORS: (1, 2, 3, 4, 5), Knob.PACK_COLUMNS: (0, 1, 2), Knob.ROW_BLOCKS: (1, 2, 8)}
    | {Knob.DEPTH_BLOCKS: (1, 3, 8), Knob.PREFETCH_STEPS: (0, 8)},
)
"""For each of its two sketches. Any other knob keeps its first value."""
BATCH = 64


class Timed:
    """A sketch whose candidates are their latencies."""

    def __init__(self, description: Sketch, latencies_s: dict[tuple[int, ...], float]) -> None:
        self.description, self._latencies_s = description, latencies_s

    def realise(self, decisions: Ints) -> Realised[float] | None:
        row = tuple(decisions.tolist())
        if row not in self._latencies_s:
            return None
        return Realised(self._latencies_s[row], decisions, (self.description.name, row))


def timed_sketches() -> tuple[list[Timed], Hardware, float, float]:
    """The sketches, their CPU, their best latency, and the deviation of a timing's logarithm."""
    stored = json.loads(TIMINGS.read_text())
    hardware, timings = Hardware(**stored["hardware"]), stored["timings"]
    sketches = [
        Timed(
            _narrowed(each.description, index), {tuple(r): s for i, r, s in timings if i == index}
        )
        for index, each in enumerate(generated_sketches(operator_of(WORKLOAD).mod, hardware, 0))
    ]
    return sketches, hardware, min(latency_s for *_, latency_s in timings), stored["noise"]


@click.command()
def main() -> None:
    """Time every program of the sub-space, and store the table. It takes about ten minutes."""
    mod, target = operator_of(WORKLOAD).mod, local_target({"kind": "llvm"}, claim_threads(None))
    hardware = hardware_of(target)
    sketches, points = generated_sketches(mod, hardware, 0), []
    for index, sketch in enumerate(sketches):
        points += [(index, row) for row in Space(_narrowed(sketch.description, index)).everything()]
    points = [points[i] for i in np.random.default_rng(0).permutation(len(points))]
    timings, noise = [], Noise()
    with contextlib.closing(ForkServer()) as server:
        measuring = Measuring(BuildPool(server), DeviceSpec(target), mod)
        for first in range(0, len(points), BATCH):
            batch = enumerate(points[first : first + BATCH], first)
            made = {str(number): sketches[index].realise(row) for number, (index, row) in batch}
            mods = {number: each.candidate.mod for number, each in made.items() if each}
            for number, timed in measuring.measure(mods).items():
                if isinstance(timed, Timing):
                    index, row = points[int(number)]
                    noise.note(timed.samples_s, timed.incumbent_samples_s)
                    timings.append([index, row.tolist(), float(f"{timed.latency_s:.4g}")])
            click.echo(f"{len(timings)} of {len(points)}", err=True)
    margins = map(noise.margin, (2, TIMING.pair_rounds))
    error = statistics.mean(map(math.log, margins)) / TIMING.clear_win
    stored = {"hardware": asdict(hardware), "noise": round(error, 4)}
    TIMINGS.write_text(json.dumps({**stored, "timings": timings}, separators=(",", ":")) + "\n")


def _narrowed(sketch: Sketch, index: int) -> Sketch:
    values = KNOBS[index]
    choices = (replace(c, values=values.get(Knob(c.slot), c.values[:1])) for c in sketch.choices)
    return replace(sketch, choices=tuple(choices))


if __name__ == "__main__":
    main()
