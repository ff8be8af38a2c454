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

from harl.build.pass_context import Passes
from harl.build.workers import Worker, WorkerError, Workers, WorkerTimeoutError
from harl.core.hardware import free_bytes, usable_cores

WORKER_BYTES = 768 * 2**20


@dataclass(frozen=True)
class Job:
    mod: tvm.IRModule
    target: tvm.target.Target
    path: Path
    linker: str | None = None
    vector_maths: bool = False


@dataclass(frozen=True)
class Built:
    path: Path
    seconds: float
    error: str | None = None
    timed_out: bool = False
    workspace_bytes: int | None = None


class BuildPool:
    def __init__(self, workers: Workers, size: int | None = None) -> None:
        """By default it has a worker for each core, as far as the free memory goes."""
        size = size or max(min(usable_cores(), free_bytes() // WORKER_BYTES), 1)
        self.workers, self.size = workers, size
        self._workers = [Worker(workers, "harl.build.compiler:Compiler") for _ in range(size)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(size, "harl-build")
        self._unfinished: set[Future[Built | None]] = set()

    def submit(
        self, job: Job, timeout_s: float, deadline: float = math.inf
    ) -> Future[Built | None]:
        """A job that hasn't ended by the `deadline`, a `time.monotonic()`, gives None."""
        options = job.linker, job.vector_maths, Passes.current()
        arguments = tvm.ir.save_json(job.mod), str(job.target), job.path, *options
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
            seconds, workspace_bytes = worker.call("build", *arguments, timeout_s=patience_s)
            worker.renew_if_grown()
            return Built(path, seconds, workspace_bytes=workspace_bytes)
        except WorkerError as error:
            self.workers.require_room()
            late = isinstance(error, WorkerTimeoutError)
            if late and patience_s < timeout_s:
                return None
            return Built(path, time.monotonic() - began, f"build: {error}", late)
        finally:
            self._idle.put(worker)
