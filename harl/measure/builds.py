"""Building many modules at once."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import tvm

from harl.measure.workers import Worker, WorkerError, Workers


@dataclass(frozen=True)
class Job:
    mod: tvm.IRModule
    target: tvm.target.Target
    path: Path


@dataclass(frozen=True)
class Built:
    path: Path
    seconds: float
    error: str | None = None
    timed_out: bool = False


class BuildPool:
    def __init__(self, workers: Workers, size: int) -> None:
        self._workers = [Worker(workers, "harl.measure.compiler:Compiler") for _ in range(size)]

    def build(
        self, jobs: Sequence[Job], timeout_s: float, deadline: float = math.inf
    ) -> list[Built | None]:
        """A job that hasn't ended by the `deadline`, a `time.monotonic()`, gives None."""
        results: list[Built | None] = [None] * len(jobs)
        waiting, idle = deque(enumerate(jobs)), list(self._workers)
        running: dict[Any, tuple[Worker, int, float]] = {}
        try:
            while (waiting or running) and time.monotonic() < deadline:
                while waiting and idle:
                    worker, (index, job) = idle.pop(), waiting.popleft()
                    module = tvm.ir.save_json(job.mod)
                    connection = worker.send("build", module, str(job.target), job.path)
                    running[connection] = worker, index, time.monotonic()
                due = min(deadline, *(began + timeout_s for *_, began in running.values()))
                ready = wait(list(running), max(due - time.monotonic(), 0))
                for connection, (worker, index, began) in list(running.items()):
                    elapsed_s = time.monotonic() - began
                    if connection not in ready and elapsed_s < timeout_s:
                        continue
                    try:
                        if connection not in ready:
                            raise worker.timed_out(timeout_s)
                        results[index] = Built(jobs[index].path, worker.receive())
                    except WorkerError as error:
                        late = connection not in ready
                        results[index] = Built(jobs[index].path, elapsed_s, f"build: {error}", late)
                    del running[connection]
                    idle.append(worker)
        finally:
            for worker, *_ in running.values():
                worker.stop()
        return results
