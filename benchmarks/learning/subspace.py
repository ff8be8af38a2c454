"""Some of a GEMM's generated kernels, all timed: `python -m benchmarks.learning.subspace`."""

from __future__ import annotations

import contextlib
import json
import math
import statistics
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import msgspec
import numpy as np

from benchmarks.measuring import Measuring
from harl.build.pool import BuildPool
from harl.build.workers import ForkServer
from harl.core.hardware import Hardware
from harl.core.sketch import Ints, Realised, Sketch
from harl.kernels.plan import Knobs
from harl.kernels.rewrites import rewritten
from harl.kernels.structure import Structure, Style
from harl.measure.device_runner import Timing
from harl.measure.settings import TIMING
from harl.measure.timing import Noise
from harl.runtime.threads import claim_threads
from harl.search_policies.engine.space import Space
from harl.search_policies.sketches.cpu.plans.descent import descended
from harl.search_policies.sketches.cpu.plans.schedules import kernel_of
from harl.search_policies.sketches.cpu.plans.sketch import PlanSketch
from harl.search_policies.sketches.cpu.plans.structures import Found
from harl.targets.cpu import local_target
from harl.targets.device import DeviceSpec
from harl.targets.hardware import hardware_of
from harl.tir.operator import operator_of
from harl.tir.reader.functions import program_of

WORKLOAD = "gemm:200x520x360"
TIMINGS = Path(__file__).with_name("subspace.json")
KNOBS = {
    "tile": (24, 100, 200),
    "tile1": (64, 192, 520),
    "rows": (2, 4, 6, 8, 12),
    "vectors": (1, 2, 3, 4),
    "vector_outside": (0, 1),
    "threads": (1,),
    "step": (96,),
}
"""Any other knob keeps its first value."""
STYLES = (
    Style(1, row=0),
    Style(1, row=0, packs=(("B", False),)),
    Style(1, row=0, packs=(("B", True),)),
    Style(1, row=0, packs=(("B", False),), slide=2),
)
"""One for each sketch."""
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
    hardware, timings = msgspec.convert(stored["hardware"], Hardware), stored["timings"]
    sketches = [
        Timed(_narrowed(each.description), {tuple(r): s for i, r, s in timings if i == index})
        for index, each in enumerate(_sketches(hardware))
    ]
    return sketches, hardware, min(latency_s for *_, latency_s in timings), stored["noise"]


@click.command()
def main() -> None:
    """Time every program of the sub-space, and store the table. It takes about five minutes."""
    mod, target = operator_of(WORKLOAD).mod, local_target({"kind": "llvm"}, claim_threads(None))
    hardware = hardware_of(target)
    sketches, points = _sketches(hardware), []
    for index, sketch in enumerate(sketches):
        points += [(index, row) for row in Space(_narrowed(sketch.description)).everything()]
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


def _sketches(hardware: Hardware) -> list[PlanSketch[Any]]:
    mod, sketches = operator_of(WORKLOAD).mod, list[PlanSketch[Any]]()
    program = rewritten(program_of(mod["main"]), (), hardware.cores, hardware.vector_bytes)
    for style in STYLES:
        structure = Structure(program, [style], hardware.vector_bytes)
        start = descended(Knobs(structure, structure.groups, hardware.cores), hardware, {})
        sketches.append(
            PlanSketch(
                len(sketches), Found((), structure, *start), hardware, partial(kernel_of, mod)
            )
        )
    return sketches


def _narrowed(sketch: Sketch) -> Sketch:
    """A shared pack's own knobs stay at their start."""
    knobs = sketch.problem
    assert isinstance(knobs, Knobs)
    choices, product = [], knobs.structure.program.stages[-1].name
    for choice, slot, start in zip(sketch.choices, knobs.values, sketch.starts[0], strict=True):
        values = KNOBS.get(str(slot).partition(":")[2], choice.values[:1])
        choices.append(replace(choice, values=values if slot.stage == product else (start,)))
    return replace(sketch, choices=tuple(choices), starts=())


if __name__ == "__main__":
    main()
