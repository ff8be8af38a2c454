"""The graph's rewrites, and our kernels under the prior's schedules, against PyTorch."""

import itertools

import pytest
import torch
import transformers
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from harl.core.hardware import Hardware
from harl.core.task_weights import TaskWeights
from harl.graph.compile import compiled
from harl.graph.importers.dispatch import model_of
from harl.graph.ops.primitives import Contract
from harl.graph.program import lower
from harl.runtime.signature import Signature
from harl.search_policies.engine.space import Space
from harl.search_policies.meta_schedule.spaces import all_our_sketches, our_sketches
from harl.targets.device import DeviceSpec
from harl.tir.blocks import find
from harl.tir.operator import operator_of
from tests import models
from tests.models import Function, assert_same
from tests.search_policies.sketches.test_cpu import TARGETS, drawn
from tests.search_policies.sketches.test_winograd import assert_within_own_terms, hard_images


def lowered_for(model, inputs, target=TARGETS[-1], **options):
    device = DeviceSpec(target, vector_maths=True)
    return lower(model_of(model.eval(), inputs).graph, device.hardware, **options), device


def network_of(lowered, picks, scheduled, device):
    signature = Signature([], device.config)
    return compiled(*lowered.assemble(picks, scheduled), signature, device).network()._run


def assert_each_way_right(model, inputs, target=TARGETS[-1], seed=0, **options):
    """With a random schedule of one of our sketches for each subgraph that has one."""
    lowered, device = lowered_for(model, inputs, target, **options)
    scheduled = {}
    for index, subgraph in enumerate(lowered.subgraphs):
        mod = tvm.IRModule({"main": subgraph.func})
        found = [] if subgraph.finish else our_sketches(mod, target, device.hardware)
        sketches = [each for each in found if Space(each.description).size()]
        if sketches:
            scheduled[index] = drawn(sketches[seed % len(sketches)], seed).mod
    for picks in itertools.product(*(range(len(ways)) for ways in lowered.weights.choices)):
        run = network_of(lowered, picks, scheduled, device)
        assert_same(run([each.numpy() for each in inputs]), model, inputs)
    return lowered, scheduled


def names(lowered):
    return [subgraph.name.split()[0] for subgraph in lowered.subgraphs]


def test_norms_pads_biases_activations_and_residuals_leave_no_kernel_of_their_own(monkeypatch):
    monkeypatch.setattr("harl.graph.kernels.winograd.tile_for", lambda *_: 4)
    cnn, transformer = (names(lowered_for(*make())[0]) for make in (models.cnn, models.transformer))
    assert {"convolution_batch_norm_hardtanh", "convolution_batch_norm_add_relu"} <= {*cnn}
    assert not {"pad", "batch_norm", "add", "relu", "hardtanh"} & {*cnn}
    assert {"linear_gelu", "linear_add"} <= {*transformer}
    assert not any("permute" in name or "view" in name for name in transformer)


@pytest.mark.parametrize(
    ("target", "image", "padding", "tile"),
    [(TARGETS[0], (14, 17), 1, 4), (TARGETS[-1], (6, 9), 0, 2)],
)
def test_both_ways_of_a_3x3_convolution_are_right(target, image, padding, tile, monkeypatch):
    monkeypatch.setattr("harl.graph.kernels.winograd.tile_for", lambda *_: tile)
    model = Function(lambda x, conv: conv(x).relu(), nn.Conv2d(32, 32, 3, padding=padding))
    lowered, scheduled = assert_each_way_right(model, [torch.randn(2, 32, *image)], target)
    assert len(lowered.weights.choices) == 1
    assert len(scheduled) == len(lowered.subgraphs) - 2  # The two transforms aren't tuned.


@pytest.mark.parametrize(("tile", "padding"), [(4, 1), (2, 0)])
def test_in_winograds_way_a_pixel_reaches_only_its_own_windows(tile, padding, monkeypatch):
    monkeypatch.setattr("harl.graph.kernels.winograd.tile_for", lambda *_: tile)
    torch.manual_seed(0)
    conv = nn.Conv2d(32, 35, 3, padding=padding).requires_grad_(False)
    conv.weight -= conv.weight.mean((2, 3), keepdim=True)
    lowered, device = lowered_for(conv, [x := torch.randn(2, 32, 13, 11)])
    run = network_of(lowered, [1], {}, device)
    images = [
        torch.tensor(each).float().permute(0, 3, 1, 2) for each in hard_images((2, 13, 11, 32))
    ]
    for image, epsilons in [((20000 + 4 * x).round(), 8), *((each, 32) for each in images)]:
        operands = [each.double() for each in (image, conv.weight, conv.bias)]
        exact, terms = (F.conv2d(*each, 1, padding) for each in (operands, map(abs, operands)))
        (actual,) = run([image.numpy()])
        assert_within_own_terms(actual, exact.numpy(), terms.numpy(), epsilons)


