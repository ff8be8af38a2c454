"""A GPU's limits, as inequalities over a sketch's slots."""

import itertools
import math

from harl.core.gpu import REGISTER_BYTES, SPARE_REGISTERS, VECTOR_BYTES, Gpu
from harl.core.sketch import Access, Kind, Limit, Sketch, Stage, Term, staged_operands

MAX_VIRTUAL_THREADS = 8
"""What TVM's check of GPU code allows."""
REGISTER_SHARE = 7 / 8
"""Registers are allotted in blocks, to whole groups of warps."""


def gpu_limits(sketch: Sketch, gpu: Gpu) -> tuple[Limit, ...]:
    limits = []
    for index, stage in enumerate(sketch.stages):
        limits += _thread_limits(stage, gpu)
        shared = [
            term * Term(sketch.buffers)
            for access, guest in staged_operands(sketch.stages, index).items()
            if guest.attach
            for term in _tile_bytes(stage, stage.accesses[access], guest.attach.depth)
        ]
        if shared:
            limits.append(Limit("shared memory", tuple(shared), gpu.max_shared_bytes))
        if stage.fetch_slot is not None:
            width = Term(max(access.item_bytes for access in stage.accesses), (stage.fetch_slot,))
            limits.append(Limit("vector width", (width,), VECTOR_BYTES))
    return tuple(limits)


def _thread_limits(stage: Stage, gpu: Gpu) -> list[Limit]:
    threads, virtual = (_bound(stage, k) for k in (Kind.GPU_THREAD, Kind.GPU_VIRTUAL_THREAD))
    limits = [Limit("virtual threads", (virtual,), MAX_VIRTUAL_THREADS)] if virtual.slots else []
    if not threads.slots:
        return limits
    output = stage.accesses[0]
    # Where tensor cores hold the output, each of the described threads is a warp.
    spread = 1 if output.scope in ("global", "local") else gpu.warp
    threads *= Term(spread)
    limits.append(Limit("threads per block", (threads,), gpu.max_threads))
    if spread == 1 and math.prod(output.shape) > 2 * gpu.warp:
        limits.append(Limit("a whole warp", (threads * Term(-1),), -gpu.warp))
    if output.scope != "global":
        tiles = [_thread_tile(stage, access) * Term(1 / spread) for access in stage.accesses]
        registers = (Term(SPARE_REGISTERS), *tiles)
        in_block = tuple(term * threads for term in registers)
        limits.append(Limit("registers per thread", registers, gpu.thread_registers))
        limits.append(Limit("registers per block", in_block, gpu.block_registers * REGISTER_SHARE))
    return limits


def _thread_tile(stage: Stage, access: Access) -> Term:
    """The registers that hold what a thread touches of a buffer in one step of the reduction."""
    extents = (
        loop.extent
        for loop in stage.loops
        if loop.kind not in (Kind.GPU_BLOCK, Kind.GPU_THREAD)
        and not loop.reduction
        and any(access.slopes[loop.axis])
    )
    return math.prod(extents, start=Term(math.ceil(access.item_bytes / REGISTER_BYTES)))


def _bound(stage: Stage, kind: Kind) -> Term:
    return math.prod((loop.extent for loop in stage.loops if loop.kind is kind), start=Term())


def _tile_bytes(stage: Stage, access: Access, depth: int) -> list[Term]:
    """What all the threads of a block read below a depth, multiplied out into a sum of terms."""
    shared_by = (Kind.GPU_THREAD, Kind.GPU_VIRTUAL_THREAD)
    inside = [loop for loop in stage.loops if loop.depth > depth or loop.kind in shared_by]
    spans = []
    for dimension in range(len(access.shape)):
        slopes = {loop.axis: abs(access.slopes[loop.axis][dimension]) for loop in inside}
        span = [Term(1 - sum(slopes.values()))]
        for axis, slope in slopes.items():
            span.append(math.prod((x.extent for x in inside if x.axis == axis), start=Term(slope)))
        spans.append([term for term in span if term.scale])
    return [math.prod(terms, start=Term(access.item_bytes)) for terms in itertools.product(*spans)]
