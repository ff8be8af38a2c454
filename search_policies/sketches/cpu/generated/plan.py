"""One kernel's sizes, and the part of the work that a job or a copy covers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harl.core.blocking import Blocking, Form, Knob
from harl.search_policies.sketches.code import Code, Index, Span, least
from harl.search_policies.sketches.cpu.generated.product import Product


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
    """A `Blocking` of one decision vector, in plain numbers."""

    def __init__(self, product: Product, knobs: Sequence[int], cores: int) -> None:
        self.product, self.problem, self.cores = product, product.problem, cores
        sizes = Blocking(self.problem, np.array([knobs]))
        self.knobs: list[int] = sizes.knobs[:, 0].tolist()
        self.height, self.width = self[Knob.ROWS], self[Knob.VECTORS]
        self.rows, self.line, self.tiles = sizes.rows.item(), sizes.line.item(), sizes.tiles.item()
        self.panels, self.jobs = sizes.panels.item(), sizes.jobs.item()
        self.positions = sizes.positions.item()
        self.extents = [each.item() for each in sizes.extents]
        self.lengths = [each.item() for each in sizes.lengths]
        self.parts = [each.item() for each in sizes.parts]
        self.job_tiles = math.ceil(self.tiles / self[Knob.ROW_BLOCKS])
        self.job_panels = math.ceil(self.panels / self[Knob.COLUMN_BLOCKS])
        self.sizes = self.knobs[Knob.WINOGRAD_0 :][: len(product.windows)]
        pairs = zip(self.sizes, product.windows, strict=True)
        self.spans = [size + window.length - 1 for size, window in pairs]
        """The inputs of Winograd's tile along each window, as `sizes` are its outputs."""
        self.lanes = 1 if self.problem.form is Form.DOT else product.lanes
        """Columns in a vector."""

    def __getitem__(self, knob: Knob) -> int:
        return self.knobs[knob]

    def job(self, code: Code, number: Index) -> Job:
        """Threads take runs of jobs, so they share the outermost kind of block first."""
        step = 1 if self[Knob.ROW_JOBS_FIRST] else -1
        counts = [self[Knob.ROW_BLOCKS], self[Knob.COLUMN_BLOCKS]][::step]
        product, part, *blocks = code.split(
            number, [self.problem.batch, self[Knob.DEPTH_JOBS], *counts]
        )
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
        sizes = zip(code.split(block, self.parts), self.lengths, self.problem.depth, strict=True)
        for part, length, extent in sizes:
            end = part * length + length
            spans.append(
                (part * length, code.opaque(least(end, extent)) if extent % length else end)
            )
        return spans

    def vectors(self, panels: Span) -> Span:
        end = panels[1] * self.width
        uneven = self.problem.vectors % self.width
        return panels[0] * self.width, least(end, self.problem.vectors) if uneven else end
