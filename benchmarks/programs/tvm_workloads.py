"""The operators of TVM's `te_workload`, spelt as it spells them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from tvm.s_tir.meta_schedule.testing.te_workload import CONFIGS

from benchmarks.programs.program import Program, Size, dense


def _convolved(x: Tensor, w: Tensor, *options: int) -> Tensor:
    """With the channels last. The options are the stride, padding, dilation and groups."""
    convolve = getattr(functional, f"conv{x.ndim - 2}d")
    y: Tensor = convolve(x.movedim(-1, 1), w.movedim((-1, -2), (0, 1)), None, *options)
    return y.movedim(1, -1)


def _depthwise(x: Tensor, w: Tensor) -> Tensor:
    return _convolved(x, w[0, :, :, None], 1, 1, 1, x.shape[-1])


def _transposed(x: Tensor, w: Tensor) -> Tensor:
    y = functional.conv_transpose2d(x.movedim(-1, 1), w.permute(2, 3, 0, 1), None, 2, 1)
    return y.movedim(1, -1)


def _capsules(x: Tensor, w: Tensor) -> Tensor:
    """Each row of a capsule is an image of the batch."""
    y = _convolved(x[0].movedim(2, 0).flatten(3), w.transpose(3, 4).flatten(4).flatten(2, 3), 2, 1)
    return torch.unflatten(y, 3, (w.shape[3], -1)).movedim(0, 2)[None]


def _normalised(x: Tensor, w: Tensor, bias: Tensor, offset: Tensor, scale: Tensor) -> Tensor:
    return ((_convolved(x, w, 2, 1) + bias) * scale + offset).relu()


def _program(name: str, number: int, function: Callable[..., Tensor], size: Size = int) -> Program:
    build, configurations = CONFIGS[name]
    return dense(list(build(*map(size, configurations[number]))), function)


_CHOSEN: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "C1D": (3, lambda x, w: _convolved(x, w, 1, 1)),
    "C2D": (2, lambda x, w: _convolved(x, w, 1, 1)),
    "C3D": (2, lambda x, w: _convolved(x, w, 1, 1)),
    "GMM": (2, torch.bmm),
    "GRP": (2, lambda x, w: _convolved(x, w, 1, 1, 1, 4)),
    "DIL": (0, lambda x, w: _convolved(x, w, 2, 3, 2)),
    "DEP": (0, _depthwise),
    "T2D": (1, _transposed),
    "CAP": (0, _capsules),
    "NRM": (3, torch.linalg.matrix_norm),
    "SFM": (2, lambda x: x.softmax(1)),
    "CBR": (1, _normalised),
    "TBG": (3, lambda q, v: q.transpose(1, 2) @ v.permute(0, 2, 3, 1)),
}
"""Each with the number of one of its configurations."""
PROGRAMS = {name: partial(_program, name, *each) for name, each in _CHOSEN.items()}
