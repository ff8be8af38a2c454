"""`HarlSearch`: the engine behind MetaSchedule's search-strategy interface."""

import tvm_ffi
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from harl.core.errors import HarlError
from harl.measure.host_check import Checkers
from harl.search_policies.engine.learners import Learners
from harl.search_policies.meta_schedule.host_task import Context, HostTask
from harl.search_policies.meta_schedule.tuning_call import TuningCall
from harl.tir.intrinsics import import_intrinsics

tvm_ffi.register_error(HarlError)  # Else TVM would pass it on as a RuntimeError.

FIRST_BATCH = 16
"""Batches start small, to learn soon, and double: the stock builder restarts for each one."""


class _Shared:
    """What the clones of one strategy have in common. The first task to start seeds it."""

    def __init__(self) -> None:
        self.learners: Learners | None = None
        self.checkers = Checkers()
        self.has_built = False


@derived_object
class HarlSearch(ms.search_strategy.PySearchStrategy):
    """The HARL search, as the `strategy=` of `tune_tir`, `tune_tasks` or `tune_relax`.

    It works with any builder, runner, database and sketches, and starts from the database's records
    for its workload and target. Each kernel's output is checked before it is timed. The tasks of
    one call share a cost model and an agent, seeded by the call's `seed`. A `cost_model=` is
    accepted and not used for the search.

    Args:
        plans: Whether a CPU's search has HARL's generated kernels too, beside the call's sketches.
    """

    def __init__(self, *, plans: bool = True) -> None:
        import_intrinsics()
        self._plans, self._shared = plans, _Shared()
        self._context: Context | None = None
        self._task: HostTask | None = None
        self._budget = self._batch_limit = self._proposed = 0

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self._context = Context(context)

    def pre_tuning(
        self,
        max_trials: int,
        num_trials_per_iter: int,
        design_spaces: list[s_tir.Schedule],
        database: ms.Database | None = None,
        cost_model: ms.CostModel | None = None,
    ) -> None:
        context, shared = self._context, self._shared
        if context is None or context.mod is None or context.target is None:
            raise HarlError("HarlSearch needs a TuneContext that has a module and a target.")
        shared.learners = shared.learners or Learners(context.seed)
        if call := TuningCall.current():
            call.hasten_builder()
        self._task = HostTask(context, call)
        self._task.prepare_check(shared.checkers)
        self._task.start(design_spaces, database, shared.learners, plans=self._plans)
        self._budget, self._batch_limit, self._proposed = max_trials, num_trials_per_iter, 0

    def post_tuning(self) -> None:
        self._task = None

    def generate_measure_candidates(self) -> list[ms.MeasureCandidate] | None:
        if self._task is None:
            raise HarlError("HarlSearch was asked for candidates before pre_tuning.")
        count = min(
            self._budget - self._proposed, self._batch_limit, max(FIRST_BATCH, self._proposed)
        )
        if count <= 0:
            return None
        candidates = self._task.propose(count, self._proposed / self._budget)
        self._proposed += len(candidates)
        # An empty list would use no budget, and the scheduler would ask for ever.
        return candidates or None

    def notify_runner_results(
        self, measure_candidates: list[ms.MeasureCandidate], results: list[ms.runner.RunnerResult]
    ) -> None:
        if self._task is None:
            return
        errors = self._task.build_errors
        self._shared.has_built |= not all(errors)
        if errors and not self._shared.has_built:
            cause = (errors[0] or "").strip().splitlines()
            raise HarlError(
                f"None of the first {len(errors)} candidate(s) could be built: "
                + " ... ".join(dict.fromkeys(cause[:1] + cause[-1:]))
            )
        self._task.observe(measure_candidates, results)

    def clone(self) -> ms.SearchStrategy:
        twin = HarlSearch(plans=self._plans)
        twin._shared, twin._context = self._shared, self._context
        return twin
