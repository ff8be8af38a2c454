"""What is known of a GPU."""

import re
from dataclasses import dataclass, replace

KIB = 1024
REGISTER_BYTES = 4
VECTOR_BYTES = 16
SPARE_REGISTERS = 32
"""What a thread needs for addresses and counters, beside its tile."""


@dataclass(frozen=True)
class Gpu:
    """The first three are a block's limits. The defaults are a mid-range card's."""

    max_threads: int
    max_shared_bytes: int
    warp: int
    block_registers: int = 64 * KIB
    thread_registers: int = 255
    multiprocessors: int = 40
    resident_threads: int = 2048
    """The most that one multiprocessor holds; likewise `resident_shared_bytes`."""
    resident_shared_bytes: int = 96 * KIB
    lanes: int = 128
    """A multiprocessor's float32 multiply-adds in a cycle."""


# By compute capability: a typical card's multiprocessors, and the threads, the KiB of shared memory
# and the lanes of each.
_NVIDIA = {
    50: (16, 2048, 64, 128),
    53: (1, 2048, 64, 128),
    60: (56, 2048, 64, 64),
    61: (28, 2048, 96, 128),
    62: (2, 2048, 64, 128),
    70: (80, 2048, 96, 64),
    72: (8, 2048, 96, 64),
    75: (40, 1024, 64, 64),
    80: (108, 2048, 164, 64),
    86: (68, 1536, 100, 128),
    87: (16, 1536, 164, 128),
    89: (76, 1536, 100, 128),
    90: (132, 2048, 228, 128),
    120: (84, 1536, 100, 128),
}


def capability(arch: str) -> int | None:
    """90 for `sm_90` and `sm_90a`."""
    match = re.fullmatch(r"sm_([0-9]{2,3})[a-z]?", arch)
    return int(match[1]) if match else None


def typical(gpu: Gpu, arch: str) -> Gpu:
    """A target holds only a block's limits. The rest is guessed from its architecture."""
    known = [number for number in _NVIDIA if number <= (capability(arch) or 0)]
    if not known:
        return gpu
    multiprocessors, threads, shared_kib, lanes = _NVIDIA[max(known)]
    return replace(
        gpu,
        multiprocessors=multiprocessors,
        resident_threads=threads,
        resident_shared_bytes=shared_kib * KIB,
        lanes=lanes,
    )
