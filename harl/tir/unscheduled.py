"""The program as it was given, made quick enough to judge its kernels by."""

import contextlib
import itertools

import tvm
from tvm import s_tir

from harl.tir.blocks import Block, blocks_of
from harl.tir.traces import mark_unscheduled

AFFORDABLE_ITERATIONS = 2**24
"""A reduction of fewer takes a fraction of a second in any order."""


def reference_module(mod: tvm.IRModule) -> tvm.IRModule:
    has_root = isinstance(mod["main"].body, s_tir.SBlockRealize)
    return reference_schedule(mod)[0].mod if has_root else mod


def reference_schedule(mod: tvm.IRModule) -> tuple[s_tir.Schedule, bool]:
    """The program as it is, but for the loop order of any long reduction; and whether it has one.

    Unscheduled, a large GEMM strides through memory for minutes. Moving a spatial loop inwards and
    sharing an outer one among threads leaves each element the same operations in the same order.
    No loop is split or fused, so no index changes: TVM miscompiles some indices of fused loops.
    """
    schedule = s_tir.Schedule(mod, seed=1, error_render_level="none")
    for block in blocks_of(mod):
        if block.iterations > AFFORDABLE_ITERATIONS and any(block.reductions):
            attempt = schedule.copy()
            with contextlib.suppress(s_tir.ScheduleError):
                _hasten(attempt, block)
                schedule = attempt
    reordered = bool(schedule.trace.insts)
    return mark_unscheduled(schedule), reordered


def _hasten(schedule: s_tir.Schedule, block: Block) -> None:
    loops = list(schedule.get_loops(schedule.get_sblock(block.name)))
    spatial = len(list(itertools.takewhile(lambda reduces: not reduces, block.reductions)))
    if spatial > 1:
        last = spatial - 1
        slopes = block.loop_slopes(last, block.extents[last])
        if all(not any(each[:-1]) and abs(sum(each[-1:])) <= 1 for each in slopes):
            schedule.reorder(*loops[spatial:], loops[last])
            spatial = last
    if spatial:
        sizes = [min(extent, 8) for extent in block.extents[:spatial]]
        schedule.parallel(loops[sizes.index(max(sizes))])
