"""Building many modules at once, while the caller goes on."""

import math
import queue
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from harl.build.compiler import BuildJob, Compiler
from harl.build.settings import WORKERS
from harl.build.workers import ForkServer, Worker, WorkerError, WorkerTimeoutError, again_if_killed
from harl.core.hardware import free_bytes, usable_cores
from harl.core.trial import Failure
from harl.search_policies.sketches.plans.schedules import Buildable
from harl.targets.device import DeviceSpec


@dataclass(frozen=True)
class Built:
    path: Path
    seconds: float
    failure: Failure | None = None
    workspace_bytes: int | None = None


class BuildPool:
    def __init__(self, server: ForkServer, size: int | None = None) -> None:
        """By default it has a worker for each core, as far as the free memory goes."""
        size = size or max(min(usable_cores(), free_bytes() // WORKERS.memory_bytes), 1)
        self.server, self.size = server, size
        self._workers = [Worker(server, Compiler) for _ in range(size)]
        self._idle: queue.LifoQueue[Worker[Compiler]] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(size, "harl-build")
        self._unfinished: set[Future[Built | None]] = set()

    def submit(
        self,
        mod: Buildable,
        device: DeviceSpec,
        timeout_s: float,
        deadline: float = math.inf,
        path: Path | None = None,
    ) -> Future[Built | None]:
        """A build that hasn't ended by the `deadline`, a `time.monotonic()`, gives None."""
        job = BuildJob.of(mod, device, path or self.server.new_path(".so"))
        future = self._threads.submit(self._build, job, timeout_s, deadline)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def build(self, mods: Sequence[Buildable], device: DeviceSpec, timeout_s: float) -> list[Built]:
        return self.gather([self.submit(mod, device, timeout_s) for mod in mods])

    def gather(self, builds: Sequence[Future[Built | None]]) -> list[Built]:
        """Of those that have no deadline."""
        try:
            return [built for build in builds if (built := build.result())]
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Give up every build that hasn't ended."""
        if [future for future in self._unfinished.copy() if not future.cancel()]:
            for worker in self._workers:
                worker.interrupt()

    def close(self) -> None:
        self.abandon()
        self._threads.shutdown()

    def _build(self, job: BuildJob, timeout_s: float, deadline: float) -> Built | None:
        began = time.monotonic()
        if began >= deadline:
            return None
        worker, patience_s = self._idle.get(), min(timeout_s, deadline - began)

        def build() -> tuple[float, int]:
            return worker.call(min(timeout_s, deadline - time.monotonic()), Compiler.build, job)

        try:
            seconds, workspace_bytes = again_if_killed(build, WorkerError)
            worker.renew_if_grown()
            return Built(job.path, seconds, workspace_bytes=workspace_bytes)
        except WorkerError as error:
            self.server.require_room()
            if isinstance(error, WorkerTimeoutError) and patience_s < timeout_s:
                return None
            return Built(job.path, time.monotonic() - began, Failure.of(f"build: {error}"))
        finally:
            self._idle.put(worker)
