"""Writing what was tuned to files that need no HARL."""

import json
from pathlib import Path

import tvm
from tvm import s_tir

from harl.build.cuda import CubinError, device_code, holds_source
from harl.build.objects import copy_library, write_objects
from harl.core.errors import HarlError, brief
from harl.core.files import destination, replacing
from harl.core.scratch import scratch_folder
from harl.runtime import library, toolchain
from harl.runtime.cuda import RUNTIME_MAJOR
from harl.runtime.library import Trailer
from harl.targets.device import DeviceSpec
from harl.targets.text import TargetConfig
from harl.tir.traces import to_json

_SCRIPT = '''"""A kernel that HARL has tuned. It needs only TVM.

    kernel = build()["main"]  # Its arguments are tvm.runtime.tensor(...)s: inputs, then outputs.

{threads}"""

import json
import os
import shutil
import sys

import tvm
from tvm import s_tir
{intrinsics}
TARGET = {target!r}

{program}
PROGRAM = {module!r}

{steps}
TRACE = {trace!r}


def schedule():
    program = tvm.ir.load_json(PROGRAM)
    scheduled = s_tir.Schedule(program)
    s_tir.Trace.apply_json_to_schedule(json.loads(TRACE), scheduled)
    return scheduled


def use_exact_nvcc():
    """TVM's default is NVRTC with fast math, under which pow, sin and division can be wrong."""
    homes = [os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    homes += [os.path.join(folder, "nvidia", "cu{cuda}") for folder in sys.path]
    for home in filter(None, homes):
        if not shutil.which("nvcc") and shutil.which(os.path.join(home, "bin", "nvcc")):
            os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.join(home, "bin")])
    if not shutil.which("nvcc"):
        raise RuntimeError("This kernel needs nvcc. Put a CUDA toolkit's bin folder on PATH.")
    os.environ.update(TVM_CUDA_COMPILE_MODE="nvcc", TVM_CUDA_NVCC_NO_FAST_MATH="1")


def build():
    if TARGET["kind"] == "cuda":
        use_exact_nvcc()
    with tvm.target.Target(TARGET) as target:
        return tvm.tirx.build(schedule().mod, target=target)
'''


def export_library(
    module: tvm.runtime.Module, path: object, device: DeviceSpec, trailer: Trailer | None = None
) -> Path:
    """As `Module.export_library` does, which lets LLVM end the process on a full disk."""
    file = destination(path, (".so",))
    try:
        with scratch_folder() as folder:
            objects = write_objects(parts_of(module, device), folder)
            linked = toolchain.link(device.linker, folder, *objects, portable=True)
            if trailer is not None:
                library.append(linked, trailer)
            with replacing(file) as draft:
                copy_library(linked, draft)
    except (RuntimeError, CubinError) as error:
        raise HarlError(f"Can't export to {path}: {brief(error)}") from None
    return file


def llvm_modules(module: tvm.runtime.Module) -> list[tvm.runtime.Module]:
    """Among it and its imports."""
    return [each for each in module._collect_dso_modules() if each.kind == "llvm"]


def parts_of(module: tvm.runtime.Module, device: DeviceSpec) -> list[tvm.runtime.Module]:
    """LLVM modules: the kernels, then one with all else, such as the bytecode and the weights."""
    kernels = llvm_modules(module)
    if not module.imports:
        return kernels
    if holds_source(module):
        return [*kernels, device_code(module, device.target, may_spill=True)]
    host = device.target if device.gpu is None else device.target.host or "llvm"
    text = kernels[0].get_function("_get_target_string")() if kernels else str(host)
    pack = tvm.get_global_func("runtime.ModulePackImportsToLLVM")
    return [*kernels, pack(module, False, text, "")]


def export_script(
    mod: tvm.IRModule, schedule: s_tir.Schedule, path: object, target: TargetConfig
) -> Path:
    """The program and its trace are data. Their readable forms stand above them, as comments."""

    def commented(text: str) -> str:
        return "\n".join(f"# {line}".rstrip() for line in text.replace("\0", "").splitlines())

    threads, trace = target.get("num-cores"), json.dumps(to_json(schedule.trace))
    text = _SCRIPT.format(
        threads=f"Run it with TVM_NUM_THREADS={threads}.\n" if threads else "",
        intrinsics="from tvm.s_tir import tensor_intrin\n" if '"Tensorize"' in trace else "",
        target=target,
        cuda=RUNTIME_MAJOR,
        program=commented(mod.script()),
        module=tvm.ir.save_json(mod),
        steps=commented(str(schedule.trace)),
        trace=trace,
    )
    with replacing(file := destination(path, (".py",))) as draft:
        draft.write_text(text, encoding="utf-8")
    return file