@pytest.mark.parametrize("weight", [torch.nan, torch.inf, -9999])
def test_a_weight_that_outweighs_its_filter_leaves_only_the_direct_way(weight, monkeypatch):
    monkeypatch.setattr("harl.graph.kernels.winograd.tile_for", lambda *_: 4)
    conv, x = nn.Conv2d(32, 32, 3, padding=1).requires_grad_(False), torch.zeros(1, 32, 8, 8)
    conv.weight[3, 5, 0, 0] = weight
    assert not lowered_for(conv, [x])[0].weights.choices


def test_the_faster_way_is_taken_and_one_that_is_close_is_still_tuned():
    weights = TaskWeights(4, {0: 2}, [[[1], [2, 3]]] * 3)
    assert weights.counts(weights.picks([1, 5, 2, 2.5])) == [2, 0, 3, 3]
    assert weights.weights([1, 5, 2, 2.5]) == [2, 1.5, 3, 3]
    assert weights.counts(weights.picks([1, 5, 2, float("inf")])) == [2, 3, 0, 0]
    assert TaskWeights(2, {}, [[[0], [1]]], [1]).picks([float("inf")] * 2) == [1]


def test_a_way_of_several_kernels_pays_for_what_passes_between_cores():
    graph = model_of(torch.nn.Conv2d(64, 64, 3, padding=1).eval(), torch.zeros(1, 64, 16, 16)).graph
    alone, shared = (lower(graph, Hardware(cores, vector_bytes=32)).weights for cores in (1, 4))
    ((direct, winograd),) = shared.choices
    latencies_s = [1e-9 if task in winograd else 1e-6 for task in range(shared.size)]
    assert (len(direct), len(winograd)) == (1, 3)
    assert (alone.picks(latencies_s), shared.picks(latencies_s)) == ([1], [0])


@settings(max_examples=4)
@given(
    rank=st.integers(1, 2),
    channels=st.sampled_from([3, 8, 20]),
    filters=st.sampled_from([5, 24, 48]),
    window=st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2)),
    depthwise=st.booleans(),
    seed=st.integers(0, 99),
)
def test_random_convolutions_are_right(rank, channels, filters, window, depthwise, seed):
    sizes = (filters, filters) if depthwise else (channels, filters)
    conv = getattr(nn, f"Conv{rank}d")(*sizes, *window, groups=filters if depthwise else 1)
    assert_each_way_right(conv, [torch.randn(2, sizes[0], *(9, 11)[:rank])], seed=seed)


def masked(q, k, v):
    mask = (q[..., :1] > 0) & (k[..., :1] > 0).transpose(-1, -2)  # Whole rows are hidden.
    return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)


ATTENTION = [(2, 4, 6, 16)] * 3
CASES = {
    "rows that attend to nothing": (masked, [], ATTENTION),
    "causal, with shared keys": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        [],
        [(1, 4, 6, 16), (1, 2, 6, 16), (1, 2, 6, 16)],
    ),
    "a product that broadcasts": (lambda a, b: a @ b.mT, [], [(2, 1, 5, 16), (3, 7, 16)]),
    "a vector, and no whole panel": (lambda x, f: f(x), [nn.Linear(16, 37)], [(16,)]),
    "a norm after a shared convolution": (
        lambda x, conv, norm: norm(y := conv(x)) + y,
        [nn.Conv2d(4, 16, 1), nn.BatchNorm2d(16)],
        [(1, 4, 5, 5)],
    ),
    "groups, pooling and joining": (
        lambda x, conv: torch.cat([F.avg_pool2d(conv(x), 2), F.max_pool2d(x, 2)], 1).sigmoid(),
        [nn.Conv2d(8, 16, 3, padding=1, groups=2)],
        [(1, 8, 6, 6)],
    ),
    "a transposed convolution after another": (
        lambda x, down, up: up(down(x)),
        [nn.Conv2d(3, 16, 3, padding="same"), nn.ConvTranspose2d(16, 8, 2, 2)],
        [(1, 3, 6, 6)],
    ),
    "a broadcast across a view": (
        lambda x, y, f: f(x) * y,
        [nn.Linear(8, 16)],
        [(2, 16, 8), (16, 1)],
    ),
    "a norm far from zero": (lambda x, norm: norm(x + 100), [nn.LayerNorm([2, 32])], [(3, 2, 32)]),
}


@pytest.mark.parametrize("case", CASES)
def test_odd_graphs_are_right(case):
    function, parts, shapes = CASES[case]
    torch.manual_seed(0)
    assert_each_way_right(Function(function, *parts), [torch.randn(shape) for shape in shapes])


