"""Arm's matrix instructions. Each multiplies two rows by two columns, over two steps.

A register holds such a square of sums, so two of them stand for two rows of a vector.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from harl.kernels.builder import Builder
from harl.kernels.cpu.matrices import Grid
from harl.kernels.expr import Expr, Var, const, index, substituted
from harl.kernels.nest import Value
from harl.kernels.tile import Totals

Step = tuple[Expr, ...]
_HALVES = (0, 1, 4, 5), (2, 3, 6, 7)
"""The lanes of two rows that make the two squares, and those of the squares that make the rows."""
_COLUMNS = (0, 4, 1, 5), (2, 6, 3, 7)


def sums(
    builder: Builder,
    grid: Grid,
    iterations: Iterable[Sequence[Step]],
    after_step: Callable[[dict[Var, Expr]], None],
) -> dict[Expr, Value]:
    """The vector of each cell. An odd last row is paired with itself."""
    rows, axes, whole = grid.rows, grid.first.axes, builder.lane(4, index(4))
    pairs = list(zip(rows[::2], [*rows[1::2], rows[-1]], strict=False))

    def vector(x: Expr, lanes: int = 4) -> Value:
        return builder.spread(builder.value(x), lanes)

    def squares(two: Sequence[Value]) -> list[Value]:
        return [builder.shuffle(two, picks) for picks in _HALVES]

    def at(x: Expr, step: Step) -> Expr:
        return substituted([x], dict(zip(axes, step, strict=True)))[0]

    starts = ([vector(grid.start(a, b)) for a in pair] for pair in pairs for b in grid.vectors)
    totals = Totals(
        builder, [(builder.variable(x, whole), whole) for s in starts for x in squares(s)]
    )
    zero = const(0, "int32")
    for steps in iterations:
        current = list(map(builder.value, totals.read()))
        for first, *second in _in_pairs(steps):
            both = (*first[:-1], first[-1] + builder.lane(2, index(2))) if second else first
            columns = []
            for b in grid.vectors:
                two = [vector(at(b, first)), vector(at(b, *second) if second else zero)]
                columns += [builder.shuffle(two, picks) for picks in _COLUMNS]
            old, current = iter(current), []
            for pair in pairs:
                left = builder.shuffle([vector(at(a, both), 2) for a in pair], range(4))
                left = left if second else builder.shuffle([left, vector(zero)], (0, 4, 2, 4))
                current += [builder.compute(f"{grid.op}.mmla", left, x, next(old)) for x in columns]
            for step in (first, *second):
                after_step(dict(zip(axes, step, strict=True)))
        totals.write([builder.variable(each, whole) for each in current])
    ends, found = map(builder.value, totals.read()), dict[Expr, Value]()
    for pair in pairs:
        for b in grid.vectors:
            own = squares([next(ends), next(ends)])
            found |= {grid.cells[a, b]: each for a, each in zip(pair, own, strict=True)}
    return found


def _in_pairs(steps: Sequence[Step]) -> Iterator[Sequence[Step]]:
    """A step that no next one of its loop follows is taken alone."""
    left = list(steps)
    while left:
        count = 1 + (left[1:2] == [(*left[0][:-1], left[0][-1] + 1)])
        yield left[:count]
        del left[:count]
