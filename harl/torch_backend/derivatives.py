"""Operators of a training step, in terms of those that HARL takes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn import functional

from harl.graph.importers.pytorch.translator import decompositions, has_converter
from harl.torch_backend.layouts import ordered_as

_ATEN = torch.ops.aten
_TAKEN_APART = (
    *("_log_softmax", "_fused_rms_norm"),
    *("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_functional"),
)
"""Whole, the first two would save their results for the backward pass, where a number for each row
will do. The others' converters are for inference."""
_MEAN = 1


def training_decompositions() -> dict[Any, Any]:
    table: dict[Any, Any] = decompositions().materialize()
    every: dict[Any, Any] = decomposition_table
    for target, function in every.items():
        name = getattr(target, "_opname", "")
        if name in _TAKEN_APART or ("backward" in name and not has_converter(target)):
            table.setdefault(target, function)
    return table | {
        _ATEN._scaled_dot_product_flash_attention_for_cpu.default: _attention,
        _ATEN._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
        _ATEN.split_with_sizes.default: _slices,
        _ATEN.nll_loss_backward.default: _nll_loss_backward,
        _ATEN._cdist_backward.default: _distances_backward,
        _ATEN.convolution_backward.default: _convolution_backward,
        _ATEN.avg_pool2d_backward.default: _average_pool_backward,
    }


def _slices(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    """The partitioner would save the parts of a split, where it takes a slice again."""
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_ATEN.slice(x, dim, start, end) for start, end in ends]


def _like(tensor: Tensor, model: Tensor) -> Tensor:
    """With its type, and its order of axes in memory."""
    return ordered_as(tensor.to(model.dtype), model)


def _wide(x: Tensor, heads: int) -> Tensor:
    """In 32 bits or more, with a head for each of the query's."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _shares(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: Any) -> Tensor:
    scores = query @ key.mT * scale
    if is_causal:
        rows, columns = (torch.arange(size, device=key.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    shares: Tensor = scores.softmax(-1) if mask is None else _ATEN._safe_softmax(scores + mask, -1)
    return shares


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> object:
    """The backward pass keeps the shares, so it reads no second result."""
    if dropout_p:
        return NotImplemented
    q, k, v = (_wide(each, query.shape[1]) for each in (query, key, value))
    shares = _shares(q, k, is_causal, attn_mask, q.shape[-1] ** -0.5 if scale is None else scale)
    return _like(shares @ v, query), q.new_zeros(q.shape[:-1])


def _attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    _logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> object:
    if dropout_p:
        return NotImplemented
    q, k, v, g, y = (_wide(each, query.shape[1]) for each in (query, key, value, gradient, out))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    shares = _shares(q, k, is_causal, attn_mask, scale)
    scores = shares * (g @ v.mT - (g * y).sum(-1, keepdim=True)) * scale

    def of(operand: Tensor, found: Tensor) -> Tensor:
        """PyTorch's kernel gives the heads of a position together."""
        if found.shape[1] != operand.shape[1]:
            found = torch.unflatten(found, 1, (operand.shape[1], -1)).sum(2)
        return found.to(operand.dtype).transpose(1, 2).contiguous().transpose(1, 2)

    return of(query, scores @ k), of(key, scores.mT @ q), of(value, shares.mT @ g)


def _nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """By a comparison, which is fused with what follows. PyTorch's is a scatter into zeros."""
    counts = target != ignore_index
    gradient = gradient / total_weight if reduction == _MEAN else gradient
    gradient = gradient if weight is None else gradient * weight[target.where(counts, 0)]
    classes = torch.arange(x.shape[-1], dtype=torch.int32, device=x.device)
    chosen = classes == target.where(counts, -1).int().unsqueeze(-1)
    return torch.where(chosen, -gradient.unsqueeze(-1), 0).reshape(x.shape)


def _distances_backward(
    gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor
) -> Tensor:
    """The gradient of `a`. A difference of zero has none."""
    gaps, lengths = a.unsqueeze(-2) - b.unsqueeze(-3), distances.unsqueeze(-1)
    if p == 0:
        slopes = torch.zeros_like(gaps)
    elif p == 1 or math.isinf(p):
        slopes = gaps.sign() if p == 1 else gaps.sign() * (gaps.abs() == lengths)
    else:
        ratios = gaps / lengths if p == 2 else gaps.sign() * (gaps.abs() / lengths) ** (p - 1)
        slopes = torch.where((gaps == 0) | (lengths == 0), 0, ratios)
    return (gradient.unsqueeze(-1) * slopes).sum(-2)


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
        found[0] = _like(spread[(..., *map(slice, x.shape[2:]))], x)
    if output_mask[1]:
        windows = functional.pad(image, [pad for pad in padding[::-1] for _ in range(2)])
        for axis, (span, step, gap) in enumerate(zip(spans, stride, dilation, strict=True), 2):
            windows = windows.unfold(axis, span, step).narrow(axis, 0, outputs.shape[axis])
            windows = windows[..., ::gap]
        at, taps = "xyz"[:rank], "uvw"[:rank]
        operands = (torch.unflatten(each, 1, (groups, -1)) for each in (outputs, windows))
        sums = torch.einsum(f"ngo{at},ngi{at}{taps}->goi{taps}", *operands)
        found[1] = _like(sums.flatten(0, 1), weight)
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
    return _like(spread.reshape(x.shape), x)
