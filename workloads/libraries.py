"""The named operators as PyTorch and NumPy compute them, with every operand given at run time."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from harl.workloads.names import Named

Calls = dict[str, Callable[[], object]]
"""Each returns the output in our layout, as a view where the library has another."""
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": torch.relu_,
    "gelu": functional.gelu,
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
    "none": lambda x: x,
}


def library_calls(named: Named, inputs: Sequence[torch.Tensor]) -> Calls:
    if "conv" in named.family:
        return _convolutions(named, *inputs)
    if named.family == "softmax":
        return {"torch": partial(torch.softmax, inputs[0], 1)}
    if named.family == "layer_norm":
        data, gain, bias = inputs
        return {"torch": partial(functional.layer_norm, data, named.sizes[1:], gain, bias)}
    if named.family == "dense":
        activate = _ACTIVATIONS[named.options["activation"]]
        return {"torch": lambda: activate(functional.linear(*inputs))}
    x, y = inputs
    product = x @ y
    calls: Calls = {"torch": partial(torch.matmul, x, y, out=product)}
    if x.is_cuda:
        return calls
    if x.dtype in (torch.float32, torch.float64):
        calls["NumPy"] = partial(np.matmul, x.numpy(), y.numpy(), out=product.numpy().copy())
    has_onednn = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    if named.family == "gemm" and x.dtype == torch.float32 and has_onednn:
        calls["oneDNN"] = partial(torch._C._nn.mkldnn_linear, x.to_mkldnn(), y.T.contiguous(), None)
    return calls


def planar(named: Named, data: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
    """A convolution's operands in PyTorch's own layouts."""
    weight = weight[..., None, :] if named.family.startswith("depthwise") else weight
    channels = (-2, -1) if named.family.endswith("transpose") else (-1, -2)
    return [data.movedim(-1, 1).contiguous(), weight.movedim(channels, (0, 1)).contiguous()]


def _convolutions(named: Named, data: torch.Tensor, weight: torch.Tensor) -> Calls:
    kind = "conv_transpose2d" if named.family.endswith("transpose") else f"conv{data.ndim - 2}d"
    groups = data.shape[-1] if named.family.startswith("depthwise") else 1
    window = {name: named.options[name] for name in ("stride", "padding")}
    first = planar(named, data, weight)
    last = [each.movedim(1, -1).contiguous().movedim(-1, 1) for each in first]

    def convolve(operands: list[torch.Tensor]) -> object:
        return getattr(torch, kind)(*operands, groups=groups, **window).movedim(1, -1)

    return {"torch": partial(convolve, first), "oneDNN": partial(convolve, last)}
