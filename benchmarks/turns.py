"""Timing one side's turn, and comparing two sides' turns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

from harl.report.compare import turn_s
from harl.report.settings import REPORT

PAUSE_S = REPORT.pause_s
ROUNDS = 11
WARM_UP_S = 0.1


def gflops(call: Callable[[], object], flops: float) -> float:
    return flops / turn_s(call) / 1e9


def warmed_turn_s(call: Callable[[], object], warm_up_s: float = WARM_UP_S) -> float:
    """Threads that have slept may wake on one core, so a side first runs for a while."""
    time.sleep(PAUSE_S)
    until = time.monotonic() + warm_up_s
    while time.monotonic() < until:
        call()
    return turn_s(call)


def in_turn(
    calls: Mapping[str, Callable[[], object]], rounds: int, warm_up_s: float = WARM_UP_S
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {side: [] for side in calls}
    for _ in range(rounds):
        for side, call in calls.items():
            times[side].append(warmed_turn_s(call, warm_up_s))
    return times


def paired(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
