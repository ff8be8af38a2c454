"""One kernel's sizes, and the part of the work that a job or a copy covers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from harl.core.blocking import Blocking, Edges, Form, Knob
from harl.search_policies.sketches.code import Code, Expr, Index, Span, ceil, least, most, uneven
from harl.search_policies.sketches.cpu.generated.product import Product
from harl.search_policies.sketches.settings import GENERATED


@dataclass(frozen=True)
class Job:
    number: Index
    """Of its product in the batch."""
    batch: Sequence[Index]
    part: Index
    """Of the sum, where jobs share that."""
    tiles: Span
    panels: Span
    blocks: Span


class Plan:
    """A `Blocking` of one decision vector. What varies is an expression, and the rest numbers."""

    def __init__(self, product: Product, knobs: Sequence[int], cores: int) -> None:
        self.product, self.problem, self.cores = product, product.problem, cores
        sizes = Blocking(self.problem, np.array([knobs]))
        self.knobs: list[int] = sizes.knobs[:, 0].tolist()
        self.height, self.width = self[Knob.ROWS], self[Knob.VECTORS]
        self.sizes = self.knobs[Knob.WINOGRAD_0 :][: len(product.windows)]
        pairs = zip(self.sizes, product.windows, strict=True)
        self.spans = [size + window.length - 1 for size, window in pairs]
        """The inputs of Winograd's tile along each window, as `sizes` are its outputs."""
        self.positions, self.extents = math.prod(self.spans), list(product.rows)
        for (axis, _), size in zip(self.problem.windows, self.sizes, strict=True):
            self.extents[axis] = ceil(self.extents[axis], size)
        self.rows: Index = math.prod(self.extents)
        self.in_lines = self[Knob.EDGES] == Edges.LINES
        self.line, self.lines = self.rows, 1
        if self.in_lines:
            self.line, self.lines = product.line, math.prod(product.lines)
        self.tiles: Index = self.lines * ceil(self.line, self.height)
        self.lanes = 1 if self.problem.form is Form.DOT else product.lanes
        """Columns in a vector."""
        self.columns_vary = self.problem.varying.columns is not None
        self.batch, self.vector_count = math.prod(product.batch), ceil(product.columns, self.lanes)
        self.panels = ceil(self.vector_count, self.width)
        if self.columns_vary:  # Those past the last repeat it.
            self.vector_count = self.panels * self.width
        self.parts = [each.item() for each in sizes.parts]
        self.lengths: list[Index] = [
            length.item() if isinstance(extent, int) else ceil(extent, parts)
            for extent, length, parts in zip(product.depth, sizes.lengths, self.parts, strict=True)
        ]
        blocks = self[Knob.DEPTH_JOBS] * self[Knob.ROW_BLOCKS] * self[Knob.COLUMN_BLOCKS]
        self.jobs = self.batch * blocks
        self.job_tiles = ceil(self.tiles, self[Knob.ROW_BLOCKS])
        self.job_panels = ceil(self.panels, self[Knob.COLUMN_BLOCKS])

    def __getitem__(self, knob: Knob) -> int:
        return self.knobs[knob]

    def job(self, code: Code, number: Index) -> Job:
        """Threads take runs of jobs, so they share the outermost kind of block first."""
        step = 1 if self[Knob.ROW_JOBS_FIRST] else -1
        counts = [self[Knob.ROW_BLOCKS], self[Knob.COLUMN_BLOCKS]][::step]
        product, part, *blocks = code.split(number, [self.batch, self[Knob.DEPTH_JOBS], *counts])
        rows, columns = blocks[::step]
        return Job(
            number=product,
            batch=code.split(product, self.product.batch),
            part=part,
            tiles=code.share(rows, self[Knob.ROW_BLOCKS], self.tiles),
            panels=code.share(columns, self[Knob.COLUMN_BLOCKS], self.panels),
            blocks=code.share(part, self[Knob.DEPTH_JOBS], self[Knob.DEPTH_BLOCKS]),
        )

    def depth(self, code: Code, block: Index) -> list[Span]:
        """A block's part of each loop of the sum."""
        spans = []
        sizes = zip(code.split(block, self.parts), self.lengths, self.product.depth, strict=True)
        for part, length, extent in sizes:
            start, end = part * length, part * length + length
            if not isinstance(length, int):
                start, end = (code.opaque(least(each, extent)) for each in (start, end))
            elif uneven(extent, length):
                end = code.opaque(least(end, extent))
            spans.append((start, end))
        return spans

    def vectors(self, panels: Span) -> Span:
        end = panels[1] * self.width
        cut = not self.columns_vary and uneven(self.vector_count, self.width)
        return panels[0] * self.width, least(end, self.vector_count) if cut else end

    def each_vector(self, code: Code, span: Span) -> Iterator[tuple[Index, int]]:
        """Its number and its length."""
        if self.columns_vary:
            return ((vector, self.lanes) for (vector,) in code.over(span))
        return code.vectors(span, self.problem.columns, self.lanes)

    def first_column(self, code: Code, vector: Index) -> Index:
        """Where the columns vary, the last vector overlaps the one before."""
        if not self.columns_vary:
            return vector * self.lanes
        return code.opaque(most(least(vector * self.lanes, self.product.columns - self.lanes), 0))

    @property
    def fills_a_vector(self) -> "Expr | bool":
        fewest = self.problem.varying.columns
        return fewest is None or max(fewest, 1) >= self.lanes or self.product.columns >= self.lanes


def ladder(largest: int, fewest: int) -> list[int]:
    """The sizes of last tiles that get code, where there are at least `fewest` rows or vectors."""
    sizes = [largest]
    while sizes[-1] // 2 >= max(GENERATED.min_saving * fewest, 1):
        sizes.append(math.ceil(sizes[-1] / 2))
    return sizes
