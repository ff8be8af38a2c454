"""The rows that Winograd's inner product multiplies, each scaled to about one by a power of two.

Along the last axis lie a row's terms, and zeros up to a multiple of three. Then come a vector of
its sum of `a0 * a1`, where those are the first two thirds, and a vector of its scale.
"""

import math
from collections.abc import Callable

import numpy as np

from harl.kernels.expr import (
    Buffer,
    Expr,
    Reduction,
    Var,
    apply,
    axis,
    bitcast,
    const,
    index,
    load,
    select,
)
from harl.kernels.program import Program, Stage, folded
from harl.kernels.rewrites.products import at

_EXPONENT, _SMALLEST = 0x7F800000, float(np.finfo(np.float32).tiny)
_USUAL = 2.0**-60, 2.0**100
"""A sum of squares between these has neither vanished nor overflowed."""
_ZERO = const(0, "float32")


def width_for(terms: int, lanes: int) -> int:
    """Of the last axis, if it has so many terms."""
    return (math.ceil(3 * math.ceil(terms / 3) / lanes) + 2) * lanes


def scaled_rows(plain: Program, rank: int, lanes: int) -> Program:
    """`plain` has one stage, whose first axes, so many, tell its rows apart."""
    (stage,) = plain.stages
    (*outer, last), (value,) = stage.axes, stage.values
    lead, count, width = outer[:rank], last.extent.value, width_for(last.extent.value, lanes)
    statistics = _statistics(stage, rank)
    inverse, own, scale = (load(each, lead) for each in statistics.outputs)
    column = axis("column", width)
    ends = select(column < width - lanes, select(column < width - 2 * lanes, 0, own), scale)
    value = select(column < count, at(value, {last: column}) * inverse, ends)
    rows = Buffer(stage.name, "float32", (*(each.extent for each in outer), index(width)))
    copy = Stage((rows,), (*outer, column), (value,))
    return Program((*plain.arguments[:-1], rows), (statistics, copy))


def _statistics(stage: Stage, rank: int) -> Stage:
    """Each row's inverse scale, its sum of pairs, and its scale. Ordinary data take one pass."""
    lead = [axis(each.value, each.extent) for each in stage.axes[:rank]]
    *taps, count = (each.extent.value for each in stage.axes[rank:])
    third = math.ceil(count / 3)

    def fold(op: str, term: Callable[..., Expr], needed: Expr | None = None) -> Expr:
        """`term` gets an element of each third. The last third may overlap the one before."""
        *outer, step = steps = [axis("step", size) for size in (*taps, third)]
        places = ((*lead, *outer, step + first) for first in (0, third, count - third))
        x = (
            at(stage.values[0], dict[Var, Expr](zip(stage.axes, own, strict=True)))
            for own in places
        )
        found = Reduction.of(folded(op, steps, term(*x), _ZERO).args[0])
        first = found.extents[0] if needed is None else select(needed, found.extents[0], 0)
        return found._replace(extents=(first, *found.extents[1:])).results()[0]

    squares = fold("add", lambda a, b, c: apply("fma", a, a, apply("fma", b, b, c * c)))
    is_usual = (squares > _USUAL[0]) & (squares < _USUAL[1])
    peak = fold("max", lambda *x: _largest([apply("abs", each) for each in x]), ~is_usual)
    # Twice the mean square, since the exponent is rounded down.
    size = select(is_usual, apply("sqrt", squares * (2 / count / math.prod(taps))), peak)
    scale = bitcast(bitcast(apply("max", size, _SMALLEST), "int32") & _EXPONENT, "float32")
    inverse = 1 / scale
    usual = fold("add", lambda a, b, _: a * b) * inverse * inverse
    own = select(
        is_usual, usual, fold("add", lambda a, b, _: a * inverse * (b * inverse), ~is_usual)
    )
    shape = tuple(each.extent for each in lead)
    outputs = tuple(Buffer(name, "float32", shape) for name in ("inverse", "own", "scale"))
    return Stage(outputs, tuple(lead), (inverse, own, select(apply("eq", size, 0), 0, scale)))


def _largest(sizes: list[Expr]) -> Expr:
    return apply("max", apply("max", sizes[0], sizes[1]), sizes[2])
