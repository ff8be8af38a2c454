import errno
import importlib.metadata
import types
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional as F

import harl
from harl.runtime.executor import Executor
from harl.torch_backend import backend
from harl.torch_backend.calls import PartCall
from tests import models
from tests.helpers import ROOT, log_entries
from tests.models import assert_same

pytestmark = [
    pytest.mark.usefixtures("shared_server"),
    pytest.mark.filterwarnings("error:HARL leaves", "ignore:.*holds no trial"),
]


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()


@pytest.fixture
def calls(monkeypatch):
    """The networks that have been called."""
    called, stock = [], PartCall.run
    monkeypatch.setattr(PartCall, "run", lambda self, *x: called.append(self) or stock(self, *x))
    return called


def compiled(model, **options):
    return torch.compile(
        model, backend=backend, options={"work_dir": "work", "max_trials": 2, **options}
    )


def trials():
    return sum(len(log_entries(folder, "trial")) for folder in Path("work").iterdir())


def test_it_is_registered_by_entry_point():
    assert (
        'torch_dynamo_backends]\nharl = "harl.torch_backend:backend"'
        in (ROOT / "pyproject.toml").read_text()
    )
    if importlib.metadata.entry_points(group="torch_dynamo_backends", name="harl"):
        assert "harl" in torch.compiler.list_backends()


def test_a_model_is_tuned_once_and_its_tuning_outlives_the_compiled_graph():
    for seed in range(2):
        model, inputs = models.cnn(seed)
        with torch.no_grad():
            outputs = compiled(model, max_trials=2 + seed)(*inputs)
        assert_same(torch.utils._pytree.tree_leaves(outputs), model, inputs)
        assert trials() == 2
        torch.compiler.reset()


@pytest.mark.slow
def test_a_decoder_is_compiled_in_inference_mode(calls):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(50, (1, 6))
    with torch.inference_mode():
        logits = compiled(model, max_trials=0)(tokens).logits
        torch.testing.assert_close(logits, expected := model(tokens).logits)
    assert (len(calls), logits.requires_grad) == (1, expected.requires_grad)


def test_changed_weights_are_followed_and_gradients_are_right(simulated):
    model, (x,) = models.mlp()
    fast = compiled(model)
    with torch.no_grad():
        fast(x)
        model[0].weight.mul_(2)
        assert_same(fast(x), model, [x])
    ours, theirs = (
        torch.autograd.grad(f(x).square().sum(), model[0].weight) for f in (fast, model)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_dynamic_dimension_is_compiled_once_for_any_size_and_has_gradients(calls):
    def model(x, shift):
        return (x[1:] / len(x) ** 0.5 + shift).t(), len(x) * 2

    fast = torch.compile(
        model, backend=backend, dynamic=True, options={"max_trials": 0, "work_dir": "work"}
    )
    for rows in (5, 9, 3000):
        x = torch.randn(rows, 3, requires_grad=True)
        ours, theirs = (f(x, rows + 7) for f in (fast, model))
        torch.testing.assert_close(ours, theirs, check_stride=True)
        torch.testing.assert_close(*(torch.autograd.grad(y[0].sum(), x) for y in (ours, theirs)))
    assert (len(calls), len(set(calls))) == (6, 2)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.slow(after=1)
def test_a_decoder_generates_what_eager_does_and_each_step_runs_our_kernels(
    cache, calls, monkeypatch
):
    monkeypatch.setattr("harl.driver.apply_best.untimed", lambda *_, **__: {})  # It is slow.
    config = transformers.GPT2Config(
        n_embd=8, n_layer=1, n_head=2, vocab_size=50, eos_token_id=None, bos_token_id=0
    )
    torch.manual_seed(0)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (1, 3))
    options = {"max_new_tokens": 7, "cache_implementation": cache, "output_logits": True}
    expected = model.generate(prompt, return_dict_in_generate=True, **options)
    model.forward = compiled(model.forward, max_trials=0)
    actual = model.generate(prompt, return_dict_in_generate=True, **options)
    torch.testing.assert_close(actual.logits, expected.logits)
    assert (len(calls), len(set(calls))) == (7, 3 if cache == "dynamic" else 2)


def test_an_operator_that_cannot_be_taken_splits_the_graph_and_alone_runs_eagerly(calls):
    def model(x):
        y = (x @ x.T).tanh() + 9 * torch.eye(4)
        return (torch.linalg.ldl_factor_ex(y.T)[0] + torch.rand(4)) * y.sum(), y

    fast, x = compiled(model, max_trials=0), torch.randn(4, 6)
    with pytest.warns(
        UserWarning, match="some operators.*ldl_factor_ex is not implemented.*random"
    ):
        fast(x)
    calls.clear()
    outputs = [(torch.manual_seed(0), f(x + 1))[1] for f in (fast, model)]
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
    assert len(set(calls)) == 2


