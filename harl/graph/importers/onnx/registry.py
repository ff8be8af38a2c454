"""The converters of ONNX's operators, and what they may ask about a call.

Inputs are operands, and attributes go by their names in lower case. An operator of another domain
than ONNX's own is named with it, as in `com.microsoft.Gelu`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx

from harl.core.dtypes import Array, carried, is_narrow
from harl.core.json_lines import Json
from harl.graph.importers.converters import DATA_DEPENDENT, OUT_OF_SCOPE, Converters
from harl.graph.ops.primitives import Input
from harl.graph.ops.quantisation import Narrow
from harl.graph.ops.tensor import Tensor, UnsupportedError, constant, in_order

ONNX = Converters()
Value = Tensor | Narrow
Optional = Tensor | None
Given = Tensor | Json
"""An operand that older opsets have as an attribute."""
Subgraph = Callable[[Sequence[Value]], list[Tensor]]
"""An attribute that is a graph. Each call translates it again."""


class NotConstantError(UnsupportedError):
    def __init__(self, tensor: Tensor) -> None:
        of_data = any(isinstance(each.op, Input) for each in in_order([tensor]))
        super().__init__(DATA_DEPENDENT if of_data else "needs a fixed number, and one varies")
        self.tensor = tensor


@dataclass(frozen=True)
class Call:
    opset: int
    used: Sequence[bool]
    """For each result of the node, whether it has a name."""


def known(x: Given) -> Json:
    """The value of what decides a shape, as numbers and lists. An attribute is one already."""
    if not isinstance(x, Tensor):
        return x
    if (value := x.formula) is None:
        raise NotConstantError(x)
    return value.tolist()


def number(x: Given) -> Json:
    return known(x.reshape(()) if isinstance(x, Tensor) else x)


def numbers(x: Given) -> Json:
    return known(x.reshape((x.size,)) if isinstance(x, Tensor) else x)


def dtype_of(code: int) -> str:
    name = str(onnx.helper.tensor_dtype_to_np_dtype(code).name)
    if name == "object":
        raise UnsupportedError(f"works on strings, which {OUT_OF_SCOPE}")
    if name.startswith("complex"):
        raise UnsupportedError(f"works on {name}, which is not implemented")
    return name


def typed(codes: Tensor, dtype: str) -> Value:
    return Narrow(codes, dtype) if is_narrow(dtype) else codes


def value_of(array: Array) -> Value:
    """One float is written into the kernel that reads it, as a number in PyTorch is."""
    if not array.ndim and array.dtype.kind == "f" and not is_narrow(array.dtype.name):
        return constant(array.item(), array.dtype.name)
    return typed(constant(carried(array)), array.dtype.name)


def in_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """16-bit floats are widened, and the result is rounded once."""

    @functools.wraps(function)
    def widened(x: Tensor, *others: object, **options: object) -> Tensor:
        others = tuple(each.widened() if isinstance(each, Tensor) else each for each in others)
        result: Tensor = function(x.widened(), *others, **options)
        return result.astype(x.dtype)

    return widened
