"""Kernels that HARL writes itself, for either kind of device."""

from collections.abc import Sequence

import tvm
from tvm import s_tir

from harl.core.hardware import Hardware
from harl.core.trial import TraceJson, generated_text
from harl.search_policies.sketches.plans.schedules import PlanKernel, plan_kernel, space_of
from harl.search_policies.sketches.plans.sketch import PlanSketch
from harl.search_policies.sketches.settings import THOROUGH, Effort
from harl.tir import traces

GeneratedSketch = PlanSketch[PlanKernel]


def generated_sketches(
    mod: tvm.IRModule, hardware: Hardware, first: int, effort: Effort = THOROUGH
) -> Sequence[GeneratedSketch]:
    """Numbered from `first`."""
    return space_of(mod, hardware).sketches(first, effort)


def replay(mod: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule:
    """The schedule that a stored trace makes. An outdated one must be translated first."""
    if generated_text(trace) is None:
        return traces.replay(mod, trace)
    if schedule := plan_kernel(mod, trace):
        return schedule
    raise traces.TraceError("Its trace describes no kernel that this HARL can write.")
