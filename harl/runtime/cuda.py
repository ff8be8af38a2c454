"""NVIDIA's libraries. TVM passes over its CUDA runtime in silence if it can't load them."""

import ctypes
import importlib.util
import os
from pathlib import Path

import tvm

from harl.core.errors import HarlError

RUNTIME_MAJOR = 13
"""Of the CUDA that TVM's wheel is built for."""
INSTALL = "pip install '.[cuda]' in a clone of HARL"
_DRIVER = "libcuda.so.1"
NOT_INITIALISED, NO_DEVICE = 3, 100
"""Errors of `cuInit`. It gives the first in a process whose parent had started CUDA."""


def toolkits() -> list[Path]:
    """The folders that may hold a CUDA toolkit. The last are those that pip installs."""
    named = filter(None, map(os.environ.get, ("CUDA_PATH", "CUDA_HOME")))
    wheels = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", ())
    return [
        *map(Path, (*named, "/usr/local/cuda")),
        *(Path(w, f"cu{RUNTIME_MAJOR}") for w in wheels),
    ]


def driver_version() -> int:
    """The newest CUDA that the driver serves, as 13010 for 13.1."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        raise HarlError(
            f"NVIDIA's driver is not installed: {_DRIVER} doesn't load. In a container, start it "
            "with the host's GPUs, as with `docker run --gpus all`."
        ) from None
    return version.value


def version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def require_driver_for(version: int, major: int, what: str) -> None:
    """A driver serves any toolkit of its own major version, or of an earlier one."""
    if version // 1000 < major:
        raise HarlError(
            f"NVIDIA's driver serves CUDA up to {version_text(version)}, and "
            f"{what} needs {major}. Upgrade the driver, or use one for CUDA {version // 1000}."
        )


def load_runtime() -> None:
    """Have TVM's CUDA runtime loaded, or say what it lacks."""
    if tvm.get_global_func("device_api.cuda", allow_missing=True):
        return
    driver, core = driver_version(), Path(tvm.base._LOADED_LIBS["tvm_runtime"]._name)
    if not (library := core.resolve().with_name("libtvm_runtime_cuda.so")).exists():
        raise HarlError("This TVM was built without CUDA.")
    name = f"libcudart.so.{RUNTIME_MAJOR}"
    for path in [each for home in toolkits() for each in home.glob(f"lib*/{name}")][:1]:
        ctypes.CDLL(str(path))
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        require_driver_for(driver, RUNTIME_MAJOR, "this TVM")
        raise HarlError(f"TVM's CUDA runtime doesn't load ({error}). Run {INSTALL}.") from None


def local_gpu(index: int) -> tvm.runtime.Device:
    """One that TVM can use, or an error that names the cause."""
    load_runtime()
    if (device := tvm.cuda(index)).exist:
        return device
    if (status := ctypes.CDLL(_DRIVER).cuInit(0)) not in (0, NO_DEVICE):
        raise HarlError(f"NVIDIA's driver fails to start, with error {status}. Try nvidia-smi.")
    require_driver_for(driver_version(), RUNTIME_MAJOR, "this TVM")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    raise HarlError(
        f"The driver shows no GPU{f' number {index}' if index else ''}"
        + ("." if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r}).")
    )
