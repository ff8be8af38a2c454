"""The vendor libraries' versions of an operator. Both operands are given at run time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper

from harl.workloads import libraries
from harl.workloads.names import Named


def library_calls(named: Named, a: Any, b: Any, threads: int) -> libraries.Calls:
    """Those of `harl tune --compare`, and ONNX Runtime."""
    torch.set_num_threads(threads)
    operands = torch.from_numpy(a), torch.from_numpy(b)
    calls = libraries.library_calls(named, operands)
    if not named.family.startswith("conv"):
        return calls | {"ONNX Runtime": _session("MatMul", a, b, threads)}
    stride, padding, rank = named.options["stride"], named.options["padding"], a.ndim - 2
    window = {"strides": [stride] * rank, "pads": [padding] * 2 * rank}
    name = "ConvTranspose" if named.family.endswith("transpose") else "Conv"
    x, w = (each.numpy() for each in libraries.planar(named, *operands))
    session = _session(name, x, w, threads, **window)
    return calls | {"ONNX Runtime": lambda: np.moveaxis(session(), 1, -1)}


def as_array(output: Any) -> Any:
    return output.to_dense().numpy() if isinstance(output, torch.Tensor) else output


def _session(operator: str, a: Any, b: Any, threads: int, **attributes: Any) -> Callable[[], Any]:
    feed = {"a": a, "b": b}
    graph = helper.make_graph(
        [helper.make_node(operator, ["a", "b"], ["c"], **attributes)],
        operator,
        [helper.make_tensor_value_info(k, TensorProto.FLOAT, v.shape) for k, v in feed.items()],
        [helper.make_tensor_value_info("c", TensorProto.FLOAT, None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda: session.run(None, feed)[0]
