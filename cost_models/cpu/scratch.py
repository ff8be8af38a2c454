"""The scratch memory of a CPU's plans, so that a search under a cap stays among those that fit.

It is an estimate. The exact need is read off a kernel before that is built.
"""

import math

import numpy as np

from harl.core.dtypes import bits
from harl.core.hardware import STACK_BYTES, Hardware
from harl.core.sketch import Floats, Ints
from harl.kernels.plan import GroupPlan, Knobs, Threads

_GAPS = 1.125
"""The emitter leaves up to a line after 512 bytes, against aliasing in the caches."""


def excess(knobs: Knobs, hardware: Hardware, decisions: Ints) -> Floats:
    """Each plan's need, over what it may have. All that passes between groups is held at once."""
    program = knobs.structure.program
    rows = decisions.reshape(math.prod(decisions.shape[:-1]), decisions.shape[-1])
    passed = {x for group in knobs.structure.groups for m in group.kept for x in m.stage.outputs}
    between = sum(
        _counted(math.prod(map(program.typical, each.shape)) * bits(each.dtype) / 8)
        for each in passed - {*program.arguments}
    )
    own = np.max([_of_threads(each, hardware.cores) for each in knobs.plans(rows)], axis=0)
    need: Floats = (between + own) / max(hardware.max_workspace_bytes or 0, 1)
    return need.reshape(decisions.shape[:-1])


def _of_threads(plan: GroupPlan, cores: int) -> Floats:
    group, total = plan.group, np.zeros(len(plan.jobs))
    for member, own, ring in zip(group.members, plan.members, group.rings, strict=True):
        if member in group.kept:
            continue
        extents = [each.astype(float) for each in own.held]
        if ring is not None:
            extents[ring] = 2 ** np.ceil(np.log2(extents[ring]))
        if (vector := member.style.vector) is not None:
            extents[vector] = np.ceil(extents[vector] / member.lanes) * member.lanes
        for buffer in member.stage.outputs:
            total += _counted(math.prod(extents) * bits(buffer.dtype) / 8)
    for reduction in group.last.reductions[0] if group.blocked else ():
        for partial in reduction.accumulators:
            size = math.prod(plan.tile[:-1]) * bits(partial.dtype) / 8
            total += _counted(size) * (plan.steps > 1)
    return total * np.where(plan.threads == Threads.ONE, 1, np.minimum(plan.jobs, cores))


def _counted(size: Floats | float) -> Floats:
    return np.where(size < STACK_BYTES, 0, size * _GAPS)
