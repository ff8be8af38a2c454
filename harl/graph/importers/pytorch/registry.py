"""The converters of ATen's operators, and what they may ask about a call.

One is found under `name.overload`, or else under `name`. Its results are cast to the types that
PyTorch has inferred, and lose or gain axes of one to fit its shapes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from harl.core.dtypes import computed_as
from harl.graph.importers.converters import Converters, Value
from harl.graph.importers.pytorch.symbols import Symbols
from harl.graph.ops.tensor import Tensor, constant

_EVERYWHERE = "keepdim device layout pin_memory non_blocking memory_format"
ATEN = Converters(_EVERYWHERE)
COMPLEX = Converters(_EVERYWHERE)
"""For calls with a complex operand."""
VARYING = Converters(_EVERYWHERE)
"""For calls with a size that varies, in place of the usual ones."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def traced(value: object) -> Any:
    """What PyTorch has inferred for a node: a tensor with no data."""
    return value.meta.get("val") if isinstance(value, torch.fx.Node) else value


@dataclass(frozen=True)
class Call:
    node: torch.fx.Node
    value_of: Callable[[torch.fx.Node], Value]
    symbols: Symbols

    @property
    def result(self) -> torch.Tensor:
        first: torch.Tensor = pytree.tree_leaves(traced(self.node))[0]
        return first

    @property
    def shape(self) -> tuple[int, ...]:
        return self.symbols.shape(self.result)

    @property
    def dtype(self) -> str:
        """Of the first result, or of its parts if it is complex."""
        dtype = self.result.dtype
        return dtype_name(dtype.to_real() if dtype.is_complex else dtype)

    @property
    def common(self) -> str:
        """The type that the first two operands are promoted to."""
        return dtype_name(torch.result_type(*map(traced, self.node.args[:2])))


def as_type(value: Value, dtype: str) -> Value:
    """Widened. A number is not rounded to a 16-bit float on the way."""
    if isinstance(value, Tensor):
        return value.astype(dtype).widened()
    return None if value is None else constant(value, computed_as(dtype))


def to_result(operands: list[Value], call: Call) -> list[Value]:
    return [as_type(each, call.dtype) for each in operands]


def to_common(operands: list[Value], call: Call) -> list[Value]:
    dtype = call.common
    return [x.astype(dtype) if isinstance(x, Tensor) else constant(x, dtype) for x in operands]


def to_double(operands: list[Value], call: Call) -> list[Value]:
    return [each.astype("float64") for each in to_result(operands, call)]


def to_bool(operands: list[Value], _: Call) -> list[Value]:
    return [as_type(each, "bool") for each in operands]
