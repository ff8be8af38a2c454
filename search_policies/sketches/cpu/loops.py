"""Steps that all our sketches take."""

import math
from collections.abc import Sequence

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from harl.core.hardware import Hardware
from harl.search_policies.sketches.settings import RULES
from harl.tir.blocks import Block, blocks_of, constant, find, identity

LABEL = "harl.sketch"
"""The root's annotation that names one of our sketches."""
PEEL = "pragma_loop_partition_hint"
_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)


def named(schedule: s_tir.Schedule, name: str) -> s_tir.Schedule:
    """A sketch's last step. As its first, it would have TVM edit the program (see `pins`)."""
    schedule.annotate(schedule.get_sblock("root"), LABEL, name)
    return schedule


def view(schedule: s_tir.Schedule, block: SBlockRV) -> Block:
    name = str(schedule.get(block).name_hint)
    return next(each for each in blocks_of(schedule.mod) if each.name == name)


def lanes(block: Block, hardware: Hardware) -> int:
    return hardware.lanes(block.operands[0].item_bytes)


def extent(schedule: s_tir.Schedule, loop: LoopRV) -> int:
    return constant(schedule.get(loop).extent)


def own_loops(schedule: s_tir.Schedule, block: SBlockRV) -> list[LoopRV]:
    """One for each axis of a block that was placed with its unit loops kept."""
    loops = list(schedule.get_loops(block))
    return loops[len(loops) - len(schedule.get(block).iter_vars) :]


def loops_by_dimension(schedule: s_tir.Schedule, block: SBlockRV) -> list[LoopRV]:
    """Such a block's loop for each dimension of the buffer that it writes."""
    node = schedule.get(block)
    axes = [identity(axis.var) for axis in node.iter_vars]
    loops = dict(zip(axes, own_loops(schedule, block), strict=True))
    return [loops.get(identity(index)) for index in node.body.indices]


def compares(schedule: s_tir.Schedule, block: SBlockRV) -> bool:
    """Whether it compares integers, which may be its axes."""
    found = [node for kind in _COMPARISONS for node in find(schedule.get(block).body, kind)]
    return any("int" in str(node.a.ty.dtype) for node in found)


def peel_tail(schedule: s_tir.Schedule, loop: LoopRV) -> None:
    """Have TVM run the iterations that need no bounds check in a loop of their own.

    TVM doesn't clamp the bound that it finds to the loop's start. So the loop's first iteration
    must always be at least partly in range, and its body must not compare axes itself.
    """
    schedule.annotate(loop, PEEL, 1)


def vectorise(schedule: s_tir.Schedule, loop: LoopRV, width: int) -> None:
    """In whole vectors where it can. Any other long loop is left to LLVM."""
    length = extent(schedule, loop)
    if length % width == 0:
        schedule.vectorize(schedule.split(loop, [None, width])[1])
    elif 1 < length <= 4 * width:
        schedule.vectorize(loop)


def share_out(schedule: s_tir.Schedule, loops: Sequence[LoopRV]) -> None:
    schedule.parallel(schedule.fuse(*loops) if len(loops) > 1 else loops[0])


def finish_others(schedule: s_tir.Schedule, hardware: Hardware, done: Sequence[SBlockRV]) -> None:
    """Share out and vectorise each element-wise stage that still has loops of its own."""
    names = {str(schedule.get(block).name_hint) for block in done}
    for block in blocks_of(schedule.mod):
        if block.name in names or any(block.reductions) or not block.loops:
            continue
        *outer, inner = schedule.get_loops(schedule.get_sblock(block.name))
        vectorise(schedule, inner, lanes(block, hardware))
        if outer and block.iterations >= RULES.parallel_from:
            counts = range(1, len(outer) + 1)
            enough = (n for n in counts if math.prod(block.extents[:n]) >= 4 * hardware.cores)
            share_out(schedule, outer[: next(enough, len(outer))])
