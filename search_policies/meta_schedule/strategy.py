"""`HarlSearch`: the engine behind MetaSchedule's search-strategy interface."""

import tvm_ffi
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from harl.core.errors import HarlError
from harl.core.trial import recorded_latency_s
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.search import Proposal
from harl.search_policies.meta_schedule.search import TraceSearch
from harl.search_policies.meta_schedule.spaces import sketches_of
from harl.search_policies.meta_schedule.stock_builder import build_errors, hasten_builder
from harl.targets.hardware import config_of, hardware_of
from harl.targets.text import same_device
from harl.tir.intrinsics import import_intrinsics
from harl.tir.traces import ignoring_schedule_errors, program_key, to_json

tvm_ffi.register_error(HarlError)  # Else TVM would pass it on as a RuntimeError.

FIRST_BATCH = 16
"""Batches start small, to learn soon, and double: the stock builder restarts for each one."""


class _Shared:
    """What the clones of one strategy have in common. The first task to start seeds it."""

    learners: Learners | None = None
    has_built = False


class _Context:
    """What is needed of a `TuneContext`. That owns the strategy, so holding it would leak both."""

    def __init__(self, context: ms.TuneContext) -> None:
        self.mod, self.target = context.mod, context.target
        self.space_generator, self.seed = context.space_generator, abs(int(context.rand_state))


@derived_object
class HarlSearch(ms.search_strategy.PySearchStrategy):
    """The HARL search, as the `strategy=` of `tune_tir`, `tune_tasks` or `tune_relax`.

    It works with any builder, runner, database and sketches, and starts from the database's records
    for its workload and target. The tasks of one call share a cost model and an agent, seeded by
    the call's `seed`. A `cost_model=` is accepted and not used for the search. As with TVM's own
    strategies, no kernel's output is checked.
    """

    def __init__(self) -> None:
        import_intrinsics()
        self._shared = _Shared()
        self._context: _Context | None = None
        self._search: TraceSearch | None = None
        self._pending: dict[str, Proposal[s_tir.Schedule]] = {}
        self._budget = self._batch_limit = self._proposed = 0

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self._context = _Context(context)

    def pre_tuning(
        self,
        max_trials: int,
        num_trials_per_iter: int,
        design_spaces: list[s_tir.Schedule],
        database: ms.Database | None = None,
        cost_model: ms.CostModel | None = None,
    ) -> None:
        context = self._context
        if context is None or context.mod is None or context.target is None:
            raise HarlError("HarlSearch needs a TuneContext that has a module and a target.")
        if self._shared.learners is None:
            self._shared.learners = Learners(context.seed)
        hasten_builder()
        hardware = hardware_of(context.target)
        sketches = sketches_of(context, design_spaces, hardware)
        self._search = TraceSearch(sketches, hardware, self._shared.learners)
        self._budget, self._batch_limit, self._proposed = max_trials, num_trials_per_iter, 0
        if database is not None and database.has_workload(context.mod):
            _resume(self._search, context, database)

    def post_tuning(self) -> None:
        self._search = None
        self._pending.clear()

    def generate_measure_candidates(self) -> list[ms.MeasureCandidate] | None:
        if self._search is None:
            raise HarlError("HarlSearch was asked for candidates before pre_tuning.")
        count = min(
            self._budget - self._proposed, self._batch_limit, max(FIRST_BATCH, self._proposed)
        )
        proposals = self._search.propose(count, self._proposed / max(self._budget, 1))
        self._proposed += len(proposals)
        self._pending.update({str(proposal.program): proposal for proposal in proposals})
        candidates = [
            ms.MeasureCandidate(p.candidate, ms.arg_info.ArgInfo.from_entry_func(p.candidate.mod))
            for p in proposals
        ]
        # An empty list would use no budget, and the scheduler would ask for ever.
        return candidates or None

    def notify_runner_results(
        self, measure_candidates: list[ms.MeasureCandidate], results: list[ms.runner.RunnerResult]
    ) -> None:
        errors, observed = build_errors(), []
        self._shared.has_built |= not all(errors)
        if errors and not self._shared.has_built:
            cause = (errors[0] or "").strip().splitlines()
            raise HarlError(
                f"None of the first {len(errors)} candidate(s) could be built: "
                + " ... ".join(dict.fromkeys(cause[:1] + cause[-1:]))
            )
        for candidate, result in zip(measure_candidates, results, strict=True):
            if proposal := self._pending.pop(program_key(candidate.sch.mod), None):
                observed.append((proposal, recorded_latency_s(result.run_secs)))
        if self._search is not None:
            self._search.observe(observed)

    def clone(self) -> ms.SearchStrategy:
        twin = HarlSearch()
        twin._shared, twin._context = self._shared, self._context
        return twin


def _resume(search: TraceSearch, context: _Context, database: ms.Database) -> None:
    workload, target = database.commit_workload(context.mod), config_of(context.target)
    key = program_key(workload.mod)
    records = [
        record
        for record in database.get_all_tuning_records()
        if (record.workload.same_as(workload) or program_key(record.workload.mod) == key)
        and (record.target is None or same_device(config_of(record.target), target))
    ]
    search.recall(
        (to_json(record.trace), recorded_latency_s(record.run_secs)) for record in records
    )
    for record in records:
        schedule = s_tir.Schedule(context.mod, seed=1)
        with ignoring_schedule_errors():
            record.trace.apply_to_schedule(schedule, remove_postproc=False)
            search.exclude([program_key(schedule.mod)])
