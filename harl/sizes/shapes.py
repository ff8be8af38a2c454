"""Shapes whose sizes vary, and reading their symbols' values off the shapes of real arrays."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from harl.sizes.ranges import Ranges, Sizes, holds
from harl.sizes.symbolic import symbols_of, value_of, varies

Shapes = Sequence[Sequence[int]]
MOST_NEIGHBOURS = 1024


@dataclass(frozen=True)
class Source:
    """An axis of one of the shapes, whose size is `factor * symbol + offset`."""

    number: int
    axis: int
    factor: int
    offset: int

    def solved(self, size: int) -> int:
        return size if (self.factor, self.offset) == (1, 0) else (size - self.offset) // self.factor


def sources_of(shapes: Shapes) -> dict[str, Source]:
    """For each symbol that has one. The first axis that is the symbol alone is preferred."""
    found: dict[str, list[Source]] = {}
    for number, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            if len(symbols := symbols_of(size)) == 1:
                ((name, symbol),) = symbols.items()
                offset, first = (value_of(size, {name: each}) for each in (0, 1))
                if first > offset and size == symbol.size * (first - offset) + offset:
                    found.setdefault(name, []).append(Source(number, axis, first - offset, offset))
    return {
        name: min(each, key=lambda s: (s.factor, abs(s.offset))) for name, each in found.items()
    }


def sizes_in(sources: Mapping[str, Source], shapes: Shapes) -> Sizes:
    return {name: each.solved(shapes[each.number][each.axis]) for name, each in sources.items()}


def shape_at(shape: Sequence[int], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(value_of(size, sizes) if varies(size) else size for size in shape)


def ranges_of(shapes: Shapes) -> Ranges:
    symbols = symbols_of(*(size for shape in shapes for size in shape))
    return {name: (each.low, each.high) for name, each in symbols.items()}


def around(sizes: Sizes, ranges: Ranges) -> Iterator[Sizes]:
    """These sizes, then their neighbours within the ranges, the nearest first."""
    yield sizes
    reach = max(int(MOST_NEIGHBOURS ** (1 / max(len(sizes), 1))) // 2, 1)
    moves = itertools.product(range(-reach, reach + 1), repeat=len(sizes))
    for move in sorted(moves, key=lambda steps: sum(map(abs, steps)))[1:MOST_NEIGHBOURS]:
        moved = {name: size + step for (name, size), step in zip(sizes.items(), move, strict=True)}
        if holds(ranges, moved):
            yield moved
