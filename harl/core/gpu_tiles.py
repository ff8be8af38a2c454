"""The work of a GPU's generated kernels, and the ways to share it among blocks and threads.

The writer of a kernel and its prior both read their sizes here, the prior for many at once.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harl.core.gpu import REGISTER_BYTES, VECTOR_BYTES, Gpu
from harl.core.sketch import Ints, ceil_div

WARP = 32
FRAGMENT = 16
"""The rows, and the columns, that a warp loads at once for its tensor cores."""
STEP_BYTES = 32
"""The depth of a fragment."""
ASYNC_FROM = 80
"""The compute capability that has `cp.async`, bfloat16 and TF32."""


class MatmulKnob(enum.IntEnum):
    """The slots of a decision vector. Logs hold these names, so their meanings are fixed."""

    ROWS = 0
    """A thread's elements, or on tensor cores a warp's fragments."""
    COLUMNS = 1
    ROW_THREADS = 2
    """Of a block. On tensor cores they are warps."""
    COLUMN_THREADS = 3
    DEPTH_BYTES = 4
    """Of the tiles in shared memory."""
    STAGES = 5
    ASYNC = 6
    TRANSPOSE = 7
    """Whether an operand that lies along the sum is turned on its way to shared memory."""
    FETCH_BYTES = 8
    SPLIT = 9
    """The blocks that share one sum."""
    GROUP = 10
    """The rows of blocks that run together, and so share the second cache."""
    RESIDENT = 11
    """The blocks for which a multiprocessor's registers must suffice."""


class ReductionKnob(enum.IntEnum):
    THREADS = 0
    """That share a row."""
    ROWS = 1
    """Of a block."""
    ROWS_ADJACENT = 2
    """Whether a thread's neighbour has the next row, and not the next term."""
    UNROLL = 3


@dataclass(frozen=True)
class Source:
    """How an operand lies in global memory."""

    size: int
    along_depth: bool
    run: int
    """The elements that follow one another."""
    vector: int
    """Of those, the most that one aligned load may take."""
    indices: int
    """The divisions and the comparisons that one address takes."""


@dataclass(frozen=True)
class Matmul:
    tensor_cores: bool
    batch: int
    rows: int
    columns: int
    depth: int
    item_bytes: int
    left: Source
    right: Source
    output_vector: int
    epilogue: int
    """Its instructions."""
    other_stages: tuple[int, ...]
    """The bytes that each moves."""
    depth_varies: bool = False
    """Sizes that vary are those in the middle of their cell."""

    @property
    def sum_bytes(self) -> int:
        return max(self.item_bytes, REGISTER_BYTES)


@dataclass(frozen=True)
class Reduction:
    """Stages that each sum, or map, one row. An element-wise program has rows of one element."""

    rows: int
    lengths: tuple[int, ...]
    sums: int
    """How many of the stages."""
    instructions: int
    """For one element of each stage."""
    bytes: int
    along_rows: bool
    """Whether neighbours in memory belong to different rows."""


