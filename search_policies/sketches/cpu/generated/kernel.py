"""The loops of a generated kernel.

[the stages before]
[shared copies of the operands]
parallel jobs: batch, parts of the sum, blocks of columns and of rows
  blocks of the sum
    [the job's copies of the operands]
    [Winograd's positions], panels and tiles of rows
      steps of the sum
        rows x vectors, in registers
      write back, through the epilogue
  [the output's transform]
[the sum of the jobs' parts]
[the stages after]
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import tvm
from tvm import tirx

from harl.core.blocking import Edges, Form, Knob, Pack
from harl.search_policies.sketches.code import (
    Code,
    Expr,
    Index,
    Span,
    ceil,
    chosen,
    digits,
    flat,
    least,
    uneven,
)
from harl.search_policies.sketches.cpu.generated.operands import Columns, Rows
from harl.search_policies.sketches.cpu.generated.output import Output
from harl.search_policies.sketches.cpu.generated.plan import Job, Plan, ladder
from harl.search_policies.sketches.cpu.generated.tile import Tile, Vector
from harl.search_policies.sketches.cpu.stages import write_stage
from harl.tir import dot_products


def kernel(plan: Plan, *, backwards: bool = False) -> tvm.IRModule:
    product, program, code = plan.product, plan.product.program, Code()
    root, fused = program.func.body.block, [*product.fused, program.epilogue and program.main]
    for buffer in root.alloc_buffers:
        if not any(block and block.accesses[0].buffer.same_as(buffer) for block in fused):
            code.allocate(buffer)
    for block in program.before:
        if all(block is not each for each in product.fused):
            write_stage(code, block, product.lanes, plan.cores)
    _Jobs(code, plan, backwards=backwards).write()
    for block in program.after:
        write_stage(code, block, product.lanes, plan.cores)
    return code.module(program.func)


class _Jobs:
    def __init__(self, code: Code, plan: Plan, *, backwards: bool) -> None:
        self.code, self.plan, self.backwards = code, plan, backwards
        self.columns, self.rows = Columns(code, plan), Rows(code, plan)
        self.output = Output(code, plan)

    def write(self) -> None:
        code, plan = self.code, self.plan
        for number in code.parallel(plan.jobs):
            if self.backwards and isinstance(plan.jobs, int):  # Each thread takes one run of jobs.
                run = ceil(plan.jobs, plan.cores)
                first = code.opaque(number // run * run)
                number = code.opaque(least(first + run, plan.jobs) - 1 - (number - first))
            job = plan.job(code, number)
            pairs = (job.tiles, plan.tiles), (job.panels, plan.panels)
            some = [tirx.convert(a) < b for (a, b), count in pairs if not isinstance(count, int)]
            with code.only_if(some):
                self._job(job)
        self.output.end()

    def _job(self, job: Job) -> None:
        for part in (self.columns, self.rows, self.output):
            part.start_job(job)
        for (block,) in self.code.over(job.blocks):
            depth = self.plan.depth(self.code, block)
            self.rows.start_block(job, depth)
            self.columns.start_block(job, depth)
            for tile in self._tiles(job):
                self._multiply(job, block, depth, tile)
        self.output.end_job(job)

    def _tiles(self, job: Job) -> Iterator[Tile]:
        """A lower or a narrower last tile has code of its own."""
        code, plan = self.code, self.plan
        step = 1 if plan[Knob.ROW_TILES_FIRST] else -1
        for position, *places in code.over((0, plan.positions), *[job.tiles, job.panels][::step]):
            number, panel = places[::step]
            panel = code.opaque(sum(job.panels) - 1 - panel) if self.backwards else panel
            line, within = code.split(number, [plan.lines, ceil(plan.line, plan.height)])
            for first, height, last in self._heights(number, within * plan.height):
                for columns in self._widths(panel):
                    vectors = Vector.all_of(code, plan, panel, height, columns)
                    yield Tile(position, number, panel, line, first, height, last, vectors)

    def _heights(self, number: Index, first: Index) -> Iterator[tuple[Index, int, "Index | None"]]:
        """A tile's `first`, `height` and `last`, in each case."""
        code, plan, copied = self.code, self.plan, self.plan.problem.form is Form.PACKED
        if plan[Knob.EDGES] != Edges.PEEL:
            overlaps = uneven(plan.line, plan.height) and not copied
            first = code.opaque(least(first, plan.line - plan.height)) if overlaps else first
            yield first, plan.height, None
        elif isinstance(plan.rows, int):
            for high in code.either(number < plan.tiles - 1):
                yield first, plan.height if high else plan.rows % plan.height, None
        else:
            fewest = plan.product.fewest(plan.rows)
            heights = ladder(plan.height, fewest)
            if plan.height > fewest and plan.height - 1 not in (0, *heights) and not copied:
                heights.insert(1, plan.height - 1)  # So that a whole tile repeats no row.
            for height, below in code.covering(code.opaque(plan.rows - first), heights):
                if copied or height == below + 1:
                    yield first, height, None
                elif height <= fewest:
                    yield code.opaque(least(first, plan.rows - height)), height, None
                else:
                    yield first, height, code.opaque(plan.rows - 1)

    def _widths(self, panel: Index) -> Iterator[int]:
        """A tile's columns, in each case."""
        code, plan, whole = self.code, self.plan, self.plan.width * self.plan.lanes
        if plan.columns_vary:
            vectors = ceil(plan.product.columns, plan.lanes)
            widths = ladder(plan.width, plan.product.fewest(vectors))
            left = code.opaque(vectors - panel * plan.width)
            yield from (width * plan.lanes for width, _ in code.covering(left, widths))
            return
        last = plan.problem.columns - (plan.panels - 1) * whole
        for wide in code.either(panel < plan.panels - 1 if last < whole else True):
            yield whole if wide else last

    def _multiply(self, job: Job, block: Index, depth: Sequence[Span], tile: Tile) -> None:
        code, plan = self.code, self.plan
        self.output.start_tile(job, block, tile)
        ahead = self._next_block(job, block, tile) if plan[Knob.PREFETCH_BLOCK] else None
        (start, end), unroll = depth[-1], plan[Knob.UNROLL]
        lanes = plan.product.lanes if plan.problem.form is Form.DOT else 1
        steps = (end - start) // lanes
        rows = self._rows(tile)
        for outer in code.over(*depth[:-1]):
            for turn in code.loop(steps // unroll):
                for step in code.unrolled(unroll):
                    k = [*outer, start + (turn * unroll + step) * lanes]
                    if ahead is not None:
                        code.prefetch(self._in_next(job, ahead, k, depth), level=2)
                    self._step(job, tile, rows, k, lanes)
            if rest := plan.problem.depth[-1] % lanes:
                self._step(job, tile, rows, [*outer, end - rest], rest)
        self.output.end_tile(job, block, tile)

    def _step(self, job: Job, tile: Tile, rows: tirx.Buffer, k: list[Index], steps: int) -> None:
        """`steps` is 1, unless the vectors run along the sum."""
        code, plan, along = self.code, self.plan, self.plan.problem.form is Form.DOT
        right = partial(self.columns.read, job, tile.position)
        for vector in tile.vectors if plan[Knob.PREFETCH_STEPS] else ():
            later = [*k[:-1], k[-1] + plan[Knob.PREFETCH_STEPS] * steps]
            code.prefetch(right(later, tile.panel, vector, 0), level=1)
        if (dtype := plan.product.bytes_of) is not None:
            self._step_of_words(job, tile, rows, k, dtype)
            return
        for row in code.unrolled(tile.height):
            for vector in tile.vectors:
                for lane in code.lanes(steps if along else vector.width):
                    at = [*k[:-1], k[-1] + lane] if along else k
                    column = right(at, tile.panel, vector, 0 if along else lane)
                    term = self._left(job, tile, rows, row, at) * column
                    code.store(vector.sums, [row, lane], vector.sums[row, lane] + term)

    def _step_of_words(
        self, job: Job, tile: Tile, rows: tirx.Buffer, k: list[Index], dtype: str
    ) -> None:
        """The instruction takes whole vectors, so a short one is filled up."""
        code, lanes, held = self.code, self.plan.lanes, []
        whole = tirx.Ramp(0, 1, lanes)
        for vector in tile.vectors:
            held.append(words := code.buffer("words", [lanes], "int32"))
            for lane in code.lanes(lanes) if vector.width < lanes else ():
                code.store(words, [lane], 0)
            for lane in code.lanes(vector.width):
                code.store(words, [lane], self.columns.read(job, 0, k, tile.panel, vector, lane))
        for row in code.unrolled(tile.height):
            left = tirx.Broadcast(code.bind(self._left(job, tile, rows, row, k)), lanes)
            for vector, words in zip(tile.vectors, held, strict=True):
                operands = vector.sums[row, whole], left, words[whole]
                total = dot_products.added(self.plan.product.instruction, dtype, *operands, lanes)
                code.store(vector.sums, [row, whole], total)

    def _rows(self, tile: Tile) -> "tirx.Buffer | None":
        """Each row's line and its place there, for a tile that may run over a line's end."""
        code, line = self.code, self.plan.product.line
        if self.rows.mode is not Pack.NONE or self.plan.in_lines or not self.plan.product.lines:
            return None
        places = code.buffer("places", [tile.height, 2], "int32")
        for row in code.unrolled(tile.height):
            code.store(places, [row, 0], tirx.truncdiv(tile.row(row), line))
            code.store(places, [row, 1], tirx.truncmod(tile.row(row), line))
        return places

    def _left(self, job: Job, tile: Tile, rows: tirx.Buffer, row: Index, k: list[Index]) -> Expr:
        if self.rows.mode is not Pack.NONE:
            return self.rows.read(job, tile.position, k, tile.first + row)
        place = (tile.line, tile.row(row)) if rows is None else (rows[row, 0], rows[row, 1])
        return self.plan.product.left_in_line(job.batch, *place, k)

    def _next_block(self, job: Job, block: Index, tile: Tile) -> "_Ahead":
        """The tiles of a block take turns to fetch the vectors of the block after it."""
        code, plan = self.code, self.plan
        goes_on = block + 1 < job.blocks[1]
        depth = plan.depth(code, code.opaque(chosen(goes_on, block + 1, job.blocks[0])))
        places = [
            (tile.number - job.tiles[0], plan.job_tiles),
            (tile.panel - job.panels[0], plan.job_panels),
        ]
        index, counts = zip(*places[:: 1 if plan[Knob.ROW_TILES_FIRST] else -1], strict=True)
        turn = flat([tile.position, *index], [plan.positions, *counts])
        streams = [*(each.length for each in plan.product.windows), plan.job_panels * plan.width]
        *taps, vector = code.split(code.opaque(turn % math.prod(streams)), streams)
        vector = least(chosen(goes_on, *job.panels) * plan.width + vector, plan.vector_count - 1)
        return _Ahead([start for start, _ in depth], taps, code.opaque(vector))

    def _in_next(self, job: Job, ahead: "_Ahead", k: list[Index], depth: Sequence[Span]) -> Expr:
        plan = self.plan
        k = [at - start + new for at, (start, _), new in zip(k, depth, ahead.starts, strict=True)]
        if self.columns.mode is Pack.SHARED:
            panel, vector = digits(ahead.vector, [plan.panels, plan.width])
            return self.columns.copied(job, 0, k, panel, vector * plan.lanes)
        # Where the source runs along the sum, each step fetches for another column.
        lane = 0 if plan.problem.right.free_step == 1 else k[-1] % plan.lanes
        return plan.product.right(job.batch, ahead.taps, k, ahead.vector * plan.lanes + lane)


@dataclass(frozen=True)
class _Ahead:
    starts: Sequence[Index]
    taps: Sequence[Index]
    vector: Index
