"""A sum of products as a batch of matrix products, and the ways to cut that into blocks.

The writer of a kernel and its prior both read their sizes here, the prior for many at once.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
MAX_ROWS = 14
"""Of a register tile. Each may need a pointer."""


class Form(enum.Enum):
    DIRECT = "blocked"
    """Rows are read where they lie, and columns are vectors."""
    PACKED = "im2col"
    """Rows are copied first. With windows, they pass through Winograd's transform."""
    DOT = "dot"
    """The vectors run along the sum."""


class Knob(enum.IntEnum):
    """The slots of a decision vector. Logs hold these names, so their meanings are fixed."""

    ROWS = 0
    """Of the register tile. In a search the slot holds how many fewer than would fit."""
    VECTORS = 1
    UNROLL = 2
    ROW_BLOCKS = 3
    COLUMN_BLOCKS = 4
    DEPTH_BLOCKS = 5
    DEPTH_JOBS = 6
    ROW_JOBS_FIRST = 7
    ROW_TILES_FIRST = 8
    PACK_COLUMNS = 9
    PACK_ROWS = 10
    EDGES = 11
    PREFETCH_BLOCK = 12
    PREFETCH_STEPS = 13
    PREFETCH_OUTPUT = 14
    WINOGRAD_0 = 15
    """The outputs of a tile along the first window."""
    WINOGRAD_1 = 16
    WINOGRAD_2 = 17


class Pack(enum.IntEnum):
    NONE = 0
    PER_JOB = 1
    SHARED = 2


class Edges(enum.IntEnum):
    """What becomes of rows that don't fill a tile."""

    LINES = 0
    """No tile leaves its line of the image: the last overlaps the one before."""
    OVERLAP = 1
    """Tiles run on over the lines' ends. The very last overlaps, or is padded if it is a copy."""
    PEEL = 2
    """The same, but the last is lower, and has code of its own."""


@dataclass(frozen=True)
class Operand:
    """How a buffer lies. Steps are in elements."""

    size: int
    free_step: int
    """From one row to the next, or from one column."""
    depth_step: int = 0


@dataclass(frozen=True)
class Varying:
    """The least of each size that varies. None for one that is fixed."""

    rows: int | None = None
    line: int | None = None
    columns: int | None = None
    depth: int | None = None
    """Of the sum's last loop."""


@dataclass(frozen=True)
class Problem:
    """Sizes that vary are those in the middle of their cell."""

    form: Form
    batch: int
    rows: tuple[int, ...]
    line: int
    """So many rows lie evenly apart."""
    columns: int
    depth: tuple[int, ...]
    """The loops of the sum, but for the windows."""
    windows: tuple[tuple[int, int], ...]
    """Those that Winograd's transform takes: the place in `rows` of each, and its length."""
    lanes: int
    item_bytes: int
    left: Operand
    right: Operand
    output: Operand
    in_panels: bool
    """Whether the right operand is a network's weights, which are packed, and cold."""
    epilogue: tuple[int, int]
    """Its arithmetic operations, and its calls."""
    other_vectors: int
    """That the stages before and after write."""
    varying: Varying = Varying()
    operand_registers: int = 1
    """That a vector of an operand takes."""
    interleaved: bool = False
    """Whether the right operand's words are only made by its copy."""
    unpacks: bool = False
    """Whether the right operand is computed from low-bit weights, wherever it is read."""

    @property
    def vectors(self) -> int:
        """Across all the columns."""
        return self.columns if self.form is Form.DOT else math.ceil(self.columns / self.lanes)

    @property
    def largest_copy(self) -> int:
        """The most elements that a copy of an operand, or of the sums, may have."""
        rows, depth = math.prod(self.rows), math.prod(self.depth)
        columns = self.columns + self.lanes
        most = max(columns * depth, rows * columns, rows * depth * (self.form is Form.PACKED))
        return self.batch * most * math.prod(3 for _ in self.windows)


