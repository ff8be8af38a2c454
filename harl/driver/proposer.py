"""The search for one task's schedules. It neither builds nor times them."""

import math
from collections import deque
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import tvm
from tvm import s_tir

from harl.build.workspace import Cap
from harl.core.trial import TraceJson, generated_text
from harl.driver.run import Run
from harl.driver.settings import DRIVER
from harl.driver.task_log import TaskLog
from harl.search_policies.engine.search import Proposal
from harl.search_policies.meta_schedule import spaces
from harl.search_policies.meta_schedule.search import TraceSearch
from harl.search_policies.sketches.plans.schedules import Scheduled, schedule_of, space_of
from harl.search_policies.sketches.plans.stored import StoredPlan

Candidate = Proposal[Scheduled]


class Proposer:
    """Each of the `finders` gives sketches. When those are exhausted, the next one's follow."""

    def __init__(
        self, run: Run, mod: tvm.IRModule, history: TaskLog, finders: Sequence[spaces.SketchFinder]
    ) -> None:
        self._run, self._mod, self._history, self._finders = run, mod, history, deque(finders)
        self._search: TraceSearch | None = None
        self._found: Sequence[spaces.AnySketch] | None = None
        self.cap = Cap(run.request.goal, run.device.target)
        self.queue: list[Candidate] = []
        """Proposals that are to be measured before any new ones."""
        self.first_guess: tuple[str, TraceJson] | None = None
        """The sketch and the trace of a similar computation's winner, which is tried first."""
        self._has_started = bool(history.trials)
        self._expected = list[TraceJson]()
        if any(each.stock_share is None for each in history.similar):
            self._include_stock_sketches()

    def search(self) -> TraceSearch:
        """On first use, it finds the sketches and learns from the stored trials."""
        if self._search is None:
            hardware, learners = self._run.device.hardware, self._run.learners
            self._search = TraceSearch(self._sketches(), hardware, learners, self.cap.admits)
            self._search.recall(self._history.labelled_traces())
            self._search.exclude(trial.program for trial in self._history.conclusive_trials())
        return self._search

    def _sketches(self) -> Sequence[spaces.AnySketch]:
        device = self._run.device
        while self._found is None:
            found = self._finders.popleft()(self._mod, device.target, device.hardware)
            found = [*found, *space_of(self._mod, device.hardware).missing(found, self._known)]
            self._found = found if found or not self._finders else None
        return self._found

    @property
    def needs_plans(self) -> bool:
        """Whether it has still to make a subgraph's quick search for structures."""
        is_next = bool(self._finders) and self._finders[0] is spaces.our_sketches
        return self._found is None and is_next

    def adopt(self, plans: Sequence[StoredPlan]) -> None:
        """Take what that search has found in another process."""
        if plans and self.needs_plans:
            self._finders[0] = lambda mod, _, hardware: space_of(mod, hardware).sketches_from(plans)
            self._sketches()

    @cached_property
    def start(self) -> s_tir.Schedule | None:
        """The best plan's own start, which needs no search. None if there is no plan."""
        sketch = next((each for each in self._sketches() if each.description.starts), None)
        realised = sketch and sketch.realise(np.array(sketch.description.starts[0], np.int64))
        is_admitted = realised and self.cap.admits(realised.candidate)
        return schedule_of(realised.candidate) if realised and is_admitted else None

    @property
    def _known(self) -> list[TraceJson]:
        """Stored kernels whose sketches are searched, whichever the finders give."""
        others = [] if self._history.trials else self._history.similar[:1]
        records = [x for each in (self._history, *others) if (x := each.ranking.incumbent)]
        timed = (each for each in self._history.labelled_traces() if each[1] is not None)
        fastest = [trace for trace, _ in sorted(timed, key=lambda x: x[1] or 0)[: DRIVER.resumed]]
        return [*self._expected, *(self._history.current(x.trace) for x in records), *fastest]

    def next_batch(self, size: int, share_done: float, *, pending: bool) -> list[Candidate]:
        """Take proposals off the queue, after filling it up to `size`."""
        if self.first_guess and (proposal := self.transferred(*self.first_guess)):
            self.queue.append(proposal)
        self.first_guess = None
        if len(self.queue) < size and not self._has_started:
            self.queue += self.search().propose_start()
            self._has_started = True
        if len(self.queue) < size:
            self.queue += self.propose(size - len(self.queue), share_done, pending=pending)
        batch, self.queue = self.queue[:size], self.queue[size:]
        return batch

    def propose(self, size: int, share_done: float, *, pending: bool) -> list[Candidate]:
        """While any results are `pending`, it stays with the sketches that they are to train."""
        while not (proposals := self.search().propose(size, share_done)):
            if pending or self.queue or not self._finders:
                break
            # Plain sketches are only for what TVM refuses to schedule, such as an update in place.
            if self._finders[0] is spaces.plain_sketches and self._history.best_s < math.inf:
                break
            self._search = self._found = None
        return proposals

    def first_choice(self, *, pending: bool) -> list[Candidate]:
        """With no trial to learn from, a search would only find the errors of the model."""
        return self.search().propose_start() or self.propose(1, 0.0, pending=pending)

    def observe(self, labelled: Sequence[tuple[Candidate, float | None]]) -> None:
        if self._search is not None:
            self._search.observe(labelled)

    def expected_gain(self, count: int) -> float | None:
        return self._search.expected_gain(count) if self._search else None

    def transferred(self, sketch: str, trace: TraceJson) -> Candidate | None:
        """Apply the decisions of another run's trace to this task's sketch of the same name."""
        if generated_text(trace := self._history.current(trace)) is None:
            self._include_stock_sketches()
        self._expected.append(trace)
        return self.search().transferred(sketch, trace)

    @cached_property
    def estimate_s(self) -> float:
        """The latency that the prior predicts for the most promising schedule."""
        return self.search().promise_s

    @cached_property
    def inherited_s(self) -> float:
        """The latency of a similar task's best schedule, which is queued first if it fits.

        So a work folder stays useful after a release has changed which operators are fused.
        """
        for other in [] if self._history.trials else self._history.similar:
            best = other.ranking.incumbent
            if best and (trial := other.trials.get(best.id)):
                proposal = self.transferred(trial.sketch or "", trial.trace)
                self.queue[:0] = [proposal] if proposal else []
                return best.latency_s if proposal else math.inf
        return math.inf

    def _include_stock_sketches(self) -> None:
        if self._finders and self._finders[0] is spaces.our_sketches:
            self._finders[0] = spaces.all_our_sketches
