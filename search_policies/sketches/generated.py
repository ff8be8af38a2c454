"""Kernels that HARL writes itself, for either kind of device."""

from collections.abc import Sequence

import tvm
from tvm import s_tir

from harl.core.hardware import Hardware
from harl.core.trial import TraceJson, generated_text
from harl.search_policies.sketches.cpu.attention import (
    AttentionSketch,
    attention_kernel,
    attention_sketches,
)
from harl.search_policies.sketches.cpu.generated.sketch import CpuSketch, cpu_kernel, cpu_sketches
from harl.search_policies.sketches.cpu.plans.sketch import PlanSketch, plan_kernel
from harl.search_policies.sketches.cpu.stagewise import (
    StagewiseSketch,
    stagewise_kernel,
    stagewise_sketches,
)
from harl.search_policies.sketches.gpu.sketch import GpuSketch, gpu_kernel, gpu_sketches
from harl.tir import traces
from harl.tir.variables import is_varying

GeneratedSketch = PlanSketch | CpuSketch | StagewiseSketch | AttentionSketch | GpuSketch


def generated_sketches(
    mod: tvm.IRModule, hardware: Hardware, first: int
) -> Sequence[GeneratedSketch]:
    """Numbered from `first`."""
    if hardware.gpu is not None:
        return gpu_sketches(mod, hardware.gpu, first)
    if attention := attention_sketches(mod, hardware, first):
        return attention
    products = cpu_sketches(mod, hardware, first)
    if products or not is_varying(mod["main"]):
        return products
    return stagewise_sketches(mod, hardware, first)


def replay(mod: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule:
    """The schedule that any stored trace makes."""
    if generated_text(trace) is None:
        return traces.replay(mod, trace)
    for written in (plan_kernel, cpu_kernel, stagewise_kernel, attention_kernel, gpu_kernel):
        if schedule := written(mod, trace):
            return schedule
    raise traces.TraceError("Its trace describes no kernel that this HARL can write.")
