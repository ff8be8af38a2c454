"""The features of one stage in its group, from which the costs of its events are predicted.

Each means the same in any program, and sizes are relative to the target's vectors, registers,
caches and cores. The shipped coefficients depend on them.
"""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike

from harl.core.hardware import Hardware
from harl.core.sketch import Floats
from harl.cost_models.cpu.groups import GroupCounts, MemberCounts, argument_lines
from harl.cost_models.nest import LINE_BYTES
from harl.kernels.plan import Threads
from harl.kernels.program import Program
from harl.kernels.structure import Member
from harl.kernels.work import scatter_of, steps, table_axes, with_loops


def member_features(
    program: Program, counts: GroupCounts, cycles: Floats, hardware: Hardware
) -> Floats:
    """[member, feature, plan]. `cycles` are its events at the costs that were set by hand."""
    totals = cycles.sum(axis=1) + 1
    whole, found = totals.sum(axis=0), []
    group_sizes, group_flags = _of_group(program, counts, hardware)
    for own, parts, total in zip(counts.members, cycles, totals, strict=True):
        sizes, flags = _of_member(program, counts, own, hardware)
        sizes += [total, whole / total, *group_sizes]
        columns = np.empty((len(sizes) + len(flags) + len(group_flags), len(total)), np.float32)
        for number, column in enumerate((*sizes, *flags, *group_flags)):
            columns[number] = column
        np.log2(columns[: len(sizes)] + 1e-3, out=columns[: len(sizes)])
        mix = np.broadcast_to(own.tile.mix[:, None], (len(own.tile.mix), len(total)))
        found.append([columns, np.sqrt(parts / total), own.tile.loops, mix])
    return np.array([np.concatenate(each, dtype=np.float32) for each in found])


def _of_group(
    program: Program, counts: GroupCounts, hardware: Hardware
) -> tuple[list[ArrayLike], list[ArrayLike]]:
    """Sizes, whose logarithms are taken, and other values."""
    plan, group = counts.plan, counts.plan.group
    first, second, _ = (each / LINE_BYTES for each in hardware.cache_bytes)
    sizes: list[ArrayLike] = [counts.jobs, plan.steps, len(group.members), counts.code_size]
    sizes += [counts.step_lines / first, counts.job_lines / second, hardware.vector_bytes]
    sizes += [argument_lines(program) / counts.threads / second]
    flags: list[ArrayLike] = [plan.threads > 0, plan.threads == Threads.TURNS, plan.clip]
    flags += [plan.columns_first, counts.shared_axis == group.last.style.vector]
    flags += [counts.shared_axis == 0, bool(group.blocked), group.slide is not None]
    return sizes, [*flags, group.in_lockstep]


def _of_member(
    program: Program, counts: GroupCounts, own: MemberCounts, hardware: Hardware
) -> tuple[list[ArrayLike], list[ArrayLike]]:
    group, number = counts.plan.group, own.number
    member, plan = group.members[number], counts.plan.members[number]
    rows, columns = (
        1 if n is None else plan.computed[n] for n in (member.style.row, member.style.vector)
    )
    is_last, width = member is group.last, plan.vectors * member.lanes
    depth, traits = _of_stage(program, member)
    block = depth / counts.plan.steps if is_last and group.blocked else depth
    sizes: list[ArrayLike] = [plan.rows, plan.vectors, *plan.unroll, block, own.tile.code_size]
    sizes += [plan.rows * plan.vectors / hardware.registers, rows / plan.rows, columns / width]
    lines, first = own.lines.sum(axis=0), hardware.cache_bytes[0] / LINE_BYTES
    sizes += [*(lines[:4] / first), *(1 + own.crowding.sum(axis=0)[:3] / lines[:3])]
    reads = own.runs[1:] if len(own.runs) > 1 else own.runs
    # The stretches of lines in which it writes and reads, and how many it has open at once.
    sizes += [*own.runs[0, :2], own.runs[0, 3], *reads.min(axis=0)[:2], reads[:, 3].min(axis=0)]
    sizes += [*(own.lines[:, :2] / own.runs[:, :2]).sum(axis=0), len(own.runs)]
    flags: list[ArrayLike] = [plan.vector_outside, plan.overlap, plan.prefetch, plan.ahead > 0]
    flags += [plan.ahead > 8, rows % plan.rows > 0, columns % width > 0, columns % member.lanes > 0]
    flags += [is_last, group.rings[number] is not None, bool(group.streams[number])]
    footprints = own.footprints
    flags += [footprints.is_cold.any(), footprints.is_uneven, footprints.page_share.max()]
    return sizes, [*flags, footprints.page_share[0, 0], *traits]


@functools.lru_cache(maxsize=4096)
def _of_stage(program: Program, member: Member) -> tuple[float, list[float]]:
    """The steps of its longest reduction, and what no knob changes."""
    stage, style = member.stage, member.style
    loops = [each for _, each in with_loops(stage.values)]
    traits = [member.is_pack, style.along, style.vector is None, style.row is None]
    traits += [member.is_aligned, bool(member.interior.margins), bool(member.gathers)]
    traits += [stage.scan is not None, bool(scatter_of(stage)), bool(table_axes(stage))]
    sizes = max(map(len, loops)), math.log2(member.lanes)
    return max(1, *(steps(program, each) for each in loops)), [*map(float, traits), *sizes]