def test_aliasing_mutation_and_strides_are_those_of_eager(calls):
    def model(x, state):
        state[1:].add_(x.sum())
        y = x * 2
        return y, y[0], x.t(), state, x.t() + 1

    results = []
    for function in (compiled(model, max_trials=0), model):
        x, state = torch.arange(6.0).reshape(2, 3), torch.zeros(3)
        outputs = function(x, state)
        outputs[1].zero_()
        outputs[2].neg_()
        assert outputs[3] is state
        results.append([x, *outputs])
    torch.testing.assert_close(*results, check_stride=True)
    assert len(calls) == 1


def test_a_buffer_that_the_model_changes_is_data(calls):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(2))

        def forward(self, x):
            return self.total.add_(x) * 2

    fast = compiled(Counter(), max_trials=0)
    assert [fast(torch.ones(2))[0].item() for _ in range(3)] == [2, 4, 6]
    assert len(set(calls)) == 1


def test_frozen_weights_follow_the_changes_that_pytorch_counts(calls):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(8, 4)
    fast = compiled(model, max_trials=0, freeze=True)
    with torch.no_grad():
        fast(x)
        model.train()(x + 5)
        assert_same(fast.eval()(x), model, [x])
        model[0].weight.data.mul_(2)
        torch.autograd.graph.increment_version(model[0].weight)
        assert_same(fast(x), model, [x])
        fast(x)
    assert (len(calls), len(set(calls))) == (4, 3)


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 16, 3).to(memory_format=torch.channels_last)
        self.norm, self.mix = nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1)
        self.linear, self.low = nn.Linear(16, 32), nn.Parameter(torch.randn(32).bfloat16())
        self.kept, self.turn = nn.Buffer(torch.arange(32) % 3 > 0), nn.Buffer(torch.tensor(1j))

    def forward(self, x):
        y = self.linear(self.mix(self.norm(self.conv(x))).mean((2, 3)))
        return (y * self.kept + self.low) * self.turn.imag, self.low * 2


def test_weights_are_read_at_each_call_however_they_were_written(calls):
    def misalign(weight):
        memory = weight.new_empty(weight.numel() + 1)[1:]
        weight.data = memory.as_strided(weight.shape, weight.stride()).copy_(weight)

    with torch.inference_mode():
        torch.manual_seed(0)
        model, x = Weights().eval(), torch.randn(2, 4, 6, 6)
        fast, view = compiled(model, max_trials=0), model.linear.bias.detach().numpy()
        changes = [
            lambda: None,
            lambda: model.conv.weight.data.mul_(2),
            lambda: view.fill(3),
            lambda: model.kept.data.logical_not_(),
            lambda: model.turn.data.mul_(2),
            lambda: (model.train()(x + 5), model.eval()),
            lambda: model.load_state_dict(Weights().state_dict()),
            lambda: setattr(model.mix.weight, "data", -model.mix.weight),
            lambda: setattr(model.linear, "weight", nn.Parameter(torch.randn(32, 16))),
            lambda: setattr(model.norm, "running_var", torch.rand(16) + 1),
            lambda: [misalign(each) for each in (*model.parameters(), *model.buffers())],
        ]
        for change in changes:
            change()
            torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert (len(calls), len(set(calls))) == (len(changes), 1)


def test_a_write_reaches_an_input_through_exactly_the_operators_that_return_it(calls):
    operators = [
        *(partial(f, training=False) for f in (F.dropout, F.dropout1d, F.alpha_dropout)),
        *(Tensor.contiguous, Tensor.float, Tensor.flatten, Tensor.resolve_conj, Tensor.positive),
        lambda x: F.dropout(x, 0, training=True),
        lambda x: x.to("cpu").type_as(x).reshape(-1),
        lambda x: x.dequantize(),
        lambda x: x.unsafe_chunk(2)[1],
        lambda x: torch.einsum("abb->ab", x),
        lambda x: x.mT.contiguous(),
        lambda x: x.to(copy=True),
        lambda x: F.channel_shuffle(x, 1),
        lambda x: torch.native_dropout(x, 0.5, False)[0],
    ]

    def model(written, read):
        for operator, x in zip(operators, written, strict=True):
            operator(x).mul_(2)
        return [operator(x) for operator, x in zip(operators, read, strict=True)]

    results = []
    for function in (compiled(model, max_trials=0), model):
        written, read = ([torch.ones(2, 3, 3) for _ in operators] for _ in range(2))
        for output in (outputs := function(written, read)):
            output.add_(5)
        results.append([written, read, outputs])
    torch.testing.assert_close(*results)
    assert calls


def test_higher_and_forward_derivatives_are_those_of_eager(calls):
    layer, start = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)

    def model(x, y):
        return layer(x).tanh() * y, (x - x.detach()).sqrt()  # The second has no finite gradient.

    def derivatives(function):
        total = function(start, start.sin())[0].sum()
        (slope,) = torch.autograd.grad(total, start, create_graph=True)
        second = torch.autograd.grad(total + slope.square().sum(), (layer.weight, start))
        with forward_ad.dual_level(), torch.no_grad():
            dual = function(forward_ad.make_dual(start.detach(), start.cos()), start.detach())[0]
            return slope, second, forward_ad.unpack_dual(dual).tangent

    torch.testing.assert_close(derivatives(compiled(model, max_trials=0)), derivatives(model))
    assert len(calls) == 2


