"""One candidate that was sent to be built and timed."""

from __future__ import annotations

from dataclasses import dataclass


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
