"""Measuring the kernels of one operator against the best so far."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harl.measure import timing
from harl.measure.arguments import Argument, Precision
from harl.measure.workers import Worker, WorkerError, Workers

TIMEOUT_S = 2.0
TIMEOUT_SLOWDOWN = 30
"""A run times out after `TIMEOUT_S` and this many times the best kernel's latency."""
SLOWEST_BYTES_PER_S = 2e6
"""Before any kernel has run, the size of its data is all that says how long one may take."""
HOPELESS_SLOWDOWN = 3
COLD_START_S = 0.002
"""A first run also wakes threads and faults pages in."""


@dataclass(frozen=True)
class Measured:
    latency_s: float | None
    """On the scale of the first kernel measured: the best's latency times the ratio to it."""
    samples_s: tuple[float, ...] = ()
    rival_samples_s: tuple[float, ...] = ()
    """The best kernel's, taken in turn with `samples_s`."""
    error: str | None = None
    wrong: bool = False


class OutOfTimeError(Exception):
    """The deadline came before a kernel's result. That says nothing about the kernel."""


class Bench:
    """Once it has been given a reference, no kernel with another output gets a latency."""

    def __init__(
        self,
        workers: Workers,
        threads: int,
        arguments: Sequence[Argument],
        precision: Precision,
        device: str = "cpu",
    ) -> None:
        setup = threads, arguments, precision, device, workers.new_path(".npz")
        self._rig = Worker(workers, "harl.measure.rig:Rig", *setup)
        self._handling_s = sum(argument.bytes for argument in arguments) / SLOWEST_BYTES_PER_S
        self._first_timeout_s = 5 * TIMEOUT_S + self._handling_s
        self.best: Path | None = None
        self.best_s = math.inf

    def learn_answers(self, reference: Path, timeout_s: float) -> None:
        seconds = self._rig.call("learn_answers", reference, timeout_s=timeout_s + self._handling_s)
        self._first_timeout_s = TIMEOUT_S + TIMEOUT_SLOWDOWN * seconds

    def measure(self, kernel: Path, deadline: float = math.inf) -> Measured:
        """Check a kernel, and time it for as long as it might be the best."""
        try:
            first_s, fault = self._check(kernel, [], deadline)
            if fault:
                return Measured(None, (first_s,), error=fault, wrong=True)
            if first_s > HOPELESS_SLOWDOWN * self.best_s + COLD_START_S:
                return Measured(first_s, (first_s,))
            measured = self._duel(kernel, first_s, deadline)
        except WorkerError as error:
            return Measured(None, error=f"run: {error}")
        if measured.latency_s is not None and measured.latency_s < self.best_s:
            self.best, self.best_s = kernel, measured.latency_s
        return measured

    def play_off(self, kernels: Sequence[Path], seconds: float) -> dict[Path, list[float]]:
        """The samples of those that pass the check once more, fastest first."""
        field: list[Path] = []
        round_s = 0.0
        for kernel in kernels:
            try:
                first_s, fault = self._check(kernel, field, math.inf)
            except WorkerError:
                continue
            if not fault:
                field.append(kernel)
                round_s += first_s
        while field:
            timeout_s = TIMEOUT_S + seconds + TIMEOUT_SLOWDOWN * round_s
            try:
                samples = self._rig.call("play_off", field, seconds, timeout_s=timeout_s)
            except WorkerError:
                # One of them fails only now and then. Those that last on their own start again.
                steady = [k for k in field if len(field) > 1 and self.play_off([k], seconds / 4)]
                field = steady if len(steady) < len(field) else steady[:-1]
            else:
                return {field[i]: samples[i] for i in timing.standings(samples)}
        return {}

    def rest(self) -> None:
        """Free the operator's data until the next measurement."""
        self._rig.stop()

    def _check(self, kernel: Path, keep: list[Path], deadline: float) -> tuple[float, str | None]:
        self._rig.call("ready", timeout_s=10 * TIMEOUT_S + self._handling_s)
        timeout_s = min(self._first_timeout_s, TIMEOUT_S + TIMEOUT_SLOWDOWN * self.best_s)
        keep = [*keep, self.best] if self.best else keep
        checked: tuple[float, str | None] = self._call(
            "check", kernel, keep, timeout_s=timeout_s + self._handling_s / 50, deadline=deadline
        )
        return checked

    def _duel(self, kernel: Path, first_s: float, deadline: float) -> Measured:
        timeout_s = TIMEOUT_S + timing.DUEL_S + TIMEOUT_SLOWDOWN * first_s
        if self.best is None:
            (ours,) = self._call("play_off", [kernel], 0.05, timeout_s=timeout_s, deadline=deadline)
            return Measured(statistics.median(ours), tuple(ours))
        ours, theirs = self._call("duel", kernel, self.best, timeout_s=timeout_s, deadline=deadline)
        return Measured(self.best_s * timing.ratio(ours, theirs), tuple(ours), tuple(theirs))

    def _call(self, method: str, *arguments: object, timeout_s: float, deadline: float) -> Any:
        left_s = deadline - time.monotonic()
        try:
            return self._rig.call(method, *arguments, timeout_s=min(timeout_s, left_s))
        except WorkerError:
            if time.monotonic() >= deadline:
                raise OutOfTimeError from None
            raise