def test_a_backward_pass_repeats_the_autocast_of_its_forward_pass(calls):
    model, x = nn.Sequential(nn.Linear(6, 10), nn.Tanh()), torch.randn(3, 6).bfloat16()

    def gradient(function):
        with torch.autocast("cpu", torch.bfloat16):
            y = function(x)
        (recorded,) = torch.autograd.grad(y.float().sum(), model[0].weight, create_graph=True)
        return recorded, *torch.autograd.grad(y.float().sum(), model[0].weight)

    ours, theirs = gradient(compiled(model, max_trials=0)), gradient(model)
    torch.testing.assert_close(ours[0], theirs[0])
    torch.testing.assert_close(ours[1], theirs[1], rtol=0.02, atol=0.05)
    assert len(calls) == 2


@pytest.fixture
def runs(monkeypatch):
    """The options of each run, which here takes all its time on a clock of its own."""
    made, clock = [], types.SimpleNamespace(now=0.0)

    def tune_network(model, **options):
        made.append(options)
        clock.now += options.get("time_limit_s") or 0
        raise harl.HarlError("Nothing is tuned here.")

    monkeypatch.setattr("harl.torch_backend.parts.tune_network", tune_network)
    monkeypatch.setattr(
        "harl.torch_backend.budget.time", types.SimpleNamespace(monotonic=lambda: clock.now)
    )
    with pytest.warns(UserWarning, match="HARL leaves"):
        yield made


def test_the_parts_of_a_split_graph_share_its_time_limit_by_their_work(runs):
    def model(x):
        y = x.sin() + torch.rand(64)
        return (y @ y + torch.rand(64)).cos()

    compiled(model, time_limit_s=30)(torch.ones(64, 64))
    first, product, last = (each["time_limit_s"] for each in runs)
    assert first + product + last == pytest.approx(30)
    assert product > 2 * max(first, last) > 0


def test_each_model_of_gpu_has_its_own_folder_also_where_locks_are_refused(runs, monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    for name in ("A100", "H100", "A100"):
        card = types.SimpleNamespace(device_name=name)
        monkeypatch.setattr("harl.runtime.cuda.local_gpu", mock.Mock(return_value=card))
        compiled(nn.Tanh(), target="cuda")(torch.ones(2))
        torch.compiler.reset()
    first, other, again = (each["work_dir"] for each in runs)
    assert first == again != other


def test_an_index_out_of_range_raises_what_eager_does():
    fast, x = compiled(lambda x, at: x[at] + 1, max_trials=0), torch.ones(3)
    fast(x, torch.tensor([1]))
    with pytest.raises(IndexError):
        fast(x, torch.tensor([3]))


def test_a_graph_that_had_no_trial_is_tuned_later(simulated):
    model, (x,) = models.mlp()
    for most in (0, 2):
        with torch.no_grad():
            compiled(model, max_trials=most)(x)
        assert trials() == most
        torch.compiler.reset()


def test_a_graph_that_fails_its_check_runs_eagerly_and_is_not_tuned(monkeypatch):
    monkeypatch.setattr("harl.kernels.maths.FORMS", {"erf": lambda x: x})
    model, (x,) = models.mlp()
    with torch.no_grad(), pytest.warns(UserWarning, match="eagerly.*differs is gelu"):
        assert_same(compiled(model)(x), model, [x])
    assert trials() == 0


def test_an_unknown_option_gets_a_suggestion():
    with pytest.raises(Exception, match="Did you mean 'time_limit_s'"):
        compiled(torch.nn.ReLU(), time_limit=5)(torch.ones(2))


@pytest.mark.parametrize("reads_old", [False, True])
def test_a_cache_is_updated_in_place_unless_its_old_values_are_needed(reads_old, monkeypatch):
    def step(cache, at, x):
        before = cache.clone()
        cache.index_copy_(1, at, x.tanh())
        return (cache * before if reads_old else cache).sum(1)

    def run(self, inputs, *others, **named):
        outputs = stock(self, inputs, *others, **named)
        places.extend(each.ctypes.data for each in outputs)
        return outputs

    fast, stock, places = compiled(step, max_trials=0), Executor.run, []
    monkeypatch.setattr(Executor, "run", run)
    ours, strided = torch.randn(3, 50, 8), torch.randn(50, 3, 8).transpose(0, 1)
    for cache in (ours, ours, strided):
        theirs, at, x = cache.clone(), torch.randperm(50)[:2], torch.randn(3, 2, 8)
        torch.testing.assert_close(fast(cache, at, x), step(theirs, at, x))
        torch.testing.assert_close(cache, theirs)
    assert places.count(ours.data_ptr()) == 2 * (not reads_old)
