"""The check against the original: what it finds, when, and what it lets pass."""

import warnings
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import harl
from harl.core.task_weights import TaskWeights
from harl.driver.network_build import NetworkBuilder
from harl.graph.importers.dispatch import model_of
from harl.graph.importers.onnx.translator import ONNX
from harl.graph.importers.pytorch.translator import ATEN
from harl.graph.ops.tensor import compute, evaluate_in_turn, placeholder
from harl.graph.settings import TOLERANCE
from harl.graph.tolerance import mismatch
from harl.graph.verifier import Verifier
from harl.search_policies.meta_schedule.spaces import our_sketches
from tests import models
from tests.graph.support import floats, node, onnx_model
from tests.helpers import log_entries
from tests.models import Function


def test_each_output_is_judged_on_its_own_scale():
    tiny = np.full(9, 1e-20, "f")
    assert mismatch(tiny * 1.0001, tiny, 1e-3) is None
    assert "9 of the 9" in mismatch(tiny * 1.01, tiny, 1e-3)
    assert "1 of the 1" in mismatch(np.array([2**60]), np.array([2**60 + 1]), 1e-3)


def test_a_wrong_kernel_is_named_before_any_trial(tune, monkeypatch):
    monkeypatch.setattr("harl.kernels.maths.FORMS", {"erf": lambda x: x})
    with pytest.raises(
        harl.HarlError, match=r"on the example: .*first operator that differs is gelu at 1"
    ):
        tune(*models.mlp(), max_trials=4, work_dir="work")
    assert log_entries("work", "trial") == []


def test_a_fault_that_the_example_hides_is_found_on_a_derived_input(tune, monkeypatch):
    monkeypatch.setitem(ATEN, "abs", ATEN["clone"])
    model = Function(lambda x: (x * 2).abs().exp())
    with pytest.raises(harl.HarlError, match=r"example, negated: .*differs is abs at node abs_1"):
        tune(model, torch.rand(8))


def test_one_that_those_hide_too_is_found_on_check_inputs_unless_it_is_tolerated(tune, monkeypatch):
    monkeypatch.setitem(ONNX, "Min", replace(ONNX["Min"], function=lambda x, _: x))
    nodes = [node("Min", "x top", "low", name="cap"), node("Neg", "low")]
    model, x = onnx_model(nodes, {"x": floats(8)}, {"top": np.array(100, "f")}), floats(8)
    tune(model, x)
    high = [(x,), {"x": np.full(8, 101, "f")}]
    with pytest.raises(
        harl.HarlError, match=r"check_inputs\[1\]: in output y, 8 of.* is Min at cap"
    ):
        tune(model, x, check_inputs=high)
    tune(model, x, check_inputs=high, tolerance=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"check_inputs": [torch.ones(3)]}, r"check_inputs\[0\] is float32 of shape \(3,\)"),
        ({"check_inputs": [(torch.ones(2), torch.ones(2))]}, "holds 2 array"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"tolerance": "loose"}, "tolerance must be"),
    ],
)
def test_bad_options_are_named(options, message, tune):
    with pytest.raises(harl.HarlError, match=message):
        tune(nn.ReLU().eval(), torch.ones(2), **options)


def test_rounding_that_flips_a_quantisation_step_is_allowed_for_but_a_fault_is_not(
    tune, monkeypatch
):
    nodes, weights = [], {"s": np.array(1 / 300, "f"), "z": np.array(128, "uint8")}
    for layer in range(6):
        weights[f"w{layer}"] = (
            (floats(256, 256, seed=layer) * 40 + 128).clip(0, 255).astype("uint8")
        )
        nodes += [
            node("com.microsoft.DynamicQuantizeMatMul", f"x{layer} w{layer} s z", f"p{layer}"),
            node("Tanh", f"p{layer}", f"x{layer + 1}"),
        ]
    model = onnx_model(nodes, {"x0": floats(128, 256)}, weights)
    tune(model)
    with monkeypatch.context() as patch:
        patch.setitem(vars(TOLERANCE), "spreads", 0)
        with pytest.raises(harl.HarlError, match="differs"):
            tune(model)
    monkeypatch.setitem(ONNX, "Tanh", ONNX["Erf"])
    with pytest.raises(harl.HarlError, match="differs is Tanh"):
        tune(model)


