"""The rounds of a run: propose, build, time, store, learn. Then the play-off."""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import s_tir

from harl.measure.bench import Measured
from harl.measure.contest import FINALISTS, Contest
from harl.measure.fleet import Outcome
from harl.report.progress import Progress, Status
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.search import Proposal
from harl.search_policies.meta_schedule.spaces import SketchFinder, plain_sketches, sketches_for
from harl.search_policies.meta_schedule.task import Task
from harl.search_policies.meta_schedule.traces import REFUSALS, replay, to_json
from harl.store.history import History, fastest
from harl.tuning import Request

FIRST_BATCH = 6
BATCH = 12
MAX_BATCH = 64
PATIENCE = 128
"""Converged: no gain of `MIN_GAIN` in this many trials, nor in the latter half of all."""
MIN_GAIN = 0.02
HOPELESS_TRIALS = 48
"""A run whose first trials all fail stops after this many."""
STRAGGLER_SLOWDOWN = 5
STRAGGLER_SHARE = 1 / 50
"""A build is given up after a second, this many times the usual, and this share of the run."""
PLAY_OFF_S = 1.0
PLAY_OFF_ROUNDS = 4
PLAY_OFF_SHARE = 1 / 25
"""A longer run can afford a play-off that outlasts a disturbance."""
EXIT_S = 0.3
BOARD_PATIENCE_S = 60.0


@dataclass(frozen=True)
class _Entered:
    proposal: Proposal[s_tir.Schedule]
    sketch: str
    search_s: float


