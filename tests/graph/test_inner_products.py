"""Products by Winograd's inner product, on any CPU that has its broadcast."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from harl.core import hardware
from harl.graph.importers.dispatch import model_of
from harl.graph.ops.primitives import Contract
from harl.graph.program import lower
from harl.graph.settings import INNER_PRODUCTS
from harl.search_policies.engine.subgraphs import SubgraphBandit
from harl.targets.hardware import hardware_of
from tests.helpers import this_machine

ROWS, TERMS, COLUMNS = 37, 200, 49


@pytest.fixture(autouse=True)
def _always(monkeypatch, override):
    monkeypatch.setitem(hardware.EXTENSIONS, "adders", {"avx2"})
    override(INNER_PRODUCTS, min_saving=100)
    if "adders" not in hardware_of(this_machine()).extensions:
        pytest.skip("needs AVX2")
    torch.manual_seed(0)


def uses(net):
    return sum(row.calls for row in net.profile() if row.name.startswith("scale_rows"))


def errors(net, model, x):
    """Ours and PyTorch's for each row, in epsilons of the size of each output's terms."""
    exact = copy.deepcopy(model).double()(x.double())
    sizes = (x.double() ** 2 @ model.weight.double().T ** 2).sqrt() + 1e-300
    return [((y - exact).abs() / sizes).amax(1) / 2**-23 for y in (net(x), model(x))]


@torch.no_grad()
def test_the_error_stays_near_the_plain_sums_whatever_the_scales(tune):
    model = nn.Linear(TERMS, COLUMNS, bias=False).eval()
    of_terms = 10 ** torch.linspace(-4, 4, TERMS)[torch.randperm(TERMS)]
    model.weight *= 10 ** torch.linspace(-3, 3, COLUMNS)[:, None] * of_terms
    model.weight[3], model.weight[:, 5] = 0, 0
    x = torch.randn(ROWS, TERMS) / of_terms
    net = tune(model, x)
    assert uses(net) == 1
    x[:8] *= torch.tensor([0, 1e-28, 1e-15, 1e-9, 1e9, 1e14, 1e20, 1e28])[:, None]
    x[8:16] = x[8:16].abs() + 100 / of_terms
    ours, _ = errors(net, model, x)
    assert ours.max() < 40
    assert not net(x)[0].any()
    assert not net(x)[:, 3].any()


@torch.no_grad()
def test_a_value_reaches_only_its_own_row(tune):
    model, x = nn.Linear(TERMS + 1, COLUMNS).eval(), torch.randn(ROWS, TERMS + 1)
    net = tune(model, x)
    before = net(x)
    x[1, 0], x[2, -1], x[3, 70], x[4, 70] = np.nan, np.inf, 3e38, 1e6
    after, expected = net(x), model(x)
    assert torch.equal(after[5:], before[5:])
    assert after[1].isnan().all()
    assert not after[2].isfinite().any()
    for row in (3, 4):
        torch.testing.assert_close(
            after[row], expected[row], rtol=0, atol=2e-6 * x[row].max().item()
        )


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(20, 48, 3, stride=2, padding=1)
        self.first, self.second = nn.Linear(48, 40), nn.Linear(48, 40)

    def forward(self, x):
        x = self.stem(x).relu().flatten(2).mT
        return self.first(x).tanh() * self.second(x)


@torch.no_grad()
def test_a_convolution_is_right_and_products_of_the_same_rows_scale_them_once(tune):
    model, x = Heads().eval(), torch.randn(2, 20, 11, 13)
    net = tune(model, x)
    torch.testing.assert_close(net(x), model(x), rtol=0, atol=2e-6)
    assert uses(net) == 2


@torch.no_grad()
def test_its_trials_pass_their_check(tune, monkeypatch):
    monkeypatch.setattr(SubgraphBandit, "choose", lambda *_: 1)
    net = tune(nn.Linear(TERMS, COLUMNS).eval(), torch.randn(ROWS, TERMS), max_trials=2)
    assert ([each.error for each in net.trials], uses(net)) == ([None] * 2, 1)


def ways(model, shape=(ROWS, TERMS)):
    graph = model_of(model.eval(), [torch.randn(shape)]).graph
    return max(len(step.ways) for step in lower(graph, hardware_of(this_machine())).steps)


@torch.no_grad()
@pytest.mark.parametrize("flaw", ["none", "pruned", "one copies", "infinite", "huge", "zeros"])
def test_weights_on_which_it_would_round_more_keep_the_plain_sum(flaw):
    weight = (model := nn.Linear(TERMS, COLUMNS)).weight
    if flaw == "pruned":
        weight *= torch.rand_like(weight) < 0.4
    elif flaw == "one copies":
        weight[7] = torch.eye(TERMS)[2]
    elif flaw != "none":
        weight *= {"infinite": np.inf, "huge": 1e25, "zeros": 0}[flaw]
    assert ways(model) == 1 + (flaw == "none")


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_that_can_take_winograds_form_keeps_that(stride):
    assert ways(nn.Conv3d(64, 64, 3, stride), (1, 64, 10, 10, 10)) == stride


def test_numpy_evaluates_what_the_kernel_sums():
    a, b = np.random.default_rng(0).random((2, 4, 3, 5))
    op = Contract((0, 1, 2), (2, 1, 3), (0, 3), in_pairs=True)
    x, w = a[:, None], b.T[None].transpose(0, 3, 2, 1)
    terms = (x[:, :, 0] + w[:, :, 1]) * (x[:, :, 1] + w[:, :, 0]) + x[:, :, 2] * w[:, :, 2]
    np.testing.assert_allclose(op.evaluate([a, b.T], (4, 4), "float64"), terms.sum(-1))
