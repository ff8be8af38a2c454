"""executor.c, as a library of a network's kernels holds it. It needs NumPy alone."""

import ctypes
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from harl.core.dtypes import Array, DType, carried, numpy_dtype
from harl.core.errors import HarlError
from harl.core.json_lines import Json
from harl.runtime import library
from harl.runtime.arrays import ALIGNMENT, address_of, is_torch
from harl.runtime.library import Library
from harl.runtime.network import Network
from harl.runtime.signature import Signature

MOST_AXES = 14
"""Of a `harl_tensor`, as a standalone library's header declares it."""
_NO_MEMORY = 3
Shapes = list[tuple[int, ...]]
Layout = tuple[bytes, list[tuple[tuple[int, ...], DType, int]]]
"""The inputs' and outputs' structs but for their data, and each output's shape, type and bytes."""


class Executor:
    """The process's pool must have been loaded, since the library finds it by its name."""

    def __init__(
        self, file: Library, fields: Json, threads: int | None, needed: object = None
    ) -> None:
        """`fields` are those of a trailer. What its kernels read elsewhere is `needed`."""
        self._needed, self._handle, handle = (
            (file, needed),
            ctypes.c_void_p(),
            ctypes.CDLL(file.path),
        )
        create, self._shapes, self._call, free, self._error = (
            handle[f"{fields['prefix']}_{name}"]
            for name in ("create", "shapes", "run", "free", "last_error")
        )
        # An earlier release's library has none.
        self._timed: Any = getattr(handle, f"{fields['prefix']}_timed", None)
        self._error.restype, free.restype = ctypes.c_char_p, None
        self._dtypes = list(map(numpy_dtype, fields["dtypes"]))
        self._words = 2 + fields.get("axes", MOST_AXES)
        """Of a `harl_tensor`: its data, its rank and its shape."""
        self._last: tuple[Shapes, Layout] | None = None
        # At exit, another thread may still be in a call.
        weakref.finalize(self, _unload, handle, free, self._handle).atexit = False
        self._require(create(ctypes.byref(self._handle), threads or 0))

    def run(
        self,
        inputs: Sequence[Array],
        addresses: Sequence[int] = (),
        shapes: Sequence[tuple[int, ...]] = (),
        seconds: Array | None = None,
        over: Mapping[int, int] | None = None,
    ) -> list[Array]:
        """Dense tensors at those `addresses` follow the inputs. `seconds` gets each step's.

        `over` gives, by an output's number, the dense input that it is written over.
        """
        if not self._handle:
            raise HarlError("The network has been garbage-collected. Don't call it from __del__.")
        arrays, words = [np.asarray(carried(each), order="C") for each in inputs], self._words
        template, kinds = self._layout([*(each.shape for each in arrays), *shapes])
        table: Any = (ctypes.c_int64 * (len(template) // 8)).from_buffer_copy(template)
        places, outputs = [*(each.ctypes.data for each in arrays), *addresses], list[Array]()
        given = self._handle, table, ctypes.byref(table, 8 * words * len(places))
        for shape, dtype, size in kinds:
            if over and (number := over.get(len(outputs))) is not None:
                outputs.append(arrays[number])
                places.append(places[number])
                continue
            address = address_of(block := np.empty(size + ALIGNMENT, np.uint8))
            outputs.append(np.ndarray(shape, dtype, block, -address % ALIGNMENT))
            places.append(address + -address % ALIGNMENT)
        table[::words] = places
        if seconds is None:
            self._require(self._call(*given))
        else:
            self._require(self._timed(*given, _pointer(seconds)))
        return outputs

    def on_addresses(self, shapes: Shapes) -> Callable[[list[int]], None]:
        """For inputs of these shapes, a call that takes their addresses and then the outputs'."""
        template, words = self._layout(shapes)[0], self._words
        copied: Any = (ctypes.c_int64 * (len(template) // 8)).from_buffer_copy
        offset, call, handle, byref = (
            8 * words * len(shapes),
            self._call,
            self._handle,
            ctypes.byref,
        )

        def run(addresses: list[int]) -> None:
            (table := copied(template))[::words] = addresses
            if status := call(handle, table, byref(table, offset)):
                self._require(status)

        return run

    def _layout(self, shapes: Shapes) -> Layout:
        if (last := self._last) and last[0] == shapes:
            return last[1]
        rows = np.zeros((len(shapes) + len(self._dtypes), self._words), np.int64)
        for row, shape in zip(rows, shapes, strict=False):
            row[1 : 2 + len(shape)] = len(shape), *shape
        self._require(self._shapes(_pointer(rows), _pointer(rows[len(shapes) :])))
        found = [tuple(row[2 : 2 + row[1]].tolist()) for row in rows[len(shapes) :]]
        pairs = zip(found, self._dtypes, strict=True)
        layout = rows.tobytes(), [(s, dtype, math.prod(s) * dtype.itemsize) for s, dtype in pairs]
        self._last = shapes, layout
        return layout

    def _require(self, status: int) -> None:
        if status:
            kind = MemoryError if status == _NO_MEMORY else HarlError
            raise kind(self._error().decode(errors="replace"))


class CpuNetwork(Network):
    """`executor` is asked for at the first call, and raises if this machine can't run it.

    If it `borrows`, a call with torch tensors runs on PyTorch's threads.
    """

    def __init__(
        self,
        executor: Callable[[], Executor],
        signature: Signature,
        threads: int | None = None,
        *,
        borrows: bool = False,
    ) -> None:
        super().__init__(signature, threads)
        self._make_executor, self._borrows = executor, borrows

    def _outputs(self, values: Sequence[Any]) -> Any:
        """Torch tensors that come twice in a row with the same shapes get a direct call."""
        if not values or not all(map(is_torch, values)):
            return super()._outputs(values)
        from harl.runtime import torch_call

        before = self._last_kinds
        if self._borrows:
            torch_call.borrowing()()
        outputs = super()._outputs(values)
        is_steady = self._last_kinds is before and self._is_plain and not self._lookups
        if is_steady and all(map(torch_call.can_be_read, values)):
            made = outputs if isinstance(outputs, tuple) else [outputs]
            call = torch_call.TorchCall(self._executor, values, values, made, borrows=self._borrows)
            self._direct = call.run
        return outputs

    def _require_runnable(self) -> None:
        _ = self._executor

    @cached_property
    def _executor(self) -> Executor:
        return self._make_executor()

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._restored(self._executor.run(inputs))


def _pointer(array: Array) -> ctypes.c_void_p:
    """For `array.ctypes`, ctypes calls Python, and would wrap what a signal's handler raises."""
    return ctypes.c_void_p(array.ctypes.data)


def _unload(
    handle: ctypes.CDLL, free: Callable[[object], object], network: ctypes.c_void_p
) -> None:
    try:
        free(network)
    finally:  # A signal's handler may raise.
        network.value = None
        library.close(handle)
