"""Where a run's kernels are measured."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import tvm

from harl.core.hardware import Hardware
from harl.frontend.rpc import Rpc
from harl.search_policies.meta_schedule.targets import hardware_of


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

    @property
    def threads(self) -> int:
        return int(self.target.attrs.get("num-cores", 1))

    @property
    def hardware(self) -> Hardware:
        hardware = hardware_of(self.target)
        if hardware.gpu is None or self.multiprocessors is None:
            return hardware
        return replace(hardware, gpu=replace(hardware.gpu, multiprocessors=self.multiprocessors))
