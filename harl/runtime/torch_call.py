"""A CPU's network, called on torch tensors where they lie, with no conversion in between."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu  # type: ignore[attr-defined]
from torch.autograd import forward_ad

from harl.runtime import blocks
from harl.runtime.pool import pool

if TYPE_CHECKING:
    from harl.runtime.executor import Executor

_address_of = torch.Tensor.data_ptr


def _do_nothing() -> None:
    pass


@functools.cache
def borrowing() -> Callable[[], object]:
    """A function after which this thread's next call of a network runs on PyTorch's threads."""
    return pool().borrowing(torch._C.__file__) or _do_nothing


def can_be_read(tensor: torch.Tensor) -> bool:
    """Whether its address and its shape tell its values."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu
    return is_plain and tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_complex())


def _maker(like: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Of tensors with its shape, strides and type."""
    shape, strides, dtype = tuple(like.shape), like.stride(), like.dtype
    if (size := like.numel() * like.element_size()) < blocks.SMALLEST_BYTES:
        return functools.partial(_empty_strided_cpu, shape, strides, dtype)
    return lambda: torch.frombuffer(blocks.lent(size), dtype=dtype).as_strided_(shape, strides)


class TorchCall:
    """It takes tensors like these examples, which the network has accepted.

    `read` are the examples as the network reads them, with their axes in the order of memory. The
    outputs get the shapes, strides and types of those that are `made`, which must be dense.
    """

    def __init__(
        self,
        executor: Executor,
        examples: Sequence[torch.Tensor],
        read: Sequence[torch.Tensor],
        made: Sequence[torch.Tensor],
        *,
        borrows: bool,
    ) -> None:
        self._run = executor.on_addresses([each.shape for each in read])
        self._makers = list(map(_maker, made))
        layouts: Any = {
            "dynamic_dims_sizes": [list(each.shape) for each in examples],
            "dynamic_dims_strides": [list(each.stride()) for each in examples],
        }
        self._fits = TensorGuards(*examples, **layouts).check
        self._tracks = any(each.requires_grad for each in examples)
        self._before = borrowing() if borrows else _do_nothing

    def run(self, tensors: Sequence[Any]) -> list[torch.Tensor] | None:
        """None if they are unlike the examples, or would lose a derivative."""
        if not self._fits(*tensors) or forward_ad._current_level >= 0:
            return None
        if self._tracks and torch.is_grad_enabled():
            return None
        outputs = [make() for make in self._makers]
        self._before()
        self._run([*map(_address_of, tensors), *map(_address_of, outputs)])
        return outputs
