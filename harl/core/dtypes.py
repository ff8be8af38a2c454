"""Element types, by the names that NumPy, `ml_dtypes` and TVM share."""

import importlib
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harl.core.errors import HarlError

Array = NDArray[Any]
DType = np.dtype[Any]
HALVES = ("float16", "bfloat16")


def numpy_dtype(name: str) -> DType:
    """A serving install has `ml_dtypes` only if its networks need it."""
    kind: Any = getattr(_ml_dtypes(), name) if name == "bfloat16" or is_narrow(name) else name
    dtype: DType = np.dtype(kind)
    return dtype


def _ml_dtypes() -> ModuleType:
    try:
        return importlib.import_module("ml_dtypes")
    except ImportError:
        raise HarlError("NumPy lacks a type of this network. Run: pip install ml-dtypes") from None


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_integer(dtype: str) -> bool:
    return "int" in dtype


def is_signed(dtype: str) -> bool:
    return dtype.startswith("int") or is_float(dtype)


def bits(dtype: str) -> int:
    return 8 * numpy_dtype(dtype).itemsize


def computed_as(dtype: str) -> str:
    """16-bit floats are only stored as such."""
    return "float32" if dtype in HALVES else dtype


def extremes(dtype: str) -> tuple[float, float]:
    """What no value of the type is below, and above."""
    if is_integer(dtype):
        limits = _ml_dtypes().iinfo(numpy_dtype(dtype))
        return int(limits.min), int(limits.max)
    return (-np.inf, np.inf) if is_float(dtype) else (False, True)


def is_narrow(dtype: str) -> bool:
    """Of 8 bits or fewer, and not a type that TVM computes with."""
    return dtype.startswith(("float4_", "float6_", "float8_")) or dtype[-4:] in ("int4", "int2")


def carried(array: Array) -> Array:
    """As a kernel holds it: a complex number as a pair, and a narrow type as its code."""
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    narrow = array.dtype.isbuiltin != 1 and is_narrow(array.dtype.name)  # A name takes 2 µs.
    return array.view(np.uint8) if narrow else array


def restored(array: Array, dtype: str) -> Array:
    """The inverse of `carried`."""
    if dtype.startswith("complex"):
        return np.ascontiguousarray(array).view(dtype)[..., 0]
    return array.view(numpy_dtype(dtype)) if is_narrow(dtype) else array


def roundings(terms: int) -> float:
    """The epsilons by which a right sum may be off.

    Rounding errors add up like a random walk, or, in a long sum of one sign, in step.
    """
    return 4 + max(4 * float(np.sqrt(terms)), terms / 8)
