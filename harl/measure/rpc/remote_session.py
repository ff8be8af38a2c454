"""A board, for as long as it is ours; and whose fault it is when its session ends."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import cast

from harl.build.workers import ForkServer, R, Worker, WorkerError, WorkerTimeoutError
from harl.core.trial import was_killed
from harl.measure.device_runner import DeviceRunner, OutOfTimeError
from harl.measure.local_worker import LocalWorker
from harl.measure.rpc.timing_worker import RemoteTimingWorker
from harl.measure.rpc.tracker import Grant
from harl.measure.settings import BOARDS, TIMEOUTS
from harl.measure.timing_worker import Setup, TimingWorker
from harl.targets.boards import Demands
from harl.targets.device import DeviceSpec

_BLAME = {"check": 1 / 2, "pace": 1 / 4, "paired": 1 / 4, "in_turn": 1 / 4}
"""A kernel's share of the blame for a session that ends in a step. At 1, it has failed. One that
has passed its check is the less likely cause."""


class BoardError(Exception):
    """The session is over, and no kernel is known to be the cause."""


class UnfitError(BoardError):
    """The board can't run the target."""


class FrozenError(BoardError):
    """The board neither answers nor ends the session."""


class RemoteSession(DeviceRunner):
    """Its methods raise `BoardError` where the work should be done again elsewhere."""

    def __init__(
        self, server: ForkServer, setup: Setup, grant: Grant, blame: defaultdict[str, float]
    ) -> None:
        super().__init__(server, setup, LocalWorker)
        self.name, self._blame, self.spent = grant.name, blame, False
        self.ends_at = 0.0
        """When it takes no more work."""
        expiry_s = 6 * BOARDS.session_s + 5 * self._first_timeout_s + 20 * self._handling_s
        make = partial(RemoteTimingWorker, setup, self._marker, grant, expiry_s)
        self._remote = Worker(server, make)
        self.interrupt = self._remote.interrupt

    def begin(self, device: DeviceSpec, demands: Demands) -> None:
        began = time.monotonic()
        timeout_s = BOARDS.connect_s + TIMEOUTS.cuda_start_s * (device.gpu is not None)
        try:
            info = self._remote.call(timeout_s, RemoteTimingWorker.begin, device.guard)
        except WorkerError as error:
            kind = FrozenError if isinstance(error, WorkerTimeoutError) else BoardError
            raise kind(str(error)) from None
        if unmet := demands.unmet(info):
            raise UnfitError(unmet)
        self._call(10 * TIMEOUTS.run_s + 4 * self._handling_s, TimingWorker.ready)
        setup_s = min(time.monotonic() - began, self._handling_s)
        self.ends_at = time.monotonic() + max(BOARDS.session_s, BOARDS.session_per_setup * setup_s)

    def close(self) -> None:
        self._answers(RemoteTimingWorker.close)
        self._remote.stop()

    def _call(self, timeout_s: float, method: Callable[..., R], *arguments: object) -> R:
        if self.spent:
            raise BoardError("its session had ended")
        if (began := time.monotonic()) >= self.deadline:
            raise OutOfTimeError
        step = method.__name__
        # An output that looks wrong is fetched.
        patience_s = math.ceil(timeout_s) + BOARDS.reply_s + self._handling_s * (step == "check")
        try:
            watched = RemoteTimingWorker.watched
            result = cast(R, self._remote.call(patience_s, watched, timeout_s, step, *arguments))
        except WorkerError as error:
            self.spent = True  # After a fault, CUDA fails every later call.
            hung_s = timeout_s if time.monotonic() - began >= timeout_s else None
            raise self._whose_fault(step, error, hung_s) from None
        if step in ("paired", "in_turn"):
            self._blame.pop(self._running(), None)
        return result

    def _whose_fault(self, step: str, error: WorkerError, hung_s: float | None) -> Exception:
        if was_killed(str(error)):  # Our own worker was, which is no kernel's doing.
            return BoardError(str(error))
        alive = self._answers(RemoteTimingWorker.ping)
        if alive and step in _BLAME:
            return error
        if share := _BLAME.get(step, 1 / 2 * (alive and step == "load")):
            self._blame[kernel := self._running()] += share
            if self._blame[kernel] >= 1:
                kind = WorkerTimeoutError if hung_s else WorkerError
                reason = f"timed out after {hung_s:.1f} s" if hung_s else "crashed"
                return error if alive else kind(f"{reason}, and ended two boards' sessions")
        return (FrozenError if isinstance(error, WorkerTimeoutError) else BoardError)(str(error))

    def _answers(self, method: Callable[[RemoteTimingWorker], None]) -> bool:
        with contextlib.suppress(WorkerError):
            if self._remote.running:
                self._remote.call(BOARDS.tracker_s, method)
                return True
        return False
