"""One candidate that was sent to be built and timed."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

STOCK_FAILURE_S = 1e9
"""TVM stores a failed trial as a run that took longer than this."""


@dataclass(frozen=True)
class Trial:
    """What became of one candidate."""

    latency_s: float | None
    """Seconds for one call, or None if the trial failed."""
    error: str | None
    """Why it failed."""
    device: str
    """Where it ran."""
    finished_at_s: float
    """Seconds since its run began."""
    workspace_bytes: int | None = None
    """The scratch memory that it asks for, on all its threads. None if it wasn't built."""
    traffic_bytes: int | None = None
    """An estimate of what it moves to and from memory."""


def trial_of(entry: Mapping[str, Any]) -> Trial:
    values: list[Any] = [entry.get(field.name) for field in fields(Trial)]
    return Trial(*values)


def recorded_latency_s(run_secs: Iterable[Any] | None) -> float | None:
    """The latency of timings that TVM has recorded; None for a trial that failed."""
    runs = [float(run) for run in run_secs or []]
    return (
        statistics.median(runs) if runs and 0 < min(runs) <= max(runs) < STOCK_FAILURE_S else None
    )
