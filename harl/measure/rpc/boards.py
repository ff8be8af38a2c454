"""A fleet of boards that come and go. Each that is held has a thread, which runs errands on it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harl.build.pool import Built
from harl.build.workers import Workers
from harl.core.errors import HarlError
from harl.core.hardware import usable_cores
from harl.measure.device_runner import Lead, Measured, OutOfTimeError
from harl.measure.fleet import Deadline, Entrant, Outcome, PlayOff, outcome_on
from harl.measure.rpc.dispatch import Dispatch
from harl.measure.rpc.remote_session import BoardError, Lease, Terms, UnfitError
from harl.measure.rpc.tracker import Grant, Scouts
from harl.measure.timing_worker import Setup
from harl.targets.boards import Demands
from harl.targets.device import Site

IDLE_S = 3.0
"""A board that has had no work for this long goes back to the tracker."""
STRANDED_S = 2.0
SHUN_S = 1.0
"""The tracker offers a board that has just failed us again at once."""
POLL_S = 0.1
CLOSE_S = 1.0
PLAY_OFF_ATTEMPTS = 6


@dataclass(eq=False)
class _Errand:
    work: Callable[[Lease], Any]
    result: Future[Any] = field(default_factory=Future)
    attempts: float = math.inf
    retiming: bool = False
    failed_on: set[str] = field(default_factory=set)


class Boards:
    """Implements `Fleet`."""

    def __init__(
        self,
        workers: Workers,
        site: Site,
        setup: Setup,
        lead: Lead,
        first_timeout_s: float,
        say: Callable[[str], None],
    ) -> None:
        assert site.rpc is not None
        self._terms = Terms(workers, site, Demands.of(site.target), setup, lead, first_timeout_s)
        self._say, self._builders = say, usable_cores()
        self._flying: dict[Future[Outcome | None], None] = {}
        self._notices: queue.SimpleQueue[str | BaseException] = queue.SimpleQueue()
        self._said: set[str] = set()
        self._said_waiting = False
        self._trials_end_at = math.inf

        self._lock = threading.Condition()
        """For all that follows."""
        self._waiting: deque[_Errand] = deque()
        self._held: dict[Lease, _Errand | None] = {}
        self._threads: dict[threading.Thread, Lease] = {}
        self._troubles: dict[str, str] = {}
        self._dispatch = Dispatch()
        self._served_at = time.monotonic()
        self._closed = False
        self._scouts = Scouts(site.rpc, lambda: bool(self._waiting), self._found)

    @property
    def backlog(self) -> int:
        return len(self._flying)

    @property
    def size(self) -> int:
        return len(self._held)

    @property
    def stranded(self) -> bool:
        with self._lock:
            idle_s = time.monotonic() - self._served_at
            return bool(self._waiting) and not self._held and idle_s > STRANDED_S

    def enter(self, entrant: Entrant) -> None:
        result: Future[Outcome | None] = Future()

        def send(build: Future[Built | None]) -> None:
            if not build.cancelled() and (error := build.exception()):
                result.set_exception(error)
            elif build.cancelled() or (built := build.result()) is None:
                result.set_result(None)
            elif built.error:
                result.set_result(Outcome(entrant.name, built, Measured(None, error=built.error)))
            else:
                self._send(_Errand(lambda lease: self._trial(lease, entrant, built), result))

        self._flying[result] = None
        entrant.build.add_done_callback(send)

    def await_builds(self) -> None:
        """None disturbs a board."""

    def outcomes(self, deadline: Deadline, *, drain: bool) -> Iterator[Outcome]:
        while True:
            for future in [future for future in self._flying if future.done()]:
                del self._flying[future]
                if outcome := future.result():
                    yield outcome
            # Enough to keep the boards and the builders busy while the search makes more.
            reserve = 0 if drain else 2 * self.size + self._builders // 2
            if len(self._flying) <= reserve or time.monotonic() >= deadline():
                return
            self._wait(list(self._flying))

    def play_off(self, kernels: Sequence[Path], seconds: float, deadline: float) -> PlayOff | None:
        def hold(lease: Lease) -> PlayOff:
            return PlayOff(lease.name, lease.play_off(kernels, seconds))

        with self._lock:
            self._trials_end_at = 0.0
            self._waiting.clear()
        self._send(errand := _Errand(hold, attempts=PLAY_OFF_ATTEMPTS, retiming=True))
        while not errand.result.done() and time.monotonic() < deadline:
            self._wait([errand.result])
        return errand.result.result() if errand.result.done() else None

    def close(self) -> None:
        with self._lock:
            self._trials_end_at = 0.0
            self._waiting.clear()
        self._scouts.close()  # First, or the tracker would grant us the boards that we give back.
        with self._lock:
            self._closed, threads = True, dict(self._threads)
            self._lock.notify_all()
        patience = time.monotonic() + CLOSE_S
        for thread, lease in threads.items():
            thread.join(max(patience - time.monotonic(), 0))
            lease.interrupt()
            thread.join(CLOSE_S)

    def _trial(self, lease: Lease, entrant: Entrant, built: Built) -> Outcome:
        outcome = outcome_on(lease, entrant, built, self._trials_end_at)
        if lease.pace and outcome.measured.rival_samples_s:
            with self._lock:
                self._dispatch.measured(lease.name, lease.pace, outcome.measured.rival_samples_s)
        return outcome

    def _wait(self, futures: list[Future[Any]]) -> None:
        """Wait a moment, and pass on what the other threads have to say."""
        concurrent.futures.wait(futures, POLL_S, concurrent.futures.FIRST_COMPLETED)
        while not self._notices.empty():
            if isinstance(notice := self._notices.get(), BaseException):
                raise notice
            if notice not in self._said:
                self._said.add(notice)
                self._say(notice)
        if (stranded := self.stranded) and not self._said_waiting:
            troubles = [f"{name}: {why}" for name, why in self._troubles.copy().items()]
            self._say(self._scouts.waiting_for(*troubles[-1:]))
        self._said_waiting = stranded

    def _send(self, errand: _Errand) -> None:
        with self._lock:
            if not self._waiting:
                self._served_at = time.monotonic()
            if errand.retiming or self._trials_end_at:
                self._waiting.append(errand)
                self._assign()

    def _assign(self) -> None:
        """Hand waiting errands to free boards. The lock is held."""
        for errand in list(self._waiting):
            # The first kernel sets the scale, on one board.
            if self._terms.lead.holder[0] is None and any(self._held.values()):
                break
            others = [each for each in self._held if each.name not in errand.failed_on]
            free = {each.name: each for each in others or self._held if self._held[each] is None}
            if free:
                chosen = self._dispatch.choose(list(free), explore=not errand.retiming)
                self._held[free[chosen]] = errand
                self._waiting.remove(errand)
        self._lock.notify_all()

    def _found(self, grant: Grant) -> None:
        lease = Lease(self._terms, grant)
        thread = threading.Thread(target=self._hold, args=(lease,), name="harl-board", daemon=True)
        with self._lock:
            if not self._closed:
                self._threads[thread] = lease
                thread.start()
                return
        grant.decline()

    def _hold(self, lease: Lease) -> None:
        """The life of one lease."""
        try:
            if self._troubles.pop(lease.name, None):
                time.sleep(SHUN_S)
            lease.begin()
            while not lease.spent and (errand := self._next_errand(lease)):
                self._run(errand, lease)
        except BoardError as error:
            if isinstance(error, UnfitError):
                self._notices.put(f"The board {lease.name} isn't used: {error}.")
            with self._lock:
                self._troubles[lease.name] = str(error)
                self._dispatch.failed(lease.name)
        except Exception as error:
            self._notices.put(error)
        finally:
            with self._lock:
                self._release(lease)
            with contextlib.suppress(HarlError):
                lease.end()
            with self._lock:
                del self._threads[threading.current_thread()]

    def _next_errand(self, lease: Lease) -> _Errand | None:
        """None ends the lease."""
        with self._lock:
            self._held.pop(lease, None)
            if (left_s := lease.ends_at - time.monotonic()) > 0 and not self._closed:
                self._held[lease] = None
                self._assign()
                self._lock.wait_for(lambda: self._held[lease] or self._closed, min(IDLE_S, left_s))
            if (errand := self._held.get(lease)) is None:
                self._held.pop(lease, None)
            return errand

    def _run(self, errand: _Errand, lease: Lease) -> None:
        try:
            errand.result.set_result(errand.work(lease))
        except OutOfTimeError:
            errand.result.set_result(None)
        except BoardError:
            errand.attempts -= 1
            errand.failed_on.add(lease.name)
            if errand.attempts <= 0:
                errand.result.set_result(None)
            elif errand.retiming or self._trials_end_at:
                with self._lock:
                    self._waiting.appendleft(errand)
            raise

    def _release(self, lease: Lease) -> None:
        """The lock is held."""
        self._held.pop(lease, None)
        if lease.ends_at:
            self._served_at = time.monotonic()
        self._assign()
