"""A PyTorch model as the other engines take it: in ONNX, and through that in Relax."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
import tvm
from torch.utils import _pytree as pytree


class _Flat(torch.nn.Module):
    """The exporter wants only tensors, and would pass every default by position."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Any:
        return tuple(pytree.tree_leaves(self.model(*inputs)))


def write_onnx(model: Any, inputs: Sequence[Any], path: Path | str, **options: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(_Flat(model).eval(), tuple(inputs), path, dynamo=False, **options)


def relax_of(model: Any, inputs: Sequence[Any]) -> tvm.IRModule:
    """By TVM's importer, once ONNX Runtime has folded constants, batch norms and pads."""
    from tvm.relax.frontend.onnx import from_onnx

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        write_onnx(model, inputs, path := Path(folder, "model.onnx"))
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        mod = from_onnx(onnx.load(options.optimized_model_filepath))
    mod["main"] = mod["main"].without_attr("num_input")
    return mod
