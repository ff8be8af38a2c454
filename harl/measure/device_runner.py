"""Measuring the kernels of one operator on one device, against the best so far."""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harl.build.workers import Worker, WorkerError, Workers
from harl.measure import timing
from harl.measure.timing_worker import Setup

TIMEOUT_S = 2.0
TIMEOUT_SLOWDOWN = 30
"""A run times out after `TIMEOUT_S` and this many times the best kernel's latency."""
SLOWEST_BYTES_PER_S = 2e6
"""Before any kernel has run, the size of its data is all that says how long one may take."""
HOPELESS_SLOWDOWN = 3
COLD_START_S = 0.002
"""A first run also wakes threads and faults pages in."""
DROPS_PER_PACE = 4
"""After this many hopeless kernels in a row, it may be the device that has slowed down."""


@dataclass(frozen=True)
class Measured:
    latency_s: float | None
    """On the scale of the first kernel measured: the best's latency times the ratio to it."""
    samples_s: tuple[float, ...] = ()
    rival_samples_s: tuple[float, ...] = ()
    """The best kernel's, taken in turn with `samples_s`."""
    error: str | None = None
    wrong: bool = False
    noisy: bool = False
    """Whether its device is too noisy to rank kernels."""


class OutOfTimeError(Exception):
    """The deadline came before a kernel's result. That says nothing about the kernel."""


class Lead:
    """The last kernel to win clearly. Every device times it too, which puts them on one scale."""

    def __init__(self) -> None:
        self.holder: tuple[Path | None, float] = None, math.inf
        self.past: set[Path] = set()
        """A device may still be timing one of these."""
        self.disqualified: set[Path] = set()
        """Those that failed in a play-off."""
        self._lock = threading.Lock()

    def offer(self, kernel: Path, latency_s: float) -> None:
        with self._lock:
            if latency_s < self.holder[1]:
                self.holder = kernel, latency_s
                self.past.add(kernel)


class Bench:
    """Once there are answers, no kernel with another output gets a latency."""

    name = "local"

    def __init__(
        self, workers: Workers, setup: Setup, lead: Lead, first_timeout_s: float | None = None
    ) -> None:
        self.lead = lead
        self.pace: float | None = None
        """This device's seconds for one of the lead's scale."""
        self._rig = Worker(workers, "harl.measure.timing_worker:Rig", setup)
        self._handling_s = sum(each.bytes for each in setup.arguments) / SLOWEST_BYTES_PER_S
        self._first_timeout_s = first_timeout_s or 5 * TIMEOUT_S + self._handling_s
        self._drops, self._noise = 0, timing.Noise()

    def learn_answers(self, reference: Path, timeout_s: float) -> float:
        """Run the reference, and give its seconds."""
        timeout_s += self._handling_s
        return float(self._call("learn_answers", reference, timeout_s=timeout_s))

    def measure(
        self, kernel: Path, deadline: float = math.inf, known_s: float | None = None
    ) -> Measured:
        """Check a kernel, and time it for as long as it might be the best.

        If it is the first, an earlier run's latency for it, `known_s`, sets the scale.
        """
        rival, rival_s = self.lead.holder
        try:
            if rival and (self.pace is None or self._drops >= DROPS_PER_PACE):
                self._ready(deadline)
                timeout_s = 3 * self._timeout_s()
                here_s = self._call("pace", rival, timeout_s=timeout_s, deadline=deadline)
                self.pace, self._drops = here_s / rival_s, 0
            first_s, fault = self._check(kernel, [rival] if rival else [], deadline)
            if fault:
                return Measured(None, (first_s,), error=fault, wrong=True)
            if self.pace and first_s > HOPELESS_SLOWDOWN * rival_s * self.pace + COLD_START_S:
                self._drops += 1
                return Measured(first_s / self.pace, (first_s,))
            ours, theirs = self._duel(kernel, rival, first_s, deadline)
        except WorkerError as error:
            return Measured(None, error=f"run: {error}")
        here_s = statistics.median(ours)
        latency_s = rival_s * timing.ratio(ours, theirs) if rival else known_s or here_s
        self.pace, self._drops = here_s / latency_s, 0
        self._noise.note(ours, theirs)
        # Were every lucky tie to take the lead, the scale would shrink without end.
        if latency_s * self._noise.margin(len(ours)) < rival_s:
            self.lead.offer(kernel, latency_s)
        return Measured(latency_s, tuple(ours), tuple(theirs), noisy=self._noise.deafening)

    def play_off(self, kernels: Sequence[Path], seconds: float) -> dict[Path, list[float]]:
        """The samples of those that pass the check once more, fastest first."""
        field: list[Path] = []
        round_s = 0.0
        for kernel in (each for each in kernels if each not in self.lead.disqualified):
            try:
                first_s, fault = self._check(kernel, field, math.inf)
            except WorkerError as error:
                fault = str(error)
            if fault:
                self.lead.disqualified.add(kernel)
            else:
                field.append(kernel)
                round_s += first_s
        while field:
            timeout_s = TIMEOUT_S + seconds + TIMEOUT_SLOWDOWN * round_s
            try:
                samples = self._call("play_off", tuple(field), seconds, timeout_s=timeout_s)
            except WorkerError:
                # One of them fails only now and then. Those that last on their own start again.
                steady = [k for k in field if len(field) > 1 and self.play_off([k], seconds / 4)]
                steady = steady if len(steady) < len(field) else steady[:-1]
                self.lead.disqualified.update(set(field) - set(steady))
                field = steady
            else:
                return {field[i]: samples[i] for i in timing.standings(samples)}
        return {}

    def rest(self) -> None:
        """Free the operator's data until the next measurement."""
        self._rig.stop()

    def renew_if_grown(self) -> None:
        self._rig.renew_if_grown()

    def _ready(self, deadline: float) -> None:
        self._call("ready", timeout_s=10 * TIMEOUT_S + 4 * self._handling_s, deadline=deadline)

    def _timeout_s(self) -> float:
        best_s = self.lead.holder[1] * (self.pace or math.inf)
        timeout_s = min(self._first_timeout_s, TIMEOUT_S + TIMEOUT_SLOWDOWN * best_s)
        return timeout_s + self._handling_s / 50

    def _check(self, kernel: Path, keep: list[Path], deadline: float) -> tuple[float, str | None]:
        self._ready(deadline)
        self._call("load", kernel, keep, timeout_s=2 * TIMEOUT_S, deadline=deadline)
        checked: tuple[float, str | None] = self._call(
            "check", kernel, timeout_s=self._timeout_s(), deadline=deadline
        )
        return checked

    def _duel(
        self, kernel: Path, rival: Path | None, first_s: float, deadline: float
    ) -> tuple[list[float], list[float]]:
        timeout_s = self._timeout_s() + timing.DUEL_S + TIMEOUT_SLOWDOWN * first_s
        if rival is None:
            alone = self._call("play_off", (kernel,), 0.05, timeout_s=timeout_s, deadline=deadline)
            return alone[0], []
        ours, theirs = self._call("duel", kernel, rival, timeout_s=timeout_s, deadline=deadline)
        return ours, theirs

    def _call(
        self, method: str, *arguments: object, timeout_s: float, deadline: float = math.inf
    ) -> Any:
        left_s = deadline - time.monotonic()
        try:
            return self._rig.call(method, *arguments, timeout_s=min(timeout_s, left_s))
        except WorkerError:
            self._rig.stop()  # After a fault, CUDA fails every later call of the process.
            if time.monotonic() >= deadline:
                raise OutOfTimeError from None
            raise
