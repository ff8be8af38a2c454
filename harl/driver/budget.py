"""Where a run's time has gone, and what more work is likely to take."""

import contextlib
import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterator

from harl.driver.request import Request
from harl.driver.settings import DRIVER


class Budget:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._spent = defaultdict[str, float](float)
        self._rounds = 0
        self._builds_s: deque[float] = deque(maxlen=DRIVER.max_batch)
        self.trials = 0
        """The number of trials in this run."""

    def elapsed_s(self) -> float:
        return time.monotonic() - self._request.began

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[float]:
        began = time.monotonic()
        try:
            yield began
        finally:
            self._spent[name] += time.monotonic() - began

    def seconds(self) -> dict[str, float]:
        """Seconds by phase. Start-up is the rest: imports, sketches and references."""
        return {"start_up": self.elapsed_s() - sum(self._spent.values()), **self._spent}

    def note_round(self) -> None:
        self._rounds += 1

    def note_trial(self, build_s: float) -> None:
        self.trials += 1
        self._builds_s.append(build_s)

    def per_trial_s(self, phase: str) -> float:
        return self._spent[phase] / self.trials if self.trials else 0.0

    def round_s(self, size: int) -> float:
        """The time that a round of this many trials is likely to take."""
        trial_s = self.per_trial_s("build") + self.per_trial_s("timing")
        return self._spent["search"] / max(self._rounds, 1) + trial_s * size

    def build_patience_s(self, tasks: int) -> float:
        if (limit_s := self._request.limits.time_limit_s) is None or not self._builds_s:
            return math.inf
        slow_s = DRIVER.straggler_slowdown * statistics.median(self._builds_s)
        return max(slow_s, DRIVER.straggler_share * limit_s / math.sqrt(tasks), 1.0)
