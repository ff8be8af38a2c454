"""A GPU's limits, as inequalities over a sketch's slots."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from harl.core.hardware import Gpu
from harl.core.sketch import Access, Kind, Limit, Stage, Term

MAX_VIRTUAL_THREADS = 8
"""What TVM's check of GPU code allows."""


def gpu_limits(stages: Sequence[Stage], gpu: Gpu) -> tuple[Limit, ...]:
    limits = []
    for index, stage in enumerate(stages):
        threads, virtual = (
            _bound(stage, kind) for kind in (Kind.GPU_THREAD, Kind.GPU_VIRTUAL_THREAD)
        )
        if threads.slots:
            limits.append(Limit("threads per block", (threads,), gpu.max_threads))
            # Where tensor cores hold the output, each of the described threads is a warp.
            output = stage.accesses[0]
            if output.scope in ("global", "local") and math.prod(output.shape) > 2 * gpu.warp:
                limits.append(Limit("a whole warp", (threads * Term(-1),), -gpu.warp))
        if virtual.slots:
            limits.append(Limit("virtual threads", (virtual,), MAX_VIRTUAL_THREADS))
        shared = [
            term
            for guest in stages
            if guest.attach and guest.attach.host == index
            for access in stage.accesses
            if access.buffer == guest.attach.buffer and access.scope.startswith("shared")
            for term in _tile_bytes(stage, access, guest.attach.depth)
        ]
        if shared:
            limits.append(Limit("shared memory", tuple(shared), gpu.max_shared_bytes))
    return tuple(limits)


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
