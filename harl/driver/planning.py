"""The structures of many subgraphs, searched on all cores. The search is Python, so in workers."""

import contextlib
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import tvm

from harl.build.workers import Worker, WorkerError
from harl.core.errors import HarlError
from harl.driver.run import Run
from harl.driver.task import Task
from harl.measure.settings import TIMEOUTS
from harl.search_policies.sketches.plans.schedules import Planner
from harl.search_policies.sketches.plans.stored import StoredPlan
from harl.search_policies.sketches.settings import QUICK

_TASKS_PER_WORKER = 4
"""With fewer, this process is done before a worker has started."""


def plan_in_parallel(run: Run, tasks: Sequence[Task]) -> None:
    """Give each task its first kernel. This process writes those, and searches while none waits.

    It waits for no worker: an unfinished task is searched here, when its kernel is needed.
    """
    left = deque(task for task in tasks if task.proposer.needs_plans)
    count = min(run.pool.size - 1, len(left) // _TASKS_PER_WORKER)
    workers = [Worker(run.pool.server, Planner) for _ in range(count)]
    modules = {task: tvm.ir.save_json(task.operator.mod) for task in left if workers}
    found, hardware = SimpleQueue[tuple[Task, list[StoredPlan]]](), run.device.hardware

    def serve(worker: Worker[Planner]) -> None:
        with contextlib.suppress(IndexError, WorkerError, HarlError):
            while task := left.pop():
                job = modules[task], hardware, QUICK
                found.put((task, worker.call(TIMEOUTS.long_build_s, Planner.plans, *job)))
        worker.stop()

    def next_task() -> Task | None:
        if not found.empty():
            task, plans = found.get()
            task.proposer.adopt(plans)
            return task
        with contextlib.suppress(IndexError):  # A worker may take the last at any moment.
            return left.popleft()
        return None

    with ThreadPoolExecutor(max(count, 1)) as threads:
        served = threads.map(serve, workers)
        try:
            while workers and (task := next_task()):
                _ = task.proposer.start
        finally:
            left.clear()
            for worker in workers:
                worker.interrupt()
        list(served)
