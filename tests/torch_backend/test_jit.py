"""`harl.jit`, and training through it and through `torch.compile`."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import harl
from benchmarks.functions import gradients, layers
from harl.torch_backend import backend
from harl.torch_backend.calls import PartCall
from tests.helpers import ENVIRONMENT, log_entries

pytestmark = [
    pytest.mark.usefixtures("shared_server"),
    pytest.mark.filterwarnings("error:HARL leaves", "ignore:.*holds no trial"),
]
OPTIONS = {"max_trials": 0, "work_dir": "work", "verbose": False}
jit = partial(harl.jit, **OPTIONS)


@pytest.fixture
def calls(monkeypatch):
    called, stock = [], PartCall.run
    monkeypatch.setattr(PartCall, "run", lambda self, *x: called.append(self) or stock(self, *x))
    return called


def trials():
    return sum(len(log_entries(folder, "trial")) for folder in Path("work").iterdir())


def test_it_is_tuned_once_and_a_new_shape_gets_no_trial(simulated, capsys):
    function = jit(lambda x: (x @ x.T).tanh(), max_trials=2, verbose=True)
    for rows in (16, 16, 24, 16):
        x = torch.randn(rows, 16)
        torch.testing.assert_close(function(x), (x @ x.T).tanh(), rtol=1e-4, atol=1e-4)
        assert trials() == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("Tuning <lambda> for")) == ("", 2)


def test_what_it_reads_from_elsewhere_is_live(calls):
    gain, options, x = torch.randn(4), {"shift": 1}, torch.randn(3, 4)

    def plain(x, *, flip=False):
        return {"y": (-x if flip else x) * gain + options["shift"]}

    function = jit(plain)
    for step in range(6):
        gain = torch.randn(4) if step == 2 else gain.mul_(2)
        options["shift"] += step == 4
        torch.testing.assert_close(function(x), plain(x))
    assert (len(calls), len(set(calls))) == (6, 2)
    torch.compiler.reset()
    torch.testing.assert_close(function(x), plain(x))
    assert len(set(calls)) == 3
    torch.testing.assert_close(torch.vmap(function)(x), plain(x))
    outer = torch.compile(lambda x: function(x, flip=True), fullgraph=True, backend="eager")
    torch.testing.assert_close(outer(x), plain(x, flip=True))


def test_derivatives_of_any_order_are_right_and_an_unused_output_adds_nothing(calls):
    def plain(x, w, other):
        return (x * w).sin().sum(0), x.sqrt() * other

    def derivatives(function):
        (y, root), found = function(*inputs), []
        found += torch.autograd.grad(y.sum(), inputs, allow_unused=True, retain_graph=True)
        found += torch.autograd.grad(y.sum() + root[1].sum(), inputs, retain_graph=True)
        (slope,) = torch.autograd.grad(y.sum(), inputs[0], create_graph=True)
        return found, torch.autograd.grad(slope.square().sum(), inputs[:2])

    inputs = [(torch.rand(3, 4, dtype=torch.float64) + 1).requires_grad_() for _ in range(3)]
    function = jit(plain)
    for first in (1.0, 0.0):  # The root of zero has no finite slope.
        inputs[0].data[0, 0] = first
        torch.testing.assert_close(derivatives(function), derivatives(plain), equal_nan=True)
    assert len(set(calls)) == 2


def test_what_it_cannot_take_is_refused_by_name_and_line():
    def factored(x):
        y = x @ x.T
        return torch.linalg.ldl_factor_ex(y)[0]

    def branching(x):
        return x if x.sum() > 0 else -x

    line = factored.__code__.co_firstlineno
    for call, message in [
        (
            partial(jit(factored), torch.eye(3)),
            f"ldl_factor_ex is not.*line {line + 2} of .*test_jit",
        ),
        (partial(jit(branching), torch.eye(3)), f"branching, at line {line + 5} of .*test_jit"),
        (partial(jit(factored), torch.ones(3, 4, 5)), f"factored, at line {line + 1} "),
        (jit(factored), "missing a required argument: 'x'"),
        (partial(harl.jit, time_limit=3), "Did you mean 'time_limit_s'"),
        (partial(harl.jit, 30), "takes a function"),
    ]:
        with pytest.raises(harl.HarlError, match=message):
            call()


def test_a_second_process_loads_both_passes_without_tvm():
    script = (
        "import sys, torch, harl\n"
        "x = torch.arange(4.0, requires_grad=True)\n"
        f"harl.jit(lambda x: (x * x + 1).log(), **{OPTIONS})(x).sum().backward()\n"
        "torch.testing.assert_close(x.grad, 2 * x / (x * x + 1))\n"
    )
    exec(script, {})
    environment = {**ENVIRONMENT, "XDG_CACHE_HOME": str(Path(".cache").absolute())}
    script += "assert 'tvm' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


WRITTEN_OUT = [
    f"nn.functional.{each}"
    for each in (
        "conv2d",
        "cross_entropy",
        "conv_transpose2d",
        "avg_pool2d",
        "adaptive_avg_pool2d",
        "adaptive_max_pool2d",
        "pad.replicate",
    )
]


@pytest.mark.parametrize(
    "name",
    [
        "fft.fft",
        "dot",
        "cdist",
        *WRITTEN_OUT,
        "cumsum",
        "index_select",
        "logsumexp",
        "atan2",
        "fft.rfft",
    ],
)
@pytest.mark.slow(after=4)
def test_gradients_agree_with_eagers_in_float64(name):
    found = gradients.verdict(name, 0, "work")
    assert found == gradients.RIGHT


def assert_trains_alike(model, inputs, steps=2):
    twin = copy.deepcopy(model)
    sides = torch.compile(model, backend=backend, options=OPTIONS), twin
    for step in range(steps):
        for side in sides:
            side.zero_grad()
            torch.manual_seed(step)
            side(*inputs).square().sum().backward()
            torch.optim.SGD(side.parameters(), lr=0.01).step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-4)
    return sides[0]


@pytest.mark.slow
def test_a_transformer_trains_with_both_passes_compiled(calls):
    torch.compiler.reset()
    assert_trains_alike(layers.Transformer(12, 16, 2), torch.randint(12, (2, 2, 6)))
    assert (len(calls), len(set(calls))) == (4, 2)


def test_grouped_and_masked_attention_has_eagers_gradients():
    def plain(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)

    mask = torch.arange(5) < torch.arange(3)[:, None] + 2
    shapes = [(1, 4, 3, 4), (1, 2, 5, 4), (1, 2, 5, 4)]
    inputs = [torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes]
    found = (torch.autograd.grad(f(*inputs).square().sum(), inputs) for f in (jit(plain), plain))
    torch.testing.assert_close(*found)


def test_a_model_with_statistics_and_dropout_trains_and_refuses_a_second_derivative(calls):
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(6, 4)
    with pytest.warns(UserWarning, match="some operators.*dropout"):
        fast = assert_trains_alike(model, [x])
    assert len(set(calls)) >= 2
    with pytest.raises((harl.HarlError, RuntimeError), match=r"second derivative|double backward"):
        torch.autograd.grad(fast(x).sum(), model[0].weight, create_graph=True)[0].sum().backward()
