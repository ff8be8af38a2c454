"""Building many modules at once, while the caller goes on."""

from __future__ import annotations

import math
import queue
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tvm

from harl.measure.workers import Worker, WorkerError, Workers, WorkerTimeoutError


@dataclass(frozen=True)
class Job:
    mod: tvm.IRModule
    target: tvm.target.Target
    path: Path
    linker: str | None = None


@dataclass(frozen=True)
class Built:
    path: Path
    seconds: float
    error: str | None = None
    timed_out: bool = False


class BuildPool:
    def __init__(self, workers: Workers, size: int) -> None:
        self._workers = [Worker(workers, "harl.measure.compiler:Compiler") for _ in range(size)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(size, "harl-build")
        self._unfinished: set[Future[Built | None]] = set()

    def submit(
        self, job: Job, timeout_s: float, deadline: float = math.inf
    ) -> Future[Built | None]:
        """A job that hasn't ended by the `deadline`, a `time.monotonic()`, gives None."""
        arguments = tvm.ir.save_json(job.mod), str(job.target), job.path, job.linker
        future = self._threads.submit(self._build, arguments, job.path, timeout_s, deadline)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def build(self, jobs: Sequence[Job], timeout_s: float) -> list[Built]:
        try:
            futures = [self.submit(job, timeout_s) for job in jobs]
            return [built for future in futures if (built := future.result())]
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Give up every job that hasn't ended."""
        if [future for future in self._unfinished.copy() if not future.cancel()]:
            for worker in self._workers:
                worker.interrupt()

    def close(self) -> None:
        self.abandon()
        self._threads.shutdown()

    def _build(
        self, arguments: tuple[object, ...], path: Path, timeout_s: float, deadline: float
    ) -> Built | None:
        began = time.monotonic()
        if began >= deadline:
            return None
        worker = self._idle.get()
        try:
            patience_s = min(timeout_s, deadline - began)
            return Built(path, worker.call("build", *arguments, timeout_s=patience_s))
        except WorkerError as error:
            late = isinstance(error, WorkerTimeoutError)
            if late and patience_s < timeout_s:
                return None
            return Built(path, time.monotonic() - began, f"build: {error}", late)
        finally:
            self._idle.put(worker)
