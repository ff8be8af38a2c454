"""Each kind of fault that importers are known to have, against eager PyTorch."""

import itertools
import math

import pytest
import torch
from torch import nn, randn, tensor
from torch.nn import functional as F

import harl
from benchmarks.operators.cases import network_of
from harl.graph.importers.pytorch.recurrent import as_one_operator
from tests.graph.support import assert_as_eager
from tests.models import Function

pytestmark = pytest.mark.usefixtures("_seeded")


@pytest.fixture
def _seeded():
    torch.manual_seed(0)


def test_indices_count_from_the_end_whether_constant_given_or_computed():
    def model(x, at, lengths):
        written = x.clone()
        written[:, at] = 5.0
        rows = torch.arange(4)
        return x[:, -1], x[:, [-2, 0]], x[:, at], x[rows, lengths - 1], x.take(at), written

    x = randn(4, 7, 3)
    fresh = [x + 1, tensor([-2, -7]), tensor([0, 7, 0, 4])]
    assert_as_eager(model, [x, tensor([1, 4]), tensor([7, 1, 3, 2])], fresh)


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, at: x[at], [5, -6, 2**40]),
        (lambda x, at: F.embedding(at * 2 - at, x), [5, -1]),
        (lambda x, at: x.gather(0, at[None]), [5, -1]),
        (lambda x, at: x.index_put((at,), x[0]), [5, -6]),
        (lambda x, at: x.scatter_add(0, at[None], x), [5, -1]),
        (lambda x, at: F.one_hot(at, 5), [5, -1]),
        (lambda x, at: torch.where(at < 5, x[:, 0].index_select(0, at), 0), [2**40]),
        (lambda x, at: at % at, [0]),
        (lambda x, at: torch.where(at == 0, 0, torch.div(7, at, rounding_mode="trunc")), [0]),
        (lambda x, at: torch.div(at.char() + 1, at.char(), rounding_mode="trunc"), [0]),
    ],
)
def test_what_is_an_error_in_eager_is_one_here_and_leaves_the_network_usable(function, bad):
    x, good = randn(5, 3), tensor([1, 4])
    network = assert_as_eager(function, [x, good])
    for index in bad:
        with pytest.raises((IndexError, RuntimeError)):
            function(x, tensor([1, index]))
        with pytest.raises(harl.HarlError, match=r"at node \w+ (looks up|divides)"):
            network(x, tensor([1, index]))
    torch.testing.assert_close(network(x, good), function(x, good))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (torch.int64, torch.int64),
        (torch.int8, torch.uint8),
        (torch.int32, torch.float32),
        (torch.float32, torch.float64),
    ],
)
def test_promotion_division_remainder_and_rounding_follow_the_signs(left, right):
    def model(a, b):
        rounded = [torch.div(a, b, rounding_mode=mode) for mode in (None, "floor", "trunc")]
        rests = a % b, torch.fmod(a, b), a // 4, a % -4, 7 // b
        mixed = a * 0.5, a + True, torch.sub(a, b, alpha=3), a > 0.5, a**2, a * b, a.sum()
        return rounded, rests, mixed, (a / 2).round(), (a / -2).long(), torch.where(a > b, a, 0.5)

    pairs = tensor(list(itertools.product([-9, -8, -1, 0, 1, 5, 127], [-4, -1, 1, 3])))
    assert_as_eager(model, [pairs[:, 0].to(left), pairs[:, 1].to(right)])


def test_every_normalisation_keeps_its_digits_far_from_zero():
    def model(x):
        norms = F.group_norm(x, 2), F.layer_norm(x, [96]), F.instance_norm(x)
        return norms, F.batch_norm(x, None, None, training=True), x.var(-1), torch.std_mean(x, 1)

    x = randn(2, 4, 96)
    assert_as_eager(model, [x], [x + 2000], rtol=5e-3, atol=5e-3)


SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.5, -2.0, 1e-30]
OF_SPECIAL_VALUES = {
    "cancelling": lambda a, b: (a * 0, a - a, (a + b) - b, a / a, a + 0.0, -a, 0.0 - a),
    "comparing": lambda a, b: (a == a, a != b, ~(a < b), torch.where(a >= b, a, b), a.bool()),
    "extremes": lambda a, b: (
        a.relu(),
        F.relu6(a),
        a.clamp(min=-1),
        a.maximum(b + 9),
        a.fmin(b - 9),
    ),
    "reducing": lambda a, b: (
        b.amax(-1),
        a.amin(0),
        a.argmax(0),
        F.max_pool1d(a * b + 1, 2),
        a.sum(0),
    ),
    "maths": lambda a, b: (
        a.exp(),
        a.tanh(),
        a.erf(),
        a.sigmoid(),
        a.sqrt(),
        1 / a,
        a.log(),
        a.floor(),
    ),
    "layers": lambda a, b: (
        F.leaky_relu(a),
        F.softplus(a),
        (a * b).softmax(-1),
        F.hardswish(a),
        a.sort(0),
    ),
}


@pytest.mark.parametrize("kind", OF_SPECIAL_VALUES)
def test_nan_infinity_and_the_sign_of_zero_survive_fusing_and_vectorising(kind, tune):
    function = OF_SPECIAL_VALUES[kind]
    a, b = (x.repeat(1, 8) for x in torch.meshgrid(tensor(SPECIAL), tensor(SPECIAL), indexing="ij"))
    example = [randn(8, 64), randn(8, 64)]
    network = assert_as_eager(function, example, [a, b], compile=lambda *given: [tune(*given)])
    for ours, theirs in zip(network(a, b), function(a, b), strict=False):
        if isinstance(theirs, torch.Tensor):
            assert torch.equal(ours[theirs == 0].signbit(), theirs[theirs == 0].signbit())


def test_the_attributes_of_pooling_padding_and_transposed_convolution():
    weights = randn(4, 3, 3, 2)

    def model(x):
        return (
            F.max_pool2d(x, 3, 2, 1, 2, ceil_mode=True, return_indices=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, (2, 3), 3, 1, ceil_mode=True),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.adaptive_avg_pool2d(x, (4, 3)),
            [F.pad(x, (2, -1, 0, 3), mode) for mode in ("constant", "reflect", "replicate")],
            F.pad(x, (2, 1, 0, 3), "circular"),
            F.conv_transpose2d(x, weights, None, (2, 3), (1, 0), (1, 2), 2, (2, 1)),
        )

    assert_as_eager(model, [randn(2, 4, 9, 11)])


@pytest.mark.parametrize("size", [{"scale_factor": 1.3}, {"scale_factor": 0.6}, {"size": (4, 17)}])
def test_resizing(size):
    def model(x):
        smooth = itertools.product(["bilinear", "bicubic"], [False, True], [False, True])
        return [
            F.interpolate(x, mode=mode, **size) for mode in ("nearest", "nearest-exact", "area")
        ] + [
            F.interpolate(x, mode=mode, align_corners=corners, antialias=antialias, **size)
            for mode, corners, antialias in smooth
        ]

    assert_as_eager(model, [randn(1, 2, 3, 7)])


def test_outputs_that_are_each_other_or_an_input_are_copies():
    network = assert_as_eager(lambda x: (x, y := x + 1, y, y.view(-1), x.t()), [x := randn(2, 3)])
    kept, outputs = x.clone(), network(x)
    outputs[0].zero_()
    outputs[1].zero_()
    network(-x)
    torch.testing.assert_close([x, outputs[2]], [kept, kept + 1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 6, 2, bidirectional=True, batch_first=True, proj_size=4),
        lambda: nn.GRU(3, 6, 2, bidirectional=True, dropout=0.5),
        lambda: nn.RNN(3, 6, nonlinearity="relu", bias=False),
    ],
    ids=["lstm", "gru", "rnn"],
)
def test_recurrent_layers(make):
    assert_as_eager(make(), [randn(5, 4, 3)])


def test_tiny_kernels_pass_bfloat16_to_one_another():
    assert_as_eager(lambda x: torch.cat([y := x * x, y * 2, x]), [tensor([1.5, 2]).bfloat16()])


