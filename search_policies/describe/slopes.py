"""How far a step of a loop moves each index, found by evaluating the index.

Nodes are told apart by class name, which is the same in the TVMs of both hosts.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

Position = int | tuple[Any, ...] | None
"""An index's value; or what it is made of, if it depends on data; or None if that is unknown."""
Lookup = Callable[[Any], Position]

_LOADS = "ProducerLoad", "TensorLoad"
_BINARY: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "FloorMod": operator.mod,
    "Min": min,
    "Max": max,
}


def evaluate(index: Any, lookup: Lookup) -> int | None:
    """An index's value, or None where it is more than arithmetic on loop variables."""
    return found if isinstance(found := position(index, lookup), int) else None


def position(index: Any, lookup: Lookup) -> Position:
    kind = type(index).__name__
    if kind == "IntImm":
        return int(index.value)
    if kind in ("Var", "SizeVar"):
        return lookup(index)
    if kind == "Cast":
        return position(index.value, lookup)
    if kind in _BINARY:
        operands = a, b = position(index.a, lookup), position(index.b, lookup)
        if isinstance(a, int) and isinstance(b, int):
            return _BINARY[kind](a, b) if b or kind[-3:] not in ("Div", "Mod") else None
        return None if None in operands else operands
    if kind in _LOADS:
        place = tuple(position(each, lookup) for each in index.indices)
        return None if None in place else place
    return None


def slope(values: Sequence[Position], extent: int, size: int) -> float:
    """From an index's positions at iterations 0, 1 and `extent - 1`, in a dimension of `size`.

    `i // 2` doesn't move at its first step, and gets its mean. An index that depends on data may
    be anywhere, unless the loop leaves all that it is made of alone.
    """
    first, second, last = values
    if isinstance(first, int) and isinstance(second, int) and isinstance(last, int):
        return float(second - first) or (last - first) / max(extent - 1, 1)
    return 0.0 if first is not None and first == second == last else float(size)
