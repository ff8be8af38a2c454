"""Timing one side's turn, and comparing two sides' turns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

ROUNDS = 11
SAMPLE_S = 0.05
LONG_S = 0.3
PAUSE_S = 0.2
"""For the threads of the pool that ran last to stop spinning."""


def gflops(call: Callable[[], object], flops: float) -> float:
    """The median of several calls, the first of which wakes threads. A long call needs no more."""
    samples: list[float] = []
    while (len(samples) < 4 or sum(samples) < SAMPLE_S) and sum(samples) < LONG_S:
        began = time.perf_counter()
        call()
        samples.append(time.perf_counter() - began)
    return flops / statistics.median(samples[1:] or samples) / 1e9


def paired(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
