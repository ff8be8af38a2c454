"""Where a run's time has gone, and what more work is likely to take."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator

from harl.driver.request import Request

FIRST_BATCH = 6
BATCH = 12
MAX_BATCH = 64
STRAGGLER_SLOWDOWN = 5
STRAGGLER_SHARE = 1 / 50
"""A build is given up after a second, this many times the usual, and this share of the run."""
PHASES = ("search", "build", "timing", "play_off")


class Budget:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._spent = dict.fromkeys(PHASES, 0.0)
        self._builds_s: deque[float] = deque(maxlen=MAX_BATCH)
        self.trials = 0
        """Those of this run."""

    def elapsed_s(self) -> float:
        return time.monotonic() - self._request.began

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[float]:
        began = time.monotonic()
        try:
            yield began
        finally:
            self._spent[name] = self._spent.get(name, 0.0) + time.monotonic() - began

    def seconds(self) -> dict[str, float]:
        """Start-up is the imports, the references and earlier runs' kernels."""
        return {"start_up": self.elapsed_s() - sum(self._spent.values()), **self._spent}

    def note_trial(self, build_s: float) -> None:
        self.trials += 1
        self._builds_s.append(build_s)

    def per_trial_s(self, phase: str) -> float:
        return self._spent[phase] / self.trials if self.trials else 0.0

    def round_s(self, size: int) -> float:
        """What a round of this many trials is likely to take."""
        trial_s = self.per_trial_s("build") + self.per_trial_s("timing")
        return self.per_trial_s("search") * BATCH + trial_s * size

    def usual_build_s(self) -> float | None:
        return statistics.median(self._builds_s) if self._builds_s else None

    def build_patience_s(self, tasks: int) -> float:
        """LLVM takes twenty times as long on some loops as on others, for no better code."""
        limit_s, usual_s = self._request.limits.time_limit_s, self.usual_build_s()
        if limit_s is None or usual_s is None:
            return math.inf
        return max(STRAGGLER_SLOWDOWN * usual_s, STRAGGLER_SHARE * limit_s / math.sqrt(tasks), 1.0)
