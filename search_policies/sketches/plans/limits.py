"""What a plan may not exceed: a GPU's limits on a block, or the user's cap on a CPU's workspace."""

from functools import partial

from harl.core.hardware import Hardware
from harl.core.sketch import Limit
from harl.cost_models.cpu import scratch
from harl.cost_models.gpu.plans import BlockFeatures
from harl.kernels.gpu.plan import BlockKnobs
from harl.kernels.plan import Knobs, KnobSpace


def limits_of(knobs: KnobSpace, hardware: Hardware) -> tuple[Limit, ...]:
    if isinstance(knobs, BlockKnobs):
        return (Limit("a block", (BlockFeatures(knobs, hardware).excess,), 1),)
    if isinstance(knobs, Knobs) and hardware.max_workspace_bytes is not None:
        return (Limit("the workspace", (partial(scratch.excess, knobs, hardware),), 1),)
    return ()
