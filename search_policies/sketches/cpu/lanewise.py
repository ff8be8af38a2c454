"""The sketch of reductions along rows: softmax, normalisations and skinny products.

Each lane of a vector keeps a partial result, and the lanes are combined once for each row. All the
stages of a few rows run together, while those rows are in the cache.
"""

import math

import tvm
from tvm import s_tir
from tvm.s_tir.schedule import LoopRV, SBlockRV

from harl.core.hardware import Hardware
from harl.search_policies.sketches.contraction import is_plain, use_of
from harl.search_policies.sketches.cpu import loops
from harl.search_policies.sketches.inlining import begin
from harl.search_policies.sketches.settings import RULES
from harl.tir.blocks import Block, blocks_of, identity


def widths_for(mod: tvm.IRModule, hardware: Hardware) -> list[int]:
    """The counts of partial results worth a sketch; none unless every reduction runs along rows."""
    blocks = blocks_of(mod)
    reductions = [block for block in blocks if any(block.reductions)]
    if not reductions or not all(map(is_plain, blocks)) or not all(map(_along_rows, reductions)):
        return []
    lanes, lengths = (
        loops.lanes(reductions[0], hardware),
        [block.extents[-1] for block in reductions],
    )
    # A width must divide the rows: `compute_at` drops the bounds check of the block that it moves.
    widths = {
        math.gcd(lanes * n, *lengths)
        for n in RULES.lanewise_vectors
        if lanes * n * n <= min(lengths)
    }
    return sorted(widths - {1})


def lanewise(mod: tvm.IRModule, width: int, hardware: Hardware) -> s_tir.Schedule | None:
    """None if the program's stages have no rows in common."""
    schedule = begin(mod)
    blocks = blocks_of(schedule.mod)
    row_axes = _row_axes(blocks)
    if not row_axes:
        return None
    stages: list[tuple[SBlockRV, Block, bool]] = []
    for block in blocks:
        whole = schedule.get_sblock(block.name)
        if any(block.reductions):
            _, lane = schedule.split(schedule.get_loops(whole)[-1], [None, width])
            partial = schedule.rfactor(lane, len(block.accesses[0].shape))
            stages.append((partial, block, True))
        stages.append((whole, block, False))

    *earlier, (last, block, _) = stages
    jobs = _tile_rows(schedule, last, block, row_axes, hardware)
    for stage, block, is_partial in reversed(earlier):
        schedule.compute_at(stage, jobs[-1], preserve_unit_loops=True)
        if is_partial:
            _accumulate(schedule, stage)
        elif not any(block.reductions):
            loops.vectorise(schedule, schedule.get_loops(stage)[-1], loops.lanes(block, hardware))
    loops.share_out(schedule, jobs)
    return loops.named(schedule, f"lanewise({width})")


def _along_rows(block: Block) -> bool:
    axis = len(block.axes) - 1
    uses = [use for t in block.accesses[1:] if axis in (use := use_of(block, t)).axes]
    return block.reductions[-1] and bool(uses) and all(use.contiguous == axis for use in uses)


def _row_axes(blocks: list[Block]) -> list[int]:
    """The last stage's axes by which it picks each reduced value that it uses."""
    last = blocks[-1]
    reduced = {identity(block.accesses[0].buffer) for block in blocks if any(block.reductions)}
    uses = [use_of(last, access) for access in last.accesses if identity(access.buffer) in reduced]
    return [a for a in range(len(last.axes)) if uses and all(a in use.axes for use in uses)]


def _tile_rows(
    schedule: s_tir.Schedule, stage: SBlockRV, block: Block, row_axes: list[int], hardware: Hardware
) -> list[LoopRV]:
    """Tile the last stage, and give the loops over its jobs."""
    axes = list(schedule.get_loops(stage))
    jobs, rows = [axes[axis] for axis in row_axes[:-2]], []
    for loop in (axes[axis] for axis in row_axes[-2:]):
        job, row = schedule.split(loop, schedule.sample_perfect_tile(loop, 2, RULES.lanewise_rows))
        jobs.append(job)
        rows.append(row)
    rest = [loop for axis, loop in enumerate(axes) if axis not in row_axes]
    schedule.reorder(*jobs, *rows, *rest)
    if rest and not any(block.reductions):
        loops.vectorise(schedule, rest[-1], loops.lanes(block, hardware))
    return jobs


def _accumulate(schedule: s_tir.Schedule, partial: SBlockRV) -> None:
    """Put the rows' partial results inside the reduction, so that they stay in registers."""
    node, own = schedule.get(partial), loops.own_loops(schedule, partial)
    *rows, lanes = loops.loops_by_dimension(schedule, partial)
    kinds = zip(own, node.iter_vars, strict=True)
    terms = [loop for loop, axis in kinds if axis.iter_type == axis.CommReduce]
    rows = [row for row in rows if row is not None]
    schedule.reorder(*terms, *rows, lanes)
    for row in rows[-2:]:
        if loops.extent(schedule, row) <= RULES.lanewise_rows:
            schedule.unroll(row)
    schedule.vectorize(lanes)
