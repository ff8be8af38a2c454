"""What a CPU core does in a stage's innermost loops: vectors, the register tile, and spills."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints, Kind
from harl.cost_models.nest import Nest, at
from harl.cost_models.settings import CPU


@dataclass(frozen=True)
class Tile:
    """The loops inside the innermost reduction loop; without one, the innermost loop."""

    position: Ints
    vector: Floats
    """Elements in the vectorised loop: 1 if there is none."""
    vector_registers: Floats
    explicit: Floats
    """1 where TVM vectorises, 0 where that is left to LLVM."""
    accumulators: Floats
    spilled: Floats
    loads: Floats
    gathers: Floats
    chain: Floats
    """Reduction steps between loading the accumulators and storing them."""
    cycles: Floats
    """For the whole stage on one core, if all its data were in the first cache."""


def lanes_of(nest: Nest, hardware: Hardware) -> float:
    return max(hardware.vector_bytes / float(nest.layout.item_bytes.max()), 1)


def vector_registers(elements: Floats, lanes: float) -> Floats:
    """Instructions that cover a row. LLVM takes a remainder in pieces that are powers of two."""
    whole, rest = np.divmod(np.ceil(elements), lanes)
    pieces: Floats = whole + _SET_BITS[rest.astype(np.int64)]
    return pieces


_SET_BITS = np.array([i.bit_count() for i in range(257)], np.float32)


def step_cycles(arithmetic: Any, loads: Any, spilled: Any = 0, chained: Any = True) -> Any:
    """One step of a tile, from its instructions: numbers, or arrays of them."""
    pipes = np.maximum(arithmetic / CPU.arithmetic_pipes, (loads + spilled) / CPU.load_pipes)
    issue = (arithmetic + loads + CPU.loop_instructions) / CPU.issue_width
    bound = np.maximum(np.maximum(pipes, issue), CPU.accumulate_cycles * chained)
    return bound + loads * CPU.load_cycles + spilled * CPU.spill_cycles


def register_tile(nest: Nest, hardware: Hardware) -> Tile:
    layout, stage = nest.layout, nest.layout.stage
    positions = np.arange(len(layout.loops))[:, None]
    live = nest.extents > 1
    inner = (positions * live).max(axis=0)
    after_reduction = ((positions + 1) * (live & layout.reduction[:, None])).max(axis=0)
    reduces = after_reduction > 0
    position = np.where(reduces, after_reduction, inner)

    extent, strides = at(nest.extents, inner), at(nest.strides, inner)
    marked = np.array([loop.kind is Kind.VECTOR for loop in layout.loops])
    explicit = marked[inner] & (extent <= stage.max_vector)
    contiguous = ((strides == 0) | (strides == 1)).all(axis=0)
    vector = np.where(~layout.reduction[inner] & (explicit | contiguous), extent, 1)
    lanes = lanes_of(nest, hardware)
    row = vector_registers(vector, lanes)

    elements = at(nest.elements, position)
    moves = (strides != 0) & (vector > 1)
    gathered = moves & (strides != 1)
    transfers = elements * np.where(gathered, CPU.gather_loads, np.where(moves, row / vector, 1))
    reads = transfers[~layout.write]
    loads, stores = reads.sum(axis=0), transfers[layout.write].sum(axis=0)

    points = at(nest.iterations, position)
    accumulators = points / vector * row
    # One operand stays in registers while the others stream through one more.
    operands = (reads.min(axis=0) if len(reads) > 1 else 0) + 1
    spilled = np.clip(accumulators + operands - hardware.registers, 0, accumulators) * reduces
    written = nest.elements[:, layout.write].sum(axis=1)
    held_from = (written > at(written, position)).sum(axis=0)
    chain = at(nest.iterations, held_from) / points

    arithmetic = accumulators * max(stage.operations / 2, 1)
    step = step_cycles(arithmetic, loads, spilled, chain > 8)
    step += (stores + 1) * CPU.write_back_cycles / chain
    ragged = explicit & reduces & (vector > lanes) & (np.log2(vector) % 1 > 0)
    step += ragged * points * CPU.ragged_cycles
    calls = stage.calls * (accumulators if hardware.vector_maths else points)
    step += calls * CPU.call_cycles + accumulators * stage.branches * CPU.branch_cycles
    return Tile(
        position=position,
        vector=vector,
        vector_registers=row,
        explicit=explicit.astype(np.float32),
        accumulators=accumulators,
        spilled=spilled,
        loads=loads,
        gathers=(elements * gathered).sum(axis=0),
        chain=chain,
        cycles=step * at(nest.trips, position),
    )


def unrolled_points(nest: Nest, tile: Tile, max_statements: Ints) -> Floats:
    """The iterations that TVM unrolls into straight code."""
    statement = np.where(tile.explicit > 0, tile.vector, 1)
    fits = nest.iterations <= np.maximum(max_statements, 1) * statement
    points: Floats = (nest.iterations * fits).max(axis=0)
    return points
