"""Time schedules of random programs on this device: `python -m training.cost_model.collect`."""

import contextlib
import itertools
import math
import time
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import tvm
from tvm import s_tir

from benchmarks.measuring import Measuring
from benchmarks.peers import machine_name
from harl.build.pool import BuildPool
from harl.build.workers import ForkServer
from harl.core.hardware import cpu
from harl.core.sketch import Ints
from harl.measure.device_runner import Timing
from harl.measure.devices import device_for
from harl.measure.measurer import MeasureCandidate
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.search import Point, Proposal
from harl.search_policies.engine.space import Space
from harl.search_policies.meta_schedule.search import TraceSearch
from harl.search_policies.meta_schedule.sketch import TraceSketch
from harl.search_policies.meta_schedule.spaces import (
    AnySketch,
    added_spaces,
    sketches_of,
    stock_contexts,
)
from harl.search_policies.sketches.generated import generated_sketches
from harl.targets.cpu import expanded
from harl.targets.device import DeviceSpec
from harl.tir.operator import operator_of
from harl.tir.traces import to_json
from training.cost_model import timings
from training.cost_model.programs import FAMILIES, GPU_FAMILIES, Program, program

STOCK, PROPOSED, VARIED = 3, 6, 7
"""For each program: the model's choices among stock traces; then, twice, its choices among the
generated kernels, and schedules that differ from those in a few knobs."""
BUILDERS = 6
"""A GPU's batches are as many times larger as its host has this many build workers."""
BUILD_S = 2.5


@click.command()
@click.option("--minutes", default=30.0, show_default=True)
@click.option("--target", help="Such as 'llvm -mcpu=haswell', for other instructions.")
@click.option("--family", multiple=True, type=click.Choice(sorted({*FAMILIES})), help="Only these.")
def main(minutes: float, target: str | None, family: tuple[str, ...]) -> None:
    """Leave the machine to it. It adds to this device's file, and may be stopped at any time."""
    collect(minutes, target, timings.FOLDER, families=family)


def collect(
    minutes: float,
    target: str | None,
    folder: Path,
    names: Sequence[str] = (),
    families: Sequence[str] = (),
) -> int:
    """Gives the count of new timings. With `names`, it times those programs and no random ones."""
    ends_at, count = time.monotonic() + 60 * minutes, 0
    with contextlib.closing(ForkServer("harl.measure.local_worker")) as server:
        device, pool = device_for(expanded(target), None, server, print), BuildPool(server)
        gpu = device.gpu_info
        name = f"gpu-{gpu.name}" if gpu else machine_name(device.config).partition("-tvm-")[0]
        path = folder / f"{name.lower().replace(' ', '-')}.jsonl.xz"
        families = families or (GPU_FAMILIES if gpu else FAMILIES)
        done = sum(1 for _ in timings.read(path)) if path.exists() else 0
        for number in range(len(names)) if names else itertools.count(done):
            if names:
                found = Program(names[number], operator_of(names[number]).mod)
            else:
                found = program(number, zlib.crc32(path.name.encode()), device.hardware, families)
            timings.append(path, timed := _timed(found, device, pool, number))
            click.echo(f"{number}: {len(timed.trials)} timings of {timed.name}", err=True)
            count += len(timed.trials)
            if time.monotonic() >= ends_at:
                break
    return count


def _timed(found: Program, device: DeviceSpec, pool: BuildPool, seed: int) -> timings.Timed:
    if found.weights is not None:
        device = device.for_network(2**40)
    hardware = replace(device.hardware, cache_bytes=cpu((), 1, local=True).cache_bytes)
    timed = timings.Timed(found.name, tvm.ir.save_json(found.mod), device.config, hardware, [])
    patience_s = BUILD_S if device.gpu is None else math.inf
    scale = 1 if device.gpu is None else math.ceil(pool.size / BUILDERS)
    with contextlib.closing(Measuring(pool, device, found.mod, found.weights or ())) as measurer:

        def measure(proposals: Sequence[Proposal[s_tir.Schedule]]) -> None:
            batch = {f"{len(timed.trials)}.{i}": each for i, each in enumerate(proposals)}
            measurer.submit(
                [
                    MeasureCandidate(k, p.candidate.mod, patience_s=patience_s)
                    for k, p in batch.items()
                ]
            )
            for key, outcome in measurer.outcomes().items():
                if isinstance(outcome, Timing):
                    search.observe([(batch[key], outcome.latency_s)])
                    timed.trials.append((to_json(batch[key].candidate.trace), outcome.latency_s))
                elif not outcome.transient:
                    click.echo(f"{batch[key].program} failed: {outcome.reason[:200]}", err=True)

        sketches = list[AnySketch](generated_sketches(found.mod, hardware, 0))
        if seed % 5 == 0 or not sketches:
            spaces = added_spaces(found.mod, device.target, hardware)
            context = stock_contexts(found.mod, device.target)[0]
            sketches += sketches_of(context, spaces, hardware, len(sketches))
        search = TraceSearch(sketches, hardware, learners := Learners(seed))
        stock = np.array([isinstance(each, TraceSketch) for each in sketches])
        batch = search.propose(STOCK, among=stock)
        for number, sketch in enumerate(sketches):
            starts = (Point(number, np.array(each)) for each in sketch.description.starts)
            batch += filter(None, map(search.propose_this, starts))
        for _ in range(1 if stock.all() else 2):
            chosen = search.propose(scale * PROPOSED, among=~stock | stock.all())
            for each in (chosen * VARIED)[: scale * VARIED]:
                row = _varied(
                    Space(sketches[each.sketch].description), each.decisions, learners.rng
                )
                batch += filter(None, [search.propose_this(Point(each.sketch, row))])
            measure([*chosen, *batch])
            batch = []
    return timed


def _varied(space: Space, row: Ints, rng: np.random.Generator) -> Ints:
    """Most schedules that are drawn whole are too slow to teach anything."""
    other, varied = space.sample(8, rng)[0], row.copy()
    knobs = [t.slots for t in space.sketch.tilings] + [(c.slot,) for c in space.sketch.choices]
    differing = [slots for slots in map(list, knobs) if (other[slots] != row[slots]).any()]
    for index in rng.permutation(len(differing))[: rng.integers(1, 5)]:
        varied[differing[index]] = other[differing[index]]
    return varied if space.valid(varied[None])[0] else row


if __name__ == "__main__":
    main()
