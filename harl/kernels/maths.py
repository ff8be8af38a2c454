"""`exp` and its like from basic operations, so that they vectorise. TVM calls libm for each lane.

They are for float32, are accurate to a few units in the last place whether `fma` rounds once or
twice, and give what the C library does for NaN, infinity and huge arguments. A clamp takes its
argument as the second operand of `min` and `max`, so that a NaN passes through it.
`python -m benchmarks.fit_maths` makes the coefficients.
"""

import functools
import math
from collections.abc import Callable, Sequence

from harl.core.dtypes import computed_as
from harl.kernels import wide_maths
from harl.kernels.expr import Expr, apply, cast, const, least, most, select
from harl.kernels.wide_maths import bits_of, fma, of_bits, polynomial

NEGLIGIBLE = -80.0
"""Beside 1, its exponential counts for nothing, and times a value it would soon be denormal."""
ERF_LIMIT, TANH_LIMIT = 3.9375, 9.0625
"""From here on they round to 1."""
EXP = (1.0, 1.0, 0.4999999, 0.166665193, 0.0416690867, 0.00836884725, 0.00137804061)
SHORT_EXP = (1.0, 0.999999493, 0.49999139, 0.166681097, 0.0418990135, 0.00826592758)
"""It takes one instruction less, and is off by one more unit in the last place."""
LOG = (
    -0.499999858, 0.333338788, -0.25002108, 0.199652258,
    -0.165657454, 0.14882459, -0.143206733, 0.0883998975,
)  # fmt: skip
ERF = (
    (1.12837914, 0.191069262, 0.0528218816, 0.00379022075, 0.000284758865, 2.03592217e-06),
    (1.0, 0.502663428, 0.114369918, 0.0150188538, 0.0011672537, 3.79390112e-05),
)
TANH = (
    (0.999999978, 0.133769348, 0.00349072982, 2.05291109e-05, 1.32437084e-08),
    (1.0, 0.467102493, 0.0258584991, 0.000327768905, 7.73118264e-07),
)
_LN2_HIGH = 0.693359375
"""It has so few bits that its product with an exponent is exact."""
_ROUNDER = 1.5 * 2**23
"""Adding it rounds a small float to a whole number, which is then in the sum's lowest bits."""
_BIAS, _FRACTION_BITS = 127, 23


def expanded(node: Expr, *, ldexp: bool = False) -> Expr:
    """The same value from basic operations, if `node` is a function that has such a form.

    With `ldexp`, it may use the operation `ldexp(x, n)`, which is `x * 2**n` for a whole float `n`.
    """
    if node.op not in FORMS or computed_as(node.dtype) != "float32":
        return node
    args = [const(x.value, "float32") if x.op == "const" else cast(x, "float32") for x in node.args]
    form = (_BY_LDEXP if ldexp else FORMS).get(node.op, FORMS[node.op])
    return cast(form(*args), node.dtype)


def exp_up_to_one(x: Expr, *, ldexp: bool = False) -> Expr:
    """Of a float32 that is not positive, as in a softmax. It is zero below `NEGLIGIBLE`."""
    value, n, shifted = _exp_parts(x, SHORT_EXP, _BIAS)
    if ldexp:
        return apply("ldexp", select(x < NEGLIGIBLE, 0, value), n)
    return select(x < NEGLIGIBLE, 0, value * of_bits(shifted))


def _exp_parts(
    x: Expr, series: Sequence[float], bias: int, sign: int = 1
) -> tuple[Expr, Expr, Expr]:
    """`exp(sign * x)` is `value * 2**n`. It gives `value`, `n`, and `n + bias` shifted to where a
    float has its exponent."""
    rounded = fma(x, sign / math.log(2), _ROUNDER + bias)
    n = rounded - (_ROUNDER + bias)
    rest = fma(n, sign * (_LN2_HIGH - math.log(2)), fma(n, -sign * _LN2_HIGH, x))
    value = polynomial([c * sign**k for k, c in enumerate(series)], rest)
    return value, n, apply("shl", bits_of(rounded), _FRACTION_BITS)


def _exp(x: Expr) -> Expr:
    """`2**n` may be out of range where the result is not, so it is applied as two factors.

    At the lower clamp the first factor's bits are zero. Very negative arguments therefore give zero
    without an underflow, which some processors take a hundred cycles for.
    """
    value, _, shifted = _exp_parts(least(89, most(-104.7, x)), EXP, 2 * _BIAS)
    second = select(bits_of(x) < 0, const(2**-24, "float32"), 2)
    return value * of_bits(shifted - bits_of(second)) * second


def _exp_by_ldexp(x: Expr) -> Expr:
    value, n, _ = _exp_parts(least(89, x), EXP, 0)
    return apply("ldexp", select(x < -104, 0, value), n)


def _sigmoid(x: Expr) -> Expr:
    """At the lower clamp the power of two is infinite, so the result is zero with no underflow."""
    value, _, shifted = _exp_parts(least(20, most(-89, x)), SHORT_EXP, _BIAS, -1)
    return 1 / fma(value, of_bits(shifted), 1)


def _odd_ratio(coefficients: Sequence[Sequence[float]], limit: float, x: Expr) -> Expr:
    """x P(x^2) / Q(x^2). Past the limit it grows with `x`, and the clamp makes that 1 or -1."""
    above, below = (polynomial(each, least(limit**2, x * x)) for each in coefficients)
    return least(1, most(-1, x * above / below))


def _log(x: Expr) -> Expr:
    """x is 2^n (1 + f), where 1 + f is between the roots of a half and of two."""
    root = 0x3F3504F3
    # The bits of a denormal, as a number, are 2^149 times its value.
    normalised = bits_of(cast(bits_of(x), "float32")) - (149 << _FRACTION_BITS)
    pattern = select(x < 2**-126, normalised - root, bits_of(x) - root)
    n = cast(apply("shr", pattern, _FRACTION_BITS), "float32")
    f = of_bits((pattern & (2**_FRACTION_BITS - 1)) + root) - 1
    value = select(x < math.inf, fma(n, math.log(2), fma(f * f, polynomial(LOG, f), f)), x)
    return select(x < 0, math.nan, select(apply("eq", x, 0), -math.inf, value))


def _power(x: Expr, y: Expr) -> Expr:
    root = select(apply("eq", x, -math.inf), math.inf, apply("abs", apply("sqrt", x)))
    short = {
        1: x,
        2: x * x,
        3: x * x * x,
        4: (x * x) * (x * x),
        -1: 1 / x,
        0.5: root,
        -0.5: 1 / root,
    }
    return short[y.value] if y.op == "const" and y.value in short else wide_maths.power(x, y)


FORMS: dict[str, Callable[..., Expr]] = {
    **wide_maths.FORMS,
    "exp": _exp,
    "share": exp_up_to_one,
    "sigmoid": _sigmoid,
    "erf": functools.partial(_odd_ratio, ERF, ERF_LIMIT),
    "tanh": functools.partial(_odd_ratio, TANH, TANH_LIMIT),
    "log": _log,
    "pow": _power,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
}
"""By their names in `expr`."""
_BY_LDEXP: dict[str, Callable[..., Expr]] = {
    "exp": _exp_by_ldexp,
    "share": functools.partial(exp_up_to_one, ldexp=True),
}
