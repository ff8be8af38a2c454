"""A part of a GEMM's stock sketches, timed exhaustively: `python -m benchmarks.agent.subspace`."""

from __future__ import annotations

import contextlib
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import click
import numpy as np
import tvm

from benchmarks.measuring import Measuring
from harl.build.pool import BuildPool
from harl.build.workers import ForkServer
from harl.core.hardware import Hardware
from harl.core.sketch import Choice, Head, Ints, Realised, Sketch, Tiling
from harl.measure.device_runner import Timing
from harl.measure.settings import TIMING
from harl.measure.timing import Noise
from harl.runtime.threads import claim_threads
from harl.search_policies.engine.space import Space
from harl.search_policies.meta_schedule.sketch import TraceSketch
from harl.search_policies.meta_schedule.spaces import sketches_of, stock_contexts
from harl.targets.cpu import local_target
from harl.targets.device import DeviceSpec
from harl.targets.hardware import config_of, hardware_of
from harl.tir.operator import operator_of

WORKLOAD = "gemm:144x192x320"
TIMINGS = Path(__file__).with_name("subspace.json")
LEVELS = (((0, 3), 12), ((1, 2, 3), 64), ((0, 1), 1))
"""For each axis, the tile levels that may exceed 1, and the most for the innermost."""
UNROLL = 64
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
        Timed(_narrowed(sketch.description), {tuple(r): s for i, r, s in timings if i == index})
        for index, sketch in enumerate(_sketches(tvm.target.Target(stored["target"]), hardware))
    ]
    return sketches, hardware, min(latency_s for *_, latency_s in timings), stored["noise"]


@click.command()
def main() -> None:
    """Time every program of the sub-space, and store the table. It takes about five minutes."""
    mod, target = operator_of(WORKLOAD).mod, local_target({"kind": "llvm"}, claim_threads(None))
    hardware = hardware_of(target)
    sketches, points = _sketches(target, hardware), []
    for index, sketch in enumerate(sketches):
        space = Space(_narrowed(sketch.description))
        points += [(index, row) for row in np.unique(space.canonical(space.everything()), axis=0)]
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
    stored = {"target": config_of(target), "hardware": asdict(hardware), "noise": round(error, 4)}
    TIMINGS.write_text(json.dumps({**stored, "timings": timings}, separators=(",", ":")) + "\n")


def _sketches(target: tvm.target.Target, hardware: Hardware) -> Sequence[TraceSketch]:
    (context,) = stock_contexts(operator_of(WORKLOAD).mod, target)
    return sketches_of(context, context.generate_design_space(), hardware)


def _narrowed(sketch: Sketch) -> Sketch:
    tilings, choices = [], []
    for tiling, (levels, most) in zip(sketch.tilings, LEVELS, strict=True):
        tilings.append(Tiling(tuple(tiling.slots[level] for level in levels), tiling.extent, most))
        choices += [Choice(s, (1,)) for s in tiling.slots if s not in tilings[-1].slots]
    for choice in sketch.choices:
        if choice.head is Head.UNROLL:
            choices.append(replace(choice, values=(UNROLL,)))
        else:
            choices.append(replace(choice, values=choice.values[1:2], needs=()))
    return replace(sketch, tilings=tuple(tilings), choices=tuple(choices))


if __name__ == "__main__":
    main()
