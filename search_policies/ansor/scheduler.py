"""`HarlAnsorScheduler`: the subgraph bandit in the place of Ansor's task scheduler."""

import itertools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence

from tvm import auto_scheduler
from tvm.auto_scheduler import task_scheduler
from tvm.auto_scheduler.measure import ProgramMeasurer
from tvm.auto_scheduler.search_policy import SearchPolicy
from tvm.runtime import Object

from harl.core.errors import HarlError
from harl.core.json_lines import Json
from harl.core.trial import STOCK_FAILURE_S
from harl.search_policies.ansor.logs import read_log, same_device
from harl.search_policies.ansor.policy import BATCH, HarlPolicy, LogFile
from harl.search_policies.engine.subgraphs import SubgraphBandit

STEP = 1e-3
"""The share by which a task's latency is lowered, to find its weight in the objective."""


class HarlAnsorScheduler(auto_scheduler.TaskScheduler):
    """The subgraph bandit, in the place of `auto_scheduler.TaskScheduler`.

    Its arguments, its callbacks, `best_costs` and `cur_score` are those of the stock one.

    Args:
        strategy: The bandit takes the place of `"gradient"`. `"round-robin"` is as in stock.
        load_model_file: The `model_file` of each `HarlPolicy`.
        load_log_file: It resumes both the bandit and the policies.
        alpha, beta, gamma, backward_window_size: Accepted and unused: they shape stock's gradient.
    """

    def __init__(
        self,
        tasks: Sequence[auto_scheduler.SearchTask],
        task_weights: Sequence[float] | None = None,
        objective_func: Callable[[Sequence[float]], float] | None = None,
        strategy: str = "gradient",
        load_model_file: LogFile | None = None,
        load_log_file: LogFile | None = None,
        alpha: float = 0.2,
        beta: float = 2,
        gamma: float = 0.5,
        backward_window_size: int = 3,
        callbacks: Sequence[Object] | None = None,
    ) -> None:
        weights = None if task_weights is None else [float(weight) for weight in task_weights]
        if not tasks or (weights is not None and len(weights) != len(tasks)):
            raise HarlError(
                f"HarlAnsorScheduler got {len(tasks)} task(s) and {len(weights or [])} weight(s). "
                "It needs at least one task, and a weight for each or for none."
            )
        if strategy not in ("gradient", "round-robin"):
            raise HarlError(f"strategy must be 'gradient' or 'round-robin', not {strategy!r}.")
        files = [each and os.fspath(each) for each in (load_model_file, load_log_file)]
        gradient = alpha, beta, gamma, backward_window_size
        super().__init__(tasks, weights, objective_func, strategy, *files, *gradient, callbacks)
        kinds = [
            tuple(len(op.reduce_axis) for op in task.compute_dag.ops if hasattr(op, "reduce_axis"))
            for task in tasks
        ]
        self._bandit = SubgraphBandit(self.flop_cts, [max(each, default=0) for each in kinds])

    def tune(
        self,
        tune_option: auto_scheduler.TuningOptions,
        search_policy: str | Sequence[SearchPolicy] = "default",
        search_policy_params: Mapping[str, Json] | None = None,
        adaptive_training: bool = False,
        per_task_early_stopping: int | None = None,
    ) -> None:
        """By default each task gets a `HarlPolicy`, and all share one cost model and one agent."""
        options = self.tune_option = tune_option
        self.early_stopping_all = options.early_stopping if options.early_stopping > 0 else math.inf
        self.early_stopping_task = per_task_early_stopping or math.inf
        self.measurer = ProgramMeasurer(
            options.builder, options.runner, options.measure_callbacks or [], options.verbose
        )
        self.ct, self.best_ct, self.tic = 0, 0, time.time()
        share = max(options.num_measure_trials // len(self.tasks), 1)
        size = min(options.num_measures_per_round, share, BATCH)
        if search_policy == "default":
            search_policy = HarlPolicy.for_tasks(
                self.tasks, params=search_policy_params, verbose=options.verbose
            )
        self.search_policies = task_scheduler.make_search_policies(
            search_policy,
            search_policy_params,
            self.tasks,
            size,
            options.verbose,
            self.load_model_file,
            self.load_log_file,
            adaptive_training,
        )
        if self.load_log_file is not None and not any(self.task_cts):
            self._resume(self.load_log_file)
        self.best_score = self.cur_score
        while (left := options.num_measure_trials - self.ct) > 0 and not self._converged():
            if (index := self._next_task()) is None:
                break
            self.num_measures_per_round = min(size, left)
            self._tune_task(index)
            self._observe(index)
            if self.cur_score < self.best_score:
                self.best_score, self.best_ct = self.cur_score, self.ct

    def _next_task(self) -> int | None:
        alive = [index not in self.dead_tasks for index in range(len(self.tasks))]
        if self.strategy == "round-robin":
            indices = itertools.compress(itertools.count(), alive)
            return min(indices, key=self.task_cts.__getitem__, default=None)
        return self._bandit.choose(self._weights(), alive)

    def _converged(self) -> bool:
        return all(self.task_cts) and bool(self.ct - self.best_ct >= self.early_stopping_all)

    def _observe(self, index: int) -> None:
        cost = float(self.best_costs[index])
        self._bandit.observe(index, cost if cost < STOCK_FAILURE_S else math.inf)

    def _weights(self) -> list[float]:
        """The objective's slope for each task. One with no kernel would drown the others'."""
        costs = [cost if cost < STOCK_FAILURE_S else STEP for cost in self.best_costs]
        whole, weights = self._compute_score(costs), []
        for index, cost in enumerate(costs):
            lowered = [*costs[:index], cost * (1 - STEP), *costs[index + 1 :]]
            weights.append(max(whole - self._compute_score(lowered), 0) / (cost * STEP))
        return weights

    def _resume(self, log_file: str) -> None:
        records = read_log(log_file)
        for index, task in enumerate(self.tasks):
            ours = [
                record.latency_s or math.inf
                for record in records
                if record.workload_key == task.workload_key
                and same_device(record.target, task.target)
            ]
            for start in range(0, len(ours), BATCH):
                self.best_costs[index] = min(self.best_costs[index], *ours[start : start + BATCH])
                self.task_cts[index] = self.task_best_cts[index] = self.task_cts[index] + 1
                self._observe(index)
        self.cur_score = self._compute_score(self.best_costs)
