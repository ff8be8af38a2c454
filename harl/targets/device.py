"""Where a run's kernels are measured."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import tvm

from harl.core.gpu import typical
from harl.core.hardware import Hardware
from harl.runtime import pool
from harl.targets.device_info import GpuInfo
from harl.targets.hardware import config_of, hardware_of
from harl.targets.rpc import Rpc
from harl.targets.text import TargetConfig

GPU_CACHE_BYTES = 64 * 2**20
"""About the largest second-level cache that a GPU has."""


@dataclass(frozen=True)
class DeviceSpec:
    """This machine's CPU, one of its GPUs, or a tracker's boards; and the target that they run."""

    target: tvm.target.Target
    linker: str | None = None
    """A cross compiler. None is this machine's own."""
    gpu: int | None = None
    """Its index among the visible ones."""
    gpu_info: GpuInfo | None = None
    rpc: Rpc | None = None
    guard: Path | None = None
    """measure/rpc/guard.c, compiled for the boards."""
    at_hand: bool = True
    """False if kernels can only be compiled for it."""
    vector_maths: bool = False
    cold_bytes: int = 0
    """The other weights that are read between two uses of one, as far as any cache notices."""
    own_pool: bool = False
    """Whether its trials run on HARL's thread pool, and not on TVM's."""
    max_workspace_bytes: int | None = None

    @property
    def config(self) -> TargetConfig:
        return config_of(self.target)

    @property
    def threads(self) -> int:
        return int(self.target.attrs.get("num-cores", 1))

    @property
    def hardware(self) -> Hardware:
        hardware = replace(hardware_of(self.target), vector_maths=self.vector_maths)
        hardware = replace(
            hardware, max_workspace_bytes=self.max_workspace_bytes, own_pool=self.own_pool
        )
        if hardware.gpu is None or self.gpu_info is None:
            return hardware
        # The GPU may be a later one of the target's generation.
        gpu = replace(typical(hardware.gpu, self.gpu_info.arch), capability=hardware.gpu.capability)
        return replace(hardware, gpu=replace(gpu, multiprocessors=self.gpu_info.multiprocessors))

    def for_network(self, weight_bytes: int) -> DeviceSpec:
        on_cpu = self.gpu is None
        cache_bytes = self.hardware.cache_bytes[-1] if on_cpu else GPU_CACHE_BYTES
        cold_bytes = min(weight_bytes, 2 * cache_bytes)
        own_pool = on_cpu and (self.rpc is None or bool(pool.for_export(self.linker)))
        return replace(self, vector_maths=on_cpu, cold_bytes=cold_bytes, own_pool=own_pool)
