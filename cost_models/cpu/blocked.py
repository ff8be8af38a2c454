"""The prior and the features of a generated kernel, from its blocks' sizes."""

import math
from dataclasses import astuple

import numpy as np

from harl.core.blocking import Blocking, Form, Knob, Problem, with_rows_flipped
from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints
from harl.cost_models.cpu.events import Counts
from harl.cost_models.estimate import Estimate
from harl.cost_models.estimate import scaled_log as _log
from harl.cost_models.nest import LINE_BYTES
from harl.cost_models.settings import BLOCKED, CPU

WIDTH = len(astuple(BLOCKED)) + 43


class BlockedFeatures:
    """Its columns are the three that all sketches have, then `WIDTH` of its own."""

    def __init__(self, problem: Problem, hardware: Hardware) -> None:
        self._problem, self._hardware = problem, hardware

    def events(self, decisions: Ints) -> Floats:
        """[kind, schedule], on the busiest core, in the order of `BlockedCosts`."""
        return self._counts(decisions).events()

    def _counts(self, decisions: Ints) -> Counts:
        flipped = with_rows_flipped(self._problem, decisions, self._hardware.registers)
        return Counts(Blocking(self._problem, flipped), self._hardware)

    def __call__(self, decisions: Ints) -> Estimate:
        problem, hardware, counts = self._problem, self._hardware, self._counts(decisions)
        sizes, knobs, (first, second, _) = counts.sizes, counts.sizes.knobs, hardware.cache_bytes
        parts = counts.events() * np.array(astuple(BLOCKED))[:, None]
        cycles = parts.sum(axis=0)
        products = problem.output.size * counts.depth * counts.taps
        at_peak = products / hardware.lanes(problem.item_bytes) / CPU.arithmetic_pipes
        at_peak /= hardware.cores
        columns = [_log(cycles / at_peak), _log(sizes.width * problem.lanes), _log(sizes.height)]
        columns += [*(parts / cycles), *(knobs[knob] / 2 for knob in _FLAGS)]
        columns += [
            knobs[Knob.PREFETCH_STEPS] / 16,
            counts.scattered * 1.0,
            np.sign(counts.crowded[1] - 1),
        ]
        kind = list(Form).index(problem.form), len(problem.windows), problem.in_panels
        columns += [np.array(each) / 2 for each in (*kind, problem.right.free_step == 1)]
        columns += [
            _log(each)
            for each in (
                sizes.height * sizes.width * 2 / hardware.registers,
                sizes.width,
                hardware.vector_bytes / 32,
                knobs[Knob.UNROLL],
                sizes.lengths[-1] / knobs[Knob.UNROLL] / 32,
                counts.block / 128,
                sizes.depth_blocks,
                sizes.depth_jobs,
                sizes.jobs / hardware.cores,
                sizes.row_blocks,
                sizes.column_blocks,
                counts.job_tiles,
                counts.job_panels,
                sizes.outputs,
                (counts.busiest * hardware.cores) ** 4,
                (counts.rows / sizes.rows) ** 4,
                counts.rows_first_of_cores + 1,
                counts.panel_bytes / first,
                counts.tile_bytes / first,
                counts.panel_bytes * counts.job_panels * sizes.positions / second,
                counts.tile_bytes * counts.job_tiles * sizes.positions / second,
                counts.job_bytes / second,
                counts.core_bytes / second,
                *counts.crowded,
                counts.code_size / 32,
                np.sqrt(at_peak / 3e5),
                np.array(math.prod(problem.rows) / 128),
                np.array(problem.vectors / 16),
            )
        ]
        traffic = (counts.far_lines + counts.source_lines) * LINE_BYTES
        return Estimate(columns, cycles / CPU.clock_hz, counts.code_size, traffic)


_FLAGS = (
    *(Knob.ROW_TILES_FIRST, Knob.PACK_COLUMNS, Knob.PACK_ROWS, Knob.EDGES),
    *(Knob.PREFETCH_BLOCK, Knob.PREFETCH_OUTPUT, Knob.ROW_JOBS_FIRST),
)
