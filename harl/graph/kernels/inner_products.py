"""A product with constant weights, by Winograd's inner product (1968), for a CPU with spare adders.

`a0 * w0 + a1 * w1` is `(a0 + w1) * (a1 + w0) - a0 * a1 - w0 * w1`. The last two terms belong to
the row and to the column, so two additions and one multiply-add make two products. A step takes
such a pair and one plain product, which keeps two adders and two multipliers equally busy.

The sums mix data with weights, so both are first scaled to about one, by powers of two (Brent,
1970). An output's error is then as if each weight had moved by a few epsilons of the weights'
typical size in its row and column. No row affects another. One with an infinity gives NaNs.
"""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harl.core.dtypes import Array
from harl.core.hardware import Hardware
from harl.graph.kernels.fused import fused, program_of
from harl.graph.kernels.planned import planned
from harl.graph.kernels.recipe import Recipe
from harl.graph.kernels.scaled_rows import scaled_rows, width_for
from harl.graph.ops.primitives import Contract, Map
from harl.graph.ops.tensor import Tensor, constant, node, placeholder
from harl.graph.passes.fusion import Kernel, kernel_of
from harl.graph.settings import INNER_PRODUCTS
from harl.kernels.program import Program
from harl.kernels.rewrites import rewritten
from harl.kernels.rewrites.winograd import fewest_products

_SHARE = 2 / 3
"""Of the plain sum's multiplications."""


class _Weights(NamedTuple):
    """The original's are `scaled` times the scales of its terms and of its columns."""

    scaled: Array
    """[terms, columns]"""
    of_terms: Array
    of_columns: Array


def inner_products(
    kernel: Kernel, name: str, hardware: Hardware, known: dict[Hashable, Tensor]
) -> list[Recipe] | None:
    """A kernel that scales the rows, and then the product. None if that doesn't promise.

    `known` holds the scaled rows of earlier products, which this one may share.
    """
    product = next((t for t in kernel.members if isinstance(t.op, Contract)), None)
    if (
        product is None
        or not isinstance(op := product.op, Contract)
        or not _suits(product, op, hardware)
    ):
        return None
    machine = hardware.cores, hardware.vector_bytes
    if op.windowed:  # Winograd's form of a convolution may save more.
        plain = program_of(kernel)
        if isinstance(plain, str) or fewest_products(rewritten(plain, (), *machine)) < _SHARE:
            return None
    (data, panels), rank = product.operands, product.rank - 1
    assert panels.value is not None
    matrix = np.moveaxis(panels.value, 0, -2).reshape(-1, len(panels.value) * panels.shape[-1])
    if (weights := _equilibrated(matrix[:, : product.shape[-1]])) is None:
        return None
    terms, third = data.shape[rank:], math.ceil(data.shape[-1] / 3)
    of_terms = constant(weights.of_terms.reshape(terms)).of_rank(data.rank)
    lanes = hardware.lanes(4)
    first = _kernel_of(node(Map("multiply"), [data, of_terms], data.shape, "float32"), kernel)
    rows = placeholder("rows", (*data.shape[:-1], width_for(terms[-1], lanes)), "float32")
    rows = known.setdefault((data, rank, weights.of_terms.tobytes()), rows)
    sums = _sums(rows, weights, terms[:-1], third, panels.shape[-1], lanes)
    new = {product: sums}
    for t in kernel.members[kernel.members.index(product) + 1 :]:
        new[t] = replace(t, operands=tuple(new.get(each, each) for each in t.operands))
    second = _kernel_of(new[kernel.result], kernel, rows)

    def scaling() -> Program:
        program = program_of(first)
        assert not isinstance(program, str), program
        return rewritten(scaled_rows(program, rank, lanes), ("keep",), *machine)

    return [
        planned("scale_rows", (first.key(), rank), scaling, [*first.parameters, rows], hardware),
        Recipe(name, second.key(), lambda: fused(second), second.parameters, [kernel.result]),
    ]


