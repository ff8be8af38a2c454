"""This CPU's two limits, measured: its multiply-adds, and its bytes at some size of data."""

import functools
import math
import time
from collections.abc import Callable

import numpy as np
import tvm
from tvm.script import tirx

from harl.build.executables import on_our_pool
from harl.measure.settings import MACHINE
from harl.targets.hardware import hardware_of

_KERNELS = """
@T.prim_func(s_tir=True)
def main(given: T.handle, sums: T.Buffer(({cores}, {chains}, {lanes}), "float32"), steps: T.int32):
    count = T.int32()
    data = T.match_buffer(given, ({cores}, count, {chains}, {lanes}), "float32")
    T.func_attr({{"tirx.noalias": True}})
    for core in T.parallel({cores}):
        held = T.alloc_buffer(({chains}, {lanes}), "float32")
        for chain in T.unroll({chains}):
            for lane in T.vectorized({lanes}):
                held[chain, lane] = sums[core, chain, lane]
        for step in range(steps):
            for chain in T.unroll({chains}):
                for lane in T.vectorized({lanes}):
                    held[chain, lane] = held[chain, lane] * T.float32(0.75) + T.float32(1)
        for row in range(count):
            for chain in T.unroll({chains}):
                for lane in T.vectorized({lanes}):
                    held[chain, lane] = held[chain, lane] + data[core, row, chain, lane]
        for chain in T.unroll({chains}):
            for lane in T.vectorized({lanes}):
                sums[core, chain, lane] = held[chain, lane]
"""


class Machine:
    def __init__(self, target: tvm.target.Target, *, in_pool: bool = False) -> None:
        hardware = hardware_of(target)
        cores, chains, lanes = self._shape = hardware.cores, MACHINE.chains, hardware.lanes(4)
        text = _KERNELS.format(cores=cores, chains=chains, lanes=lanes)
        module = tvm.tirx.build(tvm.script.from_source(text, {"T": tirx}), target)
        self._module = on_our_pool(module) if in_pool else module
        self._kernel = self._module.main
        self._sums = tvm.runtime.tensor(np.zeros(self._shape, np.float32))
        self._bandwidths: dict[int, float] = {}

    def multiplying(self, steps: int) -> tuple[Callable[[], object], float]:
        """A call of independent full-width multiply-adds on each thread, and its operations."""
        data = self._data(1)
        return lambda: self._kernel(data, self._sums, steps), 2.0 * steps * math.prod(self._shape)

    @functools.cached_property
    def peak_flops(self) -> float:
        call, flops = self.multiplying(MACHINE.steps)
        return flops / _fastest_s(call)

    def bytes_per_s(self, size: float) -> float:
        """Of reading about so many bytes again and again."""
        size = min(max(size, MACHINE.least_bytes), MACHINE.most_bytes)
        if (rounded := 4 ** round(math.log(size, 4))) not in self._bandwidths:
            data = self._data(max(rounded // (4 * math.prod(self._shape)), 1))
            seconds = _fastest_s(lambda: self._kernel(data, self._sums, 0))
            self._bandwidths[rounded] = 4 * math.prod(data.shape) / seconds
        return self._bandwidths[rounded]

    def _data(self, rows: int) -> tvm.runtime.Tensor:
        return tvm.runtime.tensor(np.ones((self._shape[0], rows, *self._shape[1:]), np.float32))


@functools.cache
def machine_for(target: str) -> Machine:
    return Machine(tvm.target.Target(target), in_pool=True)


def _fastest_s(call: Callable[[], object]) -> float:
    samples = []
    for _ in range(MACHINE.runs):
        began = time.perf_counter()
        call()
        samples.append(time.perf_counter() - began)
    return min(samples)
