"""The devices that a run measures on. This machine is a fleet of one."""

from __future__ import annotations

import concurrent.futures
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from harl.build.pool import Built
from harl.measure.device_runner import Bench, Measured, OutOfTimeError

Deadline = Callable[[], float]
"""The `time.monotonic()` at which trials must end. It moves while they run."""


@dataclass(frozen=True)
class Entrant:
    name: str
    build: concurrent.futures.Future[Built | None]
    known_s: float | None = None
    """Its latency in an earlier run."""


@dataclass(frozen=True)
class Outcome:
    name: str
    built: Built
    measured: Measured
    device: str = Bench.name
    seconds: float = 0.0


@dataclass(frozen=True)
class PlayOff:
    device: str
    samples: dict[Path, list[float]]
    """Of those that are still right, fastest first."""


class Fleet(Protocol):
    @property
    def backlog(self) -> int:
        """The entrants whose outcomes haven't been given yet."""

    @property
    def size(self) -> int:
        """The devices that it holds now."""

    @property
    def stranded(self) -> bool:
        """Whether work has been waiting, with no device to do it."""

    def enter(self, entrant: Entrant) -> None:
        """Have a kernel measured once it is built."""

    def await_builds(self) -> None:
        """Wait for those builds that would disturb a timing."""

    def outcomes(self, deadline: Deadline, *, drain: bool) -> Iterator[Outcome]:
        """Until it needs more entrants; with `drain`, until it has none.

        An entrant that the deadline cuts short has no outcome.
        """

    def play_off(self, kernels: Sequence[Path], seconds: float, deadline: float) -> PlayOff | None:
        """Hold it on one device. None if there was none by the deadline."""

    def close(self) -> None:
        """Free the devices and the operator's data."""


def outcome_on(bench: Bench, entrant: Entrant, built: Built, deadline: float) -> Outcome:
    began = time.monotonic()
    measured = bench.measure(built.path, deadline, entrant.known_s)
    return Outcome(entrant.name, built, measured, bench.name, time.monotonic() - began)


class ThisMachine:
    """It measures in the caller's thread, in order, so that nothing else runs meanwhile."""

    size = 1
    stranded = False

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._entrants: deque[Entrant] = deque()

    @property
    def backlog(self) -> int:
        return len(self._entrants)

    def enter(self, entrant: Entrant) -> None:
        self._entrants.append(entrant)

    def await_builds(self) -> None:
        concurrent.futures.wait([entrant.build for entrant in self._entrants])

    def outcomes(self, deadline: Deadline, *, drain: bool) -> Iterator[Outcome]:
        self.await_builds()
        while self._entrants:
            entrant = self._entrants.popleft()
            if (built := entrant.build.result()) is None or time.monotonic() >= deadline():
                continue
            if built.error:
                yield Outcome(entrant.name, built, Measured(None, error=built.error))
                continue
            try:
                yield outcome_on(self._bench, entrant, built, deadline())
            except OutOfTimeError:
                self._entrants.clear()
        self._bench.renew_if_grown()

    def play_off(self, kernels: Sequence[Path], seconds: float, deadline: float) -> PlayOff | None:
        return PlayOff(self._bench.name, self._bench.play_off(kernels, seconds))

    def close(self) -> None:
        self._bench.rest()
