"""The loop of a run: which task gets the next round, how many trials it has, and when to stop.

A network has a task for each subgraph. An operator has one, or one for each cell of its ranges.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Sequence

from harl.core.task_weights import TaskWeights
from harl.driver.cached import is_cached
from harl.driver.events import TrialEnded
from harl.driver.rooflines import Rooflines
from harl.driver.run import Run
from harl.driver.settings import DRIVER
from harl.driver.task import Task
from harl.measure.reference import UntunableError
from harl.search_policies.engine.subgraphs import SubgraphBandit
from harl.tir.blocks import kind_of


class Driver:
    """`reserve_s` of the time limit is kept for what the caller does afterwards."""

    def __init__(
        self, run: Run, tasks: Sequence[Task], weights: TaskWeights, reserve_s: float = 0.0
    ) -> None:
        self._run, self._tasks, self._weights, self._reserve_s = run, tasks, weights, reserve_s
        self._budget, self._limits = run.budget, run.request.limits
        self._rooflines = Rooflines(run)
        self._current: Task | None = None
        self._last_gain, self._to_beat_s = 0, math.inf
        self._finalists_s = [_finalists_s(task) for task in tasks]
        """For each task, the time to run once all the kernels that are to be re-measured."""
        kinds = [(kind_of(task.operator.mod), str(task.operator.ranges)) for task in tasks]
        self._bandit = SubgraphBandit([task.operator.flops for task in tasks], kinds)
        for index, task in enumerate(tasks):
            gains_s = (task.history.gains.get(key, math.inf) for key in task.history.trials)
            for best_s in list(itertools.accumulate(gains_s, min))[:: -DRIVER.batch][::-1]:
                self._bandit.observe(index, best_s)

    def tune(self) -> str:
        """Search, choose each task's winner, and return why the search stopped."""
        at_limit, required = self._trials_left() <= 0, any(task.required for task in self._tasks)
        idle = not any(map(_unsettled, self._tasks)) or not (required or self._run.log.writable)
        if not self._tasks or not self._run.device.at_hand or (at_limit and idle):
            return "no new trial"
        flops = [task.operator.flops * task.required for task in self._tasks]
        self._run.announce(self._weights.total_s(flops))
        try:
            stopped = self._search()
            for task in self._tasks if self._trials_left() <= 0 else ():
                untried = self._limits.max_trials == 0 or not task.history.trials
                if task.required and untried and not task.ranking.finalists():
                    with self._working_on(task):
                        task.predict()
            self._remeasure()
        finally:
            self._switch_to(None)
        return "no new trial" if at_limit else stopped

    def _search(self) -> str:
        while (reason := self._reason_to_stop()) is None:
            available, latencies_s = list(map(self._is_available, self._tasks)), self._latencies_s()
            floors_s = list(map(self._rooflines.bound_s, self._tasks))
            weights = self._weights.weights(latencies_s)
            index = self._bandit.choose(weights, available, latencies_s, floors_s)
            if index is None or self._rest_is_negligible(available):
                reason = self._early_stop_reason()
                break
            if self._current is not self._tasks[index]:
                self._drain()
                self._start_references(index, available)
            with self._working_on(task := self._tasks[index]):
                if not task.required:
                    self._rooflines.measure(task, self._deadline())
                if self._rooflines.is_reached(task):
                    continue
                task.prepare()
                size, count = self._batch_size(index), len(self._tasks)
                task.round(size, self._share_done(), self._deadline, count, self._after_trial)
            gain = task.proposer.expected_gain(DRIVER.batch) if len(self._tasks) > 1 else None
            self._bandit.observe(index, task.history.best_s, gain)
            self._finalists_s[index] = _finalists_s(task)
        self._drain()
        return reason

    def _is_available(self, task: Task) -> bool:
        """Past the time limit, only a task that must have a kernel, and has none, goes on."""
        finished = self._rooflines.is_reached(task) or is_cached(task, self._limits)
        finished |= task.history.best_s < math.inf and time.monotonic() > self._run.request.ends_at
        return not (finished or task.exhausted or task.hopeless or task.error)

    def _start_references(self, index: int, available: Sequence[bool]) -> None:
        """While this task's reference is built, idle workers build the slowest other tasks'."""
        if self._tasks[index].has_reference:
            return
        shares = self._shares()
        order = sorted(range(len(shares)), key=lambda i: (i != index, -shares[i]))
        lacking = [
            self._tasks[i] for i in order if available[i] and not self._tasks[i].has_reference
        ]
        for task in lacking[: self._run.pool.size]:
            _ = task.reference

    def _rest_is_negligible(self, available: Sequence[bool]) -> bool:
        """Whether the tasks that could still gain make up a negligible share of the latency."""
        cached = any(is_cached(task, self._limits) for task in self._tasks)
        if not cached and not any(map(self._rooflines.is_reached, self._tasks)):
            return False
        left = list(itertools.compress(zip(self._tasks, self._shares(), strict=True), available))
        tried = all(task.history.trials for task, _ in left)
        return (tried or cached) and sum(share for _, share in left) < DRIVER.negligible_share

    def _early_stop_reason(self) -> str:
        if all(task.hopeless for task in self._tasks):
            return "because every trial failed"
        if count := sum(is_cached(task, self._limits) for task in self._tasks):
            return f"early: {count} of {len(self._tasks)} subgraphs come from the tuning cache"
        if not (count := sum(map(self._rooflines.is_reached, self._tasks))):
            return "every schedule has been tried"
        rest = ", and the others have little or nothing to give" * (count < len(self._tasks))
        return f"early: {count} of {len(self._tasks)} subgraphs are at their roofline{rest}"

    def _remeasure(self) -> None:
        """The tasks with the largest share of the latency go first, in case time runs out."""
        shares, all_s, ends_at = self._shares(), self._final_s(), self._run.request.ends_at
        for index in sorted(range(len(shares)), key=lambda i: -shares[i]):
            task, now = self._tasks[index], time.monotonic()
            if _unsettled(task) and (task.required or now < ends_at - self._reserve_s):
                seconds = all_s * shares[index] if len(shares) > 1 else all_s
                patience = now + DRIVER.board_patience_s + 100 * self._finalists_s[index]
                with self._working_on(task):
                    task.remeasure(seconds, min(max(ends_at + 1, now + 2 * seconds + 1), patience))

    @contextlib.contextmanager
    def _working_on(self, task: Task) -> Iterator[None]:
        self._switch_to(task)
        try:
            yield
        except UntunableError as error:
            if task.required:
                raise
            task.error = str(error)
            self._switch_to(None)

    def _switch_to(self, task: Task | None) -> None:
        """Only one task at a time holds its input data and the remote boards."""
        if self._current is not None and self._current is not task:
            self._current.measurer.close()
        self._current = task

    def _drain(self) -> None:
        if (task := self._current) is not None:
            with self._working_on(task):
                task.collect(self._deadline, self._after_trial, drain=True)

    def _after_trial(self) -> None:
        total_s = self._weights.total_s(self._latencies_s())
        if total_s < self._to_beat_s:
            self._last_gain, self._to_beat_s = self._budget.trials, total_s * (1 - DRIVER.min_gain)
        self._run.emit(TrialEnded(self._stored_trials(), total_s, self._budget.elapsed_s()))

    def _latencies_s(self) -> list[float]:
        """Each task's best latency. A subgraph with no kernel has the prior's estimate."""
        return [t.history.best_s if t.required else t.expected_s for t in self._tasks]

    def _shares(self) -> list[float]:
        """Each task's share of the total latency. An unused task counts as called once."""
        latencies_s = [each if each < math.inf else 0.0 for each in self._latencies_s()]
        counts = self._weights.counts(self._weights.picks(latencies_s))
        parts = [(count or 1) * each for count, each in zip(counts, latencies_s, strict=True)]
        return [part / (sum(parts) or 1) for part in parts]

    def _reason_to_stop(self) -> str | None:
        if self._trials_left() <= 0:
            return "at the trial limit"
        if time.monotonic() + self._budget.round_s(1) >= self._deadline():
            return "at the time limit"
        if self._run.log.full:
            return "because the log has reached its largest size"
        converged = self._limits.none and self._to_beat_s < math.inf and self._share_done() >= 1
        return "once it had converged" if converged else None

    def _share_done(self) -> float:
        """Progress towards the nearer limit, or, with no limit, towards convergence."""
        budget, made = self._budget, self._budget.trials
        if self._limits.none:
            patience = max(DRIVER.patience, DRIVER.batch * (len(self._tasks) - 1), made / 2)
            return (made - self._last_gain) / patience
        of_trials = made / max(made + self._trials_left(), 1)
        # Progress is taken at the middle of the coming round.
        seconds = budget.elapsed_s() + self._finishing_s() + budget.round_s(DRIVER.batch) / 2
        return max(of_trials, seconds / (self._limits.time_limit_s or math.inf))

    def _batch_size(self, index: int) -> int:
        task, budget, left = self._tasks[index], self._budget, self._trials_left()
        size = min(max(DRIVER.batch, task.new_trials // 16), DRIVER.max_batch)
        size = size if task.new_trials else DRIVER.first_batch
        size, untried = max(size, self._run.pool.size, 2 * task.measurer.fleet.size), 1
        if len(self._tasks) > 1 and not task.history.trials:
            size = 1 if (shares := self._shares())[index] < DRIVER.light_share else size
            # The remaining budget must also give a first round to each task that needs one.
            pairs = zip(self._tasks, shares, strict=True)
            due = (t for t, share in pairs if t.required or t is task or share * len(shares) >= 1)
            untried = max(sum(not (t.history.trials or is_cached(t, self._limits)) for t in due), 1)
        size = int(min(size, max(left / untried, 1), left - task.measurer.backlog))
        overdue = budget.elapsed_s() > (self._limits.time_limit_s or math.inf)
        left_s = self._deadline() - time.monotonic()
        # An operator's first round needs both a stock trace and the cost model's first choice.
        least = min(size, 2) if task.required and not task.new_trials else 1
        while size > least and (overdue or budget.round_s(size) * math.sqrt(untried) > left_s):
            size -= 1
        return size

    def _stored_trials(self) -> int:
        return sum(len(task.history.trials) for task in self._tasks)

    def _trials_left(self) -> float:
        most = self._limits.max_trials
        return math.inf if most is None else most - self._stored_trials()

    def _deadline(self) -> float:
        """When trials must end. There is no deadline until each required task has a kernel."""
        waiting = (t for t in self._tasks if t.required and t.history.best_s == math.inf)
        if any(not task.measurer.stranded for task in waiting):
            return math.inf
        return self._run.request.ends_at - self._finishing_s()

    def _finishing_s(self) -> float:
        """The time kept for after the search. Each finalist is run at least twice then."""
        default_s = self._budget.per_trial_s("build") + 2 * self._budget.per_trial_s("timing")
        defaults_s = default_s * sum(bool(task.new_trials) for task in self._tasks)
        ending_s = defaults_s + self._reserve_s + DRIVER.exit_s
        return self._final_s() + 2 * sum(self._finalists_s) + ending_s

    def _final_s(self) -> float:
        """The time for the final re-measurement of all the tasks together."""
        most_s = 10 * DRIVER.final_s * math.sqrt(len(self._tasks))
        long_s = min(DRIVER.final_share * self._budget.elapsed_s(), most_s)
        wanted_s = max(DRIVER.final_s, DRIVER.final_rounds * sum(self._finalists_s), long_s)
        wanted_s = min(wanted_s, 0.1 + self._budget.trials / 50)
        return min(wanted_s, (self._limits.time_limit_s or math.inf) / 20)


def _unsettled(task: Task) -> bool:
    if task.history.cached and not (task.required or task.history.trials):
        return False
    return not task.settled and not task.error and (task.required or task.history.best_s < math.inf)


def _finalists_s(task: Task) -> float:
    finalists = task.ranking.finalists() if _unsettled(task) else []
    return sum(each.latency_s for each in finalists if each.latency_s < math.inf)
