"""Checks and times a bundle's kernels. It is copied into the bundle, and needs only NumPy."""

from __future__ import annotations

import contextlib
import ctypes
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from ctypes import byref, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
BOOL, TENSOR, STRING = 2, 7, 8
CUDA, FLOAT32 = 2, 2 | 32 << 8 | 1 << 16
TO_DEVICE, TO_HOST = 1, 2
SAMPLE_S = 0.02


class Value(ctypes.Structure):
    """TVMFFIAny."""

    _fields_ = (("type", c_int32), ("padding", c_uint32), ("value", c_int64))


class Text(ctypes.Structure):
    _fields_ = (("data", c_char_p), ("size", c_size_t))


class Tensor(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        *(("data", c_void_p), ("device", c_int32), ("index", c_int32), ("rank", c_int32)),
        *(("dtype", c_uint32), ("shape", c_void_p), ("strides", c_void_p), ("offset", c_int64)),
    )


class Runtime:
    """TVM's runtime, through its C interface."""

    def __init__(self) -> None:
        self._ffi, _, self.cuda = (
            ctypes.CDLL(str(HERE / f"lib{name}.so"), ctypes.RTLD_GLOBAL)
            for name in ("tvm_ffi", "tvm_runtime", "tvm_runtime_cuda")
        )
        self._alive: list[Any] = []

    def call(self, function: int, *arguments: Value) -> Value:
        result, packed = Value(), (Value * len(arguments))(*arguments)
        if self._ffi.TVMFFIFunctionCall(c_void_p(function), packed, len(packed), byref(result)):
            error = c_void_p()
            self._ffi.TVMFFIErrorMoveFromRaised(byref(error))
            # An error is an object's header, its kind, then its message.
            message = Text.from_address((error.value or 0) + 24 + ctypes.sizeof(Text))
            raise RuntimeError(message.data.decode(errors="replace").strip())
        return result

    def kernel(self, library: Path) -> int:
        module = self.call(self._global(b"ffi.ModuleLoadFromFile"), self._string(bytes(library)))
        main = self._string(b"main"), Value(BOOL, 0, 1)
        return int(self.call(self._global(b"ffi.ModuleGetFunction"), module, *main).value)

    def upload(self, array: Any) -> tuple[c_void_p, Value]:
        data, shape = c_void_p(), (c_int64 * array.ndim)(*array.shape)
        self.require(self.cuda.cudaMalloc(byref(data), c_size_t(array.nbytes)))
        self.copy(data, c_void_p(array.ctypes.data), array.nbytes, TO_DEVICE)
        tensor = Tensor(data, CUDA, 0, array.ndim, FLOAT32, ctypes.addressof(shape), None, 0)
        self._alive += [shape, tensor]
        return data, Value(TENSOR, 0, ctypes.addressof(tensor))

    def copy(self, to: c_void_p, source: c_void_p, size: int, way: int) -> None:
        self.require(self.cuda.cudaMemcpy(to, source, c_size_t(size), way))

    def require(self, status: int) -> None:
        if status:
            raise RuntimeError(f"CUDA error {status}")

    def _global(self, name: bytes) -> int:
        handle = c_void_p()
        self._ffi.TVMFFIFunctionGetGlobal(byref(Text(name, len(name))), byref(handle))
        return handle.value or 0

    def _string(self, text: bytes) -> Value:
        self._alive.append(buffer := ctypes.create_string_buffer(text))
        return Value(STRING, 0, ctypes.addressof(buffer))


def seconds_per_call(call: Callable[[], object], wait: Callable[[], object]) -> float:
    def sample(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - began) / calls

    sample(1)
    calls = int(SAMPLE_S / sample(3)) + 1
    return statistics.median(sample(calls) for _ in range(5))


def measure(library: Path, inputs: list[Any], expected: Any) -> float:
    """In a process of its own, since a fault spoils the process for every later kernel."""
    runtime, actual = Runtime(), np.full_like(expected, np.nan)
    pointers, tensors = zip(*map(runtime.upload, [*inputs, actual]), strict=True)
    kernel = runtime.kernel(library)
    runtime.call(kernel, *tensors)
    runtime.copy(c_void_p(actual.ctypes.data), pointers[-1], actual.nbytes, TO_HOST)
    if wrong := int((actual != expected).sum()):
        raise RuntimeError(f"{wrong} wrong elements")
    return seconds_per_call(
        lambda: runtime.call(kernel, *tensors),
        lambda: runtime.require(runtime.cuda.cudaDeviceSynchronize()),
    )


def reference(a: Any, b: Any, options: dict[str, Any]) -> Any:
    if "stride" not in options:
        return a @ b
    edge, stride = (options["padding"],) * 2, options["stride"]
    padded = np.pad(a, [(0, 0), edge, edge, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, b.shape[:2], (1, 2))
    return np.ascontiguousarray(
        np.tensordot(windows[:, ::stride, ::stride], b, ((4, 5, 3), (0, 1, 2)))
    )


def main() -> int:
    with contextlib.suppress(ImportError):
        import torch  # noqa: F401  # Its CUDA build loads the CUDA runtime, which TVM's needs.
    rng, failures = np.random.default_rng(0), 0
    for workload in json.loads((HERE / "manifest.json").read_text()):
        # Sums of small integers are exact in any order.
        a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in workload["shapes"][:2])
        expected = reference(a, b, workload["options"])
        for tuner, names in workload["kernels"].items():
            speeds = []
            for name in filter(None, names):
                try:
                    with ProcessPoolExecutor(1) as pool:
                        seconds = pool.submit(measure, HERE / name, [a, b], expected).result()
                    speeds.append(workload["flops"] / seconds / 1e9)
                except (RuntimeError, OSError) as error:
                    failures += 1
                    print(f"  {name} FAILED: {error}")
            figures = (
                f", best {max(speeds):.0f} GFLOPS, median {statistics.median(speeds):.0f}"
                if speeds
                else ""
            )
            print(
                f"{workload['name']}, {tuner}: {len(speeds)} of {len(names)} right{figures}",
                flush=True,
            )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
