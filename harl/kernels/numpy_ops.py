"""What each operation of `expr` means, in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from harl.core.dtypes import DType, is_float, numpy_dtype
from harl.kernels.expr import INDEX, Expr
from harl.kernels.maths import NEGLIGIBLE

FOLDS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **FOLDS,
    "sub": np.subtract,
    "div": lambda a, b: (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b,
    "mod": np.fmod,
    "floordiv": lambda a, b: a // b if a.dtype.kind in "iu" else np.floor(a / b),
    "floormod": np.mod,
    "min": lambda a, b: np.where(a < b, a, b),
    "max": lambda a, b: np.where(a > b, a, b),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "select": np.where,
    "spare": lambda test, count: np.where(test, count, 0),
    "word": lambda *parts: np.stack(np.broadcast_arrays(*parts), -1).copy("C").view("i4")[..., 0],
    "dot_uint8": lambda a, b, total: _dot(a, "uint8", b, "int8", total),
    "dot_int8": lambda a, b, total: _dot(a, "int8", b, "int8", total),
    "dot_bfloat16": lambda a, b, total: _dot(a, "bfloat16", b, "bfloat16", total),
    "abs": np.abs,
    "isnan": np.isnan,
    "popcount": lambda a: _bits_of(a).sum(-1),
    "clz": lambda a: (_bits_of(a).cumsum(-1) == 0).sum(-1),
}
_RENAMED: dict[str, Callable[..., Any]] = {
    **{
        f"a{f}": getattr(np, f"arc{f}")
        for f in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    "fma": lambda a, b, c: a * b + c,
    "pow": np.float_power,  # `power` takes a root for 0.5, which differs at minus infinity.
    "round": lambda a: np.copysign(np.floor(abs(a)) + (abs(a) % 1 >= 0.5), a),
    "share": lambda a: np.where(a < NEGLIGIBLE, 0, np.exp(a)),
    "nearbyint": np.rint,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sigmoid": special.expit,
    "ldexp": lambda a, n: np.ldexp(a, np.nan_to_num(n).clip(-9999, 9999).astype(np.int32)),
    "lgamma": lambda a: np.where(np.isinf(a), np.inf, special.gammaln(a)),
    "tgamma": special.gamma,
}


def stored_as(dtype: str) -> DType:
    return numpy_dtype("int64" if dtype == INDEX else dtype)


def computed(node: Expr, args: Sequence[Any]) -> Any:
    """From the values of its operands. A library function computes in float64, and rounds once."""
    op, dtype = node.op, stored_as(node.dtype)
    if op in ("const", "cast"):
        value = node.value if op == "const" else args[0]
    elif op == "linear":
        terms = (n * each for n, each in zip(node.value[0], args, strict=True))
        value = sum(sorted(terms, key=np.size), node.value[1])
    elif op == "bitcast":
        value = args[0].astype("int32") if node.args[0].dtype == INDEX else args[0]
        value = value.view("int32" if node.dtype == INDEX else dtype)
    elif op in _OPERATIONS:
        value = _OPERATIONS[op](*args)
    else:
        function = _RENAMED.get(op) or getattr(np, op, None) or getattr(special, op)
        exact = op in ("nextafter", "copysign") or not is_float(node.dtype)
        value = function(*(each if exact else each.astype(np.float64) for each in args))
    return np.asarray(value).astype(dtype, copy=False)


def _dot(a: Any, a_parts: str, b: Any, b_parts: str, total: Any) -> Any:
    left, right = (
        np.array(x, order="C")[..., None].view(numpy_dtype(parts)).astype(total.dtype)
        for x, parts in ((a, a_parts), (b, b_parts))
    )
    return total + (left * right).sum(-1, total.dtype)


def _bits_of(a: Any) -> Any:
    """Along a new last dimension, from the highest."""
    return np.unpackbits(a[..., None].astype(a.dtype.newbyteorder(">")).view(np.uint8), axis=-1)
