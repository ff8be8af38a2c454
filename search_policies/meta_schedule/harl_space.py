"""`HarlSpace`: TVM's sketches and ours, behind MetaSchedule's space-generator interface."""

from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from harl.search_policies.meta_schedule.spaces import added_spaces, quiet_context
from harl.targets.hardware import hardware_of
from harl.tir.intrinsics import import_intrinsics


class HarlSpace(ms.space_generator.PostOrderApply):
    """TVM's sketches and HARL's, as the `space=` of `tune_tir`, `tune_tasks` or `tune_relax`.

    HARL's are for CPUs: contractions with packed operands and a register tile, and reductions that
    are vectorised along rows. It works with any strategy, and its records replay without HARL.
    """

    def __init__(self) -> None:
        import_intrinsics()
        # Only TVM's own generators get the target's postprocessors. So this is one, with one rule.
        super().__init__(lambda block: block.name_hint == "root", [_AllSpaces()])


@derived_object
class _AllSpaces(ms.schedule_rule.PyScheduleRule):
    def __init__(self, target: Target | None = None) -> None:
        self._target = target

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self._target = context.target

    def apply(self, sch: s_tir.Schedule, block: s_tir.schedule.SBlockRV) -> list[s_tir.Schedule]:
        stock = quiet_context(sch.mod, self._target, ms.space_generator.PostOrderApply())
        ours = added_spaces(sch.mod, self._target, hardware_of(self._target))
        return [*stock.generate_design_space(), *ours]

    def clone(self) -> ms.ScheduleRule:
        return _AllSpaces(self._target)
