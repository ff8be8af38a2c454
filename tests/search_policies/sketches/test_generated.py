"""Generated kernels of products and convolutions, in each of their forms."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import tvm
from tvm import te

from harl.core.hardware import Hardware
from harl.cost_models.features import Featuriser
from harl.graph.importers.dispatch import model_of
from harl.graph.program import lower
from harl.kernels.rewrites import rewritten, winograd
from harl.search_policies.sketches.generated import replay
from harl.search_policies.sketches.plans.schedules import read, space_of
from harl.search_policies.sketches.plans.sketch import PlanSketch
from harl.search_policies.sketches.plans.structures import structures_of
from harl.search_policies.sketches.settings import QUICK
from harl.tir.operator import operator_of
from harl.tir.traces import to_json
from tests.helpers import random_inputs, this_machine
from tests.search_policies.sketches.test_cpu import assert_right, contraction, drawn

NARROW, WIDE = Hardware(3, vector_bytes=16), Hardware(2, vector_bytes=64, registers=32)
"""LLVM takes vectors of any length, so both run on any machine."""


def sketch_of(mod, rewrites, hardware=NARROW):
    """Of the first structure of this rewriting, which must change the program."""
    found = structures_of(read(mod), hardware, replace(QUICK, stages=1), [rewrites])[0]
    plain = rewritten(read(mod), (), hardware.cores, hardware.vector_bytes)
    assert not rewrites or found.structure.program.stages != plain.stages
    return PlanSketch(0, found, hardware, space_of(mod, hardware).write)


def first_of(sketch):
    return sketch.realise(np.array(sketch.description.starts[0])).candidate


def channels_first():
    x, w = te.placeholder((2, 5, 8, 9), name="x"), te.placeholder((7, 5, 3, 3), name="w")
    c, i, j = (te.reduce_axis((0, n), name) for n, name in zip((5, 3, 3), "cij", strict=True))
    y = te.compute(
        (2, 7, 6, 7), lambda n, o, p, q: te.sum(x[n, c, p + i, q + j] * w[o, c, i, j], [c, i, j])
    )
    return [x, w, y]


def layer_of_a_network():
    """Its weights lie in padded panels, and its epilogue binds names."""
    model = torch.nn.Sequential(torch.nn.Conv2d(10, 19, 3, padding=1), torch.nn.GELU()).eval()
    subgraphs = lower(model_of(model, torch.zeros(1, 10, 5, 7)).graph, NARROW).subgraphs
    return next(each.func for each in subgraphs if each.weights)


CASES = [
    ("gemm:23x37x70", "", NARROW),
    ("gemm:29x67x33", "", WIDE),
    ("gemm:7x3x37,dtype=float64", "", NARROW),
    ("dense:5x37x70,activation=gelu", "", WIDE),
    ("conv2d:9x11x7x13,stride=2,batch=2", "flatten", NARROW),
    ("conv2d:9x11x7x13,stride=2", "im2col", NARROW),
    ("conv1d:19x38x10,kernel=5", "winograd2", NARROW),
    ("conv2d:9x11x19x13,batch=2", "winograd3x2", NARROW),
    ("conv3d:3x5x4x16x6", "winograd1x2x2", NARROW),
    (channels_first, "winograd2x2", NARROW),
    (layer_of_a_network, "", NARROW),
    (layer_of_a_network, "winograd2x2", NARROW),
]


@pytest.mark.parametrize(("workload", "rewrite", "hardware"), CASES)
@pytest.mark.slow(after=4)
def test_random_knobs_give_right_kernels_that_a_trace_brings_back(workload, rewrite, hardware):
    mod = operator_of(workload() if callable(workload) else workload).mod
    sketch = sketch_of(mod, tuple(rewrite.split()), hardware)
    schedule = first_of(sketch) if "winograd" in rewrite else drawn(sketch, 0)
    assert_right(mod, schedule.mod, this_machine())
    trace = json.loads(json.dumps(to_json(schedule.trace)))
    again = sketch.realise(sketch.recover(trace)).candidate
    tvm.ir.assert_structural_equal(replay(mod, trace).mod, again.mod)
    assert to_json(again.trace) == trace


@pytest.mark.parametrize("rewrite", ["flatten", "im2col", "winograd1x2"])
def test_infinities_reach_only_their_own_outputs(rewrite):
    mod = operator_of("conv2d:7x5x10x9").mod
    data, weights = random_inputs(mod["main"])
    data[0, 6, 4, 5], data[0, 0, 0, 0], weights[1, 1, 2, 8] = np.inf, np.nan, -np.inf
    assert_right(mod, first_of(sketch_of(mod, (rewrite,))).mod, this_machine(), [data, weights])


@pytest.mark.parametrize("workload", ["gemm:300x500x700", "conv2d:28x28x96x160"])
def test_a_usual_operator_has_over_a_hundred_thousand_distinct_kernels(workload):
    """Counted by the share of a sample that stands for itself and no twin."""
    sketch = sketch_of(operator_of(workload).mod, (), hardware := Hardware(2, 32)).description
    rng = np.random.default_rng(0)
    rows = np.stack([rng.choice(choice.values, 5000) for choice in sketch.choices], axis=1)
    features = Featuriser(sketch, hardware)(rows).features
    twins = len(rows) - len(np.unique(features, axis=0))
    assert np.isfinite(features).all()
    assert len(rows) ** 2 / (2 * max(twins, 1)) > 1e5  # The birthday bound.


def test_an_epilogue_that_moves_the_sums_is_a_stage_of_its_own():
    tensors = contraction(9, 9, 20, tail=lambda out, i, j: out[j, i] + out[i, j])
    mod = operator_of(tensors).mod
    assert_right(mod, drawn(sketch_of(mod, ()), 0).mod, this_machine())


def test_a_shorter_sum_gets_a_smaller_tile_of_winograds_since_the_check_is_stricter():
    def share(channels):
        program = read(operator_of(f"conv3d:8x8x8x{channels}x8").mod)
        return winograd.fewest_products(rewritten(program, (), 1, 16))

    assert share(256) < share(4)


def test_no_rewrite_makes_a_buffer_whose_indices_would_overflow(monkeypatch):
    monkeypatch.setattr("harl.tir.operator.free_bytes", lambda: 2**50)
    program = read(operator_of("conv2d:2048x2048x64x64").mod)
    plain = rewritten(program, (), 2, 64)
    for rewrite in ("im2col", "winograd2x2"):
        assert rewritten(program, (rewrite,), 2, 64).stages == plain.stages
