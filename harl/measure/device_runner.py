"""Checking and timing kernels on one device, through a worker that any of them may kill."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path
from typing import Concatenate

from harl.build.workers import (
    ForkServer,
    P,
    R,
    Worker,
    WorkerError,
    WorkerTimeoutError,
    again_if_killed,
)
from harl.core.trial import LOCAL_DEVICE, Failure
from harl.measure import timing
from harl.measure.answers import Answers
from harl.measure.settings import CHECK, TIMEOUTS, TIMING
from harl.measure.timing_worker import Kernel, Setup, TimingWorker

MakeWorker = Callable[[Setup, Path], TimingWorker]


@dataclass(frozen=True)
class Timing:
    latency_s: float
    """The incumbent's, times the ratio to it. With no incumbent, a plain time."""
    samples_s: tuple[float, ...]
    incumbent_samples_s: tuple[float, ...] = ()
    margin: float = 1.0
    too_noisy: bool = False


class KernelError(Exception):
    """It names the kernel that was running, which needn't be the one that was asked about."""

    def __init__(self, kernel_id: str, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.kernel_id, self.failure = kernel_id, failure


class OutOfTimeError(Exception):
    """The deadline came before a kernel's result. That says nothing about the kernel."""


def _restarted(method: Callable[P, R]) -> Callable[P, R]:
    """From its beginning, since a new worker holds no kernel."""

    @wraps(method)
    def whole(*arguments: P.args, **named: P.kwargs) -> R:
        return again_if_killed(partial(method, *arguments, **named), WorkerError, KernelError)

    return whole


class DeviceRunner:
    name = LOCAL_DEVICE

    def __init__(self, server: ForkServer, setup: Setup, worker: MakeWorker) -> None:
        self.pace: float | None = None
        """This device's seconds for one of the task's scale."""
        self.deadline = math.inf
        self.incumbent_samples_s: Sequence[float] = ()
        """Of the last measurement."""
        self._marker = server.new_path(".txt")
        self._worker = Worker(server, partial(worker, setup, self._marker))
        self._handling_s = sum(each.bytes for each in setup.arguments) / TIMEOUTS.bytes_per_s
        self._first_timeout_s = setup.first_timeout_s or 5 * TIMEOUTS.run_s + self._handling_s
        self._drops, self._noise, self._probes = 0, timing.Noise(), setup.probes
        self.renew_if_grown = self._worker.renew_if_grown

    @_restarted
    def measure(self, kernel: Kernel, incumbent: Kernel | None) -> Timing:
        """Check a kernel, and time it in turn with the incumbent for as long as it might win."""
        self.incumbent_samples_s = ()
        if incumbent is None:
            (samples,) = self.in_turn([[kernel]], 0.05)
            self.pace = 1.0
            return Timing(statistics.median(samples), tuple(samples))
        best_s = incumbent.latency_s
        if self.pace is None or self._drops >= TIMING.drops_per_pace:
            here_s = self._checked(TimingWorker.pace, incumbent, [], 3 * self._timeout_s(best_s))
            self.pace, self._drops = here_s / best_s, 0
        first_s = self._checked(TimingWorker.check, kernel, [incumbent], self._timeout_s(best_s))
        if first_s > TIMING.hopeless_slowdown * best_s * self.pace + TIMING.cold_start_s:
            self._drops += 1
            return Timing(first_s / self.pace, (first_s,))
        timeout_s = self._timeout_s(best_s) + TIMING.pair_s + TIMEOUTS.run_slowdown * first_s
        ours, theirs = self._run(timeout_s, TimingWorker.paired, kernel, incumbent)
        latency_s = best_s * timing.ratio(ours, theirs)
        self.pace, self._drops = statistics.median(ours) / latency_s, 0
        self._noise.note(ours, theirs)
        self.incumbent_samples_s = theirs
        margin = self._noise.margin(len(ours))
        return Timing(latency_s, tuple(ours), tuple(theirs), margin, self._noise.too_high)

    @_restarted
    def check(self, kernel: Kernel) -> float:
        """The seconds of one run of a kernel that is right."""
        return self._checked(TimingWorker.check, kernel, [], self._timeout_s(math.inf))

    @_restarted
    def unchecked(self, kernel: Kernel, incumbent: Kernel) -> float:
        """The latency of a kernel that only writes to outputs, on the incumbent's scale."""
        timeout_s = self._timeout_s(incumbent.latency_s)
        self._checked(TimingWorker.check, incumbent, [], timeout_s)
        self._run(2 * TIMEOUTS.run_s, TimingWorker.load, kernel, [incumbent])
        ours, theirs = self._run(timeout_s + TIMING.pair_s, TimingWorker.paired, kernel, incumbent)
        return incumbent.latency_s * timing.ratio(ours, theirs)

    @_restarted
    def in_turn(self, groups: Sequence[Sequence[Kernel]], seconds: float) -> list[list[float]]:
        """Check every kernel, and give each group's samples."""
        kernels = [kernel for group in groups for kernel in group]
        round_s = sum(
            self._checked(TimingWorker.check, each, kernels, self._timeout_s(each.latency_s))
            for each in kernels
        )
        timeout_s = TIMEOUTS.run_s + self._handling_s + seconds + TIMEOUTS.run_slowdown * round_s
        return self._run(timeout_s, TimingWorker.in_turn, groups, seconds)

    @_restarted
    def write_answers(self, reference: Kernel, answers: Answers, timeout_s: float) -> float:
        timeout_s += self._handling_s
        return self._call(timeout_s, TimingWorker.write_answers, reference, answers)

    def cross_check(self, source_json: str, answers: Answers) -> str | None:
        """None also where the evaluator is too slow for this program, or runs out of memory."""
        with contextlib.suppress(WorkerError):
            return self._call(CHECK.evaluating_s, TimingWorker.cross_check, source_json, answers)
        return None

    def close(self) -> None:
        """Free the data, until the next measurement."""
        self._worker.stop()

    def _timeout_s(self, latency_s: float) -> float:
        slowest_s = TIMEOUTS.run_slowdown * latency_s * (self.pace or math.inf)
        once_s = min(self._first_timeout_s, TIMEOUTS.run_s + slowest_s) + self._handling_s / 50
        return once_s + max(once_s - TIMEOUTS.run_s, 0) * (self._probes - 1)

    def _checked(
        self,
        method: Callable[[TimingWorker, Kernel], float | str],
        kernel: Kernel,
        keep: Sequence[Kernel],
        timeout_s: float,
    ) -> float:
        self._marker.write_text(f"{kernel.id}\n")
        self._run(10 * TIMEOUTS.run_s + 4 * self._handling_s, TimingWorker.ready)
        self._run(2 * TIMEOUTS.run_s, TimingWorker.load, kernel, keep)
        if isinstance(checked := self._run(timeout_s, method, kernel), str):
            raise KernelError(kernel.id, Failure(checked, wrong_output=True))
        return checked

    def _running(self) -> str:
        return self._marker.read_text().partition("\n")[0]

    def _run(
        self,
        timeout_s: float,
        method: Callable[Concatenate[TimingWorker, P], R],
        *arguments: P.args,
        **named: P.kwargs,
    ) -> R:
        """A kernel is only at fault for a timeout in its check, and never for the data's making."""
        try:
            return self._call(timeout_s, method, *arguments, **named)
        except WorkerError as error:
            failure, step = Failure.of(f"run: {error}"), method.__name__
            late = isinstance(error, WorkerTimeoutError) and step not in ("check", "pace")
            failure = replace(failure, transient=failure.transient or late or step == "ready")
            raise KernelError(self._running(), failure) from None

    def _call(self, timeout_s: float, method: Callable[..., R], *arguments: object) -> R:
        left_s = self.deadline - time.monotonic()
        try:
            return self._worker.call(min(timeout_s, left_s), method, *arguments)
        except WorkerError:
            self._worker.stop()  # After a fault, CUDA fails every later call of the process.
            if time.monotonic() >= self.deadline:
                raise OutOfTimeError from None
            raise
