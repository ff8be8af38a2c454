"""What the kernels before and after one do to its data, in a network.

Most share out a tensor by rows, so each core's cache holds one stretch of it. A kernel timed
alone would find all its data where it left them, and never pay for sharing them out otherwise.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm.script import tirx

from harl.build.executables import library_of, served

_FEWEST_BYTES = 2**15
"""A smaller tensor is mostly one thread's work."""
_KERNEL = """
@T.prim_func(s_tir=True)
def main(handle: T.handle, zero: T.uint8):
    size = T.int64()
    data = T.match_buffer(handle, (size,), "uint8")
    for thread in T.parallel({threads}):
        for line in range(size // {threads} // 64):
            data[size // {threads} * thread + line * 64] |= zero
"""


@functools.cache
def built(threads: int) -> bytes:
    func = tvm.script.from_source(_KERNEL.format(threads=threads), {"T": tirx})
    return library_of(tvm.tirx.build(func.with_attr("global_symbol", "main"), "llvm"))


class Neighbour:
    def __init__(self, content: bytes) -> None:
        self._module = served(content, "the neighbour")

    def writing(self, places: Sequence[tuple[int, int]]) -> Callable[[], object]:
        """It changes no value. Each place is a tensor's address and its bytes."""
        arrays = [(ctypes.c_uint8 * n).from_address(at) for at, n in places if n >= _FEWEST_BYTES]
        tensors, write = [tvm.runtime.from_dlpack(np.asarray(x)) for x in arrays], self._module.main
        return lambda: [write(each, 0) for each in tensors]
