"""A standalone library, called through its C functions. It needs NumPy alone."""

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from harl.core.dtypes import Array, DType, carried, numpy_dtype
from harl.core.errors import HarlError
from harl.core.forks import between_forks
from harl.runtime import library
from harl.runtime.arrays import address_of
from harl.runtime.library import Library, Trailer
from harl.runtime.network import ALIGNMENT, Network
from harl.runtime.pool import pool
from harl.runtime.signature import Signature

MOST_AXES = 14
_WORDS = 2 + MOST_AXES
"""Of a `harl_tensor`: its data, its rank and its shape."""
_NO_MEMORY = 3
Shapes = tuple[tuple[int, ...], ...]
Layout = tuple[bytes, list[tuple[tuple[int, ...], DType, int]]]
"""The inputs' and outputs' structs but for their data, and each output's shape, type and bytes."""


class StandaloneNetwork(Network):
    def __init__(self, file: Library, trailer: Trailer, threads: int | None) -> None:
        fields = trailer.standalone
        super().__init__(Signature.parse(fields["signature"], file.name), threads)
        pool(trailer.pool)  # The library finds it by its name.
        self._file, self._handle, handle = file, ctypes.c_void_p(), ctypes.CDLL(file.path)
        create, self._shapes, self._call, free, self._error = (
            handle[f"{fields['prefix']}_{name}"]
            for name in ("create", "shapes", "run", "free", "last_error")
        )
        self._error.restype, free.restype = ctypes.c_char_p, None
        self._dtypes, self._layouts = (
            list(map(numpy_dtype, fields["dtypes"])),
            dict[Shapes, Layout](),
        )
        self._inputs_bytes = 8 * _WORDS * len(self._signature.inputs)
        self._table = ctypes.c_int64 * (_WORDS * (len(self._signature.inputs) + len(self._dtypes)))
        # At exit, another thread may still be in a call.
        weakref.finalize(self, _unload, handle, free, self._handle).atexit = False
        self._require(create(ctypes.byref(self._handle), threads or 0))

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        if not self._handle:
            raise HarlError("The network has been garbage-collected. Don't call it from __del__.")
        arrays = [np.asarray(carried(each), order="C") for each in inputs]
        template, kinds = self._layout(tuple(each.shape for each in arrays))
        table, outputs = self._table.from_buffer_copy(template), []
        for number, array in enumerate(arrays):
            table[_WORDS * number] = array.ctypes.data
        for number, (shape, dtype, size) in enumerate(kinds, len(arrays)):
            address = address_of(block := np.empty(size + ALIGNMENT, np.uint8))
            outputs.append(np.ndarray(shape, dtype, block, -address % ALIGNMENT))
            table[_WORDS * number] = address + -address % ALIGNMENT
        self._require(self._call(self._handle, table, ctypes.byref(table, self._inputs_bytes)))
        return self._restored(outputs)

    def _layout(self, shapes: Shapes) -> Layout:
        if (known := self._layouts.get(shapes)) is not None:
            return known
        rows = np.frombuffer(memoryview(table := self._table()), np.int64).reshape(-1, _WORDS)
        for row, shape in zip(rows, shapes, strict=False):
            row[1 : 2 + len(shape)] = len(shape), *shape
        self._require(self._shapes(table, ctypes.byref(table, self._inputs_bytes)))
        found = [tuple(row[2 : 2 + row[1]].tolist()) for row in rows[len(shapes) :]]
        pairs = zip(found, self._dtypes, strict=True)
        layout = bytes(table), [(s, dtype, math.prod(s) * dtype.itemsize) for s, dtype in pairs]
        self._layouts = {shapes: layout}
        return layout

    def _require(self, status: int) -> None:
        if status:
            kind = MemoryError if status == _NO_MEMORY else HarlError
            raise kind(self._error().decode(errors="replace"))

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self._file.content(), self._threads)


def _unload(
    handle: ctypes.CDLL, free: Callable[[object], object], network: ctypes.c_void_p
) -> None:
    try:
        free(network)
    finally:  # A signal's handler may raise.
        network.value = None
        library.close(handle)


@between_forks
def _unpickled(content: bytes, threads: int | None) -> StandaloneNetwork:
    trailer = (file := Library.of(content, "The pickled network")).checked()
    assert trailer is not None
    return StandaloneNetwork(file, trailer, threads)