def test_a_recurrent_layer_on_real_tensors_still_trains_during_an_export():
    layer, x = nn.GRU(3, 6), randn(5, 4, 3)
    with as_one_operator(), torch.enable_grad():
        (during,) = torch.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0)
    with torch.enable_grad():
        (after,) = torch.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0)
    assert torch.equal(during, after)


def test_a_recurrent_layer_of_16_bit_floats_is_unrolled():
    layer = nn.LSTM(3, 6, bidirectional=True).bfloat16()
    assert_as_eager(layer, [randn(5, 4, 3).bfloat16()], rtol=0.05, atol=0.02)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_with_lengths(kind):
    def model(x, lengths, layer):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        outputs, state = layer(packed)
        return nn.utils.rnn.pad_packed_sequence(outputs, True, -1.0, total_length=5), state

    model, x = Function(model, kind(3, 6, 2, bidirectional=True)), randn(3, 5, 3)
    network = assert_as_eager(model, [x, tensor([5, 2, 3])], [-x, tensor([1, 4, 4])])
    with pytest.raises(harl.HarlError, match="length"):
        network(x, tensor([5, 0, 3]))


def test_the_operators_of_real_models():
    def model(x, grid):
        spectrum = torch.stft(x.flatten(), 16, 4, window=torch.hann_window(16), return_complex=True)
        turned = torch.view_as_complex(x.reshape(2, -1, 2)) * torch.polar(
            x.flatten()[:60], x.flatten()[60:120]
        )
        return (
            [F.grid_sample(x, grid, mode, "reflection", False) for mode in ("bilinear", "bicubic")],
            x.sort(1, descending=True),
            x.topk(3),
            x.cumsum(2),
            torch.einsum("bcij,bdkj->bcdik", x, x),
            spectrum.abs() ** 2,
            torch.view_as_real(turned),
            torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]),
        )

    x, grid = randn(2, 3, 5, 8), randn(2, 4, 4, 2)
    assert_as_eager(model, [x, grid], [-x, grid * 2], atol=1e-4)


def test_all_that_cannot_be_taken_is_named_in_one_message_with_its_place():
    class Head(nn.Module):
        def forward(self, x):
            return torch.linalg.ldl_factor_ex(x)[0], x.nonzero()

    model = nn.Sequential(nn.Linear(3, 3), Function(lambda x: x + torch.randn(3)), Head()).eval()
    with pytest.raises(harl.HarlError) as caught:
        network_of(model, [randn(3, 3)])
    assert str(caught.value).splitlines()[1:] == [
        "  randn draws random numbers, which is outside our scope. It is at 1 (node randn).",
        "  linalg_ldl_factor_ex is not implemented. It is at 2 (node linalg_ldl_factor_ex).",
        "  nonzero gives a shape that depends on the data. It is at 2 (node nonzero).",
    ]


def test_an_argument_that_no_converter_reads_is_refused_unless_it_has_its_default(monkeypatch):
    from harl.graph.importers.pytorch.registry import ATEN

    monkeypatch.setitem(ATEN, "add", ATEN["mul"])
    network_of(Function(lambda x: x + x), [randn(3)])
    with pytest.raises(harl.HarlError, match="add has alpha=3, which is not implemented"):
        network_of(Function(lambda x: torch.add(x, x, alpha=3)), [randn(3)])


@pytest.mark.parametrize(
    "write",
    [
        lambda x, _: F.dropout(x, training=False).mul_(2),
        lambda x, _: torch.einsum("ii->i", x).zero_(),
        lambda x, _: x.contiguous().mul_(2),
        lambda _, norm: F.dropout(norm.running_mean, 0).add_(1),
        lambda _, norm: setattr(norm.running_mean, "data", norm.running_mean + 1),
    ],
)
def test_a_model_that_writes_through_an_alias_is_refused_and_left_as_it_was(write):
    model = Function(lambda x, norm: (write(x, norm), -x)[1], norm := nn.BatchNorm1d(3))
    with pytest.raises(harl.HarlError, match=r"changes .* in place"):
        network_of(model, [x := torch.ones(3, 3).t()])
    assert (x.sum(), norm.running_mean.sum()) == (9, 0)
