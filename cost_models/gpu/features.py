"""What the cost model and the agent see of a GPU's kernels."""

import numpy as np

from harl.core.gpu import Gpu
from harl.core.sketch import Floats, Head, Ints, Sketch
from harl.cost_models.estimate import Estimate, scaled_log
from harl.cost_models.gpu.prior import GpuPrior
from harl.cost_models.settings import GPU


class GpuFeatures:
    def __init__(self, sketch: Sketch, gpu: Gpu) -> None:
        self._sketch, self._gpu = sketch, gpu
        self._prior = GpuPrior(sketch, gpu)
        self._work = sum(map(sketch.work, sketch.stages))
        self._unroll = next((c.slot for c in sketch.choices if c.head is Head.UNROLL), None)

    def __call__(self, decisions: Ints) -> Estimate:
        gpu, kernels = self._gpu, self._prior.kernels(decisions)
        main = kernels[0]
        limit = np.zeros(len(decisions)) if self._unroll is None else decisions[:, self._unroll]
        unrolled = np.minimum(main.iterations, np.maximum(limit * main.virtual_threads, 1))
        # An accumulator stays in a register only if the loops that index it are unrolled.
        rolled = unrolled < main.outputs
        cycles = np.sum([kernel.cycles for kernel in kernels], axis=0) * (1 + rolled / 8)
        warps = np.ceil(main.threads / gpu.warp)
        logarithms: list[Floats] = [
            cycles * 2 * gpu.lanes * gpu.multiprocessors / self._work,
            main.row,
            main.outputs / main.row,
            warps / 4,
            main.blocks / gpu.multiprocessors,
            main.virtual_threads,
            main.registers / 64,
            (main.shared_bytes + 256) / gpu.max_shared_bytes,
            main.fetches,
            main.waves,
            main.shared_reuse / 8,
            main.register_reuse,
            main.bank_conflicts,
            main.fetch_width,
            main.iterations / main.outputs,
            unrolled / main.outputs,
            np.full(len(decisions), self._sketch.buffers * len(kernels)),
        ]
        shares = [
            main.occupancy,
            main.balance,
            main.threads / (warps * gpu.warp),
            main.read_coalescing,
            main.write_coalescing,
            main.cycles / cycles,
        ]
        columns = [*map(scaled_log, logarithms), *shares]
        traffic = np.asarray(sum(kernel.traffic_bytes for kernel in kernels))
        # nvcc's start, not the code's size, is most of a build.
        return Estimate(columns, cycles / GPU.clock_hz, unrolled / 16, traffic)
