"""What a TVM target says about its hardware."""

import json
from dataclasses import replace

import tvm
from tvm.target import codegen

from harl.core import hardware
from harl.core.gpu import Gpu, typical
from harl.core.hardware import Hardware
from harl.targets.text import TargetConfig, allows_tf32


def hardware_of(target: tvm.target.Target) -> Hardware:
    attrs = target.attrs
    if "gpu" in target.keys:
        threads = attrs.get("max_threads_per_block", attrs.get("max_num_threads", 256))
        shared = attrs.get("max_shared_memory_per_block", 16384)
        gpu = Gpu(int(threads), int(shared), int(attrs.get("thread_warp_size", 1)))
        gpu = replace(
            gpu, block_registers=int(attrs.get("registers_per_block", gpu.block_registers))
        )
        gpu = replace(gpu, tf32=allows_tf32(config_of(target)))
        return Hardware(gpu=typical(gpu, str(attrs.get("arch"))))
    cores = max(int(attrs.get("num-cores", 1)), 1)
    if target.kind.name != "llvm":
        return Hardware(cores)
    # The features, because `llvm_get_vector_width` says 512 for CPUs that have only AVX2.
    local = attrs.get("mcpu") == codegen.llvm_get_system_cpu()
    return hardware.cpu(codegen.llvm_get_cpu_features(target), cores, local=local)


def config_of(target: tvm.target.Target) -> TargetConfig:
    config: TargetConfig = json.loads(str(target))
    return config
