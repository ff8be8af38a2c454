"""Stages that are computed in another's tiles, though they are results or scans."""

import numpy as np
import pytest

from harl.core.hardware import Hardware
from harl.kernels.cpu.emitter import emitted
from harl.kernels.evaluator import evaluate
from harl.kernels.expr import axis, load, select
from harl.kernels.plan import Knobs
from harl.kernels.program import Program, Stage, folded, guarded_load, stage_of
from harl.kernels.rewrites import rewritten
from harl.kernels.structure import Structure, Style
from harl.search_policies.sketches.plans.structures import structures_of
from tests.kernels.agreement import assert_agrees
from tests.kernels.test_emitter import ZERO, buffer, small_integers
from tests.printing import run

SEEDS = range(4)


def assert_right_with_random_knobs(structure, inputs, seed):
    rng, knobs = np.random.default_rng(seed), Knobs(structure, structure.groups, 3)
    drawn = np.array([rng.choice(each) for each in knobs.values.values()], int)
    nest = emitted(
        structure, dict(zip(knobs.values, knobs.canonical(drawn).tolist(), strict=True)), 3
    )
    assert_agrees(run(nest, structure.program, inputs), evaluate(structure.program, inputs))


def norms_gradients(rows, columns):
    x, g = buffer("x", rows, columns), buffer("g", rows, columns)
    i, j, r, c = axis("i", rows), axis("j", columns), axis("r", rows), axis("c", columns)
    dot = stage_of("dot", [i], folded("add", [c], load(x, [i, c]) * load(g, [i, c]), ZERO))
    gain = stage_of("gain", [j], folded("add", [r], load(x, [r, j]) * load(g, [r, j]), ZERO))
    data = stage_of("data", [i, j], load(g, [i, j]) + load(dot.outputs[0], [i]))
    stages = dot, gain, data
    return Program((x, g, *(each.outputs[0] for each in stages)), stages), small_integers(x, g)


@pytest.mark.parametrize("seed", SEEDS)
def test_row_sums_and_column_sums_are_right_in_the_same_tiles(seed):
    program, inputs = norms_gradients(70, 21)
    parted = rewritten(program, ["rows"], 3, 32)
    assert_agrees(evaluate(parted, inputs), evaluate(program, inputs))
    styles = [Style(along=True, kept=True), Style(1, row=0, kept=True), Style(1, row=0), Style(0)]
    structure = Structure(parted, styles, 32)
    assert [len(each.kept) for each in structure.groups] == [3, 1]
    assert_right_with_random_knobs(structure, inputs, seed)


def test_the_search_finds_the_structure_that_reads_large_tensors_once():
    found = structures_of(norms_gradients(2048, 768)[0], Hardware(2, vector_bytes=32))
    assert any(x.rewrites == ("rows",) and len(x.structure.groups[0].kept) == 3 for x in found)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_scan_keeps_pace_with_its_sliding_reader_in_a_ring_buffer(seed):
    x, sums, t, j = buffer("x", 53, 19), buffer("sums", 53, 19), axis("t", 53), axis("j", 19)
    lag, (before, after) = 1 + seed % 3, [(0, 0), (2, 0), (0, 3), (-1, 2)][seed % 4]
    value = load(x, [t, j]) + select(t >= lag, guarded_load(sums, [t - lag, j]), ZERO)
    ends = [t - before, t + after]
    ends = [select((i >= 0) & (i < 53), guarded_load(sums, [i, j]), ZERO) for i in ends]
    reader = stage_of("y", [t, j], ends[0] + ends[1])
    program = Program((x, *reader.outputs), (Stage((sums,), (t, j), (value,), t), reader))
    structure = Structure(program, [Style(1, row=0, fused=True), Style(1, row=0, slide=0)], 32)
    (group,) = structure.groups
    assert (group.rings[0], group.cut_axes) == (0, [1])
    assert_right_with_random_knobs(structure, small_integers(x), seed)
