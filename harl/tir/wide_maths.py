"""Vector forms of the rarer functions of float32. They compute in float64, and round once.

With so many bits to spare, plain series suffice, and no argument needs a branch of its own. What
depends on a sign or on a special value is read off the argument's bits.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from tvm import tirx
from tvm.ir import Expr

_INFINITY, _SIGN = 0x7F800000, -(2**31)
_TURN = Fraction(0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410, 2**192)
"""One over two pi."""
_CHUNK_BITS = 28
"""A float32 times so many bits is exact in a float64."""


def let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    variable = tirx.Var("x", str(value.ty.dtype))
    return tirx.Let(variable, value, body(variable))


def polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    value = tirx.const(float(coefficients[-1]), dtype := str(x.ty.dtype))
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + tirx.const(float(coefficient), dtype)
    return value


def _n(value: float) -> Expr:
    return tirx.const(float(value), "float64")


def _bits(x: Expr) -> Expr:
    return tirx.reinterpret("int32", x)


def _size(x: Expr) -> Expr:
    """The bits without the sign, which are in the order of the magnitudes."""
    return _bits(x) & ~_SIGN


def _of_bits(pattern: "Expr | int") -> Expr:
    if isinstance(pattern, int) and pattern == 0:  # TVM would take it for a null pointer.
        return tirx.const(0, "float32")
    return tirx.reinterpret("float32", tirx.convert(pattern))


def _signed(size: Expr, like: Expr) -> Expr:
    return _of_bits(_bits(size.astype("float32")) ^ (_bits(like) & _SIGN))


def _magnitude(x: Expr) -> Expr:
    return _of_bits(_size(x)).astype("float64")


def _unless(undefined: Expr, value: Expr) -> Expr:
    return tirx.Select(undefined, _of_bits(0x7FC00000), value.astype("float32"))


def _log(y: Expr) -> Expr:
    """Of a float64 that is not negative. Of zero it is very low, and of infinity very high."""

    def of_parts(exponent: Expr) -> Expr:
        pattern = tirx.reinterpret("int64", y) - (exponent << tirx.const(52, "int64"))
        ratio = let(tirx.reinterpret("float64", pattern), lambda m: (m - _n(1)) / (m + _n(1)))
        series = [2 / (2 * n + 1) for n in range(7)]
        rest = let(ratio, lambda s: s * let(s * s, lambda q: polynomial(series, q)))
        return exponent.astype("int32").astype("float64") * _n(math.log(2)) + rest

    root = tirx.const(0x3FE6A09E667F3BCD, "int64")  # The mantissa starts at the root of a half.
    value = let((tirx.reinterpret("int64", y) - root) >> tirx.const(52, "int64"), of_parts)
    return tirx.Select(y <= _n(0), _n(-1e300), tirx.Select(y > _n(1e300), _n(1e300), value))


def _log1p(y: Expr) -> Expr:
    return tirx.Select(tirx.abs(y) < _n(1e-5), y * (_n(1) - y * _n(0.5)), let(y + _n(1), _log))


def _exp(y: Expr, *, less_one: bool = False) -> Expr:
    def scaled(z: Expr, n: Expr) -> Expr:
        series = [1 / math.factorial(k) for k in range(1, 10)]
        rest = let(z - n * _n(math.log(2)), lambda r: r * polynomial(series, r))
        exponent = (n.astype("int32") + 1023).astype("int64") << tirx.const(52, "int64")
        power = tirx.reinterpret("float64", exponent)
        return let(power, lambda p: let(p - _n(less_one), lambda base: p * rest + base))

    bounded = tirx.min(tirx.max(y, _n(-200)), _n(200))
    return let(
        bounded, lambda z: let(tirx.nearbyint(z * _n(1 / math.log(2))), lambda n: scaled(z, n))
    )


def _turns(size: Expr) -> Expr:
    """Over two pi, less a whole number: Payne and Hanek's reduction, with no table to index."""
    total = None
    for chunk in range(1, 193 // _CHUNK_BITS + 1):
        above, here = (math.floor(_TURN * 2 ** (_CHUNK_BITS * n)) for n in (chunk - 1, chunk))
        part = size * _n(math.ldexp(here - (above << _CHUNK_BITS), -_CHUNK_BITS * chunk))
        total = _fraction(part) if total is None else _fraction(_fraction(part) + total)
    return total


def _fraction(y: Expr) -> Expr:
    return let(y, lambda z: z - tirx.nearbyint(z))


def _sine(turns: Expr) -> Expr:
    """Of at most a quarter of a turn."""
    series = [
        (-1) ** n * (2 * math.pi) ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(8)
    ]
    return let(turns, lambda t: t * let(t * t, lambda q: polynomial(series, q)))


def _sin(t: Expr) -> Expr:
    return _sine(tirx.max(tirx.min(t, _n(0.5) - t), _n(-0.5) - t))


def _cos(t: Expr) -> Expr:
    return _sine(_n(0.25) - tirx.abs(t))


def _periodic(form: Callable[[Expr], Expr], *, odd: bool) -> Callable[[Expr], Expr]:
    def of(x: Expr) -> Expr:
        value = let(let(_magnitude(x), _turns), form)
        return _unless(_size(x) >= _INFINITY, _signed(value, x) if odd else value)

    return of


def _angle(up: Expr, across: Expr, backwards: Expr) -> Expr:
    """Of two magnitudes. Two halvings leave a short series."""

    def halved(t: Expr) -> Expr:
        return t / (_n(1) + tirx.sqrt(t * t + _n(1)))

    def of(y: Expr, x: Expr) -> Expr:
        ratio = tirx.min(x, y) / tirx.max(tirx.max(x, y), _n(1e-300))
        series = [4 * (-1) ** n / (2 * n + 1) for n in range(7)]
        small = let(let(ratio, halved), halved)
        angle = let(small, lambda t: t * let(t * t, lambda q: polynomial(series, q)))
        angle = let(angle, lambda a: tirx.Select(y > x, _n(math.pi / 2) - a, a))
        return let(angle, lambda a: tirx.Select(backwards, _n(math.pi) - a, a))

    return let(
        tirx.min(up, _n(1e150)), lambda y: let(tirx.min(across, _n(1e150)), lambda x: of(y, x))
    )


def _is_nan(x: Expr) -> Expr:
    return _size(x) > _INFINITY


def _beyond_one(x: Expr) -> Expr:
    return _size(x) > 0x3F800000


def _side(x: Expr) -> Expr:
    return let(_magnitude(x), lambda y: tirx.sqrt(_n(1) - y * y))


def _logarithm(base: float) -> Callable[[Expr], Expr]:
    def of(x: Expr) -> Expr:
        negative = tirx.all(_bits(x) < 0, _size(x) > 0)
        return _unless(
            tirx.any(negative, _is_nan(x)), let(_magnitude(x), _log) * _n(1 / math.log(base))
        )

    return of


def _power(x: Expr, y: Expr) -> Expr:
    """With C's special cases."""
    logarithm = let(_magnitude(x), _log)
    bounded = tirx.max(tirx.min(y.astype("float64"), _n(1e39)), _n(-1e39))
    size = _exp(logarithm * bounded).astype("float32")
    half = y * tirx.const(0.5, "float32")
    whole, even = (tirx.EQ(_size(tirx.trunc(n)), _size(n)) for n in (y, half))
    value = _signed(size, tirx.Select(tirx.all(whole, tirx.Not(even)), x, _of_bits(0)))
    finite = tirx.all(_bits(x) < 0, _size(x) > 0, _size(x) < _INFINITY)
    value = _unless(tirx.any(_is_nan(x), _is_nan(y), tirx.all(finite, tirx.Not(whole))), value)
    one = tirx.any(tirx.EQ(_size(y), 0), tirx.EQ(_bits(x), 0x3F800000))
    return tirx.Select(one, tirx.const(1, "float32"), value)


def _wide(x: Expr) -> Expr:
    return x.astype("float64")


def _odd(
    form: Callable[[Expr], Expr], undefined: Callable[[Expr], Expr] = _is_nan
) -> Callable[[Expr], Expr]:
    return lambda x: _unless(undefined(x), _signed(let(_magnitude(x), form), x))


def _hyperbolic_sine(y: Expr) -> Expr:
    return let(_exp(y, less_one=True), lambda e: (e + e / (e + _n(1))) * _n(0.5))


FORMS: dict[str, Callable[..., Expr]] = {
    "log": _logarithm(math.e),
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "log1p": lambda x: _unless(
        tirx.any(_is_nan(x), tirx.all(_bits(x) < 0, _beyond_one(x))), let(_wide(x), _log1p)
    ),
    "exp2": lambda x: _unless(_is_nan(x), _exp(_wide(x) * _n(math.log(2)))),
    "expm1": lambda x: _unless(_is_nan(x), _signed(tirx.abs(_exp(_wide(x), less_one=True)), x)),
    "pow": _power,
    "sin": _periodic(_sin, odd=True),
    "cos": _periodic(_cos, odd=False),
    "tan": _periodic(lambda t: _sin(t) / _cos(t), odd=True),
    "atan": _odd(lambda y: _angle(y, _n(1), tirx.const(False))),
    "asin": lambda x: _unless(
        _beyond_one(x), _signed(_angle(_magnitude(x), _side(x), tirx.const(False)), x)
    ),
    "acos": lambda x: _unless(_beyond_one(x), _angle(_side(x), _magnitude(x), _bits(x) < 0)),
    "atan2": lambda y, x: _unless(
        tirx.any(_is_nan(x), _is_nan(y)),
        _signed(_angle(_magnitude(y), _magnitude(x), _bits(x) < 0), y),
    ),
    "sinh": _odd(_hyperbolic_sine),
    "cosh": lambda x: _unless(
        _is_nan(x), let(_exp(_magnitude(x)), lambda e: (e + _n(1) / e) * _n(0.5))
    ),
    "asinh": _odd(lambda y: tirx.Select(y < _n(1e-4), y, let(y + tirx.sqrt(y * y + _n(1)), _log))),
    "acosh": lambda x: _unless(
        tirx.any(_is_nan(x), _bits(x) < 0x3F800000),
        let(let(_wide(x), lambda y: y + tirx.sqrt(y * y - _n(1))), _log),
    ),
    "atanh": _odd(lambda y: let(y * _n(2) / (_n(1) - y), _log1p) * _n(0.5), _beyond_one),
}
"""By their names in C."""
