"""Tensors whose axes lie in memory in another order, as with a transpose or channels last."""

import torch

from harl.graph.importers.pytorch.symbols import memory_order

Order = list[int] | None
"""A tensor's axes, outermost first. None is their own order."""


def order_of(like: torch.Tensor) -> Order:
    """In which a network takes or gives it with no copy. None if there is no such other order."""
    if like._has_symbolic_sizes_strides or like.is_complex() or like.is_contiguous():
        return None
    return memory_order(like) if is_dense(like) else None


def is_dense(like: torch.Tensor) -> bool:
    """Whether its elements fill a stretch of memory, each once."""
    meta = torch.empty_strided(like.shape, like.stride(), device="meta")
    return meta.permute(memory_order(like)).is_contiguous()


def in_order(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    return tensor if order is None else tensor.permute(order)


def out_of_order(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    """The inverse of `in_order`."""
    return tensor if order is None else tensor.movedim(tuple(range(len(order))), tuple(order))


def ordered_as(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Dense, and with its order of axes in memory."""
    order = memory_order(like)
    return out_of_order(in_order(tensor, order).contiguous(), order)


def laid_out(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """With the strides that it had in the trace, on which later views count."""
    if like._has_symbolic_sizes_strides:
        return ordered_as(tensor, like)
    if tensor.stride() == like.stride() or torch._debug_has_internal_overlap(like) == 1:
        return tensor
    steps = zip(tensor.shape, tensor.stride(), like.stride(), strict=True)
    if all(size == 1 or ours == theirs for size, ours, theirs in steps):
        return tensor.as_strided(like.shape, like.stride())
    return tensor.new_empty_strided(like.shape, like.stride()).copy_(tensor)


def made_like(tensor: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """With its type, and its order of axes in memory."""
    return ordered_as(tensor.to(model.dtype), model)
