"""`torch.special`, in float64."""

import math
from collections.abc import Callable

from harl.graph.importers.pytorch.registry import ATEN, Call, to_double
from harl.graph.ops import special
from harl.graph.ops.checks import forbid
from harl.graph.ops.tensor import Tensor, where
from harl.graph.settings import GRAPH

Step = Callable[[Tensor, int, Tensor, Tensor], Tensor]


def _bessel_i(order: int, x: Tensor) -> Tensor:
    return special.scaled_bessel_i(order, x) * abs(x).map("exp")


ATEN.add_all(
    {
        "erfinv": special.erfinv,
        "digamma": special.digamma,
        "special_erfcx": special.erfcx,
        "special_ndtri": special.ndtri,
        "special_zeta": special.zeta,
        "special_airy_ai": special.airy,
        "igamma": lambda a, x: special.incomplete_gamma(a, x)[0],
        "igammac": lambda a, x: special.incomplete_gamma(a, x)[1],
        "special_bessel_j0": lambda x: x.map("j0"),
        "special_bessel_j1": lambda x: x.map("j1"),
        "special_bessel_y0": lambda x: x.map("y0"),
        "special_bessel_y1": lambda x: x.map("y1"),
        "special_i0e": lambda x: special.scaled_bessel_i(0, x),
        "special_i1e": lambda x: special.scaled_bessel_i(1, x),
        "i0 special_modified_bessel_i0": lambda x: _bessel_i(0, x),
        "special_i1 special_modified_bessel_i1": lambda x: _bessel_i(1, x),
        "special_scaled_modified_bessel_k0": lambda x: special.scaled_bessel_k(0, x),
        "special_scaled_modified_bessel_k1": lambda x: special.scaled_bessel_k(1, x),
        "special_modified_bessel_k0": lambda x: special.scaled_bessel_k(0, x) * (-x).map("exp"),
        "special_modified_bessel_k1": lambda x: special.scaled_bessel_k(1, x) * (-x).map("exp"),
        "special_spherical_bessel_j0": lambda x: where(
            x.eq(0), 1, where(abs(x).eq(math.inf), 0, x.map("sin") / x)
        ),
    },
    to_double,
)


@ATEN.add("polygamma")
def _polygamma(n: int, x: Tensor, *, call: Call) -> Tensor:
    return special.polygamma(n, *to_double([x], call))


def _polynomials(name: str, first: Callable[[Tensor], Tensor], step: Step, shift: int = 0) -> None:
    """With `shift`, they are those of `2 x - 1`."""

    @ATEN.add(f"special_{name}", prepare=to_double)
    def convert(x: Tensor, n: Tensor) -> Tensor:
        x, n = 2 * x - 1 if shift else x, n.map("trunc")
        forbid(n > GRAPH.most_degree, f"has a degree above {GRAPH.most_degree}")
        most = GRAPH.most_degree if n.value is None else int(n.value.max(initial=0))
        return special.recurrence(n, first(x), lambda *state: step(x, *state), most)


_CHEBYSHEV: dict[str, Callable[[Tensor], Tensor]] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}
for _kind, _first in _CHEBYSHEV.items():
    for _shift, _prefix in enumerate(("", "shifted_")):
        _name = f"{_prefix}chebyshev_polynomial_{_kind}"
        _polynomials(_name, _first, lambda x, _, p, q: 2 * x * p - q, _shift)
_polynomials("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q))
_polynomials("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q)
_polynomials(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1),
)
_polynomials(
    "legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)
)
