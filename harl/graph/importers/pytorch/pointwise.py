"""Element-wise operators and activations."""

import math

from harl.core.dtypes import is_float
from harl.graph.importers.converters import scaled
from harl.graph.importers.pytorch.registry import ATEN, Call, as_type, to_bool, to_common, to_result
from harl.graph.ops import arithmetic, indexing, layers
from harl.graph.ops.tensor import Operand, Tensor, where

_UNARY = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh "
    "atanh erf erfc lgamma sigmoid sqrt"
)
_BINARY = {
    **{name: name for name in ("maximum", "minimum", "atan2", "hypot", "logaddexp")},
    **{f"bitwise_{name} __{name}__": name for name in ("and", "or", "xor")},
    "mul": "multiply",
    "bitwise_left_shift __lshift__": "shift_left",
    "bitwise_right_shift __rshift__": "shift_right",
}


def _mapped(names: str, function: str, count: int) -> None:
    one, two = (lambda x: x.map(function)), (lambda a, b: a.map(function, b))
    ATEN.add(names, prepare=to_result)(one if count == 1 else two)


for _name in _UNARY.split():
    _mapped(_name, _name, 1)
for _names, _function in _BINARY.items():
    _mapped(_names, _function, 2)


def _rounded(x: Tensor, function: str) -> Tensor:
    return x.map(function) if is_float(x.dtype) else x


ATEN.add_all(
    {
        "add": lambda a, b, *, alpha: a + scaled(b, alpha),
        "sub": lambda a, b, *, alpha: a - scaled(b, alpha),
        "neg": lambda x: -x,
        "abs": lambda x: abs(x),
        "bitwise_not": lambda x: ~x,
        "reciprocal": lambda x: 1 / x,
        "rsqrt": lambda x: 1 / x.map("sqrt"),
        "floor": lambda x: _rounded(x, "floor"),
        "ceil": lambda x: _rounded(x, "ceil"),
        "trunc": lambda x: _rounded(x, "trunc"),
        "sign": arithmetic.sign,
        "fmod": arithmetic.fmod,
        "remainder": arithmetic.remainder,
        "floor_divide": arithmetic.floor_divide,
        "copysign": arithmetic.copysign,
        "gcd": arithmetic.gcd,
        "lcm": lambda a, b: abs(a / arithmetic.gcd(a, b) * b),
        "fmax": lambda a, b: where(a.isnan() | (b > a), b, a),
        "fmin": lambda a, b: where(a.isnan() | (b < a), b, a),
        "clamp hardtanh": arithmetic.clamp,
        "angle": lambda x: where(x.isnan(), x, (x < 0).astype(x.dtype) * math.pi),
        "relu": layers.relu,
        "silu": layers.silu,
        "leaky_relu": layers.leaky_relu,
        "gelu": lambda x, *, approximate: layers.gelu(x, approximate),
        "elu": lambda x, *, alpha, scale, input_scale: layers.elu(x, alpha, scale, input_scale),
    },
    to_result,
)
ATEN.add_all(
    {
        "eq": lambda a, b: a.eq(b),
        "ne": lambda a, b: ~a.eq(b),
        "lt": lambda a, b: a < b,
        "le": lambda a, b: a <= b,
        "gt": lambda a, b: a > b,
        "ge": indexing.at_least,
        "nextafter": arithmetic.nextafter,
    },
    to_common,
)
ATEN.add_all(
    {
        "logical_and": lambda a, b: a & b,
        "logical_or": lambda a, b: a | b,
        "logical_xor": lambda a, b: a ^ b,
        "logical_not": lambda x: ~x,
    },
    to_bool,
)
ATEN.add_all({"isnan": Tensor.isnan, "isinf": arithmetic.isinf, "signbit": arithmetic.signbit})


@ATEN.add("div", prepare=to_result)
def _div(a: Tensor, b: Tensor, *, rounding_mode: str | None) -> Tensor:
    if rounding_mode == "floor":
        return arithmetic.floor_divide(a, b)
    quotient = arithmetic.divide(a, b)
    return _rounded(quotient, "trunc") if rounding_mode else quotient


@ATEN.add("pow", prepare=to_result)
def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    return base | ~exponent if base.dtype == "bool" else arithmetic.power(base, exponent)


@ATEN.add("round", prepare=to_result)
def _round(x: Tensor, *, decimals: int = 0) -> Tensor:
    unit = 10.0 ** abs(decimals)
    if decimals < 0:
        return _rounded(x / unit, "rint") * unit
    return _rounded(x * unit, "rint") / unit if decimals else _rounded(x, "rint")


@ATEN.add("where")
def _where(condition: Tensor, a: Operand, b: Operand, *, call: Call) -> Tensor:
    return where(condition.astype("bool"), as_type(a, call.dtype), as_type(b, call.dtype))


@ATEN.add("ldexp")
def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    return x.astype("float64") * exponent.astype("float64").map("exp2")


@ATEN.add("frexp")
def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.astype("float64")
    tiny = abs(x) < 2.0**-1022
    pattern = where(tiny, x * 2.0**64, x).bitcast("int64")
    exponent = (pattern.map("shift_right", 52) & 0x7FF) - 1022 - tiny.astype("int64") * 64
    fraction = ((pattern & ~(0x7FF << 52)) | (1022 << 52)).bitcast("float64")
    plain = arithmetic.isfinite(x) & ~x.eq(0)
    return where(plain, fraction, x), where(plain, exponent, 0)