class Rounds:
    def __init__(
        self, request: Request, run: str, history: History, contest: Contest, progress: Progress
    ) -> None:
        self._request, self._limits, self._run = request, request.limits, run
        self._history, self._contest, self._progress = history, contest, progress
        self._spent = dict.fromkeys(("search", "build", "timing", "play_off"), 0.0)
        self._made, self._numbers = 0, itertools.count()
        self._entered: dict[str, _Entered] = {}
        self._builds_s: deque[float] = deque(maxlen=MAX_BATCH)
        self._last_gain, self._to_beat_s = 0, math.inf

    def search(self) -> str:
        """Run rounds until there is a reason to stop, and give it."""
        self._enter_veterans()
        fleet, task = self._contest.fleet, None
        while (reason := self._reason_to_stop()) is None:
            with self._phase("search") as clock:
                task = task or self._resumed_task(sketches_for)
                proposals = task.search.propose(self._batch_size(), self._share_done())
                if not proposals and not fleet.backlog and self._unschedulable():
                    task = self._resumed_task(plain_sketches)
                    proposals = task.search.propose(1)
                search_s = (time.monotonic() - clock) / max(len(proposals), 1)
            if not proposals and not fleet.backlog:
                return "every schedule has been tried"
            with self._phase("build"):
                self._enter(task, proposals, search_s)
                fleet.await_builds()
            self._learn(task, drain=not proposals)
        if task is not None:
            self._learn(task, drain=True)
        return reason

    def play_off(self) -> bool:
        """Settle the winner, and store it. False if no kernel is right."""
        with self._phase("play_off"):
            # Without a time limit, checked kernels still aren't held back for boards that are gone.
            seconds, now = self._play_off_s(), time.monotonic()
            patience = now + BOARD_PATIENCE_S + 100 * self._contest.round_s()
            deadline = min(max(self._request.ends_at + 1, now + 2 * seconds + 1), patience)
            winner = self._contest.play_off(seconds, deadline)
        if winner is None:
            return False
        if winner.device is None:
            self._progress.say("No board was free for the play-off, so the fastest trial wins.")
        self._history.log.append(
            "winner",
            task=self._history.task["id"],
            run=self._run,
            source=winner.name,
            latency_s=winner.latency_s,
            samples_s=winner.samples_s,
            device=winner.device,
        )
        return True

    def seconds(self) -> dict[str, float]:
        """Where the time went. Start-up is the imports, the reference and earlier runs' kernels."""
        return {"start_up": self._elapsed_s() - sum(self._spent.values()), **self._spent}

    def _enter(
        self, task: Task, proposals: list[Proposal[s_tir.Schedule]], search_s: float
    ) -> None:
        # What is built by then can still be timed.
        built_by = self._deadline() - self._per_trial_s("timing") * len(proposals) / 2
        patience_s = self._build_patience_s()
        for proposal in proposals:
            name = f"{self._run}-{next(self._numbers)}"
            sketch = task.sketches[proposal.sketch].description.name
            self._entered[name] = _Entered(proposal, sketch, search_s)
            self._contest.enter(
                name, proposal.candidate.mod, built_by=built_by, patience_s=patience_s
            )

    def _learn(self, task: Task, *, drain: bool) -> None:
        """Store outcomes as they come, then teach them to the search."""
        results = []
        with self._phase("timing"):
            for outcome in self._contest.outcomes(self._deadline, drain=drain):
                if entered := self._entered.pop(outcome.name, None):
                    self._store(entered, outcome)
                    if not outcome.built.timed_out:  # That says nothing about its speed.
                        results.append((entered.proposal, outcome.measured.latency_s))
        with self._phase("search"):
            task.search.observe(results)

    def _store(self, entered: _Entered, outcome: Outcome) -> None:
        proposal, measured = entered.proposal, outcome.measured
        self._history.add_trial(
            id=outcome.name,
            run=self._run,
            sketch=entered.sketch,
            program=proposal.program,
            predicted_s=proposal.predicted_s,
            latency_s=measured.latency_s,
            error=measured.error,
            check=_verdict(measured),
            samples_s=measured.samples_s,
            rival_samples_s=measured.rival_samples_s,
            device=outcome.device,
            seconds={
                "search": entered.search_s,
                "build": outcome.built.seconds,
                "timing": outcome.seconds,
            },
            finished_at_s=self._elapsed_s(),
            trace=to_json(proposal.candidate.trace),
        )
        self._made += 1
        self._builds_s.append(outcome.built.seconds)
        best_s = self._contest.best_s
        if best_s < self._to_beat_s:
            self._last_gain, self._to_beat_s = self._made, best_s * (1 - MIN_GAIN)
        self._progress.update(Status(len(self._history.trial_entries), best_s, self._elapsed_s()))

    def _enter_veterans(self) -> None:
        """Earlier runs' best, and stock TVM's, compete again. They are not trials."""
        history = self._history
        trials, leader = fastest(history.trial_records()), history.leader()
        field = [leader[0]] if leader else []
        field += trials[: FINALISTS // 2] + fastest(history.stock_records())[:FINALISTS]
        stored = {record.id: record.latency_s for record in trials}
        for name, record in {record.id: record for record in field}.items():
            with contextlib.suppress(*REFUSALS, TypeError):
                mod = replay(self._contest.mod, record.trace).mod
                self._contest.enter(name, mod, known_s=stored.get(name))
        deque(self._contest.outcomes(self._deadline, drain=True), maxlen=0)

    def _resumed_task(self, find_sketches: SketchFinder) -> Task:
        site = self._contest.site
        sketches = find_sketches(self._contest.mod, site.target, site.hardware)
        task = Task(sketches, site.hardware, Learners(self._request.seed))
        records = self._history.trial_records() + self._history.stock_records()
        task.recall((record.trace, record.latency_s) for record in records)
        task.search.exclude(entry.get("program") for entry in self._history.trial_entries)
        return task

    def _unschedulable(self) -> bool:
        """TVM refuses to schedule some programs, such as an update in place."""
        return self._contest.best_s == math.inf and self._trials_left() > 0

    def _reason_to_stop(self) -> str | None:
        if self._trials_left() <= 0:
            return "at the trial limit"
        if time.monotonic() + self._round_s(1) >= self._deadline():
            return "at the time limit"
        if self._contest.best_s == math.inf:
            return "because every trial failed" if self._made >= HOPELESS_TRIALS else None
        unlimited = self._limits.time_limit_s is None and self._limits.max_trials is None
        return "once it had converged" if unlimited and self._share_done() >= 1 else None

    def _share_done(self) -> float:
        """Of the nearer limit; with neither, of the patience for a gain."""
        limits = self._limits
        if limits.time_limit_s is None and limits.max_trials is None:
            return (self._made - self._last_gain) / max(PATIENCE, self._made / 2)
        of_trials = self._made / max(self._made + self._trials_left(), 1)
        # The last seconds are the play-off's, and a round is judged by its middle.
        seconds = self._elapsed_s() + self._play_off_s() + self._round_s(BATCH) / 2
        return max(of_trials, seconds / (limits.time_limit_s or math.inf))

    def _batch_size(self) -> int:
        """Small, to learn soon; large enough to keep search cheap and the builders busy."""
        size = min(max(BATCH, self._made // 16), MAX_BATCH) if self._made else FIRST_BATCH
        fleet = self._contest.fleet
        size = max(size, self._contest.builders, 2 * fleet.size)
        size = int(min(size, self._trials_left() - fleet.backlog))
        overdue = self._elapsed_s() > (self._limits.time_limit_s or math.inf)
        while size > 1 and (overdue or time.monotonic() + self._round_s(size) > self._deadline()):
            size -= 1
        return size

    def _build_patience_s(self) -> float:
        """LLVM takes twenty times as long on some loops as on others, for no better code."""
        if self._limits.time_limit_s is None or not self._builds_s:
            return math.inf
        usual_s = statistics.median(self._builds_s)
        return max(STRAGGLER_SLOWDOWN * usual_s, STRAGGLER_SHARE * self._limits.time_limit_s, 1.0)

    def _round_s(self, size: int) -> float:
        """What a round of this many trials is likely to take."""
        trial_s = self._per_trial_s("build") + self._per_trial_s("timing")
        return self._per_trial_s("search") * BATCH + trial_s * size

    def _per_trial_s(self, phase: str) -> float:
        return self._spent[phase] / self._made if self._made else 0.0

    def _trials_left(self) -> float:
        most = self._limits.max_trials
        return math.inf if most is None else most - len(self._history.trial_entries)

    def _deadline(self) -> float:
        """When trials must end. There is no deadline while a first kernel can still be found."""
        if self._contest.best_s == math.inf and not self._contest.fleet.stranded:
            return math.inf
        # However short it is, a play-off checks each kernel, and times it at least once or twice.
        reserve_s = self._play_off_s() + 2 * self._contest.round_s() + EXIT_S
        return self._request.ends_at - reserve_s

    def _play_off_s(self) -> float:
        wanted_s = max(PLAY_OFF_S, PLAY_OFF_ROUNDS * self._contest.round_s())
        wanted_s = max(wanted_s, min(PLAY_OFF_SHARE * self._elapsed_s(), 10 * PLAY_OFF_S))
        wanted_s = min(wanted_s, 0.1 + self._made / 50)
        return min(wanted_s, (self._limits.time_limit_s or math.inf) / 20)

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._request.began

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[float]:
        began = time.monotonic()
        try:
            yield began
        finally:
            self._spent[name] += time.monotonic() - began


def _verdict(measured: Measured) -> str | None:
    return "wrong" if measured.wrong else None if measured.error else "right"
