"""Vector forms of `exp` and its like. TVM calls the C library for each lane of a vector.

They are for float32, are accurate to a few units in the last place, and give what the library does
for NaN, infinity and huge arguments. `python -m benchmarks.fit_maths` makes the coefficients.
"""

import math
from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr

from harl.tir import wide_maths
from harl.tir.blocks import find
from harl.tir.wide_maths import let, polynomial

EXP_RANGE = (-104.0, 89.0)
"""Beyond these, float32 has only zero and infinity."""
NEGLIGIBLE = -80.0
"""Beside 1, its exponential counts for nothing, and times a value it would soon be denormal."""
LN2_HIGH = 0.693359375
"""So few bits that its product with the exponent is exact."""
ERF_LIMIT, TANH_LIMIT = 3.9375, 9.0625
"""From here on they round to 1."""
EXP = (0.499999996, 0.166665773, 0.0416668534, 0.00836314038, 0.00139012846)
ERF = (
    (1.12837914, 0.191069262, 0.0528218816, 0.00379022075, 0.000284758865, 2.03592217e-06),
    (1.0, 0.502663428, 0.114369918, 0.0150188538, 0.0011672537, 3.79390112e-05),
)
TANH = (
    (0.999999978, 0.133769348, 0.00349072982, 2.05291109e-05, 1.32437084e-08),
    (1.0, 0.467102493, 0.0258584991, 0.000327768905, 7.73118264e-07),
)
_BIAS, _FRACTION_BITS = 127, 23


def with_vector_maths(mod: tvm.IRModule) -> tvm.IRModule:
    """Schedule first: TVM's rules would take a polynomial for cheap, and compute it twice."""
    mod = mod.clone()
    for name, func in list(mod.functions_items()):
        if isinstance(func, tirx.PrimFunc) and not _is_emulated(func):
            mod[name] = func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, _replaced)))
    return mod


def _is_emulated(func: tirx.PrimFunc) -> bool:
    """TVM's emulation of these types passes over the value of a `Let`, and miscompiles it."""
    loaded = {str(load.ty.dtype) for load in find(func.body, tvm.ir.TensorLoad)}
    return any(dtype.startswith(("bfloat", "float8")) for dtype in loaded)


def _replaced(call: Expr) -> Expr:
    name = str(getattr(call.op, "name", "")).rpartition(".")[2]
    operands = list(call.args)
    if name == "call_pure_extern":
        name = str(operands.pop(0).value).removesuffix("f")
    if name not in _FORMS or str(call.ty.dtype) != "float32":
        return call
    if len(operands) == 1:
        return let(operands[0], _FORMS[name])
    return let(operands[0], lambda a: let(operands[1], lambda b: _FORMS[name](a, b)))


def _exp(x: Expr) -> Expr:
    """2^n e^r, where r is at most half of ln 2."""
    low, high = map(_float, EXP_RANGE)

    def of_finite(y: Expr) -> Expr:
        return let(tirx.floor(y * _float(1 / math.log(2)) + _float(0.5)), lambda n: scaled(y, n))

    def scaled(y: Expr, n: Expr) -> Expr:
        rest = n * _float(LN2_HIGH - math.log(2)) + (n * _float(-LN2_HIGH) + y)
        value = let(rest, lambda r: polynomial((1, 1, *EXP), r))
        # In two steps, since 2^n alone may be out of range where the result is not.
        return let(n.astype("int32"), lambda k: value * _power(k >> 1) * _power(k - (k >> 1)))

    # Masked scores are very negative, and denormal results would be slow for nothing.
    value = let(tirx.Select(x > low, tirx.min(x, high), _float(0)), of_finite)
    return _or_nan(x, tirx.Select(x > low, value, _float(0)))


def exp_up_to_one(difference: Expr) -> Expr:
    """Of what is not positive, as in a softmax. It is zero from `NEGLIGIBLE` down."""

    def scaled(x: Expr, n: Expr) -> Expr:
        rest = n * _float(LN2_HIGH - math.log(2)) + (n * _float(-LN2_HIGH) + x)
        value = let(rest, lambda r: polynomial((1, 1, *EXP), r)) * _power(n.astype("int32"))
        return tirx.Select(x < _float(NEGLIGIBLE), _float(0), value)

    return let(
        difference,
        lambda x: let(tirx.nearbyint(x * _float(1 / math.log(2))), lambda n: scaled(x, n)),
    )


def _odd_ratio(coefficients: Sequence[Sequence[float]], limit: float) -> Callable[[Expr], Expr]:
    """x P(x^2) / Q(x^2), and the sign from the limit on."""
    above, below = coefficients

    def form(x: Expr) -> Expr:
        one, edge = _float(1), _float(limit)
        ratio = let(x * x, lambda s: x * (polynomial(above, s) / polynomial(below, s)))
        inside = tirx.max(tirx.min(ratio, one), -one)
        return _or_nan(x, tirx.Select(x >= edge, one, tirx.Select(x <= -edge, -one, inside)))

    return form


def _or_nan(x: Expr, value: Expr) -> Expr:
    """TVM's simplifier takes `x > a` for the opposite of `x <= a`, so no comparison finds a NaN."""
    return tirx.Select(tirx.isnan(x), x, value)


def _power(exponent: Expr) -> Expr:
    return tirx.reinterpret("float32", (exponent + _BIAS) << _FRACTION_BITS)


def _float(value: float) -> Expr:
    return tirx.const(float(value), "float32")


_FORMS: dict[str, Callable[..., Expr]] = {
    **wide_maths.FORMS,
    "exp": _exp,
    "erf": _odd_ratio(ERF, ERF_LIMIT),
    "tanh": _odd_ratio(TANH, TANH_LIMIT),
    "sigmoid": lambda x: _float(1) / (_float(1) + let(-x, _exp)),
}
