"""Each kernel's time inside its network, and how far that is from this CPU's limits."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import tvm

from harl.core.dtypes import Array, carried
from harl.core.forks import between_forks
from harl.core.profile import KernelTime
from harl.graph.catalogue import BACKWARDS
from harl.graph.work import Work
from harl.measure.machine import machine_for
from harl.measure.settings import MACHINE
from harl.runtime.relax_network import RelaxNetwork
from harl.sizes.ranges import Sizes
from harl.sizes.symbolic import value_of


@between_forks
def profile_of(
    network: RelaxNetwork, work: Mapping[str, Work], inputs: Sequence[Array], sizes: Sizes
) -> list[KernelTime]:
    """The slowest first. `work` is by the kernels' symbols."""
    return network._in_pool(_profile, network, work, inputs, sizes)


def _profile(
    network: RelaxNetwork, work: Mapping[str, Work], inputs: Sequence[Array], sizes: Sizes
) -> list[KernelTime]:
    runs = _timed(network, list(map(carried, inputs)))
    latencies_s = {name: statistics.median(run[name] for run in runs) for name in work}
    machine = machine_for(str(tvm.target.Target(network._signature.target)))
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


def _timed(network: RelaxNetwork, inputs: Sequence[Array]) -> list[dict[str, float]]:
    """For each of a few calls, the seconds in each function that the virtual machine calls."""
    machine, began, runs = network._machine(), [0.0], list[dict[str, float]]()

    def note(_: Callable[..., object], name: str, before: bool, *_arguments: object) -> None:
        if before:
            began[0] = time.perf_counter()
        else:
            runs[-1][name.removesuffix(BACKWARDS)] += time.perf_counter() - began[0]

    machine.set_instrument(note)
    tensors, ends_at = list(map(tvm.runtime.tensor, inputs)), time.monotonic() + MACHINE.profile_s
    while len(runs) < 2 or (time.monotonic() < ends_at and len(runs) <= MACHINE.runs):
        runs.append(defaultdict(float))
        machine["main"](*tensors)
    return runs[1:]
