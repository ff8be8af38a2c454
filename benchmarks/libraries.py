"""The vendor libraries' versions of an operator. Both operands are given at run time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper

from harl.workloads.names import Named

Calls = dict[str, Callable[[], Any]]
"""Each returns the output in our layout, as a view where the library has another."""


def library_calls(named: Named, a: Any, b: Any, threads: int) -> Calls:
    torch.set_num_threads(threads)
    if named.family.startswith("conv"):
        return _conv(named, a, b, threads)
    x, y, out = torch.from_numpy(a), torch.from_numpy(b), a @ b
    product, session = torch.from_numpy(out.copy()), _session("MatMul", a, b, threads)
    calls: Calls = {
        "torch": lambda: torch.matmul(x, y, out=product),
        "NumPy": lambda: np.matmul(a, b, out=out),
        "ONNX Runtime": session,
    }
    if named.family == "gemm" and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        data, weight = x.to_mkldnn(), y.T.contiguous()
        calls["oneDNN"] = lambda: torch._C._nn.mkldnn_linear(data, weight, None)
    return calls


def as_array(output: Any) -> Any:
    return output.to_dense().numpy() if isinstance(output, torch.Tensor) else output


def _conv(named: Named, data: Any, weight: Any, threads: int) -> Calls:
    stride, padding, rank = named.options["stride"], named.options["padding"], data.ndim - 2
    transposed = named.family.endswith("transpose")
    function = torch.conv_transpose2d if transposed else getattr(torch, named.family)
    x = torch.from_numpy(data).movedim(-1, 1)
    w = torch.from_numpy(weight).movedim((-2, -1) if transposed else (-1, -2), (0, 1))
    planar = [each.contiguous() for each in (x, w)]
    channels_last = [each.movedim(1, -1).contiguous().movedim(-1, 1) for each in (x, w)]

    def conv(operands: list[torch.Tensor]) -> Callable[[], Any]:
        return lambda: function(operands[0], operands[1], None, stride, padding).movedim(1, -1)

    window = {"strides": [stride] * rank, "pads": [padding] * 2 * rank}
    name = "ConvTranspose" if transposed else "Conv"
    session = _session(name, planar[0].numpy(), planar[1].numpy(), threads, **window)
    return {
        "torch": conv(planar),
        "oneDNN": conv(channels_last),
        "ONNX Runtime": lambda: np.moveaxis(session(), 1, -1),
    }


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
