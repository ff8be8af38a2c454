import numpy as np
import pytest
import torch
from tvm import te, tirx

from harl.core.hardware import Hardware
from harl.cost_models.cpu.plans import PlanFeatures
from harl.cost_models.features import Featuriser
from harl.cost_models.nest import Layout, Nest
from harl.cost_models.settings import PLAN
from harl.graph.importers.dispatch import model_of
from harl.graph.program import lower
from harl.kernels.plan import Knob, Knobs, Threads
from harl.kernels.structure import Structure, Style
from harl.search_policies.sketches.plans.schedules import read
from harl.search_policies.sketches.plans.structures import structures_of
from harl.search_policies.sketches.settings import QUICK
from harl.tir.operator import operator_of
from tests.search_policies.engine.landscapes import gemm
from tests.search_policies.sketches.test_generated import sketch_of

AVX2, AVX512 = Hardware(2, 32, 16), Hardware(2, 64, 32)


def schedule(rows=4, columns=16, depth=32, parallel=2):
    return [4, 96 // rows, rows, 384 // columns, 1, columns, 384 // depth, depth, parallel, 64, 1]


def estimate(decisions, hardware=AVX2):
    return Featuriser(gemm(384, 384, 384), hardware)(np.array([decisions])).prior[0]


@pytest.mark.parametrize(
    "worse",
    [{"columns": 1}, {"rows": 1, "columns": 8}, {"rows": 16}, {"depth": 1}, {"parallel": 0}],
)
def test_scalar_code_stalls_spills_short_chains_and_idle_cores_cost_time(worse):
    assert estimate(schedule(**worse)) > estimate(schedule()) + 0.2


def test_the_best_tile_follows_the_targets_registers():
    wide, narrow = schedule(columns=64), schedule(columns=16)
    assert estimate(narrow, AVX2) < estimate(wide, AVX2)
    assert estimate(wide, AVX512) < estimate(narrow, AVX512)


@pytest.mark.parametrize("hardware", [AVX2, AVX512])
@pytest.mark.parametrize("columns", [24, 48])
def test_a_wide_accumulator_that_is_no_power_of_two_is_slow(hardware, columns):
    ragged, whole = schedule(rows=2, columns=columns), schedule(rows=2, columns=32)
    assert estimate(ragged, hardware) > estimate(whole, hardware) + 1


def test_footprints_are_counted_in_elements_and_in_cache_lines():
    sketch = gemm(384, 384, 384)
    nest = Nest(Layout(sketch.stages[0], sketch.width), np.array([schedule(columns=8)]))
    below_inner_reduction = 5
    assert nest.elements[below_inner_reduction, :, 0].tolist() == [4 * 8, 4 * 32, 32 * 8]
    assert nest.line_bytes[below_inner_reduction, :, 0].tolist() == [4 * 64, 4 * 128, 32 * 64]
    assert nest.line_bytes[0, :, 0].tolist() == [384 * 384 * 4] * 3


def test_cutting_rows_into_more_jobs_does_not_hide_that_they_read_the_same_columns():
    hardware = Hardware(2, 64, 32)
    sketch = sketch_of(operator_of("gemm:1024x1024x1024").mod, (), hardware).description
    tiles = [n for n, slot in enumerate(sketch.problem.values) if slot.knob is Knob.TILE]
    rows = np.array(sketch.starts * 2)
    rows[:, tiles] = (1024, 64), (12, 64)
    one, many = Featuriser(sketch, hardware, pretrained=False)(rows).prior
    assert many >= one


def test_a_layer_that_is_shared_out_by_columns_pays_for_the_input_that_the_other_core_wrote():
    graph = model_of(torch.nn.Linear(768, 64).eval(), torch.ones(512, 768)).graph
    (subgraph,) = lower(graph, AVX512).subgraphs
    found, *_ = structures_of(read(operator_of(subgraph.func).mod), AVX512, QUICK)
    knobs = Knobs(found.structure, found.structure.groups, AVX512.cores)

    def crossed_lines(rows, columns):
        named = {"tile": rows, "tile1": columns, "threads": Threads.RUNS}
        own = {x: named.get(str(x).rpartition(":")[2], v) for x, v in found.knobs.items()}
        events = PlanFeatures(knobs, AVX512).events(knobs.nearest(own)[None])
        return events[list(vars(PLAN)).index("neighbours_line"), 0]

    assert crossed_lines(256, 64) < 4  # The bias.
    assert crossed_lines(512, 32) > 512 * 768 / 16 / 8


@pytest.mark.parametrize(("hardware", "holds_more"), [(Hardware(2), False), (AVX2, True)])
def test_registers_are_held_for_moved_sums_only_where_the_emitter_moves_them(hardware, holds_more):
    def spills(term):
        a, b, k = te.placeholder((96, 64)), te.placeholder((64, 96)), te.reduce_axis((0, 64))
        out = te.compute((96, 96), lambda i, j: te.min(term(a[i, k], b[k, j]), axis=k))
        program = read(operator_of([a, b, out]).mod)
        structure = Structure(program, [Style(vector=1, row=0)], hardware.vector_bytes)
        knobs = Knobs(structure, structure.groups, hardware.cores)
        wanted = {Knob.TILE: 96, Knob.ROWS: 6, Knob.VECTORS: 2}
        row = knobs.nearest({x: wanted.get(x.knob, 0) for x in knobs.values})
        return PlanFeatures(knobs, hardware).events(row[None])[list(vars(PLAN)).index("spill"), 0]

    assert (spills(lambda a, b: a + b) > spills(te.max)) == holds_more


def test_a_clamp_or_a_guard_costs_a_gather_where_the_emitter_makes_one():
    def cycles(element, style):
        x = te.placeholder((40, 40))
        program = read(operator_of([x, te.compute((40, 40), lambda i, j: element(x, i, j))]).mod)
        structure = Structure(program, [style], AVX2.vector_bytes)
        knobs = Knobs(structure, structure.groups, AVX2.cores)
        wanted = {Knob.TILE: 40, Knob.ROWS: 8, Knob.VECTORS: 1}
        row = knobs.nearest({x: wanted.get(x.knob, 0) for x in knobs.values})
        return PlanFeatures(knobs, AVX2).events(row[None])[list(vars(PLAN)).index("bound"), 0]

    def guarded(x, i, j):
        return tirx.if_then_else(j > 0, x[i, j - 1], 0.0)

    along_rows, across = Style(vector=1, row=0), Style(vector=0, row=1)
    clamped_row = cycles(lambda x, i, j: x[te.max(i - 1, 0), j], along_rows)
    assert cycles(lambda x, i, j: x[i, te.max(j - 1, 0)], along_rows) > 4 * clamped_row
    assert cycles(guarded, across) > 1.5 * cycles(lambda x, i, j: x[i, j] + 1, across)
