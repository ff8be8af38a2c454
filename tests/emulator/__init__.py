"""A GPU for a machine that has none: NVIDIA's driver, and an nvcc whose kernels it runs on the CPU.

The processes that start with its `environment` run the product's own path, from the CUDA source
that TVM writes. It shows whether a kernel is right, and says nothing of speed or of nvcc's code.
"""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import tvm

from harl.build.cuda import find_nvcc
from harl.core.installed_tvm import Host, installed_host
from harl.runtime.cuda import RUNTIME_MAJOR

HERE, _TVM = Path(__file__).parent, Path(tvm.__file__).parent
_TVM_HEADERS = "src", "include", "3rdparty/dlpack/include", "3rdparty/dmlc-core/include"
RUN_S = 20.0
"""For `TIMEOUTS.run_s`: an emulated kernel may take seconds where a GPU takes microseconds."""
OPTIONS = (
    *("-std=c++17", "-O1", "-fPIC", "-w", "-fno-strict-aliasing", "-fno-exceptions"),
    # The driver has the functions that these call at each access, in place of the sanitizers' own.
    *("-fsanitize=thread,alignment", "--param=tsan-instrument-func-entry-exit=0"),
)


def environment(folder: Path, *gpus: int, cubins: bool = True) -> dict[str, str]:
    """The variables to set, for GPUs of these compute capabilities. `folder` may be used again.

    With `cubins`, the real nvcc compiles each kernel too, and its errors and spills count.
    """
    if not (folder / "nvcc").exists():
        _install(folder)
    paths = {"PATH": folder, "LD_LIBRARY_PATH": folder}
    return {
        **{name: f"{path}:{os.environ.get(name, '')}".rstrip(":") for name, path in paths.items()},
        "EMULATED_GPUS": " ".join(map(str, gpus)),
        "EMULATED_CUBINS": "1" * cubins,
        **({"TVM_LIBRARY_PATH": str(folder / "tvm")} if installed_host() is Host.ANSOR else {}),
    }


def _install(folder: Path) -> None:
    nvcc, is_old = find_nvcc() or "nvcc", installed_host() is Host.ANSOR
    steps = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True)
    includes = sorted(set(re.findall(r'"-I([^"]+)"', steps.stderr.decode())))
    includes = [f"-I{path}{more}" for path in (HERE, *includes) for more in ("", "/cccl")]
    (folder / "tvm").mkdir(parents=True, exist_ok=True)
    header = [*OPTIONS, *includes, "-x", "c++-header", HERE / "kernel.h", "-o", "kernel.h.gch"]
    if is_old:
        own = [f"-I{HERE / 'old_tvm'}", *(f"-I{_TVM / each}" for each in _TVM_HEADERS)]
        own += ["-std=c++17", "-w", "-fPIC", "-DDMLC_USE_LOGGING_LIBRARY=<tvm/runtime/logging.h>"]
        _compile(folder, [*own, *includes, "-c", HERE / "old_tvm/backend.cpp"])
    runtime = ["backend.o"] if is_old else ["-D", str(_TVM / "lib/libtvm_runtime_cuda.so")]
    needed = subprocess.check_output(["nm", "-u", *runtime], text=True, cwd=folder)
    cudart, source = f"libcudart.so.{RUNTIME_MAJOR}", HERE / "driver.cpp"
    # What the driver leaves out does nothing.
    rest = [
        name for name in re.findall(r" (cu\w+)", needed) if f"{name}(" not in source.read_text()
    ]
    (folder / "rest.cpp").write_text(
        "".join(f'extern "C" int {n}() {{ return 0; }}\n' for n in rest)
    )
    (folder / "versions").write_text(f"{cudart} {{ global: *; }};")
    linking = ["-shared", "-fPIC", f"-Wl,--version-script=versions,-soname={cudart}"]
    sources = [source, HERE / "threads.cpp", HERE / "memory.cpp", HERE / "ptx.cpp", "rest.cpp"]
    driver = ["-std=c++17", "-O1", "-U_FORTIFY_SOURCE", *linking, *sources, "-o", cudart]
    _compile(folder, driver, header)
    if is_old:  # TVM loads this libtvm.so, which loads the wheel's own.
        needs = f"-Wl,--no-as-needed,--disable-new-dtags,-rpath={_TVM}", cudart, _TVM / "libtvm.so"
        _compile(folder, ["-shared", "backend.o", *needs, "-o", "tvm/libtvm.so"])
    (folder / "libcuda.so.1").symlink_to(cudart)
    compiler = shlex.join(["g++", *OPTIONS, f"-I{folder}", *includes, "-include", "kernel.h"])
    command = [sys.executable, "-S", str(HERE / "nvcc.py"), nvcc, compiler, str(folder / cudart)]
    (folder / "nvcc").write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    (folder / "nvcc").chmod(0o755)


def _compile(folder: Path, *commands: Sequence[object]) -> None:
    for process in [subprocess.Popen(["g++", *map(str, each)], cwd=folder) for each in commands]:
        if process.wait():
            raise RuntimeError("The emulator doesn't compile.")
