"""A result, and its export, called on arrays and as an operator of PyTorch's."""

import functools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import tvm
from torch.autograd import forward_ad
from tvm import te

import harl
from tests.helpers import ENVIRONMENT, FIXTURES, tune

pytestmark = pytest.mark.usefixtures("shared_server")


def scaled(rows=3):
    x, w = te.placeholder((rows, 8), name="x"), te.placeholder((8,), name="w")
    return [x, w, te.compute(x.shape, lambda i, j: x[i, j] * x[i, j] * w[j], "y")]


def scaled_backward():
    g, x, w = te.placeholder((3, 8), name="g"), *scaled()[:2]
    row = te.reduce_axis((0, 3))
    dx = te.compute(x.shape, lambda i, j: 2 * g[i, j] * x[i, j] * w[j], "dx")
    dw = te.compute(w.shape, lambda j: te.sum(g[row, j] * x[row, j] * x[row, j], row), "dw")
    return [g, x, w, dx, dw]


def test_a_result_and_its_exports_take_any_kind_of_array_and_refuse_bad_ones():
    result = tune(scaled(), max_trials=0)
    x, w = torch.randn(3, 8), torch.randn(8)
    expected, odd = x * x * w, np.zeros(97, np.uint8)[1:].view(np.float32).reshape(3, 8)
    odd[...] = x
    torches = [x, x.T.contiguous().T, torch.empty(25)[1:].view(3, 8).copy_(x), torch._neg_view(-x)]
    file = result.export("usual.so")
    for call in (result, harl.load(file), harl.load(result.export("alone.so", standalone=True))):
        for given in [*[x] * 3, *torches, x]:  # The third call with one layout is a direct one.
            torch.testing.assert_close(call(given, w), expected)
        np.testing.assert_allclose(call(odd, w=w.numpy()), expected, 1e-6, strict=True)
        y = call(*(tvm.runtime.tensor(each.numpy()) for each in (x, w)))
        assert isinstance(y, tvm.runtime.Tensor)
        np.testing.assert_allclose(y.numpy(), expected, 1e-6)
        for inputs, message in [
            ((x,), "inputs are x, w. It was given 1"),
            ((x, w[:7]), r"w is float32 of shape \(7,\). Give float32 of shape \(8,\)"),
            ((x.double(), w), "x is float64.*Give float32"),
            ((x, w.to("meta")), "for w is .*meta"),
            ((x.clone().requires_grad_(), w), "x requires a gradient"),
        ]:
            with pytest.raises(harl.HarlError, match=message):
                call(*inputs)
    tensors = [tvm.runtime.tensor(each.numpy()) for each in (x, w, x)]
    tvm.runtime.load_module(str(file))["main"](*tensors)
    np.testing.assert_allclose(tensors[-1].numpy(), expected, 1e-6)


def test_an_operators_export_with_a_trailer_of_version_2_loads():
    kernel = harl.load(FIXTURES / "operator_v2.so")
    assert [(x.name, x.shape) for x in kernel.inputs] == [("x", [3, 8]), ("w", [8])]
    assert (kernel(np.full((3, 8), 2, np.float32), np.full(8, 3, np.float32)) == 12).all()


@pytest.mark.filterwarnings("ignore")
def test_a_torch_op_with_a_range_is_compiled_exported_and_differentiated():
    result = tune(scaled(te.var("rows")), max_trials=0, ranges={"rows": (2, 5)})
    op = result.as_torch_op(lambda g, x, w: (2 * g * x * w, (g * x * x).sum(0)))
    x, w = (torch.randn(shape, requires_grad=True) for shape in [(3, 8), (8,)])
    assert set(torch.library.opcheck(op, (x, w)).values()) == {"SUCCESS"}

    class Model(torch.nn.Module):
        def forward(self, x):
            return op(x + 1, w).sin()

    shapes = ({0: torch.export.Dim("rows", min=2, max=5)},)
    exported = torch.export.export(Model(), (x,), dynamic_shapes=shapes).module()
    x = torch.randn(5, 8, requires_grad=True)
    for model in (exported, torch.compile(Model(), fullgraph=True, backend="aot_eager")):
        ours, theirs = model(x), ((x + 1) ** 2 * w).sin()
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        gradients = (torch.autograd.grad(y.sum(), x) for y in (ours, theirs))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_another_result_is_a_backward_pass_and_no_gradient_is_silently_missing():
    result, backward = tune(scaled(), max_trials=0), tune(scaled_backward(), max_trials=0)
    x, w = inputs = [torch.randn(shape, requires_grad=True) for shape in [(3, 8), (8,)]]
    ours, theirs = (
        torch.autograd.grad(y.sum(), inputs, create_graph=True)
        for y in (result.as_torch_op(backward)(x, w), x * x * w)
    )
    torch.testing.assert_close(ours, theirs)
    for y in (ours[0], result.as_torch_op()(x, w)):
        with pytest.raises(RuntimeError, match="no autograd formula"):
            y.sum().backward()
    for wrong, message in [
        (lambda g, *_: g, "1 gradient.*x, w"),
        (lambda g, *_: (g, None), "for w"),
    ]:
        with pytest.raises(harl.HarlError, match=message):
            result.as_torch_op(wrong)(x, w).sum().backward()
    with forward_ad.dual_level(), pytest.raises(harl.HarlError, match="forward-mode"):
        result.as_torch_op(backward)(forward_ad.make_dual(x.detach(), x.detach()), w.detach())


def test_a_plain_function_is_tuned_with_what_it_closes_over(simulated):
    gain, x = torch.randn(8), torch.randn(4, 8)

    def function(x, shift=1.0, *, scale):
        return (x * gain + shift).softmax(-1) * scale, x.argmax(0)

    result = tune(function, example_inputs={"x": x, "scale": gain}, max_trials=0)
    x = torch.randn(4, 8)
    torch.testing.assert_close(result(x, scale=-gain), function(x, scale=-gain))
    torch.testing.assert_close(result.as_torch_op()(x, gain), function(x, scale=gain))
    assert [each.name for each in result.inputs] == ["x", "scale"]
    builtin = tune(functools.partial(torch.add, alpha=2), example_inputs=(x, x), max_trials=0)
    torch.testing.assert_close(builtin(x, -x), -x)
    with pytest.raises(harl.HarlError, match="needs example_inputs"):
        tune(function)
    with pytest.raises(harl.HarlError, match="example_inputs is for a PyTorch function"):
        tune(example_inputs=(x,))


@pytest.mark.slow
def test_a_gpus_result_and_its_export_are_called(emulated_gpus):
    emulated_gpus(86)
    script = "from benchmarks.cuda import checks; checks.calls(0)"
    environment = {**os.environ, "PYTHONPATH": ENVIRONMENT["PYTHONPATH"]}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
