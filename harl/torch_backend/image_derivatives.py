"""The derivatives of convolutions, pools and pads, in terms of operators that HARL takes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from harl.torch_backend.layouts import made_like

_ATEN = torch.ops.aten


def image_derivatives() -> dict[Any, Any]:
    return {
        _ATEN.convolution_backward.default: _convolution_backward,
        _ATEN.avg_pool2d_backward.default: _average_pool_backward,
        _ATEN._adaptive_avg_pool2d_backward.default: partial(_adaptive_average_backward, 2),
        _ATEN._adaptive_avg_pool3d_backward.default: partial(_adaptive_average_backward, 3),
        _ATEN.adaptive_max_pool2d_backward.default: partial(_max_pool_backward, 2),
        _ATEN.adaptive_max_pool3d_backward.default: partial(_max_pool_backward, 3),
        _ATEN.max_pool3d_with_indices_backward.default: partial(_max_pool_backward, 3),
        _ATEN.replication_pad1d_backward.default: _replication_backward,
        _ATEN.replication_pad2d_backward.default: _replication_backward,
        _ATEN.replication_pad3d_backward.default: _replication_backward,
    }


def _adaptive_average_backward(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    """Along each axis, a pixel sums the shares of the windows that hold it."""
    for axis in range(-rank, 0):
        size, count = x.shape[axis], gradient.shape[axis]
        pixels, windows = (torch.arange(n, device=x.device) for n in (size, count))
        starts, ends = windows * size // count, ((windows + 1) * size + count - 1) // count
        holds = (starts <= pixels[:, None]) & (pixels[:, None] < ends)
        shares = gradient.movedim(axis, -1) / (ends - starts)
        gradient = torch.where(holds, shares.unsqueeze(-2), 0).sum(-1).movedim(-1, axis)
    return made_like(gradient, x)


def _max_pool_backward(rank: int, gradient: Tensor, x: Tensor, *others: Any) -> Tensor:
    """The last argument has the places of the maxima."""
    zeros, places, terms = (t.flatten(-rank) for t in (x.new_zeros(x.shape), others[-1], gradient))
    return made_like(zeros.scatter_add(-1, places, terms).reshape(x.shape), x)


def _replication_backward(gradient: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    for number, before in enumerate(padding[::2]):
        shape, axis = list(gradient.shape), -1 - number
        places = torch.arange(shape[axis], device=x.device) - before
        shape[axis] = x.shape[axis]
        gradient = x.new_zeros(shape).index_add(axis, places.clamp(0, shape[axis] - 1), gradient)
    return made_like(gradient, x)


def _convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    _bias_sizes: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: object,
    groups: int,
    output_mask: Sequence[bool],
) -> object:
    """A transposed convolution is the same product, with its input and its output exchanged."""
    rank = x.dim() - 2
    stride, padding, dilation = (list(n) * (rank // len(n)) for n in (stride, padding, dilation))
    image, outputs = (gradient, x) if transposed else (x, gradient)
    spans = [step * (size - 1) + 1 for step, size in zip(dilation, weight.shape[2:], strict=True)]
    found: list[Tensor | None] = [None] * 3
    if output_mask[0]:
        sides = zip(image.shape[2:], padding, spans, stride, strict=True)
        rest = [0 if transposed else (n + 2 * pad - span) % step for n, pad, span, step in sides]
        window = stride, padding, dilation, not transposed, rest, groups
        spread = _ATEN.convolution(gradient, weight, None, *window)
        found[0] = made_like(spread[(..., *map(slice, x.shape[2:]))], x)
    if output_mask[1]:
        windows = functional.pad(image, [pad for pad in padding[::-1] for _ in range(2)])
        for axis, (span, step, gap) in enumerate(zip(spans, stride, dilation, strict=True), 2):
            windows = windows.unfold(axis, span, step).narrow(axis, 0, outputs.shape[axis])
            windows = windows[..., ::gap]
        at, taps = "xyz"[:rank], "uvw"[:rank]
        operands = (torch.unflatten(each, 1, (groups, -1)) for each in (outputs, windows))
        sums = torch.einsum(f"ngo{at},ngi{at}{taps}->goi{taps}", *operands)
        found[1] = made_like(sums.flatten(0, 1), weight)
    if output_mask[2]:
        found[2] = gradient.sum([0, *range(2, x.dim())])
    return tuple(found)


def _average_pool_backward(
    gradient: Tensor,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    """Each output's gradient is divided as its sum was, and is spread over its window."""
    sizes, stride, pads = (
        list(n) * (2 // len(n)) for n in (kernel_size, stride or kernel_size, padding)
    )
    ones, window = x.new_ones(1, *x.shape[-2:]), (sizes, stride, pads, ceil_mode)
    means = _ATEN.avg_pool2d(ones, *window, count_include_pad, divisor_override)
    shares = gradient * (means / _ATEN.avg_pool2d(ones, *window, True, 1))
    planes = shares.reshape(-1, 1, *shares.shape[-2:])
    spread = functional.conv_transpose2d(planes, x.new_ones(1, 1, *sizes), stride=stride)
    after = [
        n + pad - made for n, pad, made in zip(x.shape[-2:], pads, spread.shape[2:], strict=True)
    ]
    spread = functional.pad(spread, [-pads[1], after[1], -pads[0], after[0]])
    return made_like(spread.reshape(x.shape), x)
