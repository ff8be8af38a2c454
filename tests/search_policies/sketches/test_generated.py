"""Generated kernels: that they are right, where they step aside, and what a log holds of them."""

import json

import numpy as np
import pytest
import torch
import tvm
from tvm import te

from harl.core.blocking import Knob
from harl.core.hardware import Hardware
from harl.core.trial import generated_text
from harl.cost_models.features import Featuriser
from harl.graph.importers.dispatch import model_of
from harl.graph.program import lower
from harl.search_policies.engine.space import Space
from harl.search_policies.sketches.generated import generated_sketches, replay
from harl.tir.operator import operator_of
from harl.tir.traces import TraceError, to_json
from tests.helpers import FIXTURES, random_inputs, this_machine
from tests.search_policies.sketches.test_cpu import assert_right, contraction, drawn

NARROW, WIDE = Hardware(3, vector_bytes=16), Hardware(2, vector_bytes=64, registers=32)
"""LLVM takes vectors of any length, so both run on any machine."""


def sketches(workload, hardware=NARROW):
    mod = operator_of(workload).mod
    found = generated_sketches(mod, hardware, 0)
    return mod, {each.description.name.partition(":")[2]: each for each in found}


def channels_first():
    x, w = te.placeholder((2, 5, 8, 9), name="x"), te.placeholder((7, 5, 3, 3), name="w")
    c, i, j = (te.reduce_axis((0, n), name) for n, name in zip((5, 3, 3), "cij", strict=True))
    y = te.compute(
        (2, 7, 6, 7), lambda n, o, p, q: te.sum(x[n, c, p + i, q + j] * w[o, c, i, j], [c, i, j])
    )
    return [x, w, y]


def layer_of_a_network():
    """Its weights lie in padded panels, and its epilogue binds names."""
    model = torch.nn.Sequential(torch.nn.Conv2d(6, 19, 3, padding=1), torch.nn.GELU()).eval()
    subgraphs = lower(model_of(model, torch.zeros(1, 6, 5, 7)).graph, NARROW).subgraphs
    return next(each.func for each in subgraphs if each.weights)


CASES = [
    ("gemm:23x37x70", "blocked(@1)", NARROW, 6),
    ("gemm:29x67x33", "blocked(@1)", WIDE, 3),
    ("gemm:23x5x70", "blocked(@0)", NARROW, 2),
    ("gemm:7x3x37,dtype=float64", "dot(@1)", NARROW, 2),
    ("dense:5x37x70,activation=gelu", "blocked(@1)", WIDE, 2),
    ("dense:5x37x70", "dot(@1)", WIDE, 2),
    ("batch_matmul:3x9x11x40", "blocked(@2)", NARROW, 2),
    ("conv2d:9x11x7x13,stride=2,batch=2", "blocked(@3)", NARROW, 4),
    ("conv2d:9x11x7x13,stride=2", "im2col(@3)", NARROW, 3),
    ("conv1d:19x38x10,kernel=5", "winograd1d(@2)", NARROW, 3),
    ("conv2d:4x3x1x9,kernel=5", "winograd1d(@3)", NARROW, 1),  # Its lanes cross the border.
    ("conv2d:9x11x19x13,batch=2", "winograd2d(@3)", NARROW, 4),
    ("conv3d:3x5x4x16x6", "winograd2d(@4)", NARROW, 1),
    ("conv3d:3x5x4x16x6", "winograd3d(@4)", NARROW, 1),
    ("conv2d_transpose:5x4x16x6", "winograd2d(@5)", NARROW, 2),
    ("conv2d_transpose:5x4x6x3,kernel=3", "blocked(@5)", NARROW, 2),
    (channels_first, "blocked(@1)", NARROW, 1),
    (channels_first, "winograd2d(@1)", NARROW, 1),
    (layer_of_a_network, "blocked(@3)", NARROW, 2),
    (layer_of_a_network, "winograd2d(@3)", NARROW, 1),
]


@pytest.mark.parametrize(("workload", "name", "hardware", "count"), CASES)
def test_random_knobs_give_right_kernels_that_a_trace_brings_back(workload, name, hardware, count):
    mod, found = sketches(workload() if callable(workload) else workload, hardware)
    for seed in range(count):
        schedule = drawn(found[name], seed)
        assert_right(mod, schedule.mod, this_machine())
        trace = json.loads(json.dumps(to_json(schedule.trace)))
        again = found[name].realise(found[name].recover(trace)).candidate
        tvm.ir.assert_structural_equal(replay(mod, trace).mod, again.mod)
        assert to_json(again.trace) == trace