class Blocking:
    """What a batch of decision vectors comes to. A knob that asks for too much gets the most."""

    def __init__(self, problem: Problem, decisions: Ints) -> None:
        self.problem, self.knobs = problem, decisions.T.copy()
        one = np.ones(len(decisions), np.int64)
        self.extents = [extent * one for extent in problem.rows]
        self.positions, self.outputs = one, one
        """The products that one of Winograd's tiles has, and its outputs."""
        for number, (axis, window) in enumerate(problem.windows):
            size = self.knobs[Knob.WINOGRAD_0 + number]
            self.extents[axis] = ceil_div(self.extents[axis], size)
            self.positions, self.outputs = self.positions * (size + window - 1), self.outputs * size
        self.rows: Ints = math.prod(self.extents, start=one)
        self.height = self._at_most(Knob.ROWS, self.rows)
        self.width = self._at_most(Knob.VECTORS, problem.vectors)
        self.line, self.tiles = self._lines()
        self.panels = ceil_div(problem.vectors, self.width)
        self.row_blocks = self._at_most(Knob.ROW_BLOCKS, self.tiles)
        self.column_blocks = self._at_most(Knob.COLUMN_BLOCKS, self.panels)
        self.lengths = self._lengths()
        """Of a block, in each loop of the sum."""
        self.parts = [ceil_div(*each) for each in zip(problem.depth, self.lengths, strict=True)]
        self.depth_blocks: Ints = math.prod(self.parts, start=one)
        self.depth_jobs = self._at_most(Knob.DEPTH_JOBS, self.depth_blocks)
        self.jobs = problem.batch * self.depth_jobs * self.row_blocks * self.column_blocks
        self.knobs[Knob.DEPTH_BLOCKS] = self.depth_blocks
        self.knobs[Knob.ROW_JOBS_FIRST] *= (self.row_blocks > 1) & (self.column_blocks > 1)
        self.knobs[Knob.ROW_TILES_FIRST] *= self.panels > self.column_blocks
        self.knobs[Knob.PREFETCH_BLOCK] *= self.depth_blocks * self.column_blocks > 1

    def _at_most(self, knob: Knob, most: Ints | int) -> Ints:
        self.knobs[knob] = np.minimum(self.knobs[knob], most)
        value: Ints = self.knobs[knob]
        return value

    def _lines(self) -> tuple[Ints, Ints]:
        """The rows that no tile leaves, and the count of all the tiles."""
        edges, line = self.knobs[Knob.EDGES], self.problem.line
        varying = self.problem.varying
        shortest = line if varying.line is None else varying.line
        in_lines = (edges == Edges.LINES) & (self.height <= shortest)
        in_lines |= (line % self.height == 0) & (varying.line is None)
        in_lines &= (self.problem.form is not Form.PACKED) & (line < self.rows)
        peels = (edges == Edges.PEEL) & (self.rows % self.height > 0) | (varying.rows is not None)
        self.knobs[Knob.EDGES] = np.where(in_lines, Edges.LINES, Edges.OVERLAP + peels)
        lines = np.where(in_lines, line, self.rows)
        return lines, self.rows // lines * ceil_div(lines, self.height)

    def _lengths(self) -> list[Ints]:
        """Outer loops are cut first. The last is cut at whole vectors and unrolled steps."""
        wanted, lengths = self.knobs[Knob.DEPTH_BLOCKS], []
        for extent in self.problem.depth:
            lengths.append(ceil_div(extent, wanted))
            wanted = ceil_div(wanted, extent)
        step = np.lcm(self.knobs[Knob.UNROLL], self.problem.lanes)
        lengths[-1] = np.minimum(ceil_div(lengths[-1], step) * step, self.problem.depth[-1])
        return lengths


def with_rows_flipped(problem: Problem, decisions: Ints, registers: int) -> Ints:
    """From the rows that a tile lacks to the rows that it has, or back.

    So a step to a wider tile also lowers it. LLVM keeps a row of vectors and one broadcast value
    beside the accumulators.
    """
    flipped = decisions.copy()
    each = problem.operand_registers
    fit = np.clip((registers + 1 - 2 * each) // decisions[:, Knob.VECTORS] - each, 1, MAX_ROWS)
    fit = np.minimum(fit, math.prod(problem.rows))
    flipped[:, Knob.ROWS] = np.maximum(fit - decisions[:, Knob.ROWS], 0) + 1
    return flipped


def ceil_div(a: Ints | int, b: Ints | int) -> Ints:
    quotient: Ints = -np.floor_divide(-a, b)
    return quotient
