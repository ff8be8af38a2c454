"""What a task says about its hardware."""

from tvm import auto_scheduler
from tvm.target import Target, codegen

from harl.core import hardware
from harl.core.gpu import KIB, MOST_THREADS, WARP, Gpu, typical
from harl.core.hardware import Hardware

PLAN_KINDS = "llvm", "cuda"
"""The kinds of target that the generator writes kernels for."""
_USUAL_BLOCK = Gpu(MOST_THREADS, 48 * KIB, WARP)
_WIDE_CPUS = (
    "avx512",
    "cascadelake",
    "cooperlake",
    "icelake",
    "tigerlake",
    "rapids",
    "znver4",
    "znver5",
)
_AVX_CPUS = ("avx", "haswell", "broadwell", "skylake", "alderlake", "znver")


def hardware_of(task: auto_scheduler.SearchTask) -> Hardware:
    params = task.hardware_params
    threads, shared = int(params.max_threads_per_block), int(params.max_shared_memory_per_block)
    # The count is often TVM's guess, half of this machine's. With 1, no kernel would be parallel.
    cores = max(int(params.num_cores), 2)
    return hardware_for(task.target, cores, Gpu(threads, shared, int(params.warp_size)))


def hardware_for(target: Target, cores: int = 1, block: Gpu = _USUAL_BLOCK) -> Hardware:
    if "gpu" in target.keys:
        return Hardware(gpu=typical(block, str(target.attrs.get("arch"))))
    if target.kind.name != "llvm":
        return Hardware(cores)
    if not hasattr(codegen, "llvm_get_cpu_features"):
        return hardware.cpu(_features_by_name(target), cores, local=False)
    features = {
        *codegen.llvm_get_cpu_features(target),
        *(a[1:] for a in target.mattr if a[0] == "+"),
    }
    local = target.mcpu == codegen.llvm_get_system_cpu()
    return hardware.cpu(features, cores, local=local)


def _features_by_name(target: Target) -> list[str]:
    """Before 0.14, TVM can't ask LLVM."""
    text = str(target)
    hints = {"avx512f": _WIDE_CPUS, "avx": _AVX_CPUS, "neon": ("neon", "aarch64", "arm64")}
    return [feature for feature, words in hints.items() if any(word in text for word in words)]