def _suits(product: Tensor, op: Contract, hardware: Hardware) -> bool:
    """Whether it is a plain product of rows and of weights in panels, and is large enough."""
    (data, panels), rank = product.operands, product.rank - 1
    is_plain = op.left == (*op.result[:-1], *op.terms) and op.right == (*op.terms, *op.result[-1:])
    if "adders" not in hardware.extensions or data.dtype != "float32" or panels.value is None:
        return False
    if not is_plain or op.panel is None or data.shape != (*product.shape[:-1], *panels.shape[1:-1]):
        return False
    (*rows, columns), terms = product.shape, math.prod(data.shape[rank:])
    # In a core's multiply-adds of vectors, for each row.
    direct = terms * columns / hardware.lanes(4)
    filled = 3 * math.ceil(data.shape[-1] / 3) / data.shape[-1]
    cost = direct * (
        filled * _SHARE + INNER_PRODUCTS.term_cost / columns + INNER_PRODUCTS.sum_cost / terms
    )
    cost += INNER_PRODUCTS.row_cost + INNER_PRODUCTS.kernel_cost * hardware.cores / math.prod(rows)
    return math.prod(rows) >= INNER_PRODUCTS.min_rows and cost < INNER_PRODUCTS.min_saving * direct


@np.errstate(all="ignore")
def _equilibrated(matrix: Array) -> _Weights | None:
    """None if some are extreme, or if a column's outputs rest on a few of its weights.

    Rounding would then count in outputs that the original computes exactly, as of a pruned layer.
    """
    squares, of_terms = np.square(matrix), np.ones(len(matrix), np.float32)
    for _ in range(2):
        of_columns = _inverse(of_terms) @ squares / max(int(np.count_nonzero(of_terms)), 1)
        of_terms = squares @ _inverse(of_columns) / max(int(np.count_nonzero(of_columns)), 1)
    # Terms of like sizes get equal scales, so that products of the same rows can share those.
    of_terms = np.exp2(np.trunc(np.log2(of_terms) / 4) * 2)
    of_columns = np.exp2(np.rint(np.log2(of_columns) / 2))
    # Random signs keep the products of data of one sign from adding up.
    of_terms *= np.random.default_rng(0).choice([-1, 1], len(of_terms))
    scaled = np.multiply(matrix, _inverse(of_terms)[:, None], out=squares)
    scaled *= _inverse(of_columns)
    for axis, scales in enumerate((of_terms, of_columns)):
        used, sizes = scales != 0, abs(np.log2(abs(scales)))
        if not used.any() or not (sizes[used] < 40).all() or matrix.compress(~used, axis).any():
            return None
    spread = np.count_nonzero(abs(scaled) > INNER_PRODUCTS.small_weight, 0)[of_columns != 0]
    if (spread < INNER_PRODUCTS.least_spread * np.count_nonzero(of_terms)).any():
        return None
    largest = abs(of_terms).max()  # So that no data overflow.
    return _Weights(scaled, of_terms / largest, of_columns * largest)


def _inverse(x: Array) -> Array:
    return np.where(x == 0, 0, 1 / x)


def _sums(
    rows: Tensor, weights: _Weights, taps: tuple[int, ...], third: int, width: int, lanes: int
) -> Tensor:
    lead, columns = rows.shape[: -1 - len(taps)], len(weights.of_columns)
    matrix = weights.scaled.reshape(*taps, -1, columns)
    gaps = [(0, 0)] * len(taps) + [(0, 3 * third - matrix.shape[-2]), (0, -columns % width)]
    matrix = np.pad(matrix, gaps) if np.any(gaps) else matrix
    thirds = matrix.reshape(-1, 3, third, matrix.shape[-1])
    of_columns = np.einsum("tkn,tkn->n", thirds[:, 0], thirds[:, 1], dtype=float)[:columns]
    panels = np.moveaxis(matrix.reshape(*taps, 3, third, -1, width).swapaxes(-3, -4), -2, 0)
    *outer, part, step, column = range(rows.rank + 2)
    labels = (
        (*outer, part, step),
        (*outer[len(lead) :], step, part, column),
        (*outer[: len(lead)], column),
    )
    units = np.eye(rows.rank, dtype=int)

    def view(shape: tuple[int, ...], steps: list[Array], start: int) -> Tensor:
        return rows.view(shape, np.array(steps).tolist(), (units[-1] * start).tolist())

    left = view((*rows.shape[:-1], 3, third), [*units[:-1], units[-1] * third, units[-1]], 0)
    op = Contract(*labels, panel=width, in_pairs=True)
    sums = node(op, [left, constant(panels)], (*lead, columns), "float32")
    own, scale = (
        view((*lead, 1), [*units[: len(lead)], 0 * units[0]], rows.shape[-1] - n * lanes)
        for n in (2, 1)
    )
    return (sums - own - constant(of_columns, "float32")) * constant(weights.of_columns) * scale


def _kernel_of(result: Tensor, old: Kernel, *more: Tensor) -> Kernel:
    """It reads the old kernel's parameters, new constants, and `more`."""
    stored = {*old.parameters, *more}
    return kernel_of(result, lambda t: t in stored or t.value is not None)
