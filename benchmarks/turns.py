"""Timing one side's turn, and comparing two sides' turns."""

from __future__ import annotations

import statistics
from collections.abc import Callable

from harl.report.compare import turn_s
from harl.report.settings import REPORT

PAUSE_S = REPORT.pause_s
ROUNDS = 11


def gflops(call: Callable[[], object], flops: float) -> float:
    return flops / turn_s(call) / 1e9


def paired(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
