"""One task of an Ansor script: its states and plans, their check, and what their records hold."""

import contextlib
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tvm
from tvm import auto_scheduler
from tvm.auto_scheduler.loop_state import StateObject
from tvm.auto_scheduler.measure import (
    MAX_FLOAT,
    BuildResult,
    MeasureErrorNo,
    MeasureInput,
    MeasureResult,
)

from harl.core.errors import HarlError
from harl.core.trial import Failure, describing, recorded_latency_s
from harl.kernels.program import Program, UnsupportedError
from harl.search_policies.ansor.carrier import without_text
from harl.search_policies.ansor.check import StateCheck
from harl.search_policies.ansor.expansion import Carried, carried_by, carrying, dag_digest
from harl.search_policies.ansor.layouts import PACKED_AHEAD, in_panels
from harl.search_policies.ansor.measuring import Harness
from harl.search_policies.ansor.reader import program_of
from harl.search_policies.ansor.sketch import Options, StateSketch, program_key
from harl.search_policies.ansor.steps import Step, state_of, steps_of
from harl.search_policies.ansor.targets import PLAN_KINDS, hardware_of
from harl.search_policies.ansor.templates import Template, searched
from harl.search_policies.ansor.worker import discard
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.opening import opening_batch
from harl.search_policies.engine.search import Point, Search
from harl.search_policies.sketches.plans.sketch import PlanSketch, PlanSpace
from harl.search_policies.sketches.plans.stored import StoredPlan
from harl.store.ansor_log import Record

Candidate: TypeAlias = "StateObject | StoredPlan"
_NO_FALLBACK = "no stock state has passed yet, which the record of this plan could fall back on"


class _Fallback(NamedTuple):
    """A stock state that has been built, checked and timed."""

    latency_s: float
    steps: list[Step]


