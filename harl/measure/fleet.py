"""The devices that a run measures on. This machine is a fleet of one."""

import concurrent.futures
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from harl.build.workers import R
from harl.measure.device_runner import DeviceRunner, KernelError, OutOfTimeError

Work = Callable[[DeviceRunner], R]
Futures = Sequence[Future[Any]]


class Fleet(Protocol):
    @property
    def is_local(self) -> bool:
        """Whether builds would disturb its timings."""

    @property
    def size(self) -> int:
        """The devices that it holds now."""

    @property
    def stranded(self) -> bool:
        """Whether work has been waiting, with no device to do it."""

    def submit(self, work: Work[R], deadline: float, /) -> Future[R | None]:
        """The result is None if the deadline cut the work short."""

    def run_last(self, work: Work[R], deadline: float, /) -> R | None:
        """On the steadiest device. None if none had done it by the deadline."""

    def drop(self) -> None:
        """Give up all work that has been submitted."""

    def wait(self, futures: Futures) -> None:
        """Until one of these is done, at the latest."""

    def close(self) -> None:
        """Free the devices and the data."""


class ThisMachine:
    """It measures in the caller's thread, so that nothing else runs meanwhile."""

    is_local, size, stranded = True, 1, False

    def __init__(self, runner: DeviceRunner) -> None:
        self._runner, self.close = runner, runner.close

    def submit(self, work: Work[R], deadline: float) -> Future[R | None]:
        self._runner.renew_if_grown()
        self._runner.deadline = deadline
        run_into(future := Future[R | None](), work, self._runner)
        return future

    def run_last(self, work: Work[R], _deadline: float, /) -> R | None:
        return self.submit(work, float("inf")).result()

    def wait(self, futures: Futures) -> None:
        concurrent.futures.wait(futures)

    def drop(self) -> None:
        """None is ever left."""


def run_into(future: Future[R | None], work: Work[R], runner: DeviceRunner) -> None:
    try:
        future.set_result(work(runner))
    except OutOfTimeError:
        future.set_result(None)
    except KernelError as error:
        future.set_exception(error)
