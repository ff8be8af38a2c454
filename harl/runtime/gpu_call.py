"""Calling a network with tensors that are on a GPU. They stay there, on the caller's stream."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from harl.core.errors import HarlError
from harl.runtime import arrays
from harl.runtime.arrays import ALIGNMENT
from harl.runtime.cuda import local_gpu

CHECK_FUNCTION = "check"
"""A network's kernel that reads flags on the host, and raises for them."""


def gpu_of(values: Sequence[Any]) -> int | None:
    """The index of the GPU that holds them all, if they are of one library."""
    if all(map(arrays.is_torch, values)):
        found = {each.device.index if each.is_cuda else None for each in values}
    elif all(isinstance(each, tvm.runtime.Tensor) for each in values):
        devices = [each.device for each in values]
        found = {each.index if each == tvm.cuda(each.index) else None for each in devices}
    else:
        return None
    return found.pop() if len(found) == 1 else None


def torchs_device_kept() -> contextlib.AbstractContextManager[object]:
    """TVM leaves the GPU that it has used as the thread's current one."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return contextlib.nullcontext()
    kept: contextlib.AbstractContextManager[object] = torch.cuda.device(torch.cuda.current_device())
    return kept


@dataclass
class _Turns:
    """TVM's networks on one GPU share a pool of memory that knows nothing of streams."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    unfinished: Any = None
    """PyTorch's event at the end of the last call. Other callers wait for their own."""


_TURNS = defaultdict[int, _Turns](_Turns)


class GpuCall:
    """A network on one GPU. Its outputs are copies: it may return an input, or a weight."""

    def __init__(self, module: tvm.runtime.Module, index: int) -> None:
        self._device, self._turns = local_gpu(index), _TURNS[index]
        self._checks = module.implements_function(CHECK_FUNCTION, query_imports=True)
        with self._turns.lock:
            self._main = relax.VirtualMachine(module, self._device)["main"]

    def __call__(self, *tensors: tvm.runtime.Tensor) -> list[tvm.runtime.Tensor]:
        """On TVM's current stream. The outputs are ready when it returns."""
        with self._turns.lock:
            if self._turns.unfinished is not None:
                self._turns.unfinished.synchronize()
            results = self._launched(tensors, stream := tvm_ffi.get_raw_stream(self._device))
            self._device.sync(stream)
            outputs = [each.copyto(self._device) for each in results]
            self._device.sync(0)
            return outputs

    def for_torch(self, values: Sequence[Any]) -> list[Any]:
        """On PyTorch's current stream, without a wait."""
        torch = sys.modules["torch"]
        with self._turns.lock, torch.cuda.device(self._device.index):
            dense = [each.detach().resolve_neg().contiguous() for each in values]
            dense = [each.clone() if each.data_ptr() % ALIGNMENT else each for each in dense]
            stream = torch.cuda.current_stream()
            if self._turns.unfinished is not None:
                stream.wait_event(self._turns.unfinished)
            tensors = [tvm.runtime.from_dlpack(torch.to_dlpack(each)) for each in dense]
            results = self._launched(tensors, stream.cuda_stream)
            outputs = [torch.from_dlpack(each).clone() for each in results]
            self._turns.unfinished = stream.record_event()
            return outputs

    def _launched(self, tensors: Sequence[Any], stream: int) -> list[tvm.runtime.Tensor]:
        """TVM copies on the default stream alone, so a network that reads flags runs on that."""
        if self._checks and stream:
            tvm.get_global_func("runtime.Device_StreamSyncFromTo")(self._device, stream, 0)
        try:
            with tvm_ffi.use_raw_stream(self._device, 0 if self._checks else stream):
                return list(arrays.flattened(self._main(*tensors)))
        except IndexError as error:
            raise HarlError(str(error)) from None
