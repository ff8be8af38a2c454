"""Records timings for the cost model's tests: `python -m benchmarks.record WORKLOAD FILE`."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict
from pathlib import Path

import click
import numpy as np

from benchmarks.measuring import Measuring
from harl.build.pool import BuildPool
from harl.build.workers import ForkServer
from harl.cost_models.features import Featuriser
from harl.measure.device_runner import Timing
from harl.runtime.threads import claim_threads
from harl.search_policies.engine.space import Space
from harl.search_policies.meta_schedule.spaces import sketches_of, stock_contexts
from harl.targets.cpu import local_target
from harl.targets.device import DeviceSpec
from harl.targets.hardware import config_of, hardware_of
from harl.tir.operator import operator_of

DRAWS = 24
"""Each schedule is the prior's favourite among this many random ones, so that few are hopeless."""


@click.command()
@click.argument("workload")
@click.argument("output", type=Path)
@click.option("--count", default=240, show_default=True)
def main(workload: str, output: Path, count: int) -> None:
    """Time random schedules of WORKLOAD's stock sketches, and write them to OUTPUT."""
    mod, target = operator_of(workload).mod, local_target({"kind": "llvm"}, claim_threads(None))
    hardware, rng = hardware_of(target), np.random.default_rng(0)
    (context,) = stock_contexts(mod, target)
    sketches = sketches_of(context, context.generate_design_space(), hardware)
    rows, programs = [], set()
    with contextlib.closing(ForkServer()) as server:
        mods = {}
        chosen: list[list[object]] = []
        for number in range(count):
            sketch = sketches[index := number % len(sketches)]
            space = Space(sketch.description)
            drawn = space.canonical(space.sample(DRAWS, rng))
            favourite = drawn[Featuriser(sketch.description, hardware)(drawn).prior.argmin()]
            if (realised := sketch.realise(favourite)) and realised.program not in programs:
                programs.add(realised.program)
                mods[str(len(chosen))] = realised.candidate.mod
                chosen.append([index, realised.decisions.tolist()])
        for key, timed in (
            Measuring(BuildPool(server), DeviceSpec(target), mod).measure(mods).items()
        ):
            if isinstance(timed, Timing):
                rows.append([*chosen[int(key)], float(f"{timed.latency_s:.4g}")])
    recorded = {"workload": workload, "target": config_of(target), "hardware": asdict(hardware)}
    output.write_text(json.dumps({**recorded, "timings": rows}, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
