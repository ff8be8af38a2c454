"""The prior of fused attention."""

import numpy as np

from harl.core.attention import Attention, AttentionKnob, tile_rows
from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints
from harl.cost_models.estimate import Estimate, scaled_log
from harl.cost_models.settings import ATTENTION, BLOCKED, CPU


def estimate(problem: Attention, hardware: Hardware, decisions: Ints) -> Estimate:
    parallel, vectors = decisions[:, AttentionKnob.PARALLEL], decisions[:, AttentionKnob.VECTORS]
    whole, rest = np.divmod(-(-problem.queries // problem.lanes), vectors)
    sides = problem.depth + problem.width

    def job(count: Ints) -> Floats:
        rows = np.array([tile_rows(each, hardware.registers) for each in count.tolist()])
        block = np.minimum(rows * decisions[:, AttentionKnob.KEYS], problem.keys)
        step = np.maximum(rows * count / CPU.arithmetic_pipes, (rows + count) / CPU.load_pipes)
        step = np.maximum(step, CPU.accumulate_cycles) + BLOCKED.load * (rows + count)
        held = (block + sides) * count * hardware.vector_bytes / hardware.cache_bytes[0]
        cycles = problem.keys * sides / rows * step * (1 + np.clip(held - 0.6, 0, 1) / 8)
        ends = problem.keys / block * problem.width * BLOCKED.accumulator
        others = problem.keys * ATTENTION.score_cycles + sides * ATTENTION.turn_cycles + ends
        found: Floats = cycles + count * others
        return found

    cycles = problem.batch * (whole * job(vectors) + rest * job(np.ones_like(vectors)))
    jobs = problem.batch * (whole + rest)
    shared = cycles * np.ceil(jobs / hardware.cores) / jobs + CPU.launch_cycles
    cycles = np.where(parallel, shared, cycles)
    columns = [parallel * 1.0, scaled_log(vectors * problem.lanes), scaled_log(decisions[:, -1])]
    traffic = 4.0 * problem.batch * (problem.queries + problem.keys) * sides
    return Estimate(columns, cycles / CPU.clock_hz, 24.0 * vectors, np.full(len(cycles), traffic))
