"""Arithmetic on tensors that hold sizes, as ONNX computes a shape. It is done while importing."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from harl.core.dtypes import Array, bits, is_float
from harl.graph.ops.primitives import Concat, Gather, Map, Op, Permute, Reduce, Reshape, Shape, View
from harl.sizes.symbolic import VaryingError, highest, least, lowest, most, varies


def _is_equal(a: int, b: int) -> bool:
    if a != b and lowest(a - b) <= 0 <= highest(a - b):
        raise VaryingError(f"depends on whether {a} is {b}")
    return a == b


def _magnitude(a: int) -> int:
    return most(a, -a)


def _truncated(a: int, b: int) -> int:
    return _magnitude(a) // _magnitude(b) * (-1 if (a < 0) != (b < 0) else 1)


_FUNCTIONS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("cast", "floor", "ceil", "trunc", "rint"), lambda a: a),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "abs": _magnitude,
    "maximum": most,
    "minimum": least,
    "equal": _is_equal,
    "less": operator.lt,
    "less_equal": operator.le,
    "where": lambda condition, a, b: a if condition else b,
}
_OF_INTEGERS = {"divide": _truncated, "fmod": lambda a, b: a - _truncated(a, b) * b}


def folded(op: Op, operands: Sequence[Array], shape: Shape, dtype: str) -> Array | None:
    """An array of `Size`s and integers. None if the values are only known when the network runs."""
    if any(each.dtype.kind not in "Obiu" and not _is_whole(each) for each in operands):
        return None
    values = [np.frompyfunc(lambda n: n if varies(n) else int(n), 1, 1)(each) for each in operands]
    values = [np.asarray(each, object) for each in values]
    if isinstance(op, Map):
        return _mapped(op.function, values, dtype)
    if isinstance(op, Reduce) and op.function in ("add", "multiply") and math.prod(shape) == 1:
        return np.full(shape, (sum if op.function == "add" else math.prod)(values[0].flat), object)
    if not isinstance(op, Reshape | Permute | View | Concat | Gather) or varies(*op.sizes):
        return None
    # These only move elements, so they are given each one's place in a table.
    data = values[: 1 if isinstance(op, Gather) else None]
    if varies(*(each for index in values[len(data) :] for each in index.flat)):
        return None
    ends = np.cumsum([each.size for each in data])
    places = [np.arange(n - x.size, n).reshape(x.shape) for x, n in zip(data, ends, strict=True)]
    moved = op.evaluate([*places, *operands[len(data) :]], shape, "int64")
    return np.concatenate([each.ravel() for each in data])[moved.ravel()].reshape(shape)


def _is_whole(floats: Array) -> bool:
    return bool((abs(floats) < 2**24).all() and (floats == np.floor(floats)).all())


def _mapped(name: str, values: Sequence[Array], dtype: str) -> Array | None:
    function = _FUNCTIONS.get(name) or (None if is_float(dtype) else _OF_INTEGERS.get(name))
    if function is None or (name == "cast" and (dtype[0] == "u" or bits(dtype) < 32)):
        return None
    try:
        return np.asarray(np.frompyfunc(function, len(values), 1)(*values), object)
    except (VaryingError, ZeroDivisionError):
        return None