def test_a_decoder_from_transformers_imports_as_it_comes():
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).eval()
    assert_each_way_right(model, [torch.randint(50, (1, 8))])


@tvm.ir.instrument.pass_instrument
class Partitioned:
    def __init__(self, found):
        self.found = found

    def run_after_pass(self, mod, info):
        if info.name.endswith("LoopPartition"):
            self.found.append(mod["main"])


@pytest.mark.parametrize("rows", [47])
def test_rows_that_no_tile_divides_leave_the_hot_loop_without_a_bounds_check(rows):
    model, inputs, terms = nn.Linear(37, 64), [torch.randn(rows, 37)], 37
    lowered, device = lowered_for(model, inputs)
    (subgraph,) = lowered.subgraphs
    sketches = all_our_sketches(operator_of(subgraph.func).mod, device.target, device.hardware)
    sketches = [each for each in sketches if each.description.stages]
    assert sketches
    for sketch in sketches:
        with tvm.transform.PassContext(instruments=[Partitioned(found := [])]):
            tvm.tirx.build(drawn(sketch, 0).mod, target=device.target)
        body = tvm.tirx.transform.StmtSimplify()(tvm.IRModule({"main": found[0]}))["main"].body
        loops = [each for each in find(body, tvm.tirx.For) if str(each.extent) == str(terms)]
        assert not all(find(loop, tvm.tirx.IfThenElse) for loop in loops)
    assert_each_way_right(model, inputs)


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_an_unrolled_step_gathers_in_its_product_and_is_right_in_both_directions():
    torch.manual_seed(0)
    model = models.Function(lambda x, lstm: lstm(x)[0], nn.LSTM(8, 44, proj_size=20))
    lowered, _ = assert_each_way_right(model, [torch.randn(6, 1, 8)])
    assert any(call.backwards for step in lowered.steps for call in step.ways[0])
    assert len(lowered.steps) <= 4 * 6 + 3


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize(("kind", "batch", "seed"), [(nn.LSTM, 1, 0), (nn.GRU, 3, 1)])
def test_a_recurrent_layer_is_one_scan_however_long_it_is(kind, batch, seed):
    torch.manual_seed(0)
    model = models.Function(lambda x, layer: layer(x)[0], kind(8, 44))
    lowered, scheduled = assert_each_way_right(model, [torch.randn(300, batch, 8)], seed=seed)
    assert len(lowered.steps) == len(scheduled) == 3


@pytest.mark.parametrize(
    ("reduced", "shape"),
    [
        (lambda y: (y / 2).mean(-1), (21, 1)),
        (lambda y: y.sum((0, 1)), (1, 5000)),
        (lambda y: y.relu().sum(-1), (21, 5000)),
        (lambda y: y - y.mean(-1, keepdim=True), (21, 5000)),
    ],
)
def test_a_sum_goes_before_a_product_that_nothing_else_needs(reduced, shape):
    torch.manual_seed(0)
    model = models.Function(lambda x, linear: reduced(linear(x)), nn.Linear(12, 5000))
    lowered, _ = assert_each_way_right(model, [torch.randn(3, 7, 12)])
    members = (t for step in lowered.steps for t in step.kernel.members)
    assert [t.shape for t in members if isinstance(t.op, Contract)] == [shape]


def test_a_cumulative_sum_is_one_kernel_with_its_neighbours():
    model = models.Function(lambda x: (x * 2).cumsum(1).relu())
    lowered, scheduled = assert_each_way_right(model, [torch.randn(5, 70, 9)])
    assert len(lowered.steps) == len(scheduled) == 1


@pytest.mark.parametrize("reducer", ["sum", "amax", "prod"])
@pytest.mark.parametrize("seed", range(2))
def test_a_scatter_with_a_reducer_is_a_generated_kernel_with_its_neighbours(reducer, seed):
    def scattered(x, index, updates):
        return x.scatter_reduce(0, index[:, None].expand(-1, 9), updates * 2, reducer).relu()

    torch.manual_seed(0)
    inputs = [torch.randn(20, 9), torch.randint(15, (70,)), torch.randn(70, 9)]
    lowered, scheduled = assert_each_way_right(Function(scattered), inputs, seed=seed)
    assert len(scheduled) == len(lowered.subgraphs)
    assert any("relu" in name and "scatter" in name for name in names(lowered))


def test_a_reduction_of_everything_goes_by_rows_and_stores_no_element():
    model = models.Function(lambda x: (x.amin(), x.amax(), x.sum()))
    lowered, _ = assert_each_way_right(model, [torch.rand(100, 96)])
    assert max(step.kernel.result.size for step in lowered.steps) == 100
