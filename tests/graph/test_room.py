"""A network that memory can't hold is refused by its shapes, before anything of it runs."""

import numpy as np
import pytest
import torch
from torch import nn

import harl
from harl.graph.importers.dispatch import model_of
from harl.graph.room import require_room
from tests.graph.support import floats, node, onnx_model
from tests.models import Function


@pytest.fixture(autouse=True)
def _little_memory(monkeypatch):
    monkeypatch.setattr("harl.core.room.free_bytes", lambda: 2**28)


def test_the_refusal_names_the_largest_tensor(tune):
    column, row = floats(2**20, 1), floats(1, 2**20)
    nodes = [node("Mul", "a b", "p", name="outer"), node("ReduceMax", "p")]
    message = r"256 MiB are free.* from Mul at outer, is float32 of shape \(1048576, 1048576\)"
    with pytest.raises(harl.HarlError, match=message):
        tune(onnx_model(nodes, {"a": column, "b": row}), (column, row))
    with pytest.raises(harl.HarlError, match=r"constant of shape \(1048576, 1048576\), too large"):
        tune(onnx_model([*nodes[:1], node("Add", "p x")], {"x": row}, {"a": column, "b": row}))


def test_neither_the_original_nor_a_made_up_input_comes_before_the_refusal(tune):
    with pytest.raises(harl.HarlError, match=r"largest tensor, from matmul .* or 4096 GiB"):
        tune(Function(lambda x: (x @ x.T).amax()), torch.ones(2**20, 2))
    wide = np.broadcast_to(np.float32(0), (2**20, 2**20))
    with pytest.raises(harl.HarlError, match=r"input of shape \(1048576, 1048576\) is too large"):
        tune(onnx_model([node("Relu", "x")], {"x": wide}))


def test_the_upper_end_of_a_range_counts(tune):
    shapes = ({0: torch.export.Dim("n", max=2**20)},)
    with pytest.raises(harl.HarlError, match=r"At n=1048576, its largest .* narrower ranges"):
        tune(nn.Linear(2, 2**12).eval(), torch.ones(3, 2), dynamic_shapes=shapes)


def test_neither_freed_tensors_nor_views_nor_attentions_scores_count():
    def function(x):
        for _ in range(10):
            x = x.sin()
        x = x.expand(1, 1, 2**14, 512)[..., :8]
        return nn.functional.scaled_dot_product_attention(x, x, x)

    model = model_of(Function(function), torch.ones(2, 512)[:1])
    require_room(model.graph, model.example)
    chain = [node("Mul", "a b", "x0"), *(node("Sin", f"x{n}", f"x{n + 1}") for n in range(10))]
    inputs = {"a": floats(2**12, 1), "b": floats(1, 2**12)}
    model = model_of(onnx_model([*chain, node("ReduceMax", "x10")], inputs), inputs)
    require_room(model.graph, model.example)


def test_an_allocation_that_fails_all_the_same_is_a_refusal(tune, monkeypatch):
    monkeypatch.setattr(
        "harl.api.network.lower", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)
    )
    with pytest.raises(harl.HarlError, match="too large for memory"):
        tune(nn.ReLU().eval(), torch.ones(2))
