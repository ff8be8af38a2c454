"""TVM's rules, kept from the two ways in which their work grows exponentially with the stages.

They inline a stage however often it is read, and give each combination of the stages' sketches.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence

import tvm
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import schedule_rule

from harl.core.sketch import ROOT
from harl.search_policies.sketches.inlining import is_bent, too_costly_to_inline
from harl.tir.blocks import blocks_of

_INLINING = (schedule_rule.AutoInline, schedule_rule.RandomComputeLocation)
_WAYS = 5
"""The most sketches that TVM's rules give one reduction."""


def bounded(
    rules: Sequence[ms.ScheduleRule], mod: tvm.IRModule, effort: int
) -> list[ms.ScheduleRule]:
    kept, blocks = too_costly_to_inline(mod), blocks_of(mod)
    sums = [block for block in blocks if any(block.reductions)]
    # Describing a sketch takes a replay of all its blocks for each level of each tiling.
    levels = sum(2 if reduces else 4 for block in sums for _, reduces in block.domain)
    further = effort // max(levels * len(blocks), 1)
    if not kept and _WAYS ** len(sums) <= further:
        return list(rules)
    allowance = itertools.repeat(True, further)
    return [
        rule
        if isinstance(rule, schedule_rule.ApplyCustomRule)  # TVM knows this one by its type.
        else _Bounded(rule, kept if isinstance(rule, _INLINING) else (), allowance)
        for rule in rules
    ]


@derived_object
class _Bounded(schedule_rule.PyScheduleRule):
    """It inlines no `kept` block. Each further sketch takes one from the `allowance`."""

    def __init__(
        self, rule: ms.ScheduleRule, kept: Collection[str], allowance: Iterator[bool]
    ) -> None:
        self._rule, self._kept, self._allowance = rule, kept, allowance

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        schedule_rule.ScheduleRule._initialize_with_tune_context(self._rule, context)

    def apply(self, sch: s_tir.Schedule, block: s_tir.schedule.SBlockRV) -> list[s_tir.Schedule]:
        if str(sch.get(block).name_hint) in self._kept:
            # To move a stage that is read through such an index, TVM takes up to minutes.
            moves = isinstance(self._rule, schedule_rule.RandomComputeLocation)
            if moves and not any(is_bent(x) for b in blocks_of(sch.mod) for x in b.accesses):
                (drawn,) = self._rule.apply(sch.copy(), block)
                if len(drawn.trace.insts) > len(sch.trace.insts):  # It may have drawn `INLINE`.
                    place = sch.sample_compute_location(block, decision=ROOT)
                    sch.compute_at(block, place, preserve_unit_loops=True)
            return [sch]
        *others, last = self._rule.apply(sch, block)
        return [*itertools.compress(others, self._allowance), last]

    def clone(self) -> ms.ScheduleRule:
        return _Bounded(self._rule.clone(), self._kept, self._allowance)
