"""`HarlTaskScheduler`: the subgraph bandit behind MetaSchedule's task-scheduler interface."""

import math

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from harl.core.trial import recorded_latency_s
from harl.search_policies.engine.subgraphs import SubgraphBandit
from harl.tir.blocks import kind_of
from harl.tir.intrinsics import import_intrinsics


@derived_object
class HarlTaskScheduler(ms.task_scheduler.PyTaskScheduler):
    """The subgraph bandit, as the `task_scheduler=` of `tune_tasks` or `tune_relax`.

    Each task has one batch, the heaviest first. Later batches go where the network's latency is
    likeliest to fall. It works with any strategy.
    """

    def __init__(self) -> None:
        import_intrinsics()
        self._first: object = None
        self._running: int | None = None

    def next_task_id(self) -> int:
        tasks = list(self._outer().tasks_)
        if tasks and not tasks[0].same_as(self._first):  # A new call of `tune`.
            self._first, self._running = tasks[0], None
            kinds = [kind_of(task.ctx.mod) for task in tasks]
            self._bandit = SubgraphBandit([float(task.flop) for task in tasks], kinds)
            self._best_s = [math.inf] * len(tasks)
        if self._running is not None and not tasks[self._running].is_terminated:
            latencies_s = [
                recorded_latency_s(result.run_secs) or math.inf
                for result in self.join_running_task(self._running)
            ]
            self._best_s[self._running] = min(self._best_s[self._running], *latencies_s, math.inf)
            self._bandit.observe(self._running, self._best_s[self._running])
        weights = [float(task.task_weight) for task in tasks]
        available = [not task.is_terminated for task in tasks]
        self._running = self._bandit.choose(weights, available) if tasks else None
        return -1 if self._running is None else self._running
