"""Operators of a training step, in terms of those that HARL takes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from harl.graph.importers.pytorch.translator import decompositions, has_converter
from harl.torch_backend.image_derivatives import image_derivatives
from harl.torch_backend.layouts import made_like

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
        **image_derivatives(),
    }


def _slices(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    """The partitioner would save the parts of a split, where it takes a slice again."""
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_ATEN.slice(x, dim, start, end) for start, end in ends]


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
    return made_like(shares @ v, query), q.new_zeros(q.shape[:-1])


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
