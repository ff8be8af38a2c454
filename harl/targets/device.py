"""Where a run's kernels are measured."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import tvm

from harl.build.pool import Job
from harl.core.hardware import Hardware
from harl.targets.hardware import hardware_of
from harl.targets.rpc import Rpc

GPU_CACHE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Site:
    """This machine's CPU, one of its GPUs, or a tracker's boards; and the target that they run."""

    target: tvm.target.Target
    linker: str | None = None
    """A cross compiler. None is this machine's own."""
    gpu: int | None = None
    """Its index among the visible ones."""
    multiprocessors: int | None = None
    rpc: Rpc | None = None
    guard: Path | None = None
    """rpc/guard.c, compiled for the boards."""
    at_hand: bool = True
    """False if kernels can only be compiled for it."""
    vector_maths: bool = False
    cold_bytes: int = 0
    """The other weights that are read between two uses of one, as far as any cache notices."""

    @property
    def threads(self) -> int:
        return int(self.target.attrs.get("num-cores", 1))

    @property
    def hardware(self) -> Hardware:
        hardware = replace(hardware_of(self.target), vector_maths=self.vector_maths)
        if hardware.gpu is None or self.multiprocessors is None:
            return hardware
        return replace(hardware, gpu=replace(hardware.gpu, multiprocessors=self.multiprocessors))

    def among(self, weight_bytes: int) -> Site:
        """For the kernels of a network that has so many weights."""
        cache_bytes = self.hardware.cache_bytes[-1] if self.gpu is None else GPU_CACHE_BYTES
        return replace(self, cold_bytes=min(weight_bytes, 2 * cache_bytes))

    def job(self, mod: tvm.IRModule, path: Path) -> Job:
        return Job(mod, self.target, path, self.linker, self.vector_maths)
