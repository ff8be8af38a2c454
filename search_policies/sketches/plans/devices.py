"""The styles of a program's stages, for either kind of device."""

from functools import lru_cache

from harl.core.hardware import Hardware
from harl.kernels.program import Program
from harl.search_policies.sketches.plans.gpu_styles import GpuStyles
from harl.search_policies.sketches.plans.styles import Styles


@lru_cache(maxsize=64)
def styles_of(program: Program, hardware: Hardware) -> list[Styles]:
    computed = {each.name for stage in program.stages for each in stage.outputs}
    if hardware.gpu:
        return [GpuStyles(program, stage, hardware.gpu, computed) for stage in program.stages]
    return [Styles(program, stage, hardware.lanes(4), computed) for stage in program.stages]