def test_two_of_a_jobs_buffers_of_one_size_are_not_made_one():
    mod, found = sketches("conv2d:9x11x19x37", WIDE)
    knobs = np.array([13, 2, 1, 50, 1, 6, 1, 0, 0, 2, 1, 1, 0, 0, 0, 1, 1, 1])
    assert_right(mod, found["im2col(@3)"].realise(knobs).candidate.mod, this_machine())


def test_infinities_reach_only_their_own_outputs():
    mod, found = sketches("conv2d:7x5x6x9")
    data, weights = random_inputs(mod["main"])
    data[0, 6, 4, 5], data[0, 0, 0, 0], weights[1, 1, 2, 8] = np.inf, np.nan, -np.inf
    for name in ("blocked(@3)", "im2col(@3)", "winograd1d(@3)"):
        assert_right(mod, drawn(found[name], 1).mod, this_machine(), [data, weights])


@pytest.mark.parametrize("workload", ["gemm:300x500x700", "conv2d:28x28x96x160"])
def test_a_usual_operator_has_over_a_million_distinct_kernels(workload):
    """Counted by the share of a sample that is valid, and stands for itself and no twin."""
    _, found = sketches(workload, Hardware(2, vector_bytes=32))
    sketch = found["blocked(@1)" if "gemm" in workload else "blocked(@3)"].description
    rng = np.random.default_rng(0)
    rows = np.stack([rng.choice(choice.values, 20_000) for choice in sketch.choices], axis=1)
    valid = rows[Space(sketch).valid(rows)]
    features = Featuriser(sketch, Hardware(2, vector_bytes=32))(valid).features
    twins = len(valid) - len(np.unique(features, axis=0))
    assert np.isfinite(features).all()
    assert len(valid) ** 2 / (2 * max(twins, 1)) > 1e6  # The birthday bound.


@pytest.mark.parametrize(
    "tensors",
    [
        contraction(8, 8, 8, reduce=te.max),
        contraction(8, 8, 8, combine=lambda a, b: a + b),
        contraction(8, 8, 8, dtype="float16"),
        "softmax:8x8",
        "depthwise_conv2d:8x8x8",
    ],
)
def test_anything_but_a_sum_of_products_of_floats_gets_none(tensors):
    assert not sketches(tensors)[1]


def test_an_epilogue_that_moves_the_sums_is_a_stage_of_its_own():
    mod, found = sketches(contraction(9, 9, 20, tail=lambda out, i, j: out[j, i] + out[i, j]))
    assert_right(mod, drawn(found["blocked(@1)"], 0).mod, this_machine())


def test_a_shorter_sum_gets_a_smaller_tile_of_winograds_since_the_check_is_stricter():
    def largest(channels):
        sketch = sketches(f"conv3d:8x8x8x{channels}x8")[1]["winograd3d(@4)"].description
        return sum(max(choice.values) for choice in sketch.choices[Knob.WINOGRAD_0 :])

    assert largest(8) < largest(256) == 12


def test_stored_kernels_of_version_1_are_still_written_and_right():
    for workload, trace in json.loads((FIXTURES / "generated_v1.json").read_text()):
        mod = operator_of(workload).mod
        assert_right(mod, replay(mod, trace).mod, this_machine())


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"column": 2},
        {"column": -1},
        {"windows": 1},
        {"lanes": 3},
        {"knobs": {}},
        {"rows": 10**6},
        {"unroll": 4},
        {"row_blocks": 0},
        {"pack_rows": 1},
    ],
)
def test_a_trace_that_describes_no_right_kernel_is_refused(change):
    mod, found = sketches("gemm:23x37x70")
    trace = to_json(drawn(found["blocked(@1)"], 0).trace)
    stored = json.loads(generated_text(trace))
    (stored if change.keys() <= stored.keys() else stored["knobs"]).update(change)
    trace[0][1][1][1] = f'"{json.dumps(stored)}"'
    assert found["blocked(@1)"].recover(trace) is None
    with pytest.raises(TraceError, match="describes no kernel"):
        replay(mod, trace)


def test_no_form_is_offered_whose_copies_would_overflow_their_indices(monkeypatch):
    monkeypatch.setattr("harl.tir.operator.free_bytes", lambda: 2**50)
    found = sketches("conv2d:1024x1024x64x64,kernel=7")[1]
    assert "blocked(@3)" in found
    assert not [name for name in found if name.startswith("im2col")]
