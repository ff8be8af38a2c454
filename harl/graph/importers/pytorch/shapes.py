"""Views, copies, joins and fills."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from harl.core.dtypes import bits
from harl.graph.importers.pytorch.registry import ATEN, Call, as_type, traced
from harl.graph.ops import indexing
from harl.graph.ops.checks import forbid
from harl.graph.ops.tensor import Operand, Tensor, UnsupportedError, full, iota, where
from harl.sizes.symbolic import VaryingError, varies

ATEN.add("alias clone detach lift_fresh lift_fresh_copy _conj _conj_physical")(lambda x: x)
ATEN.add("_to_copy prims::convert_element_type", "dtype")(lambda x, *, call: x.astype(call.dtype))
ATEN.add("view _unsafe_view squeeze unsqueeze", "size dim")(
    lambda x, *, call: x.reshape(call.shape)
)
ATEN.add("expand", "size implicit")(lambda x, *, call: x.expand(call.shape))
ATEN.add("copy", "self")(lambda *, src, call: as_type(src, call.dtype).expand(call.shape))
ATEN.add_all(
    {
        "permute": lambda x, *, dims: x.permute(dims),
        "select": lambda x, *, dim, index: x.select(dim, index),
        "slice": lambda x, *, dim, start, end, step: x.slice(dim, start, end, step),
        "narrow": lambda x, *, dim, start, length: x.slice(dim, start, None).slice(dim, 0, length),
        "split_with_sizes": lambda x, *, split_sizes, dim: x.split(dim, split_sizes),
        "unbind": lambda x, *, dim: [x.select(dim, each) for each in range(x.shape[dim])],
        "diagonal": lambda x, *, offset, dim1, dim2: indexing.diagonal(x, offset, dim1, dim2),
        "repeat": lambda x, *, repeats: indexing.tile(x, repeats),
        "tril": lambda x, *, diagonal: indexing.triangle(x, diagonal, upper=False),
        "triu": lambda x, *, diagonal: indexing.triangle(x, diagonal, upper=True),
    }
)
ATEN.add("_assert_tensor_metadata", "a size stride dtype")(lambda: None)
ATEN.add("_assert_async")(
    lambda x, *, assert_msg="": forbid(~x.astype("bool"), f"has failed: {assert_msg}".rstrip(": ."))
)
ATEN.add("_assert_scalar")(
    lambda holds, *, assert_msg: forbid(~as_type(holds, "bool"), f"has failed: {assert_msg}")
)
ATEN.add("sym_constrain_range sym_constrain_range_for_size", "size min max")(lambda: None)


@ATEN.add(
    "full full_like scalar_tensor empty empty_strided empty_permuted new_empty_strided",
    "self size stride physical_layout dtype",
)
def _full(*, fill_value: float | None, s: float = 0, call: Call) -> Tensor:
    return full(call.shape, s if fill_value is None else fill_value, call.dtype)


def _spaced(name: str) -> None:
    @ATEN.add(
        " ".join(f"{name}.{each}" for each in ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")),
        "dtype",
    )
    def convert(
        start: Operand, end: Operand, steps: int, *, base: float | None, call: Call
    ) -> Tensor:
        """The upper half is counted back from the end, so that it ends there exactly."""
        low, high = (
            as_type(as_type(x, "float64" if base else call.dtype), "float64") for x in (start, end)
        )
        step, places = (high - low) / max(steps - 1, 1), iota(steps, dtype="float64")
        first = places < max(steps // 2, 1)
        values = where(first, low + step * places, high - step * (steps - 1 - places))
        return values if base is None else values.like(base).map("pow", values)


_spaced("linspace")
_spaced("logspace")


@ATEN.add("view.dtype", "dtype")
def _bitcast(x: Tensor, *, call: Call) -> Tensor:
    if bits(x.dtype) != bits(call.dtype) or "bool" in (x.dtype, call.dtype):
        raise UnsupportedError(f"views {x.dtype} as {call.dtype}")
    return x.bitcast(call.dtype)


@ATEN.add("cat")
def _cat(parts: Sequence[Tensor], *, dim: int, call: Call) -> Tensor:
    """An empty vector may stand among tensors of any shape."""
    parts = [part.astype(call.dtype) for part in parts if part.shape != (0,)]
    return indexing.concat(parts, dim)


@ATEN.add("flip")
def _flip(x: Tensor, *, dims: Sequence[int]) -> Tensor:
    for axis in dims if x.rank else ():
        x = x.slice(axis, None, None, -1)
    return x


@ATEN.add("unfold")
def _unfold(x: Tensor, *, dimension: int, size: int, step: int) -> Tensor:
    x = x.of_rank(max(x.rank, 1))
    axis, shape, steps = x.axis(dimension), list(x.shape), np.eye(x.rank, dtype=int)
    taps, shape[axis] = steps[axis].tolist(), (shape[axis] - size) // step + 1
    steps[axis] *= step
    return x.view([*shape, size], [*steps.tolist(), taps], [0] * x.rank)


@ATEN.add("constant_pad_nd")
def _pad(x: Tensor, *, pad: Sequence[int], value: Operand) -> Tensor:
    return indexing.pad(x, pad[::2][::-1], pad[1::2][::-1], value)


def _pads_from_inside(name: str, mode: str) -> None:
    @ATEN.add(" ".join(f"{name}_pad{rank}d" for rank in (1, 2, 3)))
    def convert(x: Tensor, *, padding: Sequence[int]) -> Tensor:
        return indexing.pad_from_inside(x, padding[::2][::-1], padding[1::2][::-1], mode)


_pads_from_inside("reflection", "reflect")
_pads_from_inside("replication", "edge")


def is_view(node: torch.fx.Node) -> bool:
    """Whether its result shares the memory of its first operand."""
    source: Any = node.args[0] if getattr(node.target, "__name__", "") == "getitem" else node
    schema = getattr(source.target, "_schema", None)
    aliases = schema is not None and any(each.alias_info for each in schema.returns)
    return aliases or source.target is torch.ops.aten._unsafe_view.default


def _memory(call: Call) -> tuple[Tensor, int]:
    """The whole memory of the first operand, and where in it that starts."""
    node: Any = call.node.args[0]
    if varies(*call.symbols.shape(traced(node))):
        raise VaryingError("reads the memory of a tensor whose shape varies")
    offset = traced(node).storage_offset()
    while is_view(node):
        node = node.args[0]
    base = traced(node)
    order = sorted(range(base.dim()), key=lambda axis: -base.stride(axis))
    whole = base.untyped_storage().nbytes() == base.numel() * base.element_size()
    if not whole or not base.permute(order).is_contiguous():
        raise UnsupportedError("reads the memory round a tensor that is a part of another")
    return call.value_of(node).permute(order), offset


def _strided(memory: Tensor, size: Sequence[int], stride: Sequence[int], start: int) -> Tensor:
    return memory.reshape((memory.size,)).view(size, [[step] for step in stride], [start])


@ATEN.add("as_strided", "self")
def _as_strided(
    *, size: Sequence[int], stride: Sequence[int], storage_offset: int | None, call: Call
) -> Tensor:
    memory, offset = _memory(call)
    return _strided(memory, size, stride, offset if storage_offset is None else storage_offset)


@ATEN.add("as_strided_scatter", "self")
def _as_strided_scatter(
    *,
    src: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None,
    call: Call,
) -> Tensor:
    memory, offset = _memory(call)
    places = _strided(
        iota(memory.size), size, stride, offset if storage_offset is None else storage_offset
    )
    written = indexing.put(memory.reshape((memory.size,)), [places], src.astype(memory.dtype), None)
    return _strided(written, call.shape, traced(call.node.args[0]).stride(), offset)
