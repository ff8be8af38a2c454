"""One task of a MetaSchedule call: its candidates, their check, and what their records hold."""

import contextlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from harl.core.errors import HarlError
from harl.core.trial import TraceJson, recorded_latency_s, without_carrier
from harl.measure.host_check import Checkers, HostCheck
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.opening import opening_batch
from harl.search_policies.engine.search import Proposal
from harl.search_policies.meta_schedule.search import TraceSearch
from harl.search_policies.meta_schedule.spaces import (
    AnySketch,
    fallback_sketches,
    is_layout_free,
    sketches_of,
)
from harl.search_policies.meta_schedule.tuning_call import Build, TuningCall
from harl.search_policies.sketches.plans.carried import Fallback, carry, fallback_of
from harl.search_policies.sketches.plans.schedules import PlanKernel, Scheduled, space_of
from harl.search_policies.sketches.plans.sketch import PlanSketch
from harl.targets.hardware import config_of, hardware_of
from harl.targets.text import same_device
from harl.tir.blocks import find, identity
from harl.tir.operator import operator_of
from harl.tir.traces import TraceError, program_key, replay, root_of, to_json

FAILURE_KEY = "harl.failure"
_PREPROCESSED = "meta_schedule.layout_rewrite_preproc"


class Context:
    """What is needed of a `TuneContext`. That owns the strategy, so holding it would leak both."""

    def __init__(self, context: ms.TuneContext) -> None:
        self.mod, self.target, self.name = context.mod, context.target, context.task_name
        self.space_generator, self.seed = context.space_generator, abs(int(context.rand_state))


@dataclass
class _Pending:
    proposal: Proposal[Scheduled]
    recorded: s_tir.Schedule
    """The candidate's. For a plan it is empty until its batch has shown the best fallback."""
    fault: str | None = None


