"""What is known of a GPU."""

import re
from dataclasses import dataclass, replace

KIB = 1024
REGISTER_BYTES = 4
VECTOR_BYTES = 16
WARP, MOST_THREADS = 32, 1024
TENSOR_CORES_FROM, ASYNC_FROM = 75, 80
"""Compute capabilities. The second also has tensor cores for bfloat16 and TF32."""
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
    capability: int = 0
    """90 for `sm_90`; 0 for a GPU that is not NVIDIA's."""
    resident_blocks: int = 16
    tensor_lanes: int = 0
    """As `lanes`, for 16-bit floats on the tensor cores that `mma.sync` reaches."""
    tf32: bool = False
    """Whether the user lets products round their float32 operands to TF32."""

    @property
    def dynamic_shared_bytes(self) -> int:
        """The most that a block may ask for at its launch. From sm_80 on, CUDA keeps 1 KiB."""
        if self.capability < 70:
            return self.max_shared_bytes
        return self.resident_shared_bytes - KIB * (self.capability >= 80)


# By compute capability: a typical card's multiprocessors, and of each its threads, blocks, KiB of
# shared memory, lanes and tensor lanes. The three limits are those of NVIDIA's programming guide.
_NVIDIA = {
    30: (8, 2048, 16, 48, 192, 0),
    37: (13, 2048, 16, 112, 192, 0),
    50: (5, 2048, 32, 64, 128, 0),
    52: (16, 2048, 32, 96, 128, 0),
    53: (1, 2048, 32, 64, 128, 0),
    60: (56, 2048, 32, 64, 64, 0),
    61: (28, 2048, 32, 96, 128, 0),
    62: (2, 2048, 32, 64, 128, 0),
    70: (80, 2048, 32, 96, 64, 0),
    72: (8, 2048, 32, 96, 64, 0),
    75: (40, 1024, 16, 64, 64, 512),
    80: (108, 2048, 32, 164, 64, 1024),
    86: (68, 1536, 16, 100, 128, 512),
    87: (16, 1536, 16, 164, 128, 1024),
    88: (12, 1536, 16, 100, 128, 512),
    89: (76, 1536, 24, 100, 128, 512),
    90: (132, 2048, 32, 228, 128, 1280),
    100: (148, 2048, 32, 228, 128, 1280),
    101: (20, 1536, 24, 228, 128, 1024),
    103: (148, 2048, 32, 228, 128, 1280),
    110: (20, 1536, 24, 228, 128, 1024),
    120: (84, 1536, 24, 100, 128, 512),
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
    multiprocessors, threads, blocks, shared_kib, lanes, tensor_lanes = _NVIDIA[max(known)]
    # The Jetsons TK1, Nano, TX1 and TX2 give a block half of what other GPUs do.
    registers = 32 * KIB if capability(arch) in (32, 53, 62) else 64 * KIB
    return replace(
        gpu,
        multiprocessors=multiprocessors,
        resident_threads=threads,
        resident_shared_bytes=shared_kib * KIB,
        lanes=lanes,
        capability=capability(arch) or 0,
        resident_blocks=blocks,
        tensor_lanes=tensor_lanes,
        block_registers=min(gpu.block_registers, registers),
        thread_registers=63 if capability(arch) == 30 else gpu.thread_registers,
    )
