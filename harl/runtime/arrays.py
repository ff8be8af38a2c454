"""Arrays of PyTorch, NumPy, TVM and whatever else speaks DLPack."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import numpy as np

from harl.core.dtypes import Array, numpy_dtype
from harl.core.errors import HarlError

if TYPE_CHECKING:
    import torch
    import tvm

ALIGNMENT = 64
"""Of the data that a kernel takes."""
_NUMPYS = np.ndarray, np.generic
_SHARED = {"float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64"}


def is_torch(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tvm(value: object) -> bool:
    return isinstance(value, class_in("tvm.runtime", "Tensor")) or _is_old_tvm(value)


def _is_old_tvm(value: object) -> bool:
    """An array of TVM 0.19 or older."""
    return isinstance(value, class_in("tvm.runtime.ndarray", "NDArray"))


def class_in(module: str, name: str) -> type | tuple[()]:
    """No class, if the module is not imported, or another thread is still importing it."""
    return getattr(sys.modules.get(module), name, ())


def to_numpy(value: object, name: str) -> Array:
    """A view where there can be one, whatever its strides."""
    if is_torch(value):
        if value.is_meta or value.layout is not (module := sys.modules["torch"]).strided:
            kind = "on the meta device" if value.is_meta else f"of the layout {value.layout}"
            raise HarlError(f"{name} is a tensor {kind}. Give a dense one that holds data.")
        if value.dtype is not module.bfloat16:
            return value.numpy(force=True)
        pattern = value.detach().resolve_neg().view(module.int16)
        return pattern.numpy(force=True).view(numpy_dtype("bfloat16"))
    if isinstance(value, _NUMPYS):
        return np.asarray(value)
    if _is_old_tvm(value) and (old := cast(Any, value)).dtype == "bfloat16":
        return np.asarray(old.numpy()).view(numpy_dtype("bfloat16"))  # It gives uint16.
    if _is_shared_with_tvm(value, str(getattr(value, "dtype", ""))):
        return np.from_dlpack(cast(Any, value))
    if hasattr(value, "numpy"):
        return np.asarray(value.numpy())
    if hasattr(value, "__dlpack__"):
        return np.from_dlpack(value)
    raise HarlError(f"{name} is a {type(value).__name__}. Give a torch, NumPy or TVM array.")


def _is_shared_with_tvm(tensor: object, dtype: str) -> bool:
    """Whether it is TVM's and on a CPU, where NumPy can view elements of that type."""
    is_tvms = isinstance(tensor, class_in("tvm.runtime", "Tensor")) and dtype in _SHARED
    return is_tvms and cast(Any, tensor).device == sys.modules["tvm"].cpu()


def to_torch(value: object) -> torch.Tensor:
    import torch

    if is_torch(value):
        return value
    array = np.require(to_numpy(value, "An input"), requirements=["C", "W"])
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def address_of(array: Array) -> int:
    """Of a contiguous array that can be written, and isn't empty. `array.ctypes` is slower."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]


def like(model: torch.Tensor | tvm.runtime.Tensor, array: Array) -> object:
    """An array of our own, as a tensor of the model's library, on the model's device."""
    if is_torch(model):
        is_plain = array.dtype.isbuiltin == 1
        tensor = sys.modules["torch"].from_numpy(array) if is_plain else to_torch(array)
        return tensor if model.is_cpu else tensor.to(model.device)
    if _is_old_tvm(model):
        made = sys.modules["tvm"].nd.empty(array.shape, array.dtype.name, model.device)
        return made.copyfrom(array.view(np.uint16) if array.dtype.name == "bfloat16" else array)
    is_shared = _is_shared_with_tvm(model, array.dtype.name) and array.size and array.flags.carray
    if is_shared and not address_of(array) % ALIGNMENT:
        return sys.modules["tvm"].runtime.from_dlpack(array)
    return sys.modules["tvm"].runtime.tensor(array, model.device)


def require_like(
    array: Array | tvm.runtime.Tensor, name: str, shape: Sequence[int], dtype: str
) -> None:
    found = str(array.dtype).removeprefix("torch.")
    if (tuple(array.shape), found) != (tuple(shape), dtype):
        raise HarlError(
            f"The input for {name} is {found} of shape {tuple(array.shape)}. "
            f"Give {dtype} of shape {tuple(shape)}."
        )


def flattened(outputs: tvm.runtime.Object) -> Iterator[tvm.runtime.Tensor]:
    """The tensors of what a Relax function returns."""
    if hasattr(outputs, "dtype"):
        yield outputs
    else:
        for output in outputs:
            yield from flattened(output)