class HostTask:
    """Without a `call` it sees no builder, so it checks nothing and tries no plan."""

    def __init__(self, context: Context, call: TuningCall | None) -> None:
        self._context, self._call = context, call
        self._check: HostCheck | None = None
        self._fallback: Fallback | None = None
        self._pending: dict[int, _Pending] = {}
        self.build_errors: list[str | None] = []
        """The builder's own, for the last batch."""

    def prepare_check(self, checkers: Checkers) -> None:
        context = self._context
        try:
            if self._call:
                self._program = operator_of(context.mod, None, str(context.target.kind.name)).mod
                self._check = HostCheck(checkers, self._program, context.target, self._call.rpc)
        except HarlError as error:
            warnings.warn(
                f"HarlSearch can't check the outputs of {context.name}, so it searches only the "
                f"call's own sketches, unchecked. The reason, as harl.tune gives it: {error}",
                stacklevel=2,
            )

    def start(
        self,
        design_spaces: Sequence[s_tir.Schedule],
        database: ms.Database | None,
        learners: Learners,
        *,
        plans: bool,
    ) -> None:
        context, hardware = self._context, hardware_of(self._context.target)
        records = _records(context, database)
        sketches: list[AnySketch] = [*sketches_of(context, design_spaces, hardware)]
        given = len(sketches)
        if plans and self._check and context.target.kind.name in ("llvm", "cuda"):
            sketches += fallback_sketches(context.mod, context.target, design_spaces, given)
            sketches += space_of(self._program, hardware).sketches(len(sketches))
            best = [without_carrier(trace) for trace, _ in records[:1]]
            sketches += space_of(self._program, hardware).missing(sketches, best)
        self._plans = np.array([isinstance(each, PlanSketch) for each in sketches], bool)
        self._fallbacks = ~self._plans
        if is_layout_free(context.mod):
            self._fallbacks[:given] = False
        self.search = TraceSearch(sketches, hardware, learners)
        self._resume(records)

    def propose(self, count: int, progress: float) -> list[ms.MeasureCandidate]:
        batch = [_Pending(each, self._recorded(each)) for each in self._proposals(count, progress)]
        self._pending |= {identity(each.recorded): each for each in batch}
        if batch and self._call:
            self._call.wrap_next_build(lambda build: self._built(batch, build))
        return [
            ms.MeasureCandidate(each, ms.arg_info.ArgInfo.from_entry_func(each.mod))
            for each in (pending.recorded for pending in batch)
        ]

    def observe(
        self, candidates: Sequence[ms.MeasureCandidate], results: Sequence[ms.runner.RunnerResult]
    ) -> None:
        """The call's callbacks come next, and record each candidate's trace as it is then."""
        timed = [
            (pending, recorded_latency_s(result.run_secs))
            for candidate, result in zip(candidates, results, strict=True)
            if (pending := self._pending.pop(identity(candidate.sch), None))
        ]
        for pending, latency_s in timed:
            is_plan = isinstance(pending.proposal.candidate, PlanKernel)
            if latency_s and not is_plan and self._fallbacks[pending.proposal.sketch]:
                self._offer(Fallback(to_json(pending.recorded.trace), latency_s))
        for pending, _ in timed:
            # With no fallback its trace stays empty, and a database never applies such a record.
            if self._fallback and isinstance(kernel := pending.proposal.candidate, PlanKernel):
                carry(pending.recorded, self._fallback, kernel.plan, self._program["main"])
            if pending.fault is not None:  # A record has no field for the reason.
                pending.recorded.annotate(root_of(pending.recorded), FAILURE_KEY, pending.fault)
        self.search.observe((pending.proposal, latency_s) for pending, latency_s in timed)

    def _proposals(self, count: int, progress: float) -> list[Proposal[Scheduled]]:
        if self._fallback or not self._plans.any():
            return self.search.propose(count, progress)
        return opening_batch(self.search, count, self._fallbacks, self._plans)

    def _recorded(self, proposal: Proposal[Scheduled]) -> s_tir.Schedule:
        if isinstance(proposal.candidate, PlanKernel):
            return s_tir.Schedule(self._context.mod, seed=1)
        return proposal.candidate

    def _built(self, batch: Sequence[_Pending], build: Build) -> list[ms.builder.BuilderResult]:
        """The call's builder gets each plan's own kernel. A wrong kernel counts as not built."""
        mods = [each.proposal.candidate.mod for each in batch]
        results = list(build([ms.builder.BuilderInput(mod, self._context.target) for mod in mods]))
        self.build_errors = [each.error_msg for each in results]
        if self._check is None:
            return results
        built = [n for n, error in enumerate(self.build_errors) if error is None]
        # A builder drops the block that packs layout-free weights, so that kernel takes others.
        kernels = [
            (mods[n], None if _packs_weights(mods[n]) else Path(results[n].artifact_path))
            for n in built
        ]
        for n, fault in zip(built, self._check.faults(kernels), strict=True):
            if fault is not None:
                results[n] = ms.builder.BuilderResult(results[n].artifact_path, fault)
                batch[n].fault = fault
        return results

    def _offer(self, fallback: Fallback) -> None:
        if self._fallback is None or fallback.latency_s < self._fallback.latency_s:
            self._fallback = fallback

    def _resume(self, records: Sequence[tuple[TraceJson, float | None]]) -> None:
        """Only a fallback that a plan has had is known to have been checked."""
        self.search.recall((without_carrier(trace), latency_s) for trace, latency_s in records)
        for trace, _ in records:
            if fallback := fallback_of(trace):
                self._offer(fallback)
            else:
                with contextlib.suppress(TraceError):
                    self.search.exclude([program_key(replay(self._context.mod, trace).mod)])


def _records(
    context: Context, database: ms.Database | None
) -> list[tuple[TraceJson, float | None]]:
    """The traces of this workload and this kind of device, with their latencies. Fastest first."""
    if database is None or not database.has_workload(context.mod):
        return []
    workload, target = database.commit_workload(context.mod), config_of(context.target)
    key = program_key(workload.mod)
    records = [
        (to_json(record.trace), recorded_latency_s(record.run_secs))
        for record in database.get_all_tuning_records()
        if (record.workload.same_as(workload) or program_key(record.workload.mod) == key)
        and (record.target is None or same_device(config_of(record.target), target))
    ]
    return sorted(records, key=lambda each: each[1] or math.inf)


def _packs_weights(mod: tvm.IRModule) -> bool:
    return any(_PREPROCESSED in each.annotations for each in find(mod["main"].body, s_tir.SBlock))
