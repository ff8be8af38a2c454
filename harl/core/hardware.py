"""What the prior knows of a device, and what this machine has."""

import contextlib
import functools
import os
import resource
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from harl.core.gpu import KIB, Gpu

STACK_BYTES = 1024
"""On a CPU, TVM keeps a smaller global buffer on the stack, or in registers."""
EXTENSIONS = {
    "amx": {"amx-tile", "amx-int8", "amx-bf16", "avx512f"},
    "adders": {"avx2", "clzero", "vaes"},  # From Zen 3 on, two pipes add beside two that multiply.
    **{name: {name} for name in ("avx512bf16", "bf16", "fp16fml", "i8mm")},
}
"""What else speeds up a sum of products, with the LLVM features that show it."""
_PROCESS, _GROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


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
    own_pool: bool = False
    """Whether a thread that is done takes the jobs that another has not begun."""
    dot_product: str = ""
    """The instruction for sums of products of bytes: `vnni`, `pmaddwd`, `sdot` or none."""
    extensions: tuple[str, ...] = ()
    """Those of `EXTENSIONS` that it has."""
    max_workspace_bytes: int | None = None
    """The user's cap on a kernel's scratch memory."""

    @property
    def capability(self) -> int:
        """0 unless it is one of NVIDIA's GPUs."""
        return self.gpu.capability if self.gpu else 0

    @property
    def multiplies_bfloat16(self) -> bool:
        return not {"avx512bf16", "bf16"}.isdisjoint(self.extensions)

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
    extensions = tuple(name for name, needed in EXTENSIONS.items() if needed <= set(features))
    hardware = replace(hardware, dot_product=_dot_product(features), extensions=extensions)
    if not local:
        return hardware
    l1, l2, l3 = hardware.cache_bytes
    found = _local_caches(frozenset(allowed_cpus()))
    return replace(hardware, cache_bytes=(found.get(1, l1), found.get(2, l2), found.get(3, l3)))


def _dot_product(features: Collection[str]) -> str:
    """One that it has at the full width of its vectors."""
    if "avx512f" in features:
        whole = "avx512bw" in features and "avx512vl" in features
        return ("vnni" if "avx512vnni" in features else "pmaddwd") * whole
    if "avx" in features:
        return "vnni" if "avxvnni" in features else "pmaddwd" * ("avx2" in features)
    return "sdot" if "dotprod" in features else "pmaddwd" * ("sse2" in features)


def allowed_cpus() -> set[int]:
    """The logical CPUs that this process may use.

    TVM's runtime pins the thread that first runs a kernel, so the other threads' masks count too.
    """
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    allowed = os.sched_getaffinity(0)
    for thread in (_PROCESS / "task").glob("*"):
        with contextlib.suppress(OSError):
            allowed |= os.sched_getaffinity(int(thread.name))
    return allowed


def usable_cores() -> int:
    """The physical cores that this process may use, within its CPU quota."""
    siblings = "cpu{}/topology/thread_siblings_list"
    cores = len({_read(_CPUS / siblings.format(i)) or i for i in allowed_cpus()})
    for group in _control_groups("cpu"):
        quota = _read(group / "cpu.max").split() or [
            _read(group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if all(word.isdigit() for word in quota):
            cores = min(cores, max(int(quota[0]) // int(quota[1]), 1))
    return cores


def free_bytes() -> int:
    """The memory that is free, within this process's limits."""
    import psutil  # A serving install lacks it.

    free = int(psutil.virtual_memory().available)
    for group in _control_groups("memory"):
        stats = dict(line.partition(" ")[::2] for line in _read(group / "memory.stat").splitlines())
        for limit, held in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            if (most := _read(group / limit)).isdigit():
                free = min(free, int(most) - int(stats.get(held, 0)))
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free = min(free, addresses - int(psutil.Process().memory_info().vms))
    return max(free, 0)


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's own and those above it. In a container, only the topmost may exist."""
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own, root = Path(path.lstrip("/")), _GROUPS / controller if controllers else _GROUPS
            yield from (root / each for each in (own, *own.parents))


@functools.cache
def _local_caches(cpus: frozenset[int]) -> dict[int, int]:
    """At each level, the smallest among these CPUs."""
    sizes: dict[int, int] = {}
    for cache in (each for i in cpus for each in _CPUS.glob(f"cpu{i}/cache/index*")):
        kib = _read(cache / "size").removesuffix("K")
        if kib.isdigit() and int(kib) and _read(cache / "type") != "Instruction":
            level = int(_read(cache / "level"))
            sizes[level] = min(int(kib) * KIB, sizes.get(level, int(kib) * KIB))
    return sizes


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
