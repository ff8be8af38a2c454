"""The loop of a run: which task has the next round, how large that is, and when they stop.

An operator is a network of one task, or of one for each cell of its ranges.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Sequence

from harl.core.task_weights import TaskWeights
from harl.driver.events import TrialEnded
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
        self._current: Task | None = None
        self._last_gain, self._to_beat_s = 0, math.inf
        self._round_s = [_round_s(task) for task in tasks]
        """What one run of each task's finalists takes, if it is to be re-measured."""
        kinds = [(kind_of(task.operator.mod), str(task.operator.ranges)) for task in tasks]
        self._bandit = SubgraphBandit([task.operator.flops for task in tasks], kinds)
        for index, task in enumerate(tasks):
            gains_s = (task.history.gains.get(key, math.inf) for key in task.history.trials)
            for best_s in list(itertools.accumulate(gains_s, min))[:: -DRIVER.batch][::-1]:
                self._bandit.observe(index, best_s)

    def tune(self) -> str:
        """Search, settle each task's winner, and say why the search stopped."""
        met, required = self._trials_left() <= 0, any(task.required for task in self._tasks)
        idle = not any(map(_unsettled, self._tasks)) or not (required or self._run.log.writable)
        if not self._tasks or not self._run.device.at_hand or (met and idle):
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
            self._turn_to(None)
        return "no new trial" if met else stopped

    def _search(self) -> str:
        while (reason := self._reason_to_stop()) is None:
            available = [
                not (t.exhausted or t.hopeless or t.trouble or t.at_roofline or t.is_cached)
                for t in self._tasks
            ]
            latencies_s, floors_s = self._latencies_s(), [t.roofline_s or 0 for t in self._tasks]
            weights = self._weights.weights(latencies_s)
            index = self._bandit.choose(weights, available, latencies_s, floors_s)
            if index is None or self._little_is_left(available):
                reason = self._why_none_is_left()
                break
            if self._current is not self._tasks[index]:
                self._drain()
                self._start_references(index, available)
            with self._working_on(task := self._tasks[index]):
                if not task.required:
                    task.measure_roofline(self._deadline())
                if task.at_roofline:
                    continue
                task.prepare()
                size, count = self._batch_size(index), len(self._tasks)
                task.round(size, self._share_done(), self._deadline, count, self._after_trial)
            self._bandit.observe(index, task.best_s)
            self._round_s[index] = _round_s(task)
        self._drain()
        return reason

    def _start_references(self, index: int, available: Sequence[bool]) -> None:
        """While one is built, the idle workers build those of the heaviest tasks that have none."""
        if self._tasks[index].has_reference:
            return
        stakes = self._stakes()
        order = sorted(range(len(stakes)), key=lambda i: (i != index, -stakes[i]))
        lacking = [
            self._tasks[i] for i in order if available[i] and not self._tasks[i].has_reference
        ]
        for task in lacking[: self._run.pool.size]:
            _ = task.reference

    def _little_is_left(self, available: Sequence[bool]) -> bool:
        """Whether the tasks that are short of their roofline have had trials, and hardly count."""
        if not any(task.at_roofline or task.is_cached for task in self._tasks):
            return False
        left = list(itertools.compress(zip(self._tasks, self._stakes(), strict=True), available))
        tried = all(task.history.trials for task, _ in left)
        cached = any(task.is_cached for task in self._tasks)
        return (tried or cached) and sum(stake for _, stake in left) < DRIVER.last_share

    def _why_none_is_left(self) -> str:
        if all(task.hopeless for task in self._tasks):
            return "because every trial failed"
        if count := sum(task.is_cached for task in self._tasks):
            return f"early: {count} of {len(self._tasks)} subgraphs come from the tuning cache"
        if not (count := sum(task.at_roofline for task in self._tasks)):
            return "every schedule has been tried"
        rest = ", and the others have little or nothing to give" * (count < len(self._tasks))
        return f"early: {count} of {len(self._tasks)} subgraphs are at their roofline{rest}"

    def _remeasure(self) -> None:
        """When time is short, the heaviest go first."""
        stakes, all_s, ends_at = self._stakes(), self._final_s(), self._run.request.ends_at
        for index in sorted(range(len(stakes)), key=lambda i: -stakes[i]):
            task, now = self._tasks[index], time.monotonic()
            if _unsettled(task) and (task.required or now < ends_at - self._reserve_s):
                seconds = all_s * stakes[index] if len(stakes) > 1 else all_s
                patience = now + DRIVER.board_patience_s + 100 * self._round_s[index]
                with self._working_on(task):
                    task.remeasure(seconds, min(max(ends_at + 1, now + 2 * seconds + 1), patience))

    @contextlib.contextmanager
    def _working_on(self, task: Task) -> Iterator[None]:
        self._turn_to(task)
        try:
            yield
        except UntunableError as error:
            if task.required:
                raise
            task.trouble = str(error)
            self._turn_to(None)

    def _turn_to(self, task: Task | None) -> None:
        """One task at a time holds its data, and the boards."""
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
        """Each task's best. In a network, the prior's estimate stands in for a missing one."""
        return [
            t.best_s if t.required or t.best_s < math.inf else t.estimate_s for t in self._tasks
        ]

    def _stakes(self) -> list[float]:
        """Each task's share of the whole. One that is not in use counts as if called once."""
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
        """Of the nearer limit; with neither, of the patience for a gain."""
        budget, made = self._budget, self._budget.trials
        if self._limits.none:
            patience = max(DRIVER.patience, DRIVER.batch * (len(self._tasks) - 1), made / 2)
            return (made - self._last_gain) / patience
        of_trials = made / max(made + self._trials_left(), 1)
        # A round is judged by its middle.
        seconds = budget.elapsed_s() + self._closing_s() + budget.round_s(DRIVER.batch) / 2
        return max(of_trials, seconds / (self._limits.time_limit_s or math.inf))

    def _batch_size(self, index: int) -> int:
        task, budget, left = self._tasks[index], self._budget, self._trials_left()
        size = min(max(DRIVER.batch, task.made // 16), DRIVER.max_batch)
        size = size if task.made else DRIVER.first_batch
        size, sharers = max(size, self._run.pool.size, 2 * task.measurer.fleet.size), 1
        if len(self._tasks) > 1 and not task.history.trials:
            size = 1 if self._stakes()[index] < DRIVER.slight_share else size
            # What is left must also give a first round to each task that has had none.
            sharers = sum(not (each.history.trials or each.is_cached) for each in self._tasks)
        size = int(min(size, max(left / sharers, 1), left - task.measurer.backlog))
        overdue = budget.elapsed_s() > (self._limits.time_limit_s or math.inf)
        left_s = self._deadline() - time.monotonic()
        # The first round has a stock trace, and beside it the cost model's first choice.
        least = min(size, 2) if task.required and not task.made else 1
        while size > least and (overdue or budget.round_s(size) * math.sqrt(sharers) > left_s):
            size -= 1
        return size

    def _stored_trials(self) -> int:
        return sum(len(task.history.trials) for task in self._tasks)

    def _trials_left(self) -> float:
        most = self._limits.max_trials
        return math.inf if most is None else most - self._stored_trials()

    def _deadline(self) -> float:
        """When trials must end. The time limit waits for a required task's first kernel."""
        if any(
            t.required and t.best_s == math.inf and not t.measurer.stranded for t in self._tasks
        ):
            return math.inf
        return self._run.request.ends_at - self._closing_s()

    def _closing_s(self) -> float:
        """However short it is, a re-measurement checks each kernel, and times it at least twice."""
        default_s = self._budget.per_trial_s("build") + 2 * self._budget.per_trial_s("timing")
        defaults_s = default_s * sum(bool(task.made) for task in self._tasks)
        ending_s = defaults_s + self._reserve_s + DRIVER.exit_s
        return self._final_s() + 2 * sum(self._round_s) + ending_s

    def _final_s(self) -> float:
        """For the final re-measurements of all the tasks."""
        most_s = 10 * DRIVER.final_s * math.sqrt(len(self._tasks))
        long_s = min(DRIVER.final_share * self._budget.elapsed_s(), most_s)
        wanted_s = max(DRIVER.final_s, DRIVER.final_rounds * sum(self._round_s), long_s)
        wanted_s = min(wanted_s, 0.1 + self._budget.trials / 50)
        return min(wanted_s, (self._limits.time_limit_s or math.inf) / 20)


def _unsettled(task: Task) -> bool:
    if task.history.cached and not (task.required or task.history.trials):
        return False
    return not task.settled and not task.trouble and (task.required or task.best_s < math.inf)


def _round_s(task: Task) -> float:
    finalists = task.ranking.finalists() if _unsettled(task) else []
    return sum(each.latency_s for each in finalists if each.latency_s < math.inf)
