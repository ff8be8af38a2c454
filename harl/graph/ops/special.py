"""Special functions that the C library lacks, from their series and integrals, in float64."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from harl.core.dtypes import Array
from harl.graph.ops import arithmetic, reductions
from harl.graph.ops.tensor import Tensor, constant, where

SHIFT = 10
"""An asymptotic series in `x` is taken at `x + SHIFT`, and the terms before that are added."""
_BERNOULLI = special.bernoulli(16)[2::2]


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    value = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value


def _sum(x: Tensor, points: Array, term: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Of `term(x, point)` over the points."""
    return reductions.total(term(x.unsqueeze(-1), constant(points, x.dtype)), [-1]).squeeze(-1)


def _integral(x: Tensor, end: Tensor, f: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Of `f(x, t)` for `t` from 0 to `end`, by Gauss and Legendre's rule."""
    points, weights = np.polynomial.legendre.leggauss(64)
    scale, shares = end.unsqueeze(-1) / 2, constant(weights, x.dtype)
    return _sum(x, points + 1, lambda y, t: f(y, t * scale) * shares) * end / 2


def ndtri(p: Tensor) -> Tensor:
    """The normal distribution's quantile, by Newton's steps on the logarithm of its tail."""
    tail = p.map("minimum", 1 - p)
    z = (tail.map("log") * -2).map("sqrt")
    for _ in range(6):
        mills = erfcx(z / math.sqrt(2))
        z = (
            z
            + ((mills / 2).map("log") - z * z / 2 - tail.map("log")) * mills * (math.pi / 2) ** 0.5
        )
    z = where(tail.eq(0), math.inf, where(tail.eq(0.5), 0, z))
    return where(p < 0.5, -z, z)


def erfinv(y: Tensor) -> Tensor:
    series = y * _polynomial(y * y, (1, math.pi / 12)) * (math.sqrt(math.pi) / 2)
    return where(abs(y) < 1e-3, series, arithmetic.copysign(ndtri((1 - abs(y)) / 2), y) / 2**0.5)


def erfcx(x: Tensor) -> Tensor:
    terms = [math.prod(range(1, 2 * k, 2)) * (-0.5) ** k for k in range(8)]
    far = _polynomial(1 / (x * x), terms) / (x * math.sqrt(math.pi))
    return where(x > 25, far, (x * x).map("exp") * x.map("erfc"))


def digamma(x: Tensor) -> Tensor:
    z = where(x < 0, 1 - x, x)
    far, inverse = z + SHIFT, 1 / ((z + SHIFT) * (z + SHIFT))
    series = inverse * _polynomial(inverse, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    value = (
        far.map("log") - 0.5 / far - series - _sum(z, np.arange(SHIFT), lambda y, k: 1 / (y + k))
    )
    fraction = x - x.map("trunc")
    mirrored = where(fraction.eq(0), math.nan, value - math.pi / (fraction * math.pi).map("tan"))
    return where(x < 0, mirrored, where(x.eq(0), -1 / x, value))


def zeta(s: Tensor, q: Tensor) -> Tensor:
    """Hurwitz's, by Euler and Maclaurin's formula."""
    q = q + 0 * s.isnan().astype(q.dtype)
    # For a whole order, the terms up to a negative `q` mirror those after it.
    fraction = q - q.map("floor")
    signs = s.like(-1).map("pow", s)
    mirrored = _zeta(s, fraction) + signs * (_zeta(s, 1 - fraction) - _zeta(s, 1 - q))
    value = where(q > 0, _zeta(s, q), where(fraction.eq(0), math.inf, mirrored))
    return where(s.eq(1), math.inf, where(s < 1, math.nan, value))


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    far, order = q + SHIFT, s.unsqueeze(-1)
    tail, rising = far / (s - 1) + 0.5, s / far
    for k, b in enumerate(_BERNOULLI, 1):
        tail = tail + rising * (b / math.factorial(2 * k))
        rising = rising * (s + (2 * k - 1)) * (s + 2 * k) / (far * far)
    return _sum(q, np.arange(SHIFT), lambda y, k: (y + k).map("pow", -order)) + tail * far.map(
        "pow", -s
    )


def polygamma(n: int, x: Tensor) -> Tensor:
    return (
        zeta(x.like(n + 1), x) * ((-1) ** (n + 1) * float(math.factorial(n))) if n else digamma(x)
    )


def incomplete_gamma(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The regularised incomplete gamma functions: the lower, and the upper."""
    # With t = x e^u, the smaller of the two is an integral of exp(a u - x (e^u - 1)) that decays.
    direction = where(x < a, a.like(-1), 1)
    gap = abs(a - x)
    below = (40 + x) / a
    below = where(x > 120, below.map("minimum", (120 / x).map("sqrt")), below)
    end = where(x < a, below, (1 + 40 / x + (80 / x).map("sqrt")).map("log")).map(
        "minimum", 40 / gap
    )
    shape, way = a.unsqueeze(-1), direction.unsqueeze(-1)
    area = _integral(x, end, lambda y, u: (shape * u * way - y * (u * way).map("expm1")).map("exp"))
    small = area * (a * x.map("log") - x - a.map("lgamma")).map("exp")
    small = where(x.eq(0) | a.eq(0) | arithmetic.isinf(x) | arithmetic.isinf(a), 0, small)
    small = where((a < 0) | (x < 0) | (a.eq(x) & (a.eq(0) | arithmetic.isinf(a))), math.nan, small)
    return where(x < a, small, 1 - small), where(x < a, 1 - small, small)


def scaled_bessel_i(order: int, x: Tensor) -> Tensor:
    """`I(x) exp(-|x|)`, of order 0 or 1."""
    size = abs(x)

    def integrand(y: Tensor, t: Tensor) -> Tensor:
        sine = t.map("sin")
        return (y * (t.map("cos") - 1)).map("exp") * (y * sine * sine if order else 1)

    value = _integral(size, (10 / size.map("sqrt")).map("minimum", math.pi), integrand) / math.pi
    value = where(arithmetic.isinf(x), 0, value)
    return arithmetic.copysign(value, x) if order else value


def scaled_bessel_k(order: float, x: Tensor) -> Tensor:
    """`K(x) exp(x)`."""

    def integrand(y: Tensor, t: Tensor) -> Tensor:
        return (y * (1 - t.map("cosh"))).map("exp") * (t * order).map("cosh")

    return where(x.eq(0), math.inf, _integral(x, (1 + 40 / x).map("acosh"), integrand))


def airy(x: Tensor) -> Tensor:
    """`Ai`: by Maclaurin's series near zero, and beyond by its form for either sign."""
    size, cube = abs(x), x * x * x
    even = [math.prod(1 / (3 * j * (3 * j - 1)) for j in range(1, k + 1)) for k in range(40)]
    odd = [math.prod(1 / (3 * j * (3 * j + 1)) for j in range(1, k + 1)) for k in range(40)]
    value, slope = special.airy(0)[:2]
    near = _polynomial(cube, even) * value + x * _polynomial(cube, odd) * slope
    phase = size * size.map("sqrt") * (2 / 3)
    right = scaled_bessel_k(1 / 3, phase) * (-phase).map("exp") * (size / 3).map("sqrt") / math.pi
    u = [math.prod(range(2 * k + 1, 6 * k, 2)) / 216**k / math.factorial(k) for k in range(12)]
    inverse, angle = -1 / (phase * phase), phase - math.pi / 4
    left = angle.map("cos") * _polynomial(inverse, u[::2])
    left = left + angle.map("sin") * _polynomial(inverse, u[1::2]) / phase
    return where(x > 2, right, where(x < -8, left / (size.map("sqrt") * math.pi).map("sqrt"), near))


def recurrence(
    n: Tensor, first: Tensor, step: Callable[[int, Tensor, Tensor], Tensor], most: int
) -> Tensor:
    """Member `n` of polynomials that start with 1 and `first`. `step(k, last, before)` goes on."""
    before, last = first.like(1), first
    value = where(n < 0, 0, where(n.eq(0), 1, first))
    for k in range(1, most):
        before, last = last, step(k, last, before)
        value = where(n > k, last, value)
    return value
