"""Packed sequences, whose shapes depend on their lengths, so that PyTorch can't export them.

While a model is exported they stay padded, and carry their lengths to the recurrent layer.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import _VF, Tensor
from torch.nn.utils import rnn

KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class _Longest(int):
    """The length of the padded sequences, where PyTorch would take that of the longest."""


@dataclass(frozen=True)
class _BatchSizes:
    """As much of that tensor as the layers and `pad_packed_sequence` use."""

    lengths: Tensor
    steps: int
    device = torch.device("cpu")

    def __getitem__(self, _step: int) -> int:
        return len(self.lengths)

    def size(self, _axis: int) -> int:
        return _Longest(self.steps)


@torch.library.custom_op("harl::recurrent", mutates_args=())
def _recurrent(
    x: Tensor,
    lengths: Tensor,
    hx: Sequence[Tensor],
    params: Sequence[Tensor],
    kind: str,
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    packed, state = rnn.pack_padded_sequence(x, lengths), hx if kind == "lstm" else hx[0]
    options = has_biases, num_layers, 0.0, False, bidirectional
    data, *last = getattr(_VF, kind)(packed.data, packed.batch_sizes, state, params, *options)
    return [rnn.pad_packed_sequence(packed._replace(data=data), total_length=len(x))[0], *last]


@_recurrent.register_fake
def _(x: Tensor, _lengths: Tensor, hx: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    features = hx[0].shape[-1] * (1 + rest[-1])
    return [x.new_empty((*x.shape[:2], features)), *(each.new_empty(each.shape) for each in hx)]


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, _BatchSizes]:
    x = x.transpose(0, 1) if batch_first else x
    valid = (lengths > 0).all() & (lengths <= len(x)).all() & (lengths[1:] <= lengths[:-1]).all()
    torch._assert_async(valid, f"the lengths must be sorted, and from 1 to {len(x)}")
    return x.flatten(0, 1), _BatchSizes(lengths, len(x))


def _layer(kind: str, stock: Any, data: Tensor, sizes: Any, *rest: Any) -> Any:
    if not isinstance(sizes, _BatchSizes):
        return stock(data, sizes, *rest)
    hx, params, has_biases, num_layers, _, _, bidirectional = rest
    x, state = torch.unflatten(data, 0, (sizes.steps, -1)), list(hx) if kind == "lstm" else [hx]
    y, *last = _recurrent(
        x, sizes.lengths, state, params, kind, has_biases, num_layers, bidirectional
    )
    return y.flatten(0, 1), *last


def _pad(data: Tensor, sizes: _BatchSizes, batch_first: bool, value: float, steps: int) -> Any:
    if isinstance(steps, _Longest):
        advice = "the longest length decides a shape. Give pad_packed_sequence a total_length"
        torch._assert_async(sizes.lengths[0] == int(steps), advice)
    x, steps = torch.unflatten(data, 0, (sizes.steps, -1)), int(steps)
    x = torch.cat([x, x.new_zeros((steps - len(x), *x.shape[1:]))])
    live = (torch.arange(steps)[:, None] < sizes.lengths).to(x.device)
    x = torch.where(live.reshape(*live.shape, *[1] * (x.dim() - 2)), x, x.new_full((), value))
    return x.transpose(0, 1) if batch_first else x, sizes.lengths


@contextlib.contextmanager
def kept_padded() -> Iterator[None]:
    layers = {kind: partial(_layer, kind, getattr(_VF, kind)) for kind in KINDS}
    ours = {**layers, "_pack_padded_sequence": _pack, "_pad_packed_sequence": _pad}
    with mock.patch.dict(vars(_VF), ours):
        yield
