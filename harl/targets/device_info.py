"""What a device says about itself."""

import re
from dataclasses import dataclass

import tvm

from harl.core.errors import HarlError
from harl.runtime.cuda import driver_version, local_gpu


@dataclass(frozen=True)
class GpuInfo:
    name: str
    arch: str
    max_threads: int
    max_shared_bytes: int
    warp: int
    multiprocessors: int
    driver: int = 0
    """The newest CUDA that it serves, as 13010 for 13.1. 0 if that isn't known."""


@dataclass(frozen=True)
class Platform:
    architecture: str | None = None
    system: str | None = None
    """`linux`, `android` or `apple`."""


@dataclass(frozen=True)
class BoardInfo:
    threads: int
    """What its TVM runtime uses."""
    cpu: str | None
    """LLVM's name for it, where the board's TVM has LLVM."""
    flags: frozenset[str]
    """Those of /proc/cpuinfo; none where there is no such file."""
    gpu: GpuInfo | None
    why_no_gpu: str = ""
    """With what to do about it, if one was asked for."""


def gpu_info(device: tvm.runtime.Device, driver: int = 0) -> GpuInfo | None:
    """Of a local or a remote CUDA device; None if there is none."""
    if not device.exist:
        return None
    return GpuInfo(
        name=str(device.device_name),
        arch="sm_" + str(device.compute_version).replace(".", ""),
        max_threads=int(device.max_threads_per_block),
        max_shared_bytes=int(device.max_shared_memory_per_block),
        warp=int(device.warp_size),
        multiprocessors=int(device.multi_processor_count),
        driver=driver,
    )


def cpu_flags(cpuinfo: str) -> frozenset[str]:
    line = re.search(r"^(?:flags|Features)\s*:(.*)", cpuinfo, re.MULTILINE)
    return frozenset(line[1].split() if line else ())


class LocalGpu:
    """Asked in a worker, so that CUDA isn't started in the user's process."""

    def info(self, index: int) -> GpuInfo | str | None:
        """Or why there is none."""
        try:
            return gpu_info(local_gpu(index), driver_version())
        except HarlError as error:
            return str(error)
