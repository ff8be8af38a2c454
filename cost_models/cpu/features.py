"""What the cost model and the agent see of a CPU's schedules."""

import numpy as np

from harl.core.hardware import Hardware
from harl.core.sketch import ROOT, Floats, Ints, Sketch
from harl.cost_models.cpu.prior import Prior, StageCost
from harl.cost_models.cpu.registers import lanes_of, unrolled_points
from harl.cost_models.estimate import Estimate
from harl.cost_models.estimate import scaled_log as _log
from harl.cost_models.nest import at
from harl.cost_models.settings import CPU

OPERANDS = 2
INNER_LOOPS = 6
SIDE_STAGES = 3
WIDTH = 1 + 26 + 4 * OPERANDS + INNER_LOOPS + 4 * SIDE_STAGES


class CpuFeatures:
    def __init__(self, sketch: Sketch, hardware: Hardware) -> None:
        self._hardware = hardware
        self._prior = Prior(sketch, hardware)
        work = [sketch.work(stage) for stage in sketch.stages]
        self._heaviest_first = np.argsort(np.negative(work), kind="stable")
        self._work = sum(work)

    def __call__(self, decisions: Ints) -> Estimate:
        count = len(decisions)
        costs = self._prior.stage_costs(decisions)
        main, *side = (costs[i] for i in self._heaviest_first)
        cycles = np.sum([cost.cycles for cost in costs], axis=0) + 1
        peak = 2 * CPU.arithmetic_pipes * lanes_of(main.nest, self._hardware) * self._hardware.cores
        slot = main.nest.layout.stage.unroll_slot
        limit = np.zeros(count, np.int64) if slot is None else decisions[:, slot]
        unrolled = unrolled_points(main.nest, main.tile, limit)

        columns = [_log(cycles * peak / self._work)]
        columns += self._main_stage(main, unrolled) + _operands(main) + _inner_loops(main)
        for cost in side[:SIDE_STAGES]:
            place = np.where(cost.location > ROOT, 1 + cost.location / 16, cost.location - ROOT)
            columns += [place, _log(cost.recompute), _log(cost.row), cost.cycles / cycles]

        code_size = unrolled / main.tile.vector * main.tile.vector_registers
        code_size = code_size + main.tile.gathers * unrolled / _tile_points(main)
        traffic = sum(cost.traffic.missed_bytes[1] * cost.recompute for cost in costs)
        return Estimate(columns, cycles / CPU.clock_hz, code_size, np.asarray(traffic))

    def _main_stage(self, cost: StageCost, unrolled: Floats) -> list[Floats]:
        nest, tile, hardware = cost.nest, cost.tile, self._hardware
        total, points = nest.iterations[0], _tile_points(cost)
        return [
            _log(tile.vector),
            _log(points / tile.vector),
            _log(tile.cycles / total),
            tile.vector / tile.vector_registers / lanes_of(nest, hardware),
            tile.explicit,
            _log(tile.accumulators / hardware.registers),
            _log(_initialised(cost) / lanes_of(nest, hardware)),
            tile.spilled / tile.accumulators,
            _log(1 / 16 + tile.loads / tile.accumulators),
            _log(1 + tile.gathers),
            _log(tile.chain),
            _log(unrolled / tile.vector),
            _log(unrolled / points),
            _log(np.minimum(cost.jobs / hardware.cores, 8)),
            cost.speedup / hardware.cores,
            _log(cost.recompute),
            _log(_shared_between_cores(cost, hardware.cores)),
            *_log(1 / 256 + cost.traffic.missed_bytes / total),
            *_log(1 / 256 + cost.traffic.effective_bytes / total),
            *cost.traffic.fill,
        ]


def _tile_points(cost: StageCost) -> Floats:
    return at(cost.nest.iterations, cost.tile.position)


def _initialised(cost: StageCost) -> Floats:
    """The outputs that are zeroed at once, and revisited by the outermost reduction loop."""
    layout = cost.nest.layout
    written: Floats = cost.nest.elements[np.argmax(layout.reduction), np.argmax(layout.write)]
    return written


def _shared_between_cores(cost: StageCost, cores: int) -> Floats:
    """The bytes that all cores touch, each on its own, over the bytes that there are."""
    nest = cost.nest
    split = np.minimum((nest.trips < cores).sum(axis=0), len(nest.trips) - 1)
    moves = at(nest.strides, np.maximum(split - 1, 0)) != 0
    whole = nest.line_bytes[0]
    shared: Floats = (whole * np.where(moves, 1, cores)).sum(axis=0) / whole.sum(axis=0)
    return shared


def _operands(cost: StageCost) -> list[Floats]:
    """What one pass of the register tile reads of each operand, and whether the next reuses it."""
    nest = cost.nest
    held = _tile_points(cost) * cost.tile.chain
    position = (nest.iterations > held * 1.001).sum(axis=0)
    outer = np.maximum(position - 1, 0)
    lines, runs = at(nest.line_bytes, position), at(nest.run_bytes, position)
    crowded = lines * at(nest.crowding, position)
    reused = (at(nest.strides, outer) == 0) * _log(at(nest.extents, outer))
    columns: list[Floats] = []
    for a in np.flatnonzero(~nest.layout.write)[:OPERANDS]:
        columns += [_log(lines[a] / 4096), _log(crowded[a] / 4096), _log(runs[a] / 64), reused[a]]
    return columns + [np.zeros(1)] * (4 * OPERANDS - len(columns))


def _inner_loops(cost: StageCost) -> list[Floats]:
    """The innermost loops that have more than one iteration; a reduction's is negative."""
    extents = cost.nest.extents[::-1]
    signed = _log(extents) * np.where(cost.nest.layout.reduction[::-1, None], -1, 1)
    rank = np.cumsum(extents > 1, axis=0)
    return [(signed * (rank == k + 1)).sum(axis=0) for k in range(INNER_LOOPS)]
