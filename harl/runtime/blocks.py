"""Memory for large outputs, which is used again once nothing refers to them.

`malloc` would move through the heap from call to call, where no cache holds it, or else map new
pages. The block that was freed last is the likeliest to be cached.
"""

from __future__ import annotations

import ctypes
import weakref

import numpy as np

from harl.core.dtypes import Array
from harl.runtime.arrays import ALIGNMENT, address_of

SMALLEST_BYTES, MOST_BYTES = 2**18, 2**28
"""Of a block, and of all that are free."""
_free: dict[int, Array] = {}
"""By their addresses, oldest first. Each access is atomic, since a finaliser can take no lock."""


def lent(size: int) -> ctypes.Array[ctypes.c_uint8]:
    """So many aligned bytes, for as long as the result lives."""
    fitting = (at for at, x in reversed(_free.copy().items()) if len(x) == size + ALIGNMENT)
    block = next((x for at in fitting if (x := _free.pop(at, None)) is not None), None)
    block = np.empty(size + ALIGNMENT, np.uint8) if block is None else block
    address = address_of(block)
    memory = (ctypes.c_uint8 * size).from_address(address + -address % ALIGNMENT)
    weakref.finalize(memory, _take_back, address, block).atexit = False
    return memory


def _take_back(address: int, block: Array) -> None:
    if len(block) <= MOST_BYTES:
        _free[address] = block
    excess = sum(map(len, (blocks := _free.copy()).values())) - MOST_BYTES
    for oldest, each in blocks.items():
        if excess <= 0:
            break
        _free.pop(oldest, None)
        excess -= len(each)
