"""The functions that `Map` applies to each element, with their meaning in NumPy.

Operands have one type, but for the condition of `where`. No function traps: an integer divided by
zero gives zero, and it is the importer that makes that an error.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from harl.core.dtypes import Array, bits, is_integer, numpy_dtype

Function = Callable[..., Array]

C_LIBRARY: dict[str, Function] = {
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "log2": np.log2,
    "log10": np.log10,
    "hypot": np.hypot,
    "erfc": special.erfc,
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, special.gammaln(x)),
    "j0": special.j0,
    "j1": special.j1,
    "y0": special.y0,
    "y1": special.y1,
}
"""Functions of floats, under their names in C and in CUDA."""
APPROXIMATE: dict[str, Function] = {
    **C_LIBRARY,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": special.erf,
    "sigmoid": special.expit,
    "pow": np.power,
    "logaddexp": np.logaddexp,
}
"""Those that no two libraries round alike. They also cost many times an addition."""
COMPARISONS: dict[str, Function] = {"equal": np.equal, "less": np.less, "less_equal": np.less_equal}


def _divide(a: Array, b: Array) -> Array:
    """Integers are rounded towards zero."""
    return (a - _fmod(a, b)) // b if is_integer(str(a.dtype)) else a / b


def _fmod(a: Array, b: Array) -> Array:
    return np.fmod(a, np.where(b == -1, 1, b) if is_integer(str(a.dtype)) else b)


FUNCTIONS: dict[str, Function] = {
    **APPROXIMATE,
    **COMPARISONS,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "fmod": _fmod,
    "negative": np.negative,
    "abs": np.abs,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "where": np.where,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}


def whole_type(dtype: str) -> str:
    """A float becomes an integer of this type on its way to `dtype`, as it does on x86."""
    if dtype == "uint64":
        return dtype
    return "int64" if bits(dtype) == 64 or dtype == "uint32" else "int32"


def cast(values: Array, dtype: str) -> Array:
    """A float beyond the range of its `whole_type`, or a NaN, gives that type's lowest value."""
    if values.dtype.kind == "f" and is_integer(dtype):
        limits = np.iinfo(whole_type(dtype))
        fits = (values > limits.min - 1) & (values < float(limits.max + 1))
        values = np.where(fits, values, limits.min).astype(limits.dtype)
    return values.astype(numpy_dtype(dtype))
