"""What happens in a generated kernel, and how often: arithmetic, copies and cache misses."""

import math

import numpy as np

from harl.core.blocking import Blocking, Edges, Form, Knob, Pack, ceil_div
from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints
from harl.cost_models.nest import LINE_BYTES, WAY_BYTES
from harl.cost_models.settings import BLOCKED, CPU


class Counts:
    """Sizes in bytes, and how often things happen in the whole kernel."""

    def __init__(self, sizes: Blocking, hardware: Hardware) -> None:
        self.sizes, self._hardware, problem, knobs = sizes, hardware, sizes.problem, sizes.knobs
        item, self._dot = problem.item_bytes, problem.form is Form.DOT
        self._lanes = 1 if self._dot else problem.lanes
        self._packs = knobs[Knob.PACK_ROWS], knobs[Knob.PACK_COLUMNS]
        self.depth = math.prod(problem.depth)
        self.taps = math.prod(window for _, window in problem.windows)
        self.block = self.depth / sizes.depth_blocks
        self.rows = np.where(
            knobs[Knob.EDGES] == Edges.PEEL, sizes.rows, sizes.tiles * sizes.height
        )
        self.job_tiles = sizes.tiles / sizes.row_blocks
        self.job_panels = sizes.panels / sizes.column_blocks
        self.scattered = (sizes.line > problem.line) & (problem.form is not Form.PACKED)
        self.rows_first_of_cores = (sizes.row_blocks > 1) & (
            (knobs[Knob.ROW_JOBS_FIRST] > 0) | (sizes.column_blocks == 1)
        )
        self.busiest = self._busiest()
        """The share of the work that falls to the core with the most."""

        row_bytes = sizes.width * self._lanes * item
        self.panel_bytes, self.tile_bytes = row_bytes * self.block, sizes.height * self.block * item
        pitch = problem.right.free_step if self._dot else problem.right.depth_step
        in_place = (self._packs[1] == Pack.NONE) & (not problem.in_panels)
        runs = sizes.lengths[-1] * item
        self.crowded = (
            np.where(
                self._packs[0] == Pack.NONE, _crowding(problem.left.free_step * item, runs), 1
            ),
            np.where(in_place, _crowding(pitch * item, runs if self._dot else row_bytes), 1),
        )
        self._strided = in_place & (pitch * item > 2 * row_bytes) & (not self._dot)
        self._waits = (problem.form is Form.PACKED) | (sizes.depth_blocks > sizes.depth_jobs)
        sums = self.job_tiles * sizes.height * self.job_panels * row_bytes * self._waits
        self.job_bytes = sizes.positions * (
            self.panel_bytes * self.job_panels + self.tile_bytes * self.job_tiles + sums
        )
        self._products = problem.batch * sizes.positions
        self._calls = self._products * sizes.tiles * sizes.panels * sizes.depth_blocks
        self._sources()
        self._streams()
        copies = (1 + (knobs[Knob.EDGES] == Edges.PEEL) / 2) * (
            1 + (problem.columns % (sizes.width * self._lanes) > 0) / 2
        )
        size = sizes.height * sizes.width * (knobs[Knob.UNROLL] + 1 + self._waits) * copies
        self.code_size = size / 2

    def events(self) -> Floats:
        sizes, problem, knobs = self.sizes, self.sizes.problem, self.sizes.knobs
        steps = self._products * sizes.tiles * self.depth / (problem.lanes if self._dot else 1)
        height, rest = self.rows / sizes.tiles, problem.vectors - (sizes.panels - 1) * sizes.width

        unpacking = CPU.unpack_steps * problem.unpacks

        def step(width: Ints) -> tuple[Floats, Floats]:
            fetches = width * (knobs[Knob.PREFETCH_STEPS] > 0) + knobs[Knob.PREFETCH_BLOCK]
            loads = height + width + fetches + self.scattered * np.maximum(height - 9, 0)
            rows = height * problem.operand_registers + unpacking * (self._packs[1] == Pack.NONE)
            bound = np.maximum(rows * width / CPU.arithmetic_pipes, loads / CPU.load_pipes)
            return np.maximum(bound, CPU.accumulate_cycles), loads

        arithmetic, loads = (
            steps * ((sizes.panels - 1) * whole + last)
            for whole, last in zip(step(sizes.width), step(rest), strict=True)
        )
        sums = self._products * self.rows * problem.vectors
        outputs = problem.batch * self.rows * sizes.outputs * problem.vectors
        apart = self._dot or problem.output.free_step != 1
        transforms = len(problem.windows)
        repeats = (
            np.where(self._packs[0] == Pack.PER_JOB, sizes.column_blocks, self._packs[0] > 0),
            np.where(self._packs[1] == Pack.PER_JOB, sizes.row_blocks, self._packs[1] > 0),
        )
        rows = self._products * self.rows * self.depth / min(problem.lanes, problem.depth[-1])
        columns = self._products * problem.vectors * self.depth * repeats[1]
        squares = problem.right.depth_step == 1 and problem.depth[-1] >= problem.lanes
        along = problem.right.free_step == 1 or self._dot
        gathers = 0 if along else 2 if squares and not transforms else self._lanes
        gathered_rows = rows * repeats[0] * problem.lanes * (problem.left.depth_step != 1)
        shared = rows * (self._packs[0] == Pack.SHARED) + columns * (self._packs[1] == Pack.SHARED)
        parts = outputs * sizes.depth_jobs * (sizes.depth_jobs > 1)
        stages = sum(pack == Pack.SHARED for pack in self._packs) + (sizes.depth_jobs > 1)
        hidden = 1 - knobs[Knob.PREFETCH_BLOCK] / 2
        events = {
            "arithmetic": arithmetic,
            "load": loads,
            "turn": steps * sizes.panels / knobs[Knob.UNROLL],
            "loop": self._products * sizes.tiles * sizes.panels * self.depth / sizes.lengths[-1],
            "tile": self._calls,
            "accumulator": sums * sizes.depth_blocks,
            "epilogue": outputs * (problem.epilogue[0] + 20 * problem.epilogue[1]),
            "scatter": outputs * problem.lanes * apart,
            "copy": rows * repeats[0] + columns * (1 + problem.unpacks + 2 * problem.interleaved),
            "transform": (rows * repeats[0] + columns / 2 + sums) * transforms,
            "gather": columns * gathers + gathered_rows,
            "near_line": self.near_lines,
            "far_line": self.far_lines,
            "strided_line": self._strided_lines * np.where(knobs[Knob.PREFETCH_STEPS], 0.5, 1),
            "source_line": self.source_lines - self._right_lines * (1 - hidden),
            "shared_line": (shared + parts) * self._lanes * problem.item_bytes / LINE_BYTES,
            "job": sizes.jobs
            * (1 + self._waits + sum(pack == Pack.PER_JOB for pack in self._packs)),
            "other_vector": problem.other_vectors / self._hardware.cores / self.busiest,
            "launch": ((sizes.jobs > 1) + stages + (problem.other_vectors > 0)) / self.busiest,
        }
        found: Floats = np.array([events[kind] * self.busiest for kind in vars(BLOCKED)])
        return found

    def _busiest(self) -> Floats:
        """TVM gives each thread one run of jobs."""
        sizes, cores, vectors = self.sizes, self._hardware.cores, self.sizes.problem.vectors
        ends = np.minimum(np.arange(cores + 1)[:, None] * ceil_div(sizes.jobs, cores), sizes.jobs)
        products, jobs = np.divmod(ends, sizes.row_blocks * sizes.column_blocks)
        by_rows = sizes.knobs[Knob.ROW_JOBS_FIRST] > 0

        def rows(count: Ints) -> Floats:
            done: Floats = count * sizes.tiles // sizes.row_blocks / sizes.tiles
            return done

        def columns(count: Ints) -> Floats:
            done: Floats = count * sizes.panels // sizes.column_blocks * sizes.width / vectors
            return np.minimum(done, 1)

        (a, b), (c, d) = np.divmod(jobs, sizes.column_blocks), np.divmod(jobs, sizes.row_blocks)
        done = products + np.where(
            by_rows,
            rows(a) + (rows(a + 1) - rows(a)) * columns(b),
            columns(c) + (columns(c + 1) - columns(c)) * rows(d),
        )
        most: Floats = np.diff(done, axis=0).max(axis=0) / sizes.problem.batch / sizes.depth_jobs
        return most

    def _sources(self) -> None:
        """The arguments' lines that come from beyond the second cache, once for each pass."""
        sizes, problem, cores = self.sizes, self.sizes.problem, self._hardware.cores
        left, right, output = (
            each.size * problem.item_bytes for each in (problem.left, problem.right, problem.output)
        )
        apart = problem.batch * sizes.depth_jobs >= cores
        shares = [
            np.where(apart | (self.rows_first_of_cores == is_left), cores, 1)
            for is_left in (True, False)
        ]
        own = left / shares[0], right / shares[1]
        self.core_bytes = own[0] + own[1] + output / cores
        missed = self._missed(self.core_bytes, 1)
        blocks = sizes.column_blocks * shares[0], sizes.row_blocks * shares[1]
        # The blocks that a core takes in a row all read one block of the other operand.
        inner = sizes.knobs[Knob.ROW_JOBS_FIRST] > 0
        kept = (
            own[0] / np.where(inner, sizes.row_blocks, 1),
            own[1] / np.where(inner, 1, sizes.column_blocks),
        )
        again = [
            np.maximum(count / cores - 1, 0) * self._missed(size + self.job_bytes / 2, 1)
            for count, size in zip(blocks, kept, strict=True)
        ]
        cold = 2 if problem.in_panels else missed
        self._right_lines = own[1] * cores * (cold + again[1]) / LINE_BYTES
        others = own[0] * cores * (missed + again[0]) + output * missed
        self.source_lines = self._right_lines + others / LINE_BYTES

    def _streams(self) -> None:
        """What a tile reads again: from the second cache, which is near, or from beyond."""
        sizes, by_tiles = self.sizes, self.sizes.knobs[Knob.ROW_TILES_FIRST] > 0
        tile, panel = self.tile_bytes * self.crowded[0], self.panel_bytes * self.crowded[1]
        # A tile's rows that fall into one set of the cache evict each other, however short.
        tiles = tile * np.where(by_tiles, 1, self.job_tiles) + self.panel_bytes
        panels = self.tile_bytes + np.where(
            by_tiles, np.maximum(panel, self.panel_bytes * self.job_panels), panel
        )
        left, right = (
            self._calls * size / LINE_BYTES for size in (self.tile_bytes, self.panel_bytes)
        )
        # What no job copies, the next job reads again.
        by_rows = sizes.knobs[Knob.ROW_JOBS_FIRST] > 0
        job = [
            each * sizes.depth_blocks for each in (tile * self.job_tiles, panel * self.job_panels)
        ]
        later = (
            left * (1 / self.job_panels - 1 / sizes.panels) * (self._packs[0] != Pack.PER_JOB),
            right * (1 / self.job_tiles - 1 / sizes.tiles) * (self._packs[1] != Pack.PER_JOB),
        )
        between = (
            job[0] * np.where(by_rows, 1, sizes.row_blocks),
            job[1] * np.where(by_rows, sizes.column_blocks, 1),
        )
        left, right = left * (1 - 1 / self.job_panels), right * (1 - 1 / self.job_tiles)
        waiting = self._products * self.rows * sizes.problem.vectors * self._waits
        waiting = waiting * 2 * sizes.depth_blocks * self._lanes * sizes.problem.item_bytes
        copied = sum(
            self._calls * size / LINE_BYTES / count * (pack > 0)
            for size, count, pack in zip(
                (self.tile_bytes, self.panel_bytes),
                (self.job_panels, self.job_tiles),
                self._packs,
                strict=True,
            )
        )
        kept = 2 * copied + waiting / LINE_BYTES
        near, far = (
            left * self._missed(tiles, level)
            + right * self._missed(panels, level)
            + kept * self._missed(self.job_bytes, level)
            + later[0] * self._missed(between[0], level)
            + later[1] * self._missed(between[1], level)
            for level in (0, 1)
        )
        self.near_lines, self.far_lines = near, far
        first = self._calls * self.panel_bytes / LINE_BYTES / self.job_tiles
        # A panel that evicts itself from the second cache is fetched line by line, at every use.
        evicted = (right + later[1]) * self._missed(panel, 1) * CPU.evicted_cost
        self._strided_lines = self._strided * (first + right * self._missed(panels, 0) + evicted)

    def _missed(self, footprint: Floats, level: int) -> Floats:
        """The share that a cache misses. It sets in before the cache is full."""
        missed: Floats = np.clip(footprint / self._hardware.cache_bytes[level] - 0.6, 0, 1)
        return missed


def _crowding(pitch_bytes: int, run_bytes: Ints) -> Floats:
    """Runs that lie a power of two apart reach only one in this many of a cache's sets."""
    crowding: Floats = np.maximum(math.gcd(pitch_bytes or 1, WAY_BYTES) / run_bytes, 1)
    return crowding
