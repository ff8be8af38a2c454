"""One task's part in a run. A round of it: propose, build, time, store, learn."""

from __future__ import annotations

import dataclasses
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property

from tvm import s_tir

from harl.build.pool import Job
from harl.build.workspace import Cap
from harl.driver.run import Run
from harl.measure.check import Argument
from harl.measure.device_runner import Measured
from harl.measure.fleet import Deadline, Outcome
from harl.measure.measurer import FINALISTS, Contest
from harl.search_policies.engine.search import Proposal
from harl.search_policies.meta_schedule.search import Task
from harl.search_policies.meta_schedule.spaces import SketchFinder, plain_sketches
from harl.store.history import History
from harl.tir.operator import Operator
from harl.tir.traces import REFUSALS, replay, to_json

HOPELESS_TRIALS = 48
"""A task whose first trials all fail is given up after this many."""
DEFAULT_SLOWDOWN, DEFAULT_CHEAP_S = 3, 0.05
"""The default schedule competes unless it has taken this many times the best, and this long."""


@dataclasses.dataclass(frozen=True)
class _Entered:
    proposal: Proposal[s_tir.Schedule]
    sketch: str
    search_s: float


class Tuner:
    """The `finders` give sketches. When one's are used up, the search goes on in the next's."""

    def __init__(
        self,
        run: Run,
        operator: Operator,
        arguments: Sequence[Argument],
        finders: Sequence[SketchFinder],
    ) -> None:
        self._run, self.operator, self._arguments = run, operator, arguments
        self.history = History.of(
            run.log, operator.name, operator.workload, run.site.target, run.request.goal
        )
        self.cap = Cap(run.request.goal, run.site.target)
        self.started = self.exhausted = False
        self.trouble: str | None = None
        """Why it was given up."""
        self.made = 0
        """This run's trials."""
        self._finders = deque(finders)
        self._task: Task | None = None
        self._entered: dict[str, _Entered] = {}
        self._ahead: list[Proposal[s_tir.Schedule]] = []
        """Proposed for `untimed`, and still to be tried."""

    @cached_property
    def contest(self) -> Contest:
        """Making it starts the build of its reference."""
        run = self._run
        mod, say = self.operator.mod, run.progress.say
        return Contest(run.pool, mod, run.site, self._arguments, say, run.request.goal)

    @property
    def best_s(self) -> float:
        """Infinity while it has no kernel."""
        return self.contest.best_s if self.started else self._stored_s

    @property
    def hopeless(self) -> bool:
        return self.best_s == math.inf and self.made >= HOPELESS_TRIALS

    @cached_property
    def estimate_s(self) -> float:
        """The prior's, for its most promising schedule."""
        return self._search_task().search.promise_s

    @cached_property
    def inherited_s(self) -> float:
        """The latency of a like task's best schedule, if that fits this one. It is tried first."""
        if self.history.trial_entries or (found := self.history.predecessor()) is None:
            return math.inf
        sketch, record = found
        proposal = self._search_task().transferred(sketch, record.trace)
        self._ahead[:0] = [proposal] if proposal else []
        return (proposal and record.latency_s) or math.inf

    def prepare(self) -> None:
        """Have the reference built meanwhile."""
        if not self.history.trial_entries:
            _ = self.contest

    def start(self, deadline: Deadline) -> None:
        """Earlier runs' best, and stock TVM's, compete again. They are not trials."""
        if self.started:
            return
        history, contest = self.history, self.contest
        trials, leader = history.ranked(history.trial_records()), history.leader()
        field = [leader[0]] if leader else []
        field += trials[: FINALISTS // 2] + history.fastest_stock()[:FINALISTS]
        self.started, unfit = True, 0
        self._run.begin()
        for record in {record.id: record for record in field}.values():
            try:
                mod = replay(contest.mod, record.trace).mod
            except REFUSALS:
                unfit += 1
                continue
            known_s = record.latency_s if record in trials[:FINALISTS] else None
            contest.enter(record.id, mod, known_s=known_s, traffic_bytes=record.traffic_bytes)
        if unfit:
            self._run.progress.say(f"Skipped {unfit} stored record(s) that this TVM can't replay.")
        deque(contest.outcomes(deadline, drain=True), maxlen=0)

    def round(
        self, size: int, share_done: float, deadline: Deadline, tasks: int, done: Callable[[], None]
    ) -> None:
        """`done` is called after each trial. On boards, some may be left under way."""
        budget, fleet = self._run.budget, self.contest.fleet
        with budget.phase("search") as clock:
            if len(self._ahead) < size:
                self._ahead += self._propose(size - len(self._ahead), share_done)
            proposals, self._ahead = self._ahead[:size], self._ahead[size:]
            search_s = (time.monotonic() - clock) / max(len(proposals), 1)
        if not proposals and not fleet.backlog:
            self.exhausted = True
            return
        with budget.phase("build"):
            # What is built by then can still be timed.
            built_by = deadline() - budget.per_trial_s("timing") * len(proposals) / 2
            for proposal in proposals:
                self._enter(proposal, search_s, built_by, budget.build_patience_s(tasks))
            fleet.await_builds()
        self.learn(deadline, done, drain=not proposals)

    def learn(self, deadline: Deadline, done: Callable[[], None], *, drain: bool) -> None:
        """Store outcomes as they come, then teach them to the search."""
        results, budget = [], self._run.budget
        with budget.phase("timing"):
            for outcome in self.contest.outcomes(deadline, drain=drain):
                if entered := self._entered.pop(outcome.name, None):
                    cost = self._store(entered, outcome)
                    done()
                    if not outcome.built.timed_out:  # That says nothing about its speed.
                        results.append((entered.proposal, cost))
        if self._task is not None:
            with budget.phase("search"):
                self._task.search.observe(results)

    def play_off(self, seconds: float, deadline: float) -> bool:
        """Settle the winner, and store it. False if no kernel is right."""
        run = self._run
        with run.budget.phase("play_off"):
            self._enter_default(deadline)
            winner = self.contest.play_off(seconds, deadline)
        if winner is None:
            return False
        if winner.device is None:
            run.progress.say("No board was free for the play-off, so the fastest trial wins.")
        run.record(
            "winner",
            task=self.history.task["id"],
            goal=dataclasses.asdict(run.request.goal),
            source=winner.name,
            latency_s=winner.latency_s,
            samples_s=winner.samples_s,
            device=winner.device,
        )
        return True

    def untimed(self) -> s_tir.Schedule | None:
        """The most promising schedule, for a task that has had no trial."""
        self._ahead[:0] = [entered.proposal for entered in self._entered.values()]
        self._entered.clear()
        if not self._ahead:
            self._ahead = self._propose(1, 0.0)
        return self._ahead[0].candidate if self._ahead else None

    def reject_untimed(self) -> None:
        del self._ahead[0]

    def job(self, schedule: s_tir.Schedule) -> Job:
        return self._run.site.job(schedule.mod, self._run.pool.workers.new_path(".so"))

    def close(self) -> None:
        if self.started:
            self.contest.close()

    @cached_property
    def _stored_s(self) -> float:
        leader = self.history.leader()
        return math.inf if leader is None else leader[0].latency_s or leader[1]

    def _propose(self, size: int, share_done: float) -> list[Proposal[s_tir.Schedule]]:
        while True:
            search = self._search_task().search
            proposals = search.propose(size, share_done)
            if (update := search.take_update()) is not None and self.started:
                figures = dataclasses.asdict(update)
                self._run.record("agent", task=self.history.task["id"], **figures)
            # TVM refuses to schedule some programs, such as an update in place.
            last_resort = self._finders and self._finders[0] is plain_sketches
            waiting = self._ahead or (self.started and self.contest.backlog)
            if (
                proposals
                or waiting
                or not self._finders
                or (last_resort and self.best_s < math.inf)
            ):
                return proposals
            self._task = None

    def _search_task(self) -> Task:
        site, history = self._run.site, self.history
        while self._task is None:
            sketches = self._finders.popleft()(self.operator.mod, site.target, site.hardware)
            if sketches or not self._finders:
                self._task = Task(sketches, site.hardware, self._run.learners, self.cap.admits)
                records = history.trial_records() + history.stock_records()
                self._task.recall((record.trace, history.lesson(record)) for record in records)
                self._task.search.exclude(entry.get("program") for entry in history.trial_entries)
        return self._task

    def _enter(
        self,
        proposal: Proposal[s_tir.Schedule],
        search_s: float,
        built_by: float,
        patience_s: float,
    ) -> None:
        name = self._run.new_name()
        sketch = self._search_task().sketches[proposal.sketch].description.name
        self._entered[name] = _Entered(proposal, sketch, search_s)
        self.contest.enter(
            name,
            proposal.candidate.mod,
            built_by=built_by,
            patience_s=patience_s,
            traffic_bytes=self._traffic_bytes(proposal),
        )

    def _traffic_bytes(self, proposal: Proposal[s_tir.Schedule]) -> int:
        """Each argument is moved at least once."""
        return max(proposal.traffic_bytes, sum(argument.bytes for argument in self._arguments))

    def _store(self, entered: _Entered, outcome: Outcome) -> float | None:
        proposal, measured, run = entered.proposal, outcome.measured, self._run
        record = self.history.add_trial(
            id=outcome.name,
            run=run.id,
            sketch=entered.sketch,
            program=proposal.program,
            predicted_s=proposal.predicted_s if run.request.goal.by_latency else None,
            latency_s=measured.latency_s,
            workspace_bytes=outcome.built.workspace_bytes,
            traffic_bytes=self._traffic_bytes(proposal),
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
            finished_at_s=run.budget.elapsed_s(),
            trace=to_json(proposal.candidate.trace),
        )
        self.made += 1
        run.budget.note_trial(outcome.built.seconds)
        return self.history.lesson(record)

    def _enter_default(self, deadline: float) -> None:
        """So that no result is slower than the program as it was given. A GPU has no default."""
        contest, history = self.contest, self.history
        if contest.site.gpu is not None or contest.best_s == math.inf or history.default_record():
            return
        schedule, reordered = contest.reference
        name, latency_s, workspace_bytes = self._run.new_name(), contest.reference_s, None
        if latency_s < DEFAULT_SLOWDOWN * contest.best_s + DEFAULT_CHEAP_S:
            contest.enter(name, schedule.mod, built_by=deadline)
            for outcome in contest.outcomes(lambda: deadline, drain=True):
                if outcome.name == name and outcome.measured.latency_s:
                    latency_s = outcome.measured.latency_s
                    workspace_bytes = outcome.built.workspace_bytes
        self._run.record(
            "default",
            id=name,
            task=history.task["id"],
            latency_s=latency_s,
            workspace_bytes=workspace_bytes,
            reordered=reordered,
            trace=to_json(schedule.trace),
        )


def _verdict(measured: Measured) -> str | None:
    return "wrong" if measured.wrong else None if measured.error else "right"
