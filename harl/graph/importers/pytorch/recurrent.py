"""Recurrent layers as one operator while a model is exported.

PyTorch would trace each step of its own operators, which fixes their count. It can't export packed
sequences, whose shapes depend on their lengths, so those stay padded and carry their lengths along.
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
    lengths: Tensor | None,
    hx: Sequence[Tensor],
    params: Sequence[Tensor],
    kind: str,
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    state = hx if kind == "lstm" else hx[0]
    options = has_biases, num_layers, 0.0, False, bidirectional
    if lengths is None:
        return list(getattr(_VF, kind)(x, state, params, *options, False))
    packed = rnn.pack_padded_sequence(x, lengths)
    data, *last = getattr(_VF, kind)(packed.data, packed.batch_sizes, state, params, *options)
    return [rnn.pad_packed_sequence(packed._replace(data=data), total_length=len(x))[0], *last]


@_recurrent.register_fake
def _(x: Tensor, _lengths: Tensor | None, hx: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    features = hx[0].shape[-1] * (1 + rest[-1])
    return [x.new_empty((*x.shape[:2], features)), *(each.new_empty(each.shape) for each in hx)]


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, _BatchSizes]:
    x = x.transpose(0, 1) if batch_first else x
    valid = (lengths > 0).all() & (lengths <= len(x)).all() & (lengths[1:] <= lengths[:-1]).all()
    torch._assert_async(valid, f"the lengths must be sorted, and from 1 to {len(x)}")
    return x.flatten(0, 1), _BatchSizes(lengths, len(x))


def _layer(kind: str, stock: Any, data: Any, sizes: Any, *rest: Any) -> Any:
    is_packed = isinstance(sizes, _BatchSizes)
    hx, params, has_biases, layers, dropout, trains, both_ways, *batch_first = (
        rest if is_packed else (sizes, *rest)
    )
    # A real tensor, or a real packed sequence, may be another thread's.
    is_traced = type(data) is not Tensor and isinstance(has_biases, bool)
    if not is_packed and (not is_traced or (trains and dropout)):
        return stock(data, sizes, *rest)
    state, options = list(hx) if kind == "lstm" else [hx], (kind, has_biases, layers, both_ways)
    if is_packed:
        x = torch.unflatten(data, 0, (sizes.steps, -1))
        y, *last = _recurrent(x, sizes.lengths, state, params, *options)
        return y.flatten(0, 1), *last
    axis = int(*batch_first)
    y, *last = _recurrent(data.transpose(0, axis), None, state, params, *options)
    return y.transpose(0, axis), *last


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
def as_one_operator() -> Iterator[None]:
    layers = {kind: partial(_layer, kind, getattr(_VF, kind)) for kind in KINDS}
    ours = {**layers, "_pack_padded_sequence": _pack, "_pad_packed_sequence": _pad}
    with mock.patch.dict(vars(_VF), ours):
        yield
