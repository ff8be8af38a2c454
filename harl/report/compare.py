"""`harl tune --compare`: a named workload's winner, timed in turn with the libraries."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harl.core.errors import HarlError
from harl.driver.request import Request
from harl.report.settings import REPORT
from harl.sizes.ranges import Sizes, along
from harl.targets.text import target_config
from harl.workloads import names, user_file

if TYPE_CHECKING:
    import tvm

    from harl.results.operator import Result

OURS = "HARL"


@dataclass(frozen=True)
class Comparison:
    sizes: Sizes
    latency_s: float
    library: str | None
    """The fastest. None if no library knows the operator."""
    library_s: float
    speed_over_it: float


def require_comparable(request: Request) -> None:
    if user_file.split_reference(str(request.workload)):
        raise HarlError("--compare needs a named workload: no library knows your own operator.")
    if "int" in names.parse(str(request.workload)).options["dtype"]:
        raise HarlError("--compare needs a floating-point dtype.")
    if request.rpc is not None or "cuda" in str(target_config(request.target)):
        raise HarlError("--compare times the libraries on this machine's CPU, so tune for that.")


def compare(workload: str, result: Result) -> list[Comparison]:
    """One, or over a range one for each of some sizes from end to end."""
    named, kernel = names.parse(workload, result._request.ranges), result.build()["main"]
    rounds = REPORT.sweep_rounds if named.ranges else REPORT.rounds
    return [
        compared(named, result._operator.mod, kernel, sizes, result.threads, rounds)
        for sizes in along(named.ranges, REPORT.sweep_sizes)
    ]


def compared(
    named: names.Named | None,
    mod: tvm.IRModule,
    kernel: Callable[..., object],
    sizes: Sizes,
    threads: int,
    rounds: int,
) -> Comparison:
    import torch
    import tvm

    from harl.graph.importers.model import made_up
    from harl.measure.arguments import arguments_of
    from harl.measure.check import Role
    from harl.runtime import arrays
    from harl.workloads.libraries import library_calls

    arguments = arguments_of(mod, sizes=sizes)
    data = [made_up(each.shape, each.dtype) for each in arguments]
    for array, argument in zip(data, arguments, strict=True):
        array *= argument.role is not Role.INDEX
    tensors = [tvm.runtime.tensor(each) for each in data]
    torch.set_num_threads(threads)
    operands = [arrays.to_torch(each) for each in data[:-1]]
    calls = library_calls(named.at(sizes), operands) if named else {}
    samples = in_turn(calls | {OURS: lambda: kernel(*tensors)}, rounds)
    ours = samples.pop(OURS)
    best = min(samples, key=lambda name: statistics.median(samples[name]), default=None)
    theirs = ours if best is None else samples[best]
    ratio = statistics.median(a / b for a, b in zip(theirs, ours, strict=True))
    return Comparison(sizes, statistics.median(ours), best, statistics.median(theirs), ratio)


def in_turn(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(REPORT.pause_s)
            samples[name].append(turn_s(call))
    return samples


def turn_s(call: Callable[[], object]) -> float:
    """The median of several calls, the first of which wakes threads. A long call needs no more."""
    samples, spent_s = list[float](), 0.0
    while (len(samples) < 4 or spent_s < REPORT.turn_s) and spent_s < REPORT.long_turn_s:
        began = time.perf_counter()
        call()
        samples.append(time.perf_counter() - began)
        spent_s += samples[-1]
    return statistics.median(samples[1:] or samples)
