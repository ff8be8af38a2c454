from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional

import harl
from harl.core.task_weights import TaskWeights
from harl.graph.settings import GRAPH
from tests.graph.test_lowering import assert_each_way_right, lowered_for, names
from tests.models import Function, assert_same


@pytest.fixture(autouse=True)
def _small_images(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("harl.graph.passes.planes.GRAPH", replace(GRAPH, parallel_from=1))


def chain(*widths):
    layers = (nn.Conv2d(a, b, 3, padding=1) for a, b in pairwise(widths))
    return nn.Sequential(*(x for each in layers for x in (each, nn.ReLU())))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.pointwise = nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(3, 3, 1)
        self.depthwise = nn.Conv2d(3, 3, 3, padding=1, groups=3)

    def forward(self, x):
        x = self.first(x)
        y = x + self.depthwise(self.pointwise(x).tanh())
        return y, functional.max_pool2d(x * y, 2).softmax(1)


def test_images_in_planes_are_read_and_written_with_no_copy():
    lowered, _ = assert_each_way_right(chain(2, 3, 2), (torch.randn(2, 2, 5, 19),))
    ((interleaved, planar),) = lowered.weights.choices
    assert len(interleaved) == 4
    assert [names(lowered)[each] for each in planar] == ["planar_convolution_relu"] * 2
    assert lowered.stored([1]) == []


def test_residuals_pools_and_merged_rows_are_right_in_either_layout():
    lowered, _ = assert_each_way_right(Mixed(), (torch.randn(2, 2, 6, 34),))
    assert [each.planar for each in lowered.choices] == [1]


def test_a_stored_permutation_does_not_cancel_in_the_kernels_that_read_it():
    def forward(x, convs):
        x = functional.max_pool2d(x, 2, ceil_mode=True)
        return convs[1](torch.cat([x, convs[0](x)], 1))

    convs = nn.ModuleList([nn.Conv2d(3, 2, 1), nn.Conv2d(5, 5, 3, padding=1, groups=5)])
    lowered, _ = assert_each_way_right(Function(forward, convs), (torch.randn(2, 3, 6, 36),))
    assert any(each.planar for each in lowered.choices)


def test_a_clusters_regions_are_whole_or_parted_or_in_planes(monkeypatch):
    monkeypatch.setattr("harl.graph.passes.regions.GRAPH", replace(GRAPH, cached_bytes=256))
    lowered, _ = assert_each_way_right(chain(2, 3, 2), (torch.randn(1, 2, 5, 19),))
    assert list(map(len, *lowered.weights.choices)) == [2, 4, 2]


def test_wide_tensors_and_a_first_image_alone_keep_their_channels_last():
    assert not lowered_for(chain(3, 16, 16), (torch.randn(1, 3, 5, 19),))[0].choices


def test_estimates_decide_a_choice_that_has_no_favourite():
    weights = TaskWeights(4, {}, [[[0], [1]], [[2], [3]]], [None, 0])
    assert weights.undecided == {0, 1}
    assert weights.picks([2, 1, float("inf"), 1]) == [1, 0]


def test_a_network_in_planes_is_checked_profiled_and_exported(monkeypatch):
    monkeypatch.setattr(TaskWeights, "picks", lambda self, _: [1] * len(self.choices))
    model, x = chain(2, 3, 2).eval(), torch.randn(1, 2, 32, 64)
    net = harl.tune_network(model, [x], max_trials=0, verbose=False)
    assert [each.name.split()[0] for each in net.profile()] == ["planar_convolution_relu"] * 2
    assert_same(harl.load(net.export("net.so"))(x), model, [x])
