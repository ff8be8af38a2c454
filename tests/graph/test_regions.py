from dataclasses import replace

import pytest
import torch
from torch import nn

from harl.graph.settings import GRAPH
from tests.graph.test_lowering import assert_each_way_right, lowered_for, names
from tests.models import Function


@pytest.fixture
def _small_caches(monkeypatch):
    monkeypatch.setattr("harl.graph.passes.regions.GRAPH", replace(GRAPH, cached_bytes=256))


def pooled():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.MaxPool2d(2))


def upsampled(stride, padding, extra):
    convolution = nn.ConvTranspose2d(3, 8, 3, stride, padding, extra)
    return nn.Sequential(convolution, nn.Tanh(), nn.AvgPool2d(2))


@pytest.mark.usefixtures("_small_caches")
@pytest.mark.parametrize("model", [pooled(), upsampled(2, 1, 0), upsampled((3, 2), (3, 0), 1)])
def test_a_thin_convolution_and_what_follows_are_one_right_kernel_or_else_several(model):
    torch.manual_seed(0)
    lowered, scheduled = assert_each_way_right(model, (torch.randn(2, 3, 9, 12),))
    (step,) = lowered.steps
    assert len(step.ways[0]) == 1 <= len(scheduled)
    assert len(step.ways) == 1 + isinstance(model[0], nn.Conv2d)


def test_tensors_that_fit_the_cache_keep_their_kernels():
    lowered, _ = lowered_for(pooled(), (torch.randn(2, 3, 9, 12),))
    assert not any(step.kernel.stages for step in lowered.steps)


@pytest.mark.usefixtures("_small_caches")
def test_an_output_and_a_product_with_long_sums_stay_apart():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.thin, self.wide = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 4, 3, 2)

        def forward(self, x):
            return (y := self.thin(x)), self.wide(y.softmax(1)).amax(2)

    lowered, _ = assert_each_way_right(Model(), (torch.randn(1, 3, 9, 9),))
    products = [
        s.kernel for s in lowered.steps if any("Contract" in str(t.op) for t in s.kernel.members)
    ]
    assert [bool(each.stages) for each in products] == [True, False]


def test_many_joined_parts_are_kernels_of_few_parameters():
    class Model(nn.Module):
        def forward(self, *parts):
            return torch.stack(parts)

    parts = tuple(torch.randn(3, 8) for _ in range(3 * GRAPH.most_joined))
    lowered, _ = assert_each_way_right(Model(), parts)
    assert max(len(step.kernel.parameters) for step in lowered.steps) <= GRAPH.most_joined


def norm_and_statistics(x, residual):
    mean = (total := x + residual).mean(-1, keepdim=True)
    return total, mean, total - mean


def gradients_of_a_norm(x, gradient):
    return gradient - (x * gradient).sum(-1, keepdim=True), (x * gradient).sum(0), gradient.sum(0)


@pytest.mark.parametrize("function", [norm_and_statistics, gradients_of_a_norm])
def test_a_functions_results_that_read_the_same_rows_are_one_right_kernel(function):
    inputs = torch.randn(80, 40), torch.randn(80, 40)
    lowered, _ = assert_each_way_right(Function(function), inputs, is_function=True)
    (step,) = lowered.steps
    assert len(step.kernel.others) == 2


def test_a_kernel_joins_no_region_that_runs_after_one_of_its_readers():
    def function(x, weight):
        product = (shares := x.softmax(-1)) @ weight
        return shares, product, product * x

    inputs = torch.randn(24, 24), torch.randn(24, 24)
    assert_each_way_right(Function(function), inputs, is_function=True)


def test_a_functions_convolutions_keep_their_kernels():
    model = Function(lambda x, a, b: torch.conv2d(torch.conv2d(x, a).relu(), b))
    inputs = torch.randn(1, 16, 9, 9), torch.randn(16, 16, 3, 3), torch.randn(16, 16, 3, 3)
    lowered, _ = lowered_for(model, inputs, is_function=True)
    counts = [sum("Contract" in str(t.op) for t in s.kernel.members) for s in lowered.steps]
    assert max(counts) == 1


def test_a_squared_distance_takes_no_root_but_a_negative_numbers_stays_nan():
    x, y = torch.randn(30, 3), torch.randn(30, 3)
    lowered, _ = assert_each_way_right(Function(lambda x, y: torch.cdist(x, y) ** 2), (x, y))
    assert not any("sqrt" in name for name in names(lowered))
    assert_each_way_right(Function(lambda x: (x.sqrt() ** 2).nan_to_num(7)), (x,))
