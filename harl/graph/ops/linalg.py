"""Factorisations of small matrices, by elimination that is unrolled over their columns.

Matrices are a tensor's last two axes. The work is done in float64.
"""

import numpy as np

from harl.graph.ops import indexing, products, reductions
from harl.graph.ops.tensor import (
    Tensor,
    UnsupportedError,
    broadcast_shape,
    constant,
    full,
    iota,
    where,
)
from harl.graph.settings import GRAPH


def identity(rows: int, columns: int, dtype: str) -> Tensor:
    return iota(rows, 0, 2).eq(iota(columns, 1, 2)).astype(dtype)


def _steps(count: int) -> list[Tensor]:
    """Each step's number is an operand, so that all steps share their kernels."""
    if count > GRAPH.most_columns:
        raise UnsupportedError(f"factorises {count} columns, and the limit is {GRAPH.most_columns}")
    return [constant([step], "int64") for step in range(count)]


def _row(x: Tensor, step: Tensor) -> Tensor:
    return indexing.take(x, step, -2)


def _column(x: Tensor, step: Tensor) -> Tensor:
    return indexing.take(x, step, -1)


def swapped(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """With two rows exchanged, which may differ from matrix to matrix."""
    rows = iota(x.shape[-2], -2, 2)
    order = where(rows.eq(first), second, where(rows.eq(second), first, rows))
    return indexing.take_along(x, order.expand(x.shape), -2)


def lu(a: Tensor) -> tuple[Tensor, Tensor]:
    """With partial pivoting: both factors in one matrix, and the row that each step took."""
    a, pivots = a.astype("float64"), [full((*a.shape[:-2], 0), 0, "int64")]
    rows, columns = iota(a.shape[-2], -2, 2), iota(a.shape[-1], -1, 2)
    for step in _steps(min(a.shape[-2:])):
        sizes = where(rows >= step, abs(_column(a, step)), -1)
        pivot = reductions.position(sizes, reductions.amax(sizes, [-2]), -2)
        a = swapped(a, step, pivot)
        row = _row(a, step)
        head = _column(row, step)
        factors = _column(a, step) / where(head.eq(0), 1, head)
        lower = where(columns > step, a - factors * row, where(columns.eq(step), factors, a))
        a = where(rows > step, lower, a)
        pivots.append(pivot.squeeze(-1))
    return a, indexing.concat(pivots, -1)


def permuted(x: Tensor, pivots: Tensor, *, inverse: bool = False) -> Tensor:
    """With the exchanges of rows that `lu` made."""
    x = x.expand((*broadcast_shape(x.shape[:-2], pivots.shape[:-1]), *x.shape[-2:]))
    for step in _steps(pivots.shape[-1])[:: -1 if inverse else 1]:
        x = swapped(x, step, _column(pivots, step).unsqueeze(-1))
    return x


def signed_diagonal(a: Tensor) -> Tensor:
    """Factors whose product is the determinant."""
    factors, pivots = lu(a)
    diagonal = indexing.diagonal(factors, 0, -2, -1)
    return where(pivots.eq(iota(a.shape[-1])), diagonal, -diagonal)


def determinant(a: Tensor) -> Tensor:
    return reductions.reduce("multiply", signed_diagonal(a), [-1]).squeeze(-1).astype(a.dtype)


def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, unit: bool = False) -> Tensor:
    """The `x` of `a x = b`. The other triangle of `a` is not read."""
    a, rows = a.astype("float64"), iota(a.shape[-1], -2, 2)
    x = b.astype("float64").expand((*broadcast_shape(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))
    for step in _steps(a.shape[-1])[:: -1 if upper else 1]:
        column = _column(a, step)
        known = _row(x, step) if unit else _row(x, step) / _row(column, step)
        rest = where(rows < step if upper else rows > step, x - column * known, x)
        x = where(rows.eq(step), known, rest)
    return x


def lu_solve(factors: Tensor, pivots: Tensor, b: Tensor, *, transposed: bool = False) -> Tensor:
    if not transposed:
        half = solve_triangular(factors, permuted(b, pivots), upper=False, unit=True)
        return solve_triangular(factors, half, upper=True)
    factors = products.transposed(factors)
    half = solve_triangular(factors, b, upper=False)
    return permuted(solve_triangular(factors, half, upper=True, unit=True), pivots, inverse=True)


def cholesky(a: Tensor) -> Tensor:
    """The lower factor, from the lower triangle. It holds NaN unless `a` is positive definite."""
    a = a.astype("float64")
    columns = iota(a.shape[-1], -1, 2)
    for step in _steps(a.shape[-1]):
        column = _column(a, step)
        column = column / _row(column, step).map("sqrt")
        rest = where(columns > step, a - column * products.transposed(column), a)
        a = where(columns.eq(step), column, rest)
    return indexing.triangle(a, 0, upper=False)


def reflectors(a: Tensor) -> tuple[Tensor, Tensor]:
    """LAPACK's QR: `R` with Householder's vectors below it, and their scales."""
    a, scales = a.astype("float64"), [full((*a.shape[:-2], 0), 0, "float64")]
    rows, columns = iota(a.shape[-2], -2, 2), iota(a.shape[-1], -1, 2)
    for step in _steps(min(a.shape[-2:])):
        column = _column(a, step)
        head, tail = _row(column, step), reductions.norm(where(rows > step, column, 0), 2, [-2])
        length = head.map("hypot", tail)
        new = where(tail.eq(0), head, where(head < 0, length, -length))
        scale = where(tail.eq(0), 0, (new - head) / new)
        vector = where(tail.eq(0), 0, column / (head - new))
        done = where(rows > step, vector, where(rows.eq(step), new, column))
        rest = where(columns > step, _reflected(a, vector, scale, step), a)
        a = where(columns.eq(step), done, rest)
        scales.append(scale.squeeze(-1))
    return a, indexing.concat(scales, -1)


def times_q(vectors: Tensor, scales: Tensor, x: Tensor, *, transposed: bool = False) -> Tensor:
    """The product of the reflectors' orthogonal matrix, or of its transpose, with `x`."""
    vectors, scales, x = (each.astype("float64") for each in (vectors, scales, x))
    x = x.expand((*vectors.shape[:-2], *x.shape[-2:]))
    for step in _steps(scales.shape[-1])[:: 1 if transposed else -1]:
        x = _reflected(x, _column(vectors, step), _column(scales, step).unsqueeze(-1), step)
    return x


def _reflected(x: Tensor, vector: Tensor, scale: Tensor, step: Tensor) -> Tensor:
    rows = iota(x.shape[-2], -2, 2)
    vector = where(rows > step, vector, rows.eq(step).astype(x.dtype))
    return x - vector * scale * reductions.total(vector * x, [-2])


def exponential(a: Tensor) -> Tensor:
    """Taylor's series of a small share of `a`, squared back. The sum is kept without its one."""
    halvings, terms = 20, 6
    small = a.astype("float64") / (1 << halvings)
    rest = small / terms
    for order in range(terms - 1, 0, -1):
        rest = (products.matmul(small, rest) + small) * constant([1 / order], "float64")
    for _ in range(halvings):
        rest = products.matmul(rest, rest) + 2 * rest
    return identity(a.shape[-2], a.shape[-1], "float64") + rest


def orthogonalised(a: Tensor) -> tuple[Tensor, Tensor]:
    """`a v`, whose columns are orthogonal, and the orthogonal `v`: Jacobi's one-sided method.

    The columns' norms are the singular values. All pairs of a round are turned at once.
    """
    *batch, rows, size = a.shape
    _steps(size)
    turns = identity(size, size, "float64").expand((*batch, size, size))
    both = indexing.pad(indexing.concat([a.astype("float64"), turns], -2), [0], [size % 2])
    places = np.arange(even := both.shape[-1])
    for step in range(GRAPH.sweeps * (even - 1)):
        last, meets = even - 1, step % (even - 1)
        partners = np.append((2 * meets - places[:-1]) % last, meets)
        partners[meets] = last
        other = indexing.take(both, constant(partners, "int32"), -1)
        ours, theirs = both.slice(-2, 0, rows), other.slice(-2, 0, rows)
        gap = reductions.total(theirs * theirs - ours * ours, [-2]) / 2
        overlap = reductions.total(ours * theirs, [-2])
        side = where(gap.eq(0), constant(np.sign(partners - places), "float64"), gap)
        tangent = overlap / where(
            side < 0, gap - gap.map("hypot", overlap), gap + gap.map("hypot", overlap)
        )
        tangent = where(overlap.eq(0), 0, tangent)
        both = (both - tangent * other) / (tangent * tangent + 1).map("sqrt")
    turned, turns = both.slice(-1, 0, size).split(-2, [rows, size])
    return turned, turns
