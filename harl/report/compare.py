"""`harl tune --compare`: a named workload's winner, timed in turn with the libraries."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from harl.core.errors import HarlError
from harl.driver.request import Request
from harl.report.settings import REPORT
from harl.targets.text import target_config
from harl.workloads import names, user_file

if TYPE_CHECKING:
    from harl.results.operator import Result


def require_comparable(request: Request) -> None:
    if user_file.split_reference(str(request.workload)):
        raise HarlError("--compare needs a named workload: no library knows your own operator.")
    if "int" in names.parse(str(request.workload)).options["dtype"]:
        raise HarlError("--compare needs a floating-point dtype.")
    if request.rpc is not None or "cuda" in str(target_config(request.target)):
        raise HarlError("--compare times the libraries on this machine's CPU, so tune for that.")


def compare(workload: str, result: Result) -> tuple[str, float, float]:
    """The fastest library, its seconds, and the winner's speed over it."""
    import torch
    import tvm

    from harl.graph.importers.model import made_up
    from harl.runtime import arrays
    from harl.workloads.libraries import library_calls

    params = result.schedule.mod["main"].params
    data = [made_up([int(size) for size in each.shape], str(each.dtype)) for each in params]
    kernel, tensors = result.build()["main"], [tvm.runtime.tensor(each) for each in data]
    torch.set_num_threads(result.threads)
    calls = library_calls(names.parse(workload), [arrays.to_torch(each) for each in data[:-1]])
    calls["HARL"] = lambda: kernel(*tensors)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(REPORT.rounds):
        for name, call in calls.items():
            time.sleep(REPORT.pause_s)
            samples[name].append(turn_s(call))
    ours = samples.pop("HARL")
    best = min(samples, key=lambda name: statistics.median(samples[name]))
    ratio = statistics.median(a / b for a, b in zip(samples[best], ours, strict=True))
    return best, statistics.median(samples[best]), ratio


def turn_s(call: Callable[[], object]) -> float:
    """The median of several calls, the first of which wakes threads. A long call needs no more."""
    samples, spent_s = list[float](), 0.0
    while (len(samples) < 4 or spent_s < REPORT.turn_s) and spent_s < REPORT.long_turn_s:
        began = time.perf_counter()
        call()
        samples.append(time.perf_counter() - began)
        spent_s += samples[-1]
    return statistics.median(samples[1:] or samples)
