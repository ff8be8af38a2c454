"""A fleet of boards that come and go. Each that is held has a thread, which runs jobs on it."""

import concurrent.futures
import contextlib
import math
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic

from harl.build.workers import ForkServer, R
from harl.core.errors import HarlError
from harl.measure.fleet import Futures, Work, run_into
from harl.measure.rpc.dispatch import Dispatch
from harl.measure.rpc.remote_session import BoardError, FrozenError, RemoteSession, UnfitError
from harl.measure.rpc.tracker import Grant, TrackerClient
from harl.measure.settings import BOARDS
from harl.measure.timing_worker import Setup
from harl.targets.boards import Demands
from harl.targets.device import DeviceSpec


@dataclass(eq=False)
class _Job(Generic[R]):
    work: Work[R]
    is_last: bool = False
    dropped: bool = False
    result: Future[R | None] = field(default_factory=Future)
    failed_on: list[str] = field(default_factory=list)


_AnyJob = _Job[Any]


class Boards:
    """Implements `Fleet`."""

    is_local = False

    def __init__(
        self, server: ForkServer, device: DeviceSpec, setup: Setup, say: Callable[[str], None]
    ) -> None:
        assert device.rpc is not None
        self._server, self._device, self._setup, self._say = server, device, setup, say
        self._demands, self._said_waiting = Demands.of(device.target), False
        self._notices: queue.SimpleQueue[str | Exception] = queue.SimpleQueue()
        self._blame: defaultdict[str, float] = defaultdict(float)

        self._lock = threading.Condition()
        """For all that follows."""
        self._waiting: deque[_AnyJob] = deque()
        self._held: dict[RemoteSession, _AnyJob | None] = {}
        self._threads: dict[threading.Thread, RemoteSession] = {}
        self._troubles: dict[str, str] = {}
        self._dispatch, self._served_at = Dispatch(), time.monotonic()
        self._closed = False
        self._tracker = TrackerClient(device.rpc, lambda: bool(self._waiting), self._found)

    @property
    def size(self) -> int:
        return len(self._held)

    @property
    def stranded(self) -> bool:
        with self._lock:
            idle_s = time.monotonic() - self._served_at
            return bool(self._waiting) and not self._held and idle_s > BOARDS.waiting_s

    def submit(self, work: Work[R], _deadline: float, /) -> Future[R | None]:
        """A board's session must not break off, so the caller just stops waiting."""
        return self._send(_Job(work))

    def run_last(self, work: Work[R], deadline: float, /) -> R | None:
        result = self._send(_Job(work, is_last=True))
        while not result.done() and time.monotonic() < deadline:
            self.wait([result])
        return result.result() if result.done() else None

    def wait(self, futures: Futures) -> None:
        """Only a moment, and then it passes on what the other threads have to say."""
        concurrent.futures.wait(futures, 2 * BOARDS.poll_s, concurrent.futures.FIRST_COMPLETED)
        while not self._notices.empty():
            if isinstance(notice := self._notices.get(), Exception):
                raise notice
            self._say(notice)
        if (stranded := self.stranded) and not self._said_waiting:
            troubles = [f"{name}: {why}" for name, why in self._troubles.copy().items()]
            self._say(self._tracker.waiting_for(*troubles[-1:]))
        self._said_waiting = stranded

    def close(self) -> None:
        self.drop()
        self._tracker.close()  # First, or the tracker would grant us the boards that we give back.
        with self._lock:
            self._closed, threads = True, dict(self._threads)
            self._lock.notify_all()
        patience = time.monotonic() + 1
        for thread, session in threads.items():
            thread.join(max(patience - time.monotonic(), 0))
            session.interrupt()
            thread.join(1)

    def drop(self) -> None:
        with self._lock:
            self._waiting.clear()
            for session, job in self._held.items():
                if job is not None:
                    session.deadline, job.dropped = 0, True

    def _send(self, job: _Job[R]) -> Future[R | None]:
        with self._lock:
            if not self._waiting:
                self._served_at = time.monotonic()
            self._waiting.append(job)
            self._assign()
        return job.result

    def _assign(self) -> None:
        """Hand waiting jobs to free boards. The lock is held."""
        for job in list(self._waiting):
            others = [each for each in self._held if each.name not in job.failed_on]
            free = {each.name: each for each in others or self._held if self._held[each] is None}
            if free:
                session = free[self._dispatch.choose(list(free), explore=not job.is_last)]
                self._held[session], session.deadline = job, math.inf
                self._waiting.remove(job)
        self._lock.notify_all()

    def _found(self, grant: Grant) -> None:
        session = RemoteSession(self._server, self._setup, grant, self._blame)
        thread = threading.Thread(target=self._hold, args=[session], name="harl-board", daemon=True)
        with self._lock:
            if not self._closed:
                self._threads[thread] = session
                thread.start()
                return
        grant.decline()

    def _hold(self, session: RemoteSession) -> None:
        """The life of one session."""
        try:
            if self._troubles.pop(session.name, None):
                time.sleep(BOARDS.shun_s)
            session.begin(self._device, self._demands)
            while not session.spent and (job := self._next_job(session)):
                self._run(job, session)
        except BoardError as error:
            if isinstance(error, UnfitError):
                self._notices.put(f"The board {session.name} isn't used: {error}.")
            elif isinstance(error, FrozenError) and not self._closed:
                self._notices.put(f"The board {session.name} has stopped answering. Restart it.")
            with self._lock:
                self._troubles[session.name] = str(error)
                self._dispatch.failed(session.name)
        except Exception as error:  # `wait` raises it in the caller's thread.
            self._notices.put(error)
        finally:
            with self._lock:
                self._held.pop(session, None)
                self._served_at = time.monotonic() if session.ends_at else self._served_at
                self._assign()
            with contextlib.suppress(HarlError):
                session.close()
            with self._lock:
                del self._threads[threading.current_thread()]

    def _next_job(self, session: RemoteSession) -> _AnyJob | None:
        """None ends the session."""
        with self._lock:
            self._held.pop(session, None)
            if (left_s := session.ends_at - time.monotonic()) > 0 and not self._closed:
                self._held[session] = None
                self._assign()
                patience_s = min(BOARDS.idle_s, left_s)
                self._lock.wait_for(lambda: self._held[session] or self._closed, patience_s)
            if (job := self._held.get(session)) is None:
                self._held.pop(session, None)
            return job

    def _run(self, job: _AnyJob, session: RemoteSession) -> None:
        try:
            run_into(job.result, job.work, session)
        except BoardError:
            job.failed_on.append(session.name)
            with self._lock:
                if job.is_last and len(job.failed_on) >= BOARDS.final_attempts:
                    job.result.set_result(None)
                elif not job.dropped:
                    self._waiting.appendleft(job)
            raise
        if session.pace and (samples_s := session.incumbent_samples_s):
            with self._lock:
                self._dispatch.measured(session.name, session.pace, samples_s)
