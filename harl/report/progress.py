"""A run's progress, on standard error: one live line on a terminal, plain lines in a pipe."""

from __future__ import annotations

import math
import sys
import warnings
from dataclasses import dataclass

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from harl.core import units
from harl.core.limits import Limits

QUIET_S = 10.0
"""In a pipe, a line is printed for each gain of 1%, and at least this often."""


@dataclass(frozen=True)
class Status:
    trials: int
    best_s: float
    elapsed_s: float


class Progress:
    """It draws only when told to: a refresh thread would run while kernels are timed."""

    def __init__(self, limits: Limits, flops: float, *, verbose: bool) -> None:
        self._limits, self._flops, self._verbose = limits, flops, verbose
        self._printed = Status(0, math.inf, -math.inf)
        self._live: Live | None = None
        self._said: set[str] = set()

    def begin(self, headline: str) -> None:
        if not self._verbose:
            return
        print(headline, file=sys.stderr, flush=True)
        console = Console(stderr=True)
        if console.is_interactive and sys.stderr.isatty():
            self._live = Live(
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()

    def update(self, status: Status) -> None:
        if self._live is not None:
            row = Table.grid(padding=(0, 1))
            bar = ProgressBar(total=1, completed=self._share_done(status), width=20)
            bounded = self._limits != Limits()
            row.add_row(*[bar] * bounded, Text(self._line(status), no_wrap=True))
            self._live.update(row, refresh=True)
        elif self._verbose and (
            status.best_s < 0.99 * self._printed.best_s
            or status.elapsed_s > self._printed.elapsed_s + QUIET_S
        ):
            self._printed = status
            print(f"[{status.elapsed_s:6.1f} s] {self._line(status)}", file=sys.stderr, flush=True)

    def say(self, notice: str) -> None:
        """Something that the user should learn even of a quiet run."""
        if notice in self._said and not notice.startswith("Waiting"):
            return
        self._said.add(notice)
        if self._live is not None:
            self._live.console.print(Text(notice))
        elif self._verbose:
            print(notice, file=sys.stderr, flush=True)
        else:
            warnings.warn(notice, stacklevel=2)

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()

    def _share_done(self, status: Status) -> float:
        by_time = status.elapsed_s / (self._limits.time_limit_s or math.inf)
        return max(by_time, status.trials / (self._limits.max_trials or math.inf))

    def _line(self, status: Status) -> str:
        limits, found = self._limits, status.best_s < math.inf
        parts = [f"best {units.speed(status.best_s, self._flops)}" if found else "no kernel yet"]
        if limits.max_trials is None:
            parts.append(units.count(status.trials, "trial"))
        else:
            parts.append(f"{status.trials} of {units.count(limits.max_trials, 'trial')}")
        if limits.time_limit_s is not None:
            parts.append(f"{max(limits.time_limit_s - status.elapsed_s, 0):.0f} s left")
        return ", ".join(parts)
