"""CUDA kernels as real cubins.

Without a driver, TVM's build calls no compiler, and leaves the source for the device to compile. A
kernel that can't be compiled, or that spills, would only show there.
"""

import contextlib
import importlib.util
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tvm
from tvm.runtime import Module

from harl.build.fork_server import WorkerError
from harl.core.errors import HarlError

_LENGTH = struct.Struct("<Q")


class CubinError(WorkerError):
    """nvcc refused a kernel, or the kernel spills registers."""


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    places = ["nvcc", *(f"{home}/bin/nvcc" for home in homes if home)]
    return next(filter(None, map(shutil.which, places)), None)


def require_nvcc(arch: str) -> None:
    if find_nvcc() is None:
        raise HarlError(
            "No nvcc was found to compile CUDA kernels with. Install the CUDA toolkit on this "
            "machine, which needs no GPU, and put its bin folder on PATH or set CUDA_PATH."
        )
    try:
        compile_cubin('extern "C" __global__ void nothing() {}', arch)
    except CubinError as error:
        raise HarlError(
            f"{find_nvcc()} can't compile for {arch}: {error} Install a CUDA toolkit that can."
        ) from None


def compile_cubin(source: str, arch: str, *, may_spill: bool = False) -> bytes:
    """With the options of TVM's own build, so that the kernel which is timed is the one shipped."""
    options = [
        f"-U__CUDA_NO_{kind}__"
        for name in ("HALF", "BFLOAT16", "BFLOAT162")
        for kind in (f"{name}_OPERATORS", f"{name}_CONVERSIONS")
    ]
    options += ["-O3", "--expt-relaxed-constexpr", "-Xptxas=-v,--register-usage-level=10"]
    options += [] if os.environ.get("TVM_CUDA_NVCC_NO_FAST_MATH") else ["--use_fast_math"]
    with tempfile.TemporaryDirectory() as folder:
        code, cubin = Path(folder, "kernel.cu"), Path(folder, "kernel.cubin")
        code.write_text(source)
        done = subprocess.run(
            [find_nvcc() or "nvcc", "--cubin", f"-arch={arch}", *options, "-o", cubin, code],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode:
            causes = re.findall(r"^.*(?:error|fatal).*$", done.stdout, re.MULTILINE)
            raise CubinError((causes or [done.stdout])[0].replace(folder + "/", "").strip())
        spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", done.stdout)))
        if spilled and not may_spill:
            raise CubinError(f"the kernel spills {spilled} bytes of registers")
        return cubin.read_bytes()


def holds_source(built: Module) -> bool:
    """Whether a built module's CUDA kernels are still to be compiled."""
    return any(each.kind == "cuda" and not each.is_runnable() for each in _tree(built))


def device_code(built: Module, target: tvm.target.Target, *, may_spill: bool = False) -> Module:
    """An LLVM module that holds a built module's CUDA import, with a cubin for its source.

    TVM serialises the import last, as its format, its table of functions and its code.
    """
    (kernels,) = (each for each in _tree(built) if each.kind == "cuda")
    source = str(kernels.inspect_source("cuda"))
    blob = tvm.get_global_func("runtime.ModulePackImportsToTensor")(built).numpy().tobytes()
    tree, kind, rest = blob[_LENGTH.size :].partition(_sized(b"cuda"))
    old, code = rest[_LENGTH.size :], _sized(source.encode())
    if not (old.startswith(kind) and old.endswith(code)):
        raise CubinError("this TVM stores CUDA modules in a form that HARL doesn't know")
    cubin = compile_cubin(source, str(target.attrs["arch"]), may_spill=may_spill)
    new = _sized(b"cubin") + old[len(kind) : -len(code)] + _sized(cubin)
    code_module = next(each for each in _tree(built) if each.kind == "llvm")
    host = code_module.get_function("_get_target_string")()
    pack = tvm.get_global_func("codegen.codegen_blob")
    return pack(_sized(tree + kind + _sized(new)), False, host, "")


@contextlib.contextmanager
def any_cuda_compiler() -> Iterator[None]:
    """TVM compiles with NVRTC, whose Python bindings it doesn't install. A run has found nvcc."""
    name = "TVM_CUDA_COMPILE_MODE"
    if name in os.environ or (
        importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
    ):
        yield
        return
    os.environ[name] = "nvcc"
    try:
        yield
    finally:
        del os.environ[name]


def _tree(module: Module) -> list[Module]:
    return [module, *(each for imported in module.imports for each in _tree(imported))]


def _sized(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data
