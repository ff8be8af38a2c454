"""`torch.linalg`: what a fixed count of steps computes. Pivots count from one, as in LAPACK."""

from collections.abc import Sequence

import numpy as np

from harl.graph.importers.pytorch.registry import ATEN, Call
from harl.graph.ops import arithmetic, indexing, linalg, reductions
from harl.graph.ops.checks import forbid
from harl.graph.ops.products import flipped, matmul, transposed
from harl.graph.ops.tensor import Tensor, constant, iota, where

Results = Sequence[Tensor]


def _identity(x: Tensor) -> Tensor:
    return linalg.identity(x.shape[-2], x.shape[-2], "float64")


def _info(fails: Tensor, check: bool) -> Tensor:
    """LAPACK's: the first element of the diagonal that fails, or zero."""
    size = fails.shape[-1]
    first = reductions.amin(where(fails, iota(size) + 1, size + 1), [-1]).squeeze(-1)
    info = where(first > size, 0, first)
    if check:
        _check(info)
    return info


@ATEN.add("_linalg_check_errors", "api_name is_matrix")
def _check(info: Tensor) -> None:
    forbid(~info.eq(0), "is given a matrix that is singular, or not positive definite")


def _diagonal(x: Tensor) -> Tensor:
    return indexing.diagonal(x, 0, -2, -1)


@ATEN.add("linalg_lu_factor_ex")
def _factors(a: Tensor, *, check_errors: bool) -> Results:
    factors, pivots = linalg.lu(a)
    return factors, pivots + 1, _info(_diagonal(factors).eq(0), check_errors)


@ATEN.add("lu_unpack")
def _unpacked(factors: Tensor, pivots: Tensor) -> Results:
    rank = min(factors.shape[-2:])
    lower = indexing.triangle(factors.slice(-1, 0, rank), -1, upper=False)
    return (
        linalg.permuted(_identity(factors), pivots.astype("int64") - 1, inverse=True),
        lower + linalg.identity(factors.shape[-2], rank, factors.dtype),
        indexing.triangle(factors.slice(-2, 0, rank), 0, upper=True),
    )


@ATEN.add("linalg_lu")
def _lu(a: Tensor) -> Results:
    return _unpacked(*_factors(a, check_errors=False)[:2])


@ATEN.add("_linalg_det")
def _det(a: Tensor) -> Results:
    return [linalg.determinant(a)]


@ATEN.add("_linalg_slogdet")
def _slogdet(a: Tensor) -> Results:
    diagonal = linalg.signed_diagonal(a)
    sign = reductions.reduce("multiply", arithmetic.sign(diagonal), [-1])
    return sign, reductions.total(abs(diagonal).map("log"), [-1])


@ATEN.add("linalg_lu_solve")
def _lu_solve(factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool, adjoint: bool) -> Tensor:
    pivots, b = pivots.astype("int64") - 1, flipped(b, not left)
    return flipped(linalg.lu_solve(factors, pivots, b, transposed=adjoint == left), not left)


