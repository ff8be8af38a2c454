"""The hardware prior: a schedule's latency, estimated from the sketch and the target alone.

It only has to rank the first batch well. XGBoost learns what it gets wrong.
"""

from dataclasses import dataclass

import numpy as np

from harl.core.hardware import Hardware
from harl.core.sketch import INLINE, ROOT, Attach, Floats, Ints, Kind, Sketch, Stage
from harl.cost_models.cpu.caches import Traffic, traffic
from harl.cost_models.cpu.registers import Tile, lanes_of, register_tile, vector_registers
from harl.cost_models.nest import Layout, Nest, at
from harl.cost_models.settings import CPU

MISS_CYCLES_PER_BYTE = np.array([[1 / 96], [1 / 56], [1 / 10]], np.float32)
"""The stall for a byte that misses each cache, net of what overlaps with arithmetic."""


@dataclass(frozen=True)
class StageCost:
    nest: Nest
    tile: Tile
    traffic: Traffic
    location: Ints
    recompute: Floats
    """How many times each of its elements is computed."""
    row: Floats
    """The innermost extent of the tile that it computes at a time."""
    jobs: Floats
    speedup: Floats
    cycles: Floats


class Prior:
    """Estimates for one sketch."""

    def __init__(self, sketch: Sketch, hardware: Hardware) -> None:
        self.sketch, self.hardware = sketch, hardware
        self.layouts = [Layout(stage, sketch.width) for stage in sketch.stages]
        self._fixed = {
            i: self._inner_loops(layout, sketch.outermost()[None])
            for i, layout in enumerate(self.layouts)
            if layout.fixed
        }

    def stage_costs(self, decisions: Ints) -> list[StageCost]:
        """Each stage's cost, in the sketch's order."""
        costs: dict[int, StageCost] = {}

        def cost(index: int) -> StageCost:
            if index not in costs:
                attach = self.sketch.stages[index].attach
                host = cost(attach.host) if attach else None
                costs[index] = self._stage_cost(index, decisions, host)
            return costs[index]

        return [cost(index) for index in range(len(self.layouts))]

    def _inner_loops(self, layout: Layout, decisions: Ints) -> tuple[Nest, Tile]:
        nest = Nest(layout, decisions)
        return nest, register_tile(nest, self.hardware)

    def _stage_cost(self, index: int, decisions: Ints, host: StageCost | None) -> StageCost:
        layout, count = self.layouts[index], len(decisions)
        nest, tile = self._fixed.get(index) or self._inner_loops(layout, decisions)
        guests = [s.attach for s in self.sketch.stages if s.attach and s.attach.host == index]
        misses = traffic(nest, self.hardware, _scratch_from(layout, guests, decisions))
        stalls = misses.effective_bytes * MISS_CYCLES_PER_BYTE
        jobs = _jobs(nest, guests, decisions)
        speedup = jobs / np.ceil(jobs / self.hardware.cores)
        cycles = (tile.cycles + stalls.sum(axis=0)) / speedup + CPU.launch_cycles * (jobs > 1)
        location = np.full(count, ROOT)
        recompute, row = np.ones(count), np.broadcast_to(tile.vector, count)

        if host is not None and (attach := layout.stage.attach) is not None:
            location = _location(attach, decisions)
            away = location != ROOT
            trips, share, length = _guest_tile(attach, location, host)
            lanes = lanes_of(nest, self.hardware)
            width = np.minimum(length, tile.vector)
            narrow = vector_registers(width, lanes) / width / (tile.vector_registers / tile.vector)
            inside = tile.cycles * narrow * share + stalls.sum(axis=0) / 2
            inside += trips * CPU.tile_entry_cycles
            inlined = nest.iterations[0] * share * _inline_cycles(layout.stage)
            inside = np.where(location == INLINE, inlined, inside)
            cycles = np.where(away, inside / host.speedup, cycles)
            jobs, speedup = np.where(away, host.jobs, jobs), np.where(away, host.speedup, speedup)
            recompute, row = np.where(away, share, 1), np.where(away, length, row)
        return StageCost(nest, tile, misses, location, recompute, row, jobs, speedup, cycles)


def _location(attach: Attach, decisions: Ints) -> Ints:
    if attach.slot is None:
        return np.full(len(decisions), attach.depth)
    return decisions[:, attach.slot]


def _linked(layout: Layout, attach: Attach) -> list[int]:
    return [a for a, access in enumerate(layout.stage.accesses) if access.buffer == attach.buffer]


def _scratch_from(layout: Layout, guests: list[Attach], decisions: Ints) -> Ints:
    """TVM shrinks a buffer that is made and used inside one loop to that loop's tile."""
    positions = np.zeros((len(layout.write), len(decisions) if guests else 1), np.int64)
    for guest in guests:
        positions[_linked(layout, guest)] = layout.position(_location(guest, decisions))
    return positions


def _jobs(nest: Nest, guests: list[Attach], decisions: Ints) -> Floats:
    """The fused parallel extent. Fusion ends at a loop that holds another stage."""
    layout = nest.layout
    if layout.stage.parallel_slot is None:
        shared = nest.extents[layout.depths < layout.stage.parallel_depth]
        return np.broadcast_to(shared.prod(axis=0), len(decisions))
    count = decisions[:, layout.stage.parallel_slot]
    for guest in guests:
        location = _location(guest, decisions)
        count = np.where(location >= 0, np.minimum(count, location + 1), count)
    eligible = np.array([[loop.kind is Kind.PARALLEL] for loop in layout.loops])
    # A stage whose first loops have one iteration fuses on until it has work to share.
    fused = (layout.depths[:, None] < count) | ((nest.trips[:-1] == 1) & (count > 0))
    jobs: Floats = np.where(eligible & fused, nest.extents, 1).prod(axis=0)
    return jobs


def _guest_tile(attach: Attach, location: Ints, host: StageCost) -> tuple[Floats, Floats, Floats]:
    """How often an attached stage runs, the times it computes each element, and its row length."""
    nest = host.nest
    position = np.where(location == INLINE, host.tile.position, nest.layout.position(location))
    trips = at(nest.trips, position)
    links = _linked(nest.layout, attach)
    if not links:
        return trips, np.ones(len(location)), host.row
    elements, run_bytes = nest.elements[:, links[0]], nest.run_bytes[:, links[0]]
    share = np.maximum(trips * at(elements, position) / elements[0], 1) * host.recompute
    run = at(run_bytes, position) / nest.layout.item_bytes[links[0]]
    return trips, share, np.minimum(run, at(elements, position))


def _inline_cycles(stage: Stage) -> float:
    return CPU.inline_cycles * (stage.branches + stage.operations / 8 + 8 * stage.calls)
