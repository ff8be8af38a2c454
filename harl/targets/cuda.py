"""A CUDA target, complete with the limits that TVM's sketches need."""

from tvm.target import Target

from harl.core.errors import HarlError
from harl.core.gpu import capability
from harl.targets.cpu import parsed_target
from harl.targets.device_info import GpuInfo
from harl.targets.text import TF32, TargetConfig, allows_tf32

# Logs find their tasks by these. `core.gpu.typical` lowers those that an architecture lacks.
_LIMITS = {
    "max_threads_per_block": 1024,
    "max_shared_memory_per_block": 48 * 1024,
    "thread_warp_size": 32,
    "registers_per_block": 64 * 1024,
}
_TEGRA = 32, 53, 62, 72, 87, 101, 110
"""The Jetsons' compute capabilities. They share no cubin with any other GPU."""


def cuda_target(config: TargetConfig, gpu: GpuInfo | None, triple: str | None = None) -> Target:
    """What the user typed, completed from the GPU. With an architecture typed, none is needed."""
    found: TargetConfig = {}
    if gpu is not None:
        found = {
            "arch": gpu.arch,
            "max_threads_per_block": gpu.max_threads,
            "max_shared_memory_per_block": gpu.max_shared_bytes,
            "thread_warp_size": gpu.warp,
        }
    typed = {key: value for key, value in config.items() if key not in ("tag", "host", "gpu", TF32)}
    if allows_tf32(config):
        typed["libs"] = sorted({*typed.get("libs", ()), TF32})
    config = _LIMITS | found | typed
    if capability(str(config.get("arch"))) is None:
        raise HarlError(
            f"Unknown CUDA architecture {config.get('arch')!r}. Type it as 'cuda -arch=sm_86'."
        )
    host = {"kind": "llvm", "mtriple": triple} if triple else {"kind": "llvm"}
    return parsed_target(
        {"max_num_threads": config["max_threads_per_block"], **config, "host": host}
    )


def gpu_unfit(arch: str, gpu: GpuInfo | None) -> str | None:
    """Why a GPU can't run the cubins of an architecture; None if it can."""
    if gpu is None:
        return "its TVM finds no such CUDA GPU"
    wanted, found = capability(arch) or 0, capability(gpu.arch) or 0
    # A cubin also runs on later GPUs of its generation, unless it uses one GPU's own instructions.
    is_portable = not arch.endswith("a") and wanted not in _TEGRA and found not in _TEGRA
    if wanted == found or (is_portable and wanted < found < wanted // 10 * 10 + 10):
        return None
    return f"its GPU, {gpu.name}, is {gpu.arch} and can't run code for {arch}"