def test_where_onnx_runtime_departs_from_the_specification_the_network_follows_that(tune):
    options = {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"}
    x = np.array([[[1, 2, 4]]], "f")
    with pytest.warns(UserWarning, match="what ONNX's reference does"):
        net = tune(onnx_model([node("AveragePool", "x", **options)], {"x": x}), x)
    assert net(x).tolist() == [[[2, 2.5, 2]]]


def test_it_is_called_like_the_original(tune):
    model, (tokens, mask) = models.transformer(output_hidden_states=True)
    example = {"input_ids": tokens, "token_type_ids": mask * 0, "attention_mask": mask}
    net, expected = harl.load(tune(model, example).export("net.so")), model(**example)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        outputs = net(tokens, attention_mask=mask, token_type_ids=mask * 0)
    assert isinstance(outputs, tuple)
    assert len(torch.utils._pytree.tree_leaves(outputs)) == 5
    assert outputs[0] is outputs.last_hidden_state is outputs["last_hidden_state"]
    torch.testing.assert_close(outputs.hidden_states, expected.hidden_states, atol=1e-4, rtol=0)
    torch.testing.assert_close(net(tokens, mask, mask * 0).pooler_output, expected.pooler_output)


def test_one_named_output_comes_bare_and_answers_to_its_name(tune):
    output = tune(Function(lambda x: {"logits": -x}), x := torch.ones(2))(x)
    torch.testing.assert_close([output, output.logits], [-x, -x])


class Cancelling(nn.Module):
    """Each output is a sum whose terms cancel, or follows from one."""

    def __init__(self):
        super().__init__()
        self.edges, self.next = nn.Conv2d(8, 8, 3, bias=False), nn.Conv2d(8, 8, 1)
        self.dense, self.norm = nn.Linear(2048, 16, bias=False), nn.BatchNorm2d(8)
        self.eval().requires_grad_(False)
        self.edges.weight -= self.edges.weight.mean((2, 3), keepdim=True)
        self.dense.weight.abs_()[:, 1024:] = -self.dense.weight[:, :1024].abs()
        self.norm.running_mean += 1e6
        self.norm.running_var *= 17
        self.signs = torch.arange(8192).lt(4096) * 0.6 - 0.3

    def forward(self, x):
        edges, signed = self.edges(x), x.flatten() * self.signs
        sums = signed.sum(), signed.view(4, -1).sum(0), signed.cumsum(0)[-8:]
        return edges, self.next(edges.relu()), self.dense(x.view(4, -1)), self.norm(x), *sums


def test_a_sum_is_judged_against_its_terms_and_a_fault_beside_it_is_still_found(tune, monkeypatch):
    torch.manual_seed(0)
    model, x = Cancelling(), (1e6 + 4 * torch.randn(1, 8, 32, 32)).round()
    with pytest.warns(UserWarning, match="On the example.* only by the allowance for rounding"):
        net = tune(model, x)
    weight = model.edges.weight.double()
    exact, terms = (nn.functional.conv2d(x.double(), w) for w in (weight, weight.abs()))
    assert ((net(x)[0] - exact).abs() <= 8 * torch.finfo(x.dtype).eps * terms).all()

    # An error of a hundredth is within the allowance at this mean, but not without the mean.
    relu = ATEN["relu"]
    monkeypatch.setitem(ATEN, "relu", replace(relu, function=lambda x: relu.function(x) * 1.01))
    with pytest.raises(harl.HarlError, match=r"example, centred: .*differs is relu"):
        tune(nn.Sequential(model.edges, nn.ReLU()).eval(), x)


def test_noise_is_measured_only_until_it_explains_an_error_and_only_once():
    x = torch.tensor([[1e6, -1e6, 1]] * 64)
    model = model_of(Function(lambda x: x.sum(1)), x)
    verifier = Verifier(model, None, None, None, (shown := []).append)
    del verifier.cases[1:]
    for _ in range(2):
        verifier.verify([[np.full(64, 1.5, "f")]], None)
        assert "[0] is 1.5, not 1.0" in verifier.notice
        assert len(shown) == verifier.cases[0].rounding.runs == 1
    verifier.verify([[np.ones(64, "f")]], None)
    assert verifier.notice is None
    with pytest.raises(harl.HarlError, match="differs"):
        verifier.verify([[np.full(64, 20, "f")]], None)
    assert len(shown) == TOLERANCE.noisy_runs


def test_numpy_holds_a_value_only_until_its_last_use():
    x = y = placeholder("x", [4], "float32")
    for _ in range(10):
        y = -y
    made, alive = [], []

    def step(t, operands):
        alive.append(sum(each() is not None for each in made))
        made.append(weakref.ref(value := compute(t, operands)))
        return value

    ((_, result),) = evaluate_in_turn([y], {x: np.ones(4, "f")}, step)
    assert result.tolist() == [1] * 4
    assert max(alive) == 1


@pytest.mark.parametrize("form", ["way", "kernel"])
def test_where_winograds_form_fails_the_check_the_direct_one_is_compiled(form, tune, monkeypatch):
    def only_winograd(mod, target, hardware):
        found = our_sketches(mod, target, hardware)
        return [each for each in found if "winograd" in each.description.name] or found

    def spoilt(builder, *arguments):
        outcomes = (ran := really_ran(builder, *arguments)).outcomes
        outcomes[0][0] += not builder.direct
        return ran

    if form == "way":
        monkeypatch.setattr(TaskWeights, "picks", lambda self, _: [1] * len(self.choices))
    else:
        monkeypatch.setattr("harl.api.network.our_sketches", only_winograd)
    really_ran = NetworkBuilder._ran
    monkeypatch.setattr(NetworkBuilder, "_ran", spoilt)
    torch.manual_seed(0)
    model, x = nn.Conv2d(64, 64, 3).eval(), torch.randn(1, 64, 26, 26)
    with pytest.warns(UserWarning, match="With Winograd's algorithms the network failed"):
        net = tune(model, x)
    torch.testing.assert_close(net(x), model(x), atol=1e-5, rtol=0)
    assert not any("winograd" in each.name for each in net._shares)
