"""The first step of our sketches."""

from collections.abc import Collection

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from harl.tir.blocks import blocks_of


def begin(mod: tvm.IRModule, *, keep: Collection[str] = ()) -> s_tir.Schedule:
    """A schedule in which TVM's own rule has inlined what it may, but for `keep`."""
    schedule = s_tir.Schedule(mod, seed=1, error_render_level="none")
    rules = ms.schedule_rule.ScheduleRule.create("llvm")
    (inline,) = (rule for rule in rules if isinstance(rule, ms.schedule_rule.AutoInline))
    for block in reversed(blocks_of(mod)):
        if block.name not in keep:
            inline.apply(schedule, schedule.get_sblock(block.name))
    return schedule
