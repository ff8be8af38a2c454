"""The rarer functions of float32, from basic operations. They compute in float64, and round once.

With so many bits to spare, plain series suffice, and no argument needs a branch of its own.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from harl.kernels.expr import FALSE, Expr, Operand, apply, bitcast, cast, const, least, most, select

_TURN = Fraction(0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410, 2**192)
"""One over two pi."""
_CHUNK_BITS = 28
"""A float32 times so many bits is exact in a float64."""
_ROUNDER = 1.5 * 2**52 + 1023
"""Adding it rounds a float64 to a whole number, and leaves that exponent in the lowest bits."""


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply("fma", a, b, c)


def polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    value = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        value = fma(value, x, coefficient)
    return value


def bits_of(x: Expr) -> Expr:
    return bitcast(x, x.dtype.replace("float", "int"))


def of_bits(pattern: Expr) -> Expr:
    return bitcast(pattern, pattern.dtype.replace("int", "float"))


def _wide(x: Expr) -> Expr:
    return cast(x, "float64")


def _magnitude(x: Expr) -> Expr:
    return _wide(apply("abs", x))


def _signed(size: Expr, like: Expr) -> Expr:
    return of_bits(apply("xor", bits_of(cast(size, "float32")), bits_of(like) & -(2**31)))


def _only_if(defined: Expr, value: Expr) -> Expr:
    return select(defined, cast(value, "float32"), math.nan)


def _is_number(x: Expr) -> Expr:
    return ~apply("isnan", x)


def _log(y: Expr) -> Expr:
    """Of a float64 that is not negative. Of zero it is very low, and of infinity very high."""
    exponent = apply("shr", bits_of(y) - 0x3FE6A09E667F3BCD, 52)  # Those are the root of a half.
    mantissa = of_bits(bits_of(y) - apply("shl", exponent, 52))
    ratio = (mantissa - 1) / (mantissa + 1)
    rest = ratio * polynomial([2 / (2 * n + 1) for n in range(7)], ratio * ratio)
    value = fma(_wide(cast(exponent, "int32")), math.log(2), rest)
    return select(y <= 0, -1e300, select(y > 1e300, 1e300, value))


def _log1p(y: Expr) -> Expr:
    return select(apply("abs", y) < 1e-5, y * fma(y, -0.5, 1), _log(y + 1))


def _exp(y: Expr, *, less_one: bool = False) -> Expr:
    """A NaN passes through."""
    bounded = least(200, most(-200, y))
    rounded = fma(bounded, 1 / math.log(2), _ROUNDER)
    r = fma(rounded - _ROUNDER, -math.log(2), bounded)
    scale = of_bits(apply("shl", bits_of(rounded), 52))
    rest = r * polynomial([1 / math.factorial(k) for k in range(1, 10)], r)
    return fma(scale, rest, scale - 1 if less_one else scale)


def _turns(size: Expr) -> Expr:
    """Over two pi, less a whole number: Payne and Hanek's reduction, with no table to index."""
    total = const(0, "float64")
    for chunk in range(1, 193 // _CHUNK_BITS + 1):
        above, here = (math.floor(_TURN * 2 ** (_CHUNK_BITS * n)) for n in (chunk - 1, chunk))
        part = _fraction(size * math.ldexp(here - (above << _CHUNK_BITS), -_CHUNK_BITS * chunk))
        total = part if chunk == 1 else _fraction(part + total)
    return total


def _fraction(y: Expr) -> Expr:
    return y - apply("rint", y)


def _sine(turns: Expr) -> Expr:
    """Of at most a quarter of a turn."""
    series = [(-1) ** n * math.tau ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(8)]
    return turns * polynomial(series, turns * turns)


def _sin(x: Expr) -> Expr:
    """Of the magnitude."""
    turns = _turns(_magnitude(x))
    return _sine(most(least(turns, 0.5 - turns), -0.5 - turns))


def _cos(x: Expr) -> Expr:
    return _sine(0.25 - apply("abs", _turns(_magnitude(x))))


def _angle(up: Expr, across: Expr, backwards: Expr = FALSE) -> Expr:
    """Of two magnitudes. Two halvings leave a short series."""
    y, x = least(up, 1e150), least(across, 1e150)
    t = least(x, y) / most(most(x, y), 1e-300)
    for _ in range(2):
        t = t / (1 + apply("sqrt", fma(t, t, 1)))
    angle = t * polynomial([4 * (-1) ** n / (2 * n + 1) for n in range(7)], t * t)
    angle = select(y > x, math.pi / 2 - angle, angle)
    return select(backwards, math.pi - angle, angle)


def _side(x: Expr) -> Expr:
    return apply("sqrt", 1 - _wide(x) * _wide(x))


def _within_one(x: Expr) -> Expr:
    return apply("abs", x) <= 1


def power(x: Expr, y: Expr) -> Expr:
    """With C's special cases."""
    size = _exp(_log(_magnitude(x)) * most(least(_wide(y), 1e39), -1e39))
    whole, even = (apply("eq", apply("trunc", n), n) for n in (y, y * 0.5))
    odd, one = whole & (~even) & (apply("abs", y) >= 1), apply("eq", y, 0) | apply("eq", x, 1)
    real = _is_number(y) & ((x >= 0) | apply("eq", x, -math.inf) | ((x < 0) & whole))
    return select(one, 1, _only_if(real, _signed(size, select(odd, x, 0))))


def _sinh(x: Expr) -> Expr:
    e = _exp(_magnitude(x), less_one=True)
    return _signed((e + e / (e + 1)) * 0.5, x)


def _asinh(x: Expr) -> Expr:
    y = _magnitude(x)
    size = select(y < 1e-4, y, _log(y + apply("sqrt", fma(y, y, 1))))
    return _only_if(_is_number(x), _signed(size, x))


FORMS: dict[str, Callable[..., Expr]] = {
    "log2": lambda x: _only_if(x >= 0, _log(_wide(x)) * (1 / math.log(2))),
    "log10": lambda x: _only_if(x >= 0, _log(_wide(x)) * (1 / math.log(10))),
    "log1p": lambda x: _only_if(x >= -1, _log1p(_wide(x))),
    "exp2": lambda x: cast(_exp(_wide(x) * math.log(2)), "float32"),
    "expm1": lambda x: _signed(apply("abs", _exp(_wide(x), less_one=True)), x),
    "sin": lambda x: _signed(_sin(x), x),
    "cos": lambda x: cast(_cos(x), "float32"),
    "tan": lambda x: _signed(_sin(x) / _cos(x), x),
    "atan": lambda x: _only_if(
        _is_number(x), _signed(_angle(_magnitude(x), const(1, "float64")), x)
    ),
    "asin": lambda x: _only_if(_within_one(x), _signed(_angle(_magnitude(x), _side(x)), x)),
    "acos": lambda x: _only_if(_within_one(x), _angle(_side(x), _magnitude(x), x < 0)),
    "atan2": lambda y, x: _only_if(
        _is_number(x) & _is_number(y),
        _signed(_angle(_magnitude(y), _magnitude(x), bits_of(x) < 0), y),
    ),
    "sinh": _sinh,
    "cosh": lambda x: cast((_exp(_magnitude(x)) + 1 / _exp(_magnitude(x))) * 0.5, "float32"),
    "asinh": _asinh,
    "acosh": lambda x: _only_if(
        x >= 1, _log(_wide(x) + apply("sqrt", fma(_wide(x), _wide(x), -1)))
    ),
    "atanh": lambda x: _only_if(
        _within_one(x), _signed(_log1p(_magnitude(x) * 2 / (1 - _magnitude(x))) * 0.5, x)
    ),
}
"""By their names in C."""
