"""One task's trials. A round proposes schedules, measures them, logs them and learns from them."""

import math
import time
from collections.abc import Callable, Sequence
from functools import cached_property

from msgspec import convert
from msgspec.structs import asdict
from tvm import s_tir

from harl.driver.proposer import Candidate, Proposer
from harl.driver.run import Run
from harl.driver.settings import DRIVER
from harl.driver.task_log import TaskLog
from harl.measure.arguments import checked_on
from harl.measure.check import Argument
from harl.measure.device_runner import Timing
from harl.measure.measurer import Deadline, MeasureCandidate, Measurer, MeasureResult
from harl.measure.reference import Reference
from harl.search_policies.meta_schedule.spaces import SketchFinder
from harl.search_policies.sketches.contraction import divides_an_index
from harl.search_policies.sketches.plans.schedules import buildable, schedule_of
from harl.store.entries import AgentEntry, DefaultEntry, PredictionEntry, TrialEntry, WinnerEntry
from harl.tir.blocks import blocks_of
from harl.tir.operator import Operator
from harl.tir.traces import to_json


class Task:
    """An operator is `required` to have a measured kernel. A subgraph may take an untimed one."""

    def __init__(
        self,
        run: Run,
        operator: Operator,
        arguments: Sequence[Argument],
        finders: Sequence[SketchFinder],
        *,
        required: bool,
    ) -> None:
        self._run, self.operator, self.arguments, self.required = run, operator, arguments, required
        self.history = TaskLog(run, operator, arguments)
        self.ranking = self.history.ranking
        self.proposer = Proposer(run, operator.mod, self.history, finders)
        self.new_trials = 0
        self.exhausted = False
        """Whether every schedule has been tried."""
        self.error: str | None = None
        """Why it can't be tuned."""
        self._inputs = checked_on(operator.mod, arguments) if required else None
        self._measuring: dict[str, tuple[Candidate, float]] = {}
        """The submitted proposals, with the seconds that each took to propose."""

    def prepare(self) -> None:
        """Describe its sketches, while a worker builds its reference."""
        _ = self.reference, self.proposer.search()

    def round(
        self, size: int, share_done: float, deadline: Deadline, tasks: int, done: Callable[[], None]
    ) -> None:
        """`done` is called after each trial. On remote boards, some may still run on return."""
        budget, proposer, measurer = self._run.budget, self.proposer, self.measurer
        budget.note_round()
        with budget.phase("search") as began:
            is_first = not (self.new_trials or self._measuring)
            if self.required and is_first and not self.history.best_stock:
                proposer.queue += proposer.search().propose_stock()  # For `result.database`.
            proposals = proposer.next_batch(size, share_done, pending=self._has_pending)
            search_s = (time.monotonic() - began) / max(len(proposals), 1)
        if update := proposer.search().take_update():
            self.history.record(AgentEntry(task=self.history.task.id, **vars(update)))
        self.exhausted = not proposals and not measurer.backlog
        with budget.phase("build"):
            # A kernel that is built by then can still be timed before the deadline.
            built_by = deadline() - budget.per_trial_s("timing") * len(proposals) / 2
            built_by = min(built_by, self._first_build_deadline())
            limits, candidates = (built_by, budget.build_patience_s(tasks)), []
            for proposal in proposals:
                self._measuring[key := self._run.new_id()] = proposal, search_s
                candidates.append(MeasureCandidate(key, buildable(proposal.candidate), *limits))
            measurer.submit(candidates)
        self.collect(deadline, done, drain=not proposals)
        if self.required and self.history.best_s == math.inf and time.monotonic() > built_by:
            self._measure_default(math.inf)

    def collect(self, deadline: Deadline, done: Callable[[], None], *, drain: bool) -> None:
        """Log the results as they arrive, then train the search on them."""
        labelled, budget = [], self._run.budget
        with budget.phase("timing"):
            for result in self.measurer.results(deadline, drain=drain):
                proposal, search_s = self._measuring.pop(result.id)
                self.history.record(trial := self._trial(proposal, search_s, result))
                self.new_trials += 1
                budget.note_trial(result.built.seconds)
                done()
                if not trial.transient:
                    labelled.append((proposal, self.history.label(trial)))
            self._run.log.sync()
        with budget.phase("search"):
            self.proposer.observe(labelled)

    def predict(self) -> None:
        """With no trial to spend, take the cost model's best choice that passes the check."""
        for _ in range(DRIVER.build_attempts):
            with self._run.budget.phase("search"):
                proposals = self.proposer.first_choice(pending=self._has_pending)
            if proposals and (trial := self.checked_trial(proposals[0])):
                self.history.record(convert(asdict(trial), PredictionEntry))
            elif proposals:  # Reporting the failure steers the next attempt to another sketch.
                self.proposer.observe([(proposals[0], None)])
            if self.ranking.incumbent or not proposals:
                return

    def remeasure(self, seconds: float, deadline: float) -> None:
        """Time the best kernels again, and log the winner if any of them is right."""
        run = self._run
        with run.budget.phase("play_off"):
            if self.history.best_s < math.inf:
                self._measure_default(deadline)
            elif self.required and any(map(divides_an_index, blocks_of(self.operator.mod))):
                run.say("No schedule has passed: TVM miscompiles many in which an index divides.")
                self._measure_default(math.inf)
            winner = self.measurer.remeasure(seconds, deadline)
        if winner is None or not (winner.device or self.is_checked):
            return
        if winner.device is None:
            run.say("No board was free for the final re-measurement, so the incumbent wins.")
        entry = WinnerEntry(
            task=self.history.task.id,
            goal=run.request.goal,
            source=winner.id,
            latency_s=winner.latency_s,
            samples_s=winner.samples_s,
            device=winner.device,
            inputs=self._inputs,
        )
        self.history.record(entry)

    @cached_property
    def reference(self) -> Reference:
        run, mod = self._run, self.operator.mod
        return Reference(run.pool, run.device, mod, self.arguments, thorough=self.required)

    @property
    def has_reference(self) -> bool:
        return "reference" in vars(self)

    @cached_property
    def measurer(self) -> Measurer:
        run = self._run
        return Measurer(run.pool, self.reference, self.ranking, self.history.reject, run.say)

    @property
    def _has_pending(self) -> bool:
        return "measurer" in vars(self) and self.measurer.backlog > 0

    @property
    def expected_s(self) -> float:
        """The best latency so far, or the prior's estimate while there is no kernel."""
        return self.history.best_s if self.history.best_s < math.inf else self.proposer.estimate_s

    @property
    def hopeless(self) -> bool:
        return self.history.best_s == math.inf and self.new_trials >= DRIVER.hopeless_trials

    @property
    def is_checked(self) -> bool:
        """Whether the incumbent has run on this call's sample inputs."""
        return bool(self.new_trials) or self.history.is_checked_on(self._inputs)

    @property
    def settled(self) -> bool:
        return self.ranking.settled and self.history.is_checked_on(self._inputs)

    def untimed(self, *, another: bool = False) -> s_tir.Schedule | None:
        """The most promising schedule of a task with no trial. `another` drops the last one."""
        queue = self.proposer.queue
        if not (queue or another or self.new_trials) and (start := self.proposer.start):
            return start
        queue[:another] = [proposal for proposal, _ in self._measuring.values()]
        self._measuring.clear()
        queue += [] if queue else self.proposer.propose(1, 0.0, pending=self._has_pending)
        return schedule_of(queue[0].candidate) if queue else None

    def checked_trial(self, proposal: Candidate) -> TrialEntry | None:
        """Check and time a proposal, without logging it. None unless its output is right."""
        self.measurer.submit([MeasureCandidate(self._run.new_id(), buildable(proposal.candidate))])
        ends_at, measurer = self._run.request.ends_at, self.measurer
        results = measurer.results(lambda: ends_at if measurer.stranded else math.inf, drain=True)
        trials = [self._trial(proposal, 0.0, result) for result in results]
        return next((trial for trial in trials if trial.latency_s), None)

    def _trial(self, proposal: Candidate, search_s: float, result: MeasureResult) -> TrialEntry:
        trial = TrialEntry(
            id=result.id,
            task=self.history.task.id,
            trace=to_json(proposal.candidate.trace),
            sketch=self.proposer.search().sketches[proposal.sketch].description.name,
            origin=proposal.origin.name.lower(),
            program=str(proposal.program),
            predicted_s=proposal.predicted_s if self._run.request.goal.by_latency else None,
            latency_s=None,
            error=None,
            workspace_bytes=result.built.workspace_bytes,
            # Each argument is read or written at least once.
            traffic_bytes=max(proposal.traffic_bytes, sum(each.bytes for each in self.arguments)),
            device=result.device,
            seconds={"search": search_s, "build": result.built.seconds, "timing": result.seconds},
            finished_at_s=self._run.budget.elapsed_s(),
        )
        if isinstance(outcome := result.outcome, Timing):
            trial.latency_s, trial.margin, trial.check = outcome.latency_s, outcome.margin, "right"
            trial.samples_s, trial.rival_samples_s = outcome.samples_s, outcome.incumbent_samples_s
        else:
            trial.error, trial.transient = outcome.reason, outcome.transient
            trial.check = "wrong" if outcome.wrong_output else None
        return trial

    def _first_build_deadline(self) -> float:
        """A first build may overrun the time limit: briefly, if the default can replace it."""
        if self._run.device.gpu is not None or self.history.default:
            return math.inf
        patience_s = DRIVER.first_build_s + DRIVER.straggler_slowdown * self.reference.build_s
        return max(self._run.request.ends_at, time.monotonic() + patience_s)

    def _measure_default(self, deadline: float) -> None:
        """Enter the unscheduled program, so that no result is slower. A GPU has no default."""
        if self._run.device.gpu is not None or self.history.default:
            return
        reference, key = self.reference, self._run.new_id()
        entry = DefaultEntry(
            id=key,
            task=self.history.task.id,
            trace=to_json(reference.schedule.trace),
            latency_s=reference.latency_s,
            reordered=reference.reordered,
        )
        most_s = DRIVER.default_slowdown * self.history.best_s + DRIVER.default_cheap_s
        if reference.latency_s < most_s:
            self.measurer.abandon()
            self.measurer.submit([MeasureCandidate(key, reference.schedule.mod, deadline)])
            for result in self.measurer.results(lambda: deadline, drain=True):
                if isinstance(timed := result.outcome, Timing):
                    entry.latency_s, entry.margin = timed.latency_s, timed.margin
                    entry.workspace_bytes = result.built.workspace_bytes
                    break
        self.history.record(entry)
