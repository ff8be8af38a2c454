"""The prior of a kernel that maps and reduces rows."""

import numpy as np

from harl.core.hardware import Hardware
from harl.core.sketch import Ints
from harl.core.stagewise import StageKnob, Stagewise
from harl.cost_models.estimate import Estimate, scaled_log
from harl.cost_models.settings import CPU


def estimate(problem: Stagewise, hardware: Hardware, decisions: Ints) -> Estimate:
    parallel, vectors = decisions[:, StageKnob.PARALLEL], decisions[:, StageKnob.VECTORS]
    lanes, count = np.where(vectors, problem.lanes, 1), np.maximum(vectors, 1)
    cycles = np.zeros(len(decisions))
    for stage in problem.stages:
        step = count * stage.instructions / CPU.arithmetic_pipes + 1
        step = np.maximum(step, CPU.accumulate_cycles * stage.accumulates)
        ending = CPU.accumulate_cycles * np.log2(count * lanes) * stage.accumulates
        cycles += stage.rows * ((stage.length / (count * lanes) + 0.5) * step + ending)
    cycles += problem.bytes / hardware.vector_bytes
    cycles = np.where(
        parallel, cycles / hardware.cores + problem.launches * CPU.launch_cycles, cycles
    )
    columns = [parallel * 1.0, scaled_log(count * lanes), scaled_log(1.0 + parallel)]
    return Estimate(
        columns, cycles / CPU.clock_hz, count * 1.0, np.full(len(cycles), problem.bytes)
    )
