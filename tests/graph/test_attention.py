"""Attention as one kernel."""

import math

import numpy as np
import pytest
import torch
import tvm
from torch.export import Dim
from torch.nn import functional as F

from benchmarks.cuda.proposals import source_of
from harl.build.workspace import workspace_bytes
from harl.graph.importers.dispatch import model_of
from harl.graph.program import lower
from harl.measure.arguments import arguments_of
from harl.search_policies.engine.space import Space
from harl.search_policies.sketches.generated import replay
from harl.search_policies.sketches.plans.schedules import first_choice
from harl.search_policies.sketches.settings import QUICK
from harl.targets.cuda import cuda_target
from harl.targets.hardware import hardware_of
from harl.tir.attention import ATTENTION_KEY
from harl.tir.operator import operator_of
from harl.tir.traces import to_json
from tests.helpers import this_machine
from tests.models import Function
from tests.search_policies.sketches.test_generated import sketch_of


def spelt_out(q, k, v, mask):
    scores = 3 * torch.tanh(q @ k.mT / 3)
    return scores.masked_fill(~mask, -math.inf).softmax(-1) @ v


def cleaned(q, k, v, mask):
    shares = (q @ k.mT + torch.where(mask, 0, -math.inf)).softmax(-1)
    return torch.where(shares.isnan(), 0, shares) @ v


def causal(q, k, v, _):
    return F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True)


def inputs(queries, keys, depth, width):
    torch.manual_seed(0)
    mask = torch.rand(queries, keys) < 0.7
    mask[0], mask[1:, : keys // 2] = False, False
    sizes = (queries, depth), (keys, depth), (keys, width)
    return [*(torch.randn(1, 2, *each) for each in sizes), mask]


def fused(function, example, dynamic_shapes=None, target=None):
    graph = model_of(Function(function), example, dynamic_shapes).graph
    subgraphs = lower(graph, hardware_of(target or this_machine())).subgraphs
    return [operator_of(each.func).mod for each in subgraphs if ATTENTION_KEY in each.func.attrs]


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (F.scaled_dot_product_attention, (53, 90, 20, 7)),
        (spelt_out, (17, 33, 5, 19)),
        (cleaned, (16, 9, 16, 16)),
    ],
)
def test_a_network_gives_what_eager_does_also_for_a_row_that_sees_nothing(function, sizes, tune):
    net = tune(Function(function), example := inputs(*sizes))
    assert sum("attention" in row.name or "matmul" in row.name for row in net.profile()) <= 2
    example[0][0, 1, 3, 0] = math.nan
    torch.testing.assert_close(net(*example)[:, 0], function(*example)[:, 0], equal_nan=True)
    assert net(*example)[0, 1, 3].isnan().all() == (function is not cleaned)
    assert len(fused(function, example)) == 1


def test_random_knobs_are_right_at_any_size_and_a_trace_brings_them_back():
    queries, keys = Dim("queries", max=70), Dim("keys", max=399)
    shapes = (({2: queries}, {2: keys}, {2: keys}, {0: queries, 1: keys}),)
    mod, target = fused(causal, inputs(9, 11, 18, 17), shapes)[-1], this_machine()
    sketch, random = sketch_of(mod, ("online",), hardware_of(target)), np.random.default_rng(0)
    made = sketch.realise(Space(sketch.description).sample(9, random)[-1]).candidate
    tvm.ir.assert_structural_equal(replay(mod, to_json(made.trace)).mod, made.mod)
    kernels = [tvm.tirx.build(each, target=target).main for each in (made.mod, mod)]
    for sizes in [(1, 1), (15, 40), (16, 399), (67, 97)]:
        arguments = arguments_of(mod, sizes=dict(zip(("queries", "keys"), sizes, strict=True)))
        data = [random.normal(size=each.shape).astype(each.dtype) for each in arguments]
        ours, theirs = ([tvm.runtime.tensor(each) for each in data] for _ in kernels)
        kernels[0](*ours), kernels[1](*theirs)
        np.testing.assert_allclose(ours[-1].numpy(), theirs[-1].numpy(), 1e-4, 1e-5)


def test_a_long_sequence_holds_no_matrix_of_scores():
    (mod,) = fused(F.scaled_dot_product_attention, [torch.ones(1, 1, 2048, 64)] * 3)
    kernel = first_choice(mod, hardware_of(target := this_machine()), QUICK).mod
    assert workspace_bytes(kernel, target) < 2048 * 2048 // 4


def test_a_network_on_a_gpu_launches_one_kernel_for_it():
    target = cuda_target({"kind": "cuda", "arch": "sm_86"}, None)
    (mod,) = fused(F.scaled_dot_product_attention, inputs(128, 128, 64, 64), target=target)
    source = source_of(first_choice(mod, hardware_of(target), QUICK).mod, target)
    assert source.count("__launch_bounds__") == 2  # It is declared, and then defined.