@ATEN.add("_linalg_solve_ex")
def _solve(a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> Results:
    factors, pivots, info = _factors(a, check_errors=check_errors)
    b = b.unsqueeze(-1) if b.rank == 1 or b.shape == a.shape[:-1] else b
    return _lu_solve(factors, pivots, b, left=left, adjoint=False), factors, pivots, info


@ATEN.add("linalg_inv_ex")
def _inverse(a: Tensor, *, check_errors: bool) -> Results:
    factors, pivots, info = _factors(a, check_errors=check_errors)
    return linalg.lu_solve(factors, pivots - 1, _identity(a)), info


@ATEN.add("linalg_solve_triangular")
def _triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    a, b = flipped(a, not left), flipped(b, not left)
    return flipped(linalg.solve_triangular(a, b, upper=upper == left, unit=unitriangular), not left)


@ATEN.add("triangular_solve")
def _triangular_solve(
    b: Tensor, a: Tensor, *, upper: bool, transpose: bool, unitriangular: bool
) -> Results:
    x = linalg.solve_triangular(
        flipped(a, transpose), b, upper=upper != transpose, unit=unitriangular
    )
    return x, a.expand((*x.shape[:-2], *a.shape[-2:]))


@ATEN.add("linalg_cholesky_ex")
def _cholesky(a: Tensor, *, upper: bool, check_errors: bool) -> Results:
    lower = linalg.cholesky(flipped(a, upper))
    return flipped(lower, upper), _info(~(_diagonal(lower) > 0), check_errors)


@ATEN.add("cholesky_solve")
def _cholesky_solve(b: Tensor, factor: Tensor, *, upper: bool) -> Tensor:
    lower = flipped(factor, upper)
    half = linalg.solve_triangular(lower, b, upper=False)
    return linalg.solve_triangular(transposed(lower), half, upper=True)


@ATEN.add("linalg_qr")
def _qr(a: Tensor, *, mode: str, call: Call) -> Sequence[Tensor | None]:
    vectors, scales = linalg.reflectors(a)
    rank = a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    q = linalg.times_q(vectors, scales, linalg.identity(a.shape[-2], rank, call.dtype))
    return q, indexing.triangle(vectors.slice(-2, 0, rank), 0, upper=True)


@ATEN.add("ormqr")
def _ormqr(vectors: Tensor, scales: Tensor, x: Tensor, *, left: bool, transpose: bool) -> Tensor:
    product = linalg.times_q(vectors, scales, flipped(x, not left), transposed=transpose == left)
    return flipped(product, not left)


def _singular_values(a: Tensor) -> Tensor:
    turned, _ = linalg.orthogonalised(flipped(a, a.shape[-1] > a.shape[-2]))
    values = reductions.norm(turned, 2, [-2]).squeeze(-2)
    return reductions.top(values, values.shape[-1], -1, descending=True)[0]


@ATEN.add("_linalg_svd", "full_matrices compute_uv driver")
def _svd(a: Tensor) -> Sequence[Tensor | None]:
    """Without the vectors, whose signs are LAPACK's choice."""
    return None, _singular_values(a), None


def _symmetric(a: Tensor, upper: bool) -> Tensor:
    return where(
        iota(a.shape[-1], -2, 2) >= iota(a.shape[-1], -1, 2),
        flipped(a, upper),
        flipped(a, not upper),
    )


@ATEN.add("_linalg_eigh", "compute_v")
def _eigh(a: Tensor, *, uplo: str) -> Sequence[Tensor | None]:
    """Shifted until none is negative, the eigenvalues are the singular values."""
    a = _symmetric(a, uplo.upper() == "U").astype("float64")
    shift = reductions.norm(a, 2, [-2, -1])
    values = _singular_values(a + shift * _identity(a)) - shift.squeeze(-1)
    return values.slice(-1, None, None, -1), None


@ATEN.add("linalg_pinv.atol_rtol_tensor")
def _pseudo_inverse(
    a: Tensor, *, atol: Tensor | None, rtol: Tensor | None, hermitian: bool
) -> Tensor:
    wide, limit = (
        a.shape[-1] > a.shape[-2],
        constant(0.0) if atol is None else atol.astype("float64"),
    )
    default = float(np.finfo(a.widened().dtype).eps) * max(a.shape[-2:])
    share = where(limit > 0, limit.like(0), default) if rtol is None else rtol.astype("float64")
    turned, turns = linalg.orthogonalised(_symmetric(a, False) if hermitian else flipped(a, wide))
    values = reductions.norm(turned, 2, [-2]).squeeze(-2)
    floor = (reductions.amax(values, [-1]) * share.unsqueeze(-1)).map(
        "maximum", limit.unsqueeze(-1)
    )
    weights = where(values > floor, 1 / (values * values), 0).unsqueeze(-2)
    return flipped(matmul(turns * weights, transposed(turned)), wide)


ATEN.add_all(
    {
        "cholesky": lambda a, *, upper: _cholesky(a, upper=upper, check_errors=True)[0],
        "cholesky_inverse": lambda a, *, upper: _cholesky_solve(_identity(a), a, upper=upper),
        "geqrf": linalg.reflectors,
        "linalg_matrix_exp": linalg.exponential,
        "linalg_householder_product": lambda a, scales: linalg.times_q(
            a, scales, linalg.identity(a.shape[-2], a.shape[-1], a.dtype)
        ),
    }
)