class Tile:
    """One operand's part of a block, in shared memory: lines of `length` elements."""

    def __init__(self, tiles: Tiles, source: Source, side: Ints) -> None:
        problem, knobs, item = tiles.problem, tiles.knobs, tiles.problem.item_bytes
        self.side, self.turned = side, (knobs[MatmulKnob.TRANSPOSE] > 0) & source.along_depth
        self.run = tiles.depth if source.along_depth else side
        """A line of the source. Each thread copies `passes` vectors."""
        vector = np.gcd(np.gcd(source.vector, self.run), knobs[MatmulKnob.FETCH_BYTES] // item)
        self.vector = np.where(self.turned & (knobs[MatmulKnob.ASYNC] > 0), 1, vector)
        self.passes = ceil_div(side * tiles.depth // self.vector, tiles.threads)
        self.direct = (knobs[MatmulKnob.ASYNC] > 0) & (self.vector * item >= REGISTER_BYTES)
        """Whether the copy needs no register."""
        self.along_depth = ~self.turned & source.along_depth
        length = np.where(self.along_depth, tiles.depth, side)
        # Tensor cores read swizzled lines, but for TF32 across the sum. Others read padded ones.
        self.swizzled = problem.tensor_cores & (self.along_depth | (item < REGISTER_BYTES))
        even = self.along_depth & (length * item % (2 * VECTOR_BYTES) == 0)
        gaps = 2 * ~self.swizzled if problem.tensor_cores else even | self.turned
        self.pitch_bytes = length * item + gaps * VECTOR_BYTES
        size = side * tiles.depth // length * self.pitch_bytes
        self.bytes = ceil_div(size, VECTOR_BYTES) * VECTOR_BYTES


class Tiles:
    """What a batch of decision vectors comes to. A knob that asks for too much gets the most."""

    def __init__(self, problem: Matmul, gpu: Gpu, decisions: Ints) -> None:
        self.problem, self._gpu = problem, gpu
        self.knobs = knobs = np.moveaxis(decisions, -1, 0).copy()
        unit, spread = (FRAGMENT, WARP) if problem.tensor_cores else (1, 1)
        self.threads = knobs[MatmulKnob.ROW_THREADS] * knobs[MatmulKnob.COLUMN_THREADS] * spread
        self.rows = knobs[MatmulKnob.ROWS] * knobs[MatmulKnob.ROW_THREADS] * unit
        self.columns = knobs[MatmulKnob.COLUMNS] * knobs[MatmulKnob.COLUMN_THREADS] * unit
        self.depth = knobs[MatmulKnob.DEPTH_BYTES] // problem.item_bytes
        self.sums = self.rows * self.columns // self.threads
        """A thread's."""
        self.row_blocks = ceil_div(problem.rows, self.rows)
        self.column_blocks = ceil_div(problem.columns, self.columns)
        self.turns = ceil_div(whole := ceil_div(problem.depth, self.depth), knobs[MatmulKnob.SPLIT])
        """The tiles that a block multiplies."""
        self.split = knobs[MatmulKnob.SPLIT] = ceil_div(whole, self.turns)
        most_turns = knobs[MatmulKnob.STAGES].copy() if problem.depth_varies else self.turns
        knobs[MatmulKnob.STAGES] = np.clip(most_turns + 1, 2, knobs[MatmulKnob.STAGES])
        self.buffers = np.minimum(knobs[MatmulKnob.STAGES], most_turns)
        self.group = np.gcd(knobs[MatmulKnob.GROUP], self.row_blocks)
        self.blocks = problem.batch * self.split * self.row_blocks * self.column_blocks
        self.left = Tile(self, problem.left, self.rows)
        self.right = Tile(self, problem.right, self.columns)
        self.shared_bytes = self.buffers * (self.left.bytes + self.right.bytes)

    @property
    def register_limit(self) -> Ints:
        """A thread's. Each quarter of a multiprocessor has its own, and gives them in eights."""
        warps = ceil_div(self.threads * self.knobs[MatmulKnob.RESIDENT], 4 * WARP)
        share: Ints = self._gpu.block_registers // (4 * WARP * warps) // 8 * 8
        return np.minimum(share, self._gpu.thread_registers)

    def register_counts(self) -> NDArray[np.float64]:
        """[kind, schedule]: what a thread holds, in the order of `RegisterCosts`."""
        problem, words = self.problem, self.problem.sum_bytes // REGISTER_BYTES
        operands = staged = addresses = guards = 0 * self.sums
        for tile, source, knob in (
            (self.left, problem.left, MatmulKnob.ROWS),
            (self.right, problem.right, MatmulKnob.COLUMNS),
        ):
            wide = tile.along_depth | problem.tensor_cores
            operands = operands + self.knobs[knob] * np.where(wide, 4, words)
            held = tile.passes * ceil_div(tile.vector * problem.item_bytes, REGISTER_BYTES)
            staged, addresses = staged + held * ~tile.direct, addresses + tile.passes
            guards = guards + tile.passes * (source.indices > 0)
        counts = np.ones_like(staged), self.sums * words, operands, staged, addresses, guards
        return np.array(counts, np.float64)
