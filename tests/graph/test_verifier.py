"""The check against the original: what it finds, when, and what it lets pass."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import harl
from harl.graph.importers.onnx.translator import ONNX
from harl.graph.importers.pytorch.translator import ATEN
from harl.graph.settings import TOLERANCE
from harl.graph.tolerance import mismatch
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
    monkeypatch.setattr("harl.tir.maths._FORMS", {"erf": lambda x: x})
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
    with pytest.warns(UserWarning, match="forward takes input_ids, attention_mask, token_type_ids"):
        torch.testing.assert_close(net(*example.values()).pooler_output, expected.pooler_output)


def test_one_named_output_comes_bare_and_answers_to_its_name(tune):
    output = tune(Function(lambda x: {"logits": -x}), x := torch.ones(2))(x)
    torch.testing.assert_close([output, output.logits], [-x, -x])
