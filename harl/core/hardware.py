"""What the prior knows of a device, and what this machine has."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from harl.core.gpu import KIB, Gpu


@dataclass(frozen=True)
class Hardware:
    """The defaults are a modest CPU, and stand in for whatever can't be found out."""

    cores: int = 1
    vector_bytes: int = 16
    registers: int = 16
    cache_bytes: tuple[int, int, int] = (32 * KIB, 512 * KIB, 8192 * KIB)
    gpu: Gpu | None = None
    vector_maths: bool = False
    """Whether `exp` and its like will be compiled as vector code."""

    def lanes(self, item_bytes: int) -> int:
        return max(self.vector_bytes // item_bytes, 1)


def cpu(features: Collection[str], cores: int, *, local: bool) -> Hardware:
    """A CPU with these LLVM features. Only a `local` one's caches can be looked up."""
    if "avx512f" in features:
        hardware = Hardware(cores, vector_bytes=64, registers=32)
    elif "avx" in features:
        hardware = Hardware(cores, vector_bytes=32)
    elif "neon" in features:
        hardware = Hardware(cores, registers=32)
    else:
        hardware = Hardware(cores)
    if not local:
        return hardware
    l1, l2, l3 = hardware.cache_bytes
    found = _local_caches()
    return replace(hardware, cache_bytes=(found.get(1, l1), found.get(2, l2), found.get(3, l3)))


def allowed_cpus() -> set[int]:
    """The logical CPUs that this process may use.

    TVM's runtime pins the thread that first runs a kernel, so the other threads' masks count too.
    """
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    allowed = os.sched_getaffinity(0)
    for thread in psutil.Process().threads():
        with contextlib.suppress(OSError):
            allowed |= os.sched_getaffinity(thread.id)
    return allowed


def usable_cores() -> int:
    """The physical cores that this process may use, within its container's CPU quota."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(Path(topology.format(i))) or i for i in allowed_cpus()})
    groups = Path("/sys/fs/cgroup")
    quota = _read(groups / "cpu.max").split() or [
        _read(groups / "cpu" / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    if all(word.isdigit() for word in quota):
        cores = min(cores, max(int(quota[0]) // int(quota[1]), 1))
    return cores


def free_bytes() -> int:
    """The memory that is free, within the container's limit."""
    free, groups = int(psutil.virtual_memory().available), Path("/sys/fs/cgroup")
    for folder, limit, held in (
        (groups, "memory.max", "anon"),
        (groups / "memory", "memory.limit_in_bytes", "total_rss"),
    ):
        stats = dict(
            line.partition(" ")[::2] for line in _read(folder / "memory.stat").splitlines()
        )
        if (most := _read(folder / limit)).isdigit():
            free = min(free, int(most) - int(stats.get(held, 0)))
    return max(free, 0)


def _local_caches() -> dict[int, int]:
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        kib = _read(cache / "size").removesuffix("K")
        if kib.isdigit() and int(kib) and _read(cache / "type") != "Instruction":
            sizes[int(_read(cache / "level"))] = int(kib) * KIB
    return sizes


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
