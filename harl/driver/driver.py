"""The rounds of a run: which task has the next, how large it is, and when they stop.

An operator is a network of one task.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Sequence

from harl.core.task_weights import Mix
from harl.driver.budget import BATCH, FIRST_BATCH, MAX_BATCH
from harl.driver.run import Run
from harl.driver.task import Tuner
from harl.measure.measurer import UntunableError
from harl.report.progress import Status
from harl.search_policies.engine.subgraphs import SubgraphBandit
from harl.tir.blocks import kind_of

PATIENCE = 128
"""Converged: no gain of `MIN_GAIN` in this many trials, nor in the latter half of all."""
MIN_GAIN = 0.02
PLAY_OFF_S = 1.0
PLAY_OFF_ROUNDS = 4
PLAY_OFF_SHARE = 1 / 25
"""A longer run can afford a play-off that outlasts a disturbance."""
EXIT_S = 0.3
BOARD_PATIENCE_S = 60.0
SLIGHT = 0.002
"""A task that is estimated at less than this share of the network starts with one trial."""


class Rounds:
    """With `compile_s`, the tasks are a network's: each can do without a trial, and time is kept
    for compiling them. Else the time limit waits for the first kernel."""

    def __init__(
        self,
        run: Run,
        tuners: Sequence[Tuner],
        mix: Mix | None = None,
        compile_s: float | None = None,
    ) -> None:
        self._run, self._tuners, self._compile_s = run, tuners, compile_s
        self._budget, self._limits = run.budget, run.request.limits
        self._mix = mix or Mix(1, {0: 1})
        self._current: Tuner | None = None
        self._last_gain, self._to_beat_s = 0, math.inf
        operators = [tuner.operator for tuner in tuners]
        self._bandit = SubgraphBandit(
            [o.flops for o in operators], [kind_of(o.mod) for o in operators]
        )
        for index, tuner in enumerate(tuners):
            latencies_s = [entry["latency_s"] or math.inf for entry in tuner.history.trial_entries]
            for best_s in list(itertools.accumulate(latencies_s, min))[::-BATCH][::-1]:
                self._bandit.observe(index, best_s)

    def search(self) -> str:
        """Run rounds until there is a reason to stop, and give it."""
        if self._compile_s is None:
            self._turn_to(self._tuners[0])
        while (reason := self._reason_to_stop()) is None:
            available = [not (t.exhausted or t.hopeless or t.trouble) for t in self._tuners]
            latencies_s = self._latencies_s()
            index = self._bandit.choose(self._mix.weights(latencies_s), available, latencies_s)
            if index is None:
                failed = all(tuner.hopeless for tuner in self._tuners)
                reason = "because every trial failed" if failed else "every schedule has been tried"
                break
            self._round(index)
        self._drain()
        return reason

    def play_offs(self) -> list[bool]:
        """For each task, whether it has a winner. When time is short, the heaviest go first."""
        if self._current is not None and self._current.contest.backlog:
            self._run.pool.abandon()
        won = [tuner.history.settled() for tuner in self._tuners]
        stakes, all_s = self._stakes(), self._play_off_s()
        for index in sorted(range(len(won)), key=lambda i: -stakes[i]):
            tuner, now = self._tuners[index], time.monotonic()
            if self._compile_s is not None:
                late = now > self._run.request.ends_at - self._compile_s
                if won[index] or late or tuner.best_s == math.inf:
                    continue
            seconds = all_s * stakes[index] if len(won) > 1 else all_s
            self._turn_to(tuner)
            # Without a time limit, checked kernels still aren't held back for boards that are gone.
            patience = now + BOARD_PATIENCE_S + 100 * tuner.contest.round_s()
            deadline = min(max(self._run.request.ends_at + 1, now + 2 * seconds + 1), patience)
            won[index] = tuner.play_off(seconds, deadline)
        return won

    def _latencies_s(self) -> list[float]:
        """Each task's best. In a network, the prior's estimate stands in for a missing one."""
        return [
            tuner.estimate_s
            if self._compile_s is not None and tuner.best_s == math.inf
            else tuner.best_s
            for tuner in self._tuners
        ]

    def _round(self, index: int) -> None:
        tuner = self._tuners[index]
        try:
            self._turn_to(tuner)
            size, count = self._batch_size(index), len(self._tuners)
            tuner.round(size, self._share_done(), self._deadline, count, self._after_trial)
        except UntunableError as error:
            if self._compile_s is None:
                raise
            tuner.trouble, self._current = str(error), None
        self._bandit.observe(index, tuner.best_s)

    def _turn_to(self, tuner: Tuner) -> None:
        """One task at a time holds its data, and the boards."""
        if self._current is not tuner:
            self._drain()
            if self._current is not None:
                self._current.contest.close()
            self._current = tuner
            tuner.start(self._deadline)

    def _drain(self) -> None:
        if self._current is not None:
            self._current.learn(self._deadline, self._after_trial, drain=True)

    def _after_trial(self) -> None:
        total_s = self._mix.total_s(self._latencies_s())
        if total_s < self._to_beat_s:
            self._last_gain, self._to_beat_s = self._budget.trials, total_s * (1 - MIN_GAIN)
        self._run.progress.update(Status(self._stored_trials(), total_s, self._budget.elapsed_s()))

    def _reason_to_stop(self) -> str | None:
        if self._trials_left() <= 0:
            return "at the trial limit"
        if time.monotonic() + self._budget.round_s(1) >= self._deadline():
            return "at the time limit"
        if self._run.log.full:
            return "because the log has reached its largest size"
        unlimited = self._limits.time_limit_s is None and self._limits.max_trials is None
        found = self._to_beat_s < math.inf
        return "once it had converged" if unlimited and found and self._share_done() >= 1 else None

    def _share_done(self) -> float:
        """Of the nearer limit; with neither, of the patience for a gain."""
        limits, made = self._limits, self._budget.trials
        if limits.time_limit_s is None and limits.max_trials is None:
            patience = max(PATIENCE, BATCH * (len(self._tuners) - 1), made / 2)
            return (made - self._last_gain) / patience
        of_trials = made / max(made + self._trials_left(), 1)
        # The last seconds are the play-off's, and a round is judged by its middle.
        seconds = self._budget.elapsed_s() + self._closing_s() + self._budget.round_s(BATCH) / 2
        return max(of_trials, seconds / (limits.time_limit_s or math.inf))

    def _batch_size(self, index: int) -> int:
        """Small, to learn soon; large enough to keep search cheap and the builders busy."""
        tuner, budget = self._tuners[index], self._budget
        fleet, left = tuner.contest.fleet, self._trials_left()
        size = min(max(BATCH, tuner.made // 16), MAX_BATCH) if tuner.made else FIRST_BATCH
        size = max(size, self._run.pool.size, 2 * fleet.size)
        # What is left must also give a first round to each task that has had none.
        sharers = max(sum(not each.history.trial_entries for each in self._tuners), 1)
        if len(self._tuners) > 1 and not tuner.history.trial_entries:
            size = 1 if self._stakes()[index] < SLIGHT else size
        else:
            sharers = 1
        size = int(min(size, max(left / sharers, 1), left - fleet.backlog))
        overdue = budget.elapsed_s() > (self._limits.time_limit_s or math.inf)
        left_s = self._deadline() - time.monotonic()
        while size > 1 and (overdue or budget.round_s(size) * math.sqrt(sharers) > left_s):
            size -= 1
        return size

    def _stakes(self) -> list[float]:
        """Each task's share of the whole. One that is not in use counts as if called once."""
        latencies_s = [each if each < math.inf else 0.0 for each in self._latencies_s()]
        pairs = zip(self._mix.counts(latencies_s), latencies_s, strict=True)
        parts = [max(count, 1) * latency_s for count, latency_s in pairs]
        return [part / (sum(parts) or 1) for part in parts]

    def _stored_trials(self) -> int:
        return sum(len(tuner.history.trial_entries) for tuner in self._tuners)

    def _trials_left(self) -> float:
        most = self._limits.max_trials
        return math.inf if most is None else most - self._stored_trials()

    def _deadline(self) -> float:
        """When trials must end."""
        if self._compile_s is None:
            contest = self._tuners[0].contest
            if contest.best_s == math.inf and not contest.stranded:
                return math.inf
        return self._run.request.ends_at - self._closing_s()

    def _closing_s(self) -> float:
        """However short it is, a play-off checks each kernel, and times it at least twice."""
        started = [tuner for tuner in self._tuners if tuner.started]
        seconds = self._play_off_s() + sum(2 * t.contest.round_s() for t in started) + EXIT_S
        if self._compile_s is None:
            return seconds
        entry_s = self._budget.per_trial_s("build") + 2 * self._budget.per_trial_s("timing")
        return seconds + len(started) * entry_s + self._compile_s

    def _play_off_s(self) -> float:
        """For all the tasks."""
        round_s = sum(tuner.contest.round_s() for tuner in self._tuners if tuner.started)
        wanted_s = max(PLAY_OFF_S, PLAY_OFF_ROUNDS * round_s)
        most_s = 10 * PLAY_OFF_S * math.sqrt(len(self._tuners))
        wanted_s = max(wanted_s, min(PLAY_OFF_SHARE * self._budget.elapsed_s(), most_s))
        wanted_s = min(wanted_s, 0.1 + self._budget.trials / 50)
        return min(wanted_s, (self._limits.time_limit_s or math.inf) / 20)
