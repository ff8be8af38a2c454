"""The machine's peak: on each thread, a loop of independent full-width fused multiply-adds."""

from collections.abc import Callable

import numpy as np
import tvm
from tvm.script import tirx

from harl.targets.hardware import hardware_of

CHAINS = 12
STEPS = 200_000


def peak_kernel(target: tvm.target.Target) -> tuple[Callable[[], object], float]:
    """A call, and the floating-point operations in it."""
    hardware = hardware_of(target)
    threads, lanes = hardware.cores, hardware.vector_bytes // 4
    shape = (threads, CHAINS, lanes)

    @tirx.prim_func(s_tir=True)
    def main(ones: tirx.handle, sums: tirx.handle) -> None:
        one = tirx.match_buffer(ones, (2, lanes), "float32")
        total = tirx.match_buffer(sums, shape, "float32")
        tirx.func_attr({"tirx.noalias": True})
        for t in tirx.parallel(threads):
            for _step in range(STEPS):
                for c in tirx.unroll(CHAINS):
                    for v in tirx.vectorized(lanes):
                        total[t, c, v] = total[t, c, v] * one[0, v] + one[1, v]

    kernel = tvm.tirx.build(main, target=target)["main"]
    tensors = [tvm.runtime.tensor(a) for a in (np.ones((2, lanes), "f"), np.zeros(shape, "f"))]
    kernel(*tensors)
    np.testing.assert_array_equal(tensors[-1].numpy(), STEPS)
    return lambda: kernel(*tensors), 2.0 * STEPS * float(np.prod(shape))