class HostTask:
    def __init__(
        self,
        task: auto_scheduler.SearchTask,
        templates: Sequence[Template],
        options: Options,
        learners: Learners,
        records: Sequence[Record],
    ) -> None:
        self._task, self._hardware, self._check = task, hardware_of(task), _check_of(task)
        self._fallback: _Fallback | None = None
        self.states: list[StateSketch] = []
        copies = options.moves_stages and not self._hardware.gpu
        for number, template in enumerate(searched(task, templates, copies=copies)):
            with contextlib.suppress(tvm.TVMError):
                self.states.append(StateSketch(number, task, template, options, self._hardware))
        has_plans = options.plans and self._check and task.target.kind.name in PLAN_KINDS
        self._plans = self._plan_sketches(records) if has_plans else []
        self.search = Search[Candidate]([*self.states, *self._plans], self._hardware, learners)
        self._resume(records)

    def measure(
        self, count: int, progress: float, harness: Harness
    ) -> list[tuple[MeasureInput, MeasureResult]]:
        """Up to `count` new candidates, as their records hold them."""
        if self._fallback or not self._plans:
            batch = self.search.propose(count, progress)
        else:
            is_plan = np.arange(len(self.search.sketches)) >= len(self.states)
            batch = opening_batch(self.search, count, ~is_plan, is_plan)
        if not batch:
            return []
        results = self._results(
            [MeasureInput(self._task, self._state(x.candidate)) for x in batch], harness
        )
        for each, result in zip(batch, results, strict=True):
            if each.sketch < len(self.states) and (latency_s := latency_of(result)):
                self._offer(_Fallback(latency_s, steps_of(self._task, each.candidate)))
        self.search.observe(zip(batch, map(latency_of, results), strict=True))
        recorded = []
        for each, result in zip(batch, results, strict=True):
            if isinstance(each.candidate, StoredPlan) and not (self._fallback or result.error_no):
                failure = MeasureErrorNo.INSTANTIATION_ERROR, _NO_FALLBACK
                result = MeasureResult([MAX_FLOAT], *failure, result.all_cost, result.timestamp)
            harness.record(state := self._state(each.candidate), result)
            recorded.append((MeasureInput(self._task, state), result))
        return recorded

    def _results(self, inputs: Sequence[MeasureInput], harness: Harness) -> list[MeasureResult]:
        """A kernel that fails its check counts as not built, so that the runner passes it over."""
        builds = harness.build(inputs)
        if self._check is not None:
            failures = self._check.failures(builds, harness.board, harness.device)
            builds = list(map(_failed, builds, failures))
        return harness.run(inputs, builds)

    def _state(self, candidate: Candidate) -> StateObject:
        if not isinstance(candidate, StoredPlan):
            return candidate
        latency_s, steps = self._fallback or (0.0, [])
        carried = Carried(1, candidate, self._panel, *self._digests, fallback_s=latency_s)
        return state_of(self._task, carrying(self._task.compute_dag, steps, carried))

    def _offer(self, fallback: _Fallback) -> None:
        self._fallback = min(self._fallback or fallback, fallback, key=lambda each: each.latency_s)

    def _plan_sketches(self, records: Sequence[Record]) -> list[PlanSketch[Candidate]]:
        dag, lanes = self._task.compute_dag, self._hardware.lanes(4)
        packed = in_panels(dag, lanes) if self._task.layout_rewrite_option == PACKED_AHEAD else None
        self._panel, self._digests = (
            lanes if packed else 0,
            (dag_digest(dag), dag_digest(packed or dag)),
        )
        try:
            program: Program = program_of(packed or dag)
        except UnsupportedError:
            return []
        space = PlanSpace[Candidate](lambda: program, self._hardware, lambda plan, _: plan)
        found = space.sketches(len(self.states))
        ranked = sorted(records, key=lambda each: each.latency_s or math.inf)
        best = [describing(x.plan) for x in map(self._carried, ranked) if x][:1]
        return found + space.missing([*self.states, *found], best)

    def _carried(self, record: Record) -> Carried | None:
        """None unless it has a plan for this task's layout of the weights."""
        carried = carried_by(record.steps)
        return carried if carried and carried.program == self._digests[1] else None

    def _resume(self, records: Sequence[Record]) -> None:
        """Only a fallback that a plan has had is known to have been checked."""
        results, unfit = list[tuple[Point | None, float | None]](), 0
        for record in records:
            steps, text = without_text(record.steps)
            try:
                key = program_key(state_of(self._task, steps))
            except tvm.TVMError:
                unfit += 1
                continue
            if text is None:
                self.search.exclude([key])
                results.append((self._point_of_state(steps), record.latency_s))
            elif self._plans and (carried := self._carried(record)):
                self.search.exclude([carried.plan.key])
                results.append((self._point_of_plan(carried.plan), record.latency_s))
                if steps and carried.fallback_s > 0:
                    self._offer(_Fallback(carried.fallback_s, steps))
        self.search.observe((point, latency_s) for point, latency_s in results if point)
        if unfit:
            warnings.warn(
                f"Skipped {unfit} record(s) whose steps don't apply to their task.", stacklevel=2
            )

    def _point_of_state(self, steps: list[Step]) -> Point | None:
        """Its sketch is the longest that it begins with."""
        ranked = sorted(enumerate(self.states), key=lambda each: -len(each[1].template.steps))
        return next(
            (Point(n, x.recover(steps)) for n, x in ranked if x.template.matches(steps)), None
        )

    def _point_of_plan(self, plan: StoredPlan) -> Point | None:
        found = enumerate(
            (each.recover(describing(plan)) for each in self._plans), len(self.states)
        )
        return next((Point(n, decisions) for n, decisions in found if decisions is not None), None)


def latency_of(result: MeasureResult) -> float | None:
    return None if result.error_no else recorded_latency_s(cost.value for cost in result.costs)


def _check_of(task: auto_scheduler.SearchTask) -> StateCheck | None:
    try:
        return StateCheck(task)
    except HarlError as error:
        warnings.warn(
            f"HarlPolicy can't check the outputs of {task.desc or task.workload_key}, so it "
            f"searches only Ansor's sketches, unchecked. {error}",
            stacklevel=2,
        )
        return None


def _failed(built: BuildResult, failure: Failure | None) -> BuildResult:
    if failure is None:
        return built
    discard(built)
    number = MeasureErrorNo.WRONG_ANSWER if failure.wrong_output else MeasureErrorNo.RUNTIME_DEVICE
    return BuildResult(None, [], number, failure.reason, built.time_cost)
