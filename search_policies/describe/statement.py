"""What a host must be able to read off a scheduled program."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Slopes = list[tuple[float, ...]]
"""For each operand, how far a step moves each of its indices."""

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "FloorDiv", "Min", "Max")
_LIBRARY_CALLS = (
    *("exp", "exp2", "exp10", "erf", "log", "log2", "log10", "log1p", "pow", "sigmoid"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2"),
    "call_pure_extern",
)


@dataclass(frozen=True)
class Operand:
    buffer: str
    shape: tuple[int, ...]
    item_bytes: int
    write: bool
    scope: str = "global"
    packed: bool = False


class Statement(Protocol):
    """A store and all the loops around it, outermost first."""

    @property
    def name(self) -> str: ...

    @property
    def extents(self) -> Sequence[int]: ...

    @property
    def reductions(self) -> Sequence[bool]: ...

    @property
    def thread_axes(self) -> Sequence[str]:
        """For each loop, the GPU axis that it is bound to, such as `threadIdx.x`; else empty."""

    @property
    def loop_keys(self) -> Sequence[Hashable]:
        """Equal for a loop that two statements share."""

    @property
    def domain(self) -> Sequence[tuple[int, bool]]:
        """The extent of each axis, however it is scheduled, and whether it is a reduction."""

    @property
    def operands(self) -> Sequence[Operand]:
        """Its stores, then its loads; the load of an accumulator is left out."""

    def operations(self) -> Counter[str]:
        """Its expression's nodes outside of indices, counted by `operation_kind`."""

    def loop_slopes(self, depth: int, extent: int) -> Slopes: ...

    def axis_slopes(self, axis: int) -> Slopes: ...


def operation_kind(node: Any) -> str:
    """`arithmetic`, `call` (of the maths library), `branch` or `other`."""
    if type(node).__name__ == "Call":
        name = str(getattr(node.op, "name", "")).rpartition(".")[2]
        return "call" if name in _LIBRARY_CALLS else "branch" if name == "if_then_else" else "other"
    return "arithmetic" if type(node).__name__ in _ARITHMETIC else "other"
