"""Each kernel's time inside its network, and how far that is from this CPU's limits."""

import time
from collections.abc import Mapping, Sequence

import numpy as np
import tvm

from harl.build.level import Level
from harl.core.dtypes import Array
from harl.core.forks import between_forks
from harl.core.profile import KernelTime
from harl.graph.catalogue import BACKWARDS
from harl.graph.work import Work
from harl.measure.machine import machine_for
from harl.measure.settings import MACHINE
from harl.runtime.executor import Executor
from harl.runtime.pool import pool
from harl.sizes.ranges import Sizes
from harl.sizes.symbolic import value_of
from harl.targets.text import TargetConfig


@between_forks
def profile_of(
    executor: Executor,
    level: Level,
    work: Mapping[str, Work],
    inputs: Sequence[Array],
    sizes: Sizes,
) -> list[KernelTime]:
    """The slowest first. `work` is by the kernels' symbols."""
    names = [(each.kernel or "").removesuffix(BACKWARDS) for each in level.plan.steps]
    runs, ends_at = list[Array](), time.monotonic() + MACHINE.profile_s
    while len(runs) < 2 or (time.monotonic() < ends_at and len(runs) <= MACHINE.runs):
        runs.append(np.zeros(len(names)))
        executor.run(inputs, seconds=runs[-1])
    latencies_s = dict.fromkeys(names, 0.0)
    for name, seconds in zip(names, np.median(runs[1:], axis=0).tolist(), strict=True):
        latencies_s[name] += seconds
    return beside_roofline(level.signature.target, work, {x: latencies_s[x] for x in work}, sizes)


def beside_roofline(
    target: TargetConfig, work: Mapping[str, Work], latencies_s: Mapping[str, float], sizes: Sizes
) -> list[KernelTime]:
    """The latencies are of all a kernel's calls. This CPU's limits are measured now."""
    given = str(tvm.target.Target(target)), work, latencies_s, sizes
    return pool().run(-target.get("num-cores", 1), _rows, *given)


def _rows(
    target: str, work: Mapping[str, Work], latencies_s: Mapping[str, float], sizes: Sizes
) -> list[KernelTime]:
    machine = machine_for(target)
    all_weights = sum(value_of(each.distinct_weight_bytes, sizes) for each in work.values())
    rows = []
    for name, each in work.items():
        moved, latency_s = value_of(each.data_bytes, sizes), latencies_s[name] / each.calls
        # Weights come from wherever all of the network's fit. Data is still near.
        memory_s = moved / machine.bytes_per_s(moved)
        memory_s += value_of(each.weight_bytes, sizes) / machine.bytes_per_s(all_weights)
        compute_s = 2 * value_of(each.products, sizes) * each.cost / machine.peak_flops
        rows.append(
            KernelTime(
                name=each.name,
                layers=each.layers,
                calls=each.calls,
                latency_s=latency_s,
                share=latencies_s[name] / sum(latencies_s.values()),
                roofline=max(compute_s, memory_s) / latency_s,
                bound="compute" if compute_s > memory_s else "memory",
            )
        )
    return sorted(rows, key=lambda row: -row.share)
