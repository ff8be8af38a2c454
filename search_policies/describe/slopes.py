"""How far a step of a loop moves each index, found by evaluating the index.

Nodes are told apart by class name, which is the same in the TVMs of both hosts.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

Lookup = Callable[[Any], "int | None"]
"""A variable's value; None if it depends on data."""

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
    kind = type(index).__name__
    if kind == "IntImm":
        return int(index.value)
    if kind in ("Var", "SizeVar"):
        return lookup(index)
    if kind == "Cast":
        return evaluate(index.value, lookup)
    if kind in _BINARY:
        a, b = evaluate(index.a, lookup), evaluate(index.b, lookup)
        if a is not None and b is not None and (b or kind[-3:] not in ("Div", "Mod")):
            return _BINARY[kind](a, b)
    return None


def slope(values: Sequence[int | None], extent: int, size: int) -> float:
    """From an index's values at iterations 0, 1 and `extent - 1`, in a dimension of `size`.

    `i // 2` doesn't move at its first step, and gets its mean. An index that depends on data may
    be anywhere.
    """
    first, second, last = values
    if first is None or second is None or last is None:
        return float(size)
    return float(second - first) or (last - first) / max(extent - 1, 1)
