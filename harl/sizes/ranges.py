"""Ranges of sizes, as they are given and typed, and their division into cells.

Each cell gets a kernel of its own, a variant, which is right at any size from the cell's on.
"""

import itertools
import math
import numbers
import operator
import random
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from harl.core.errors import HarlError, suggestion
from harl.sizes.settings import RANGES
from harl.sizes.symbolic import UNBOUNDED

if TYPE_CHECKING:
    from harl.core.dtypes import Array

Ranges = dict[str, tuple[int, int]]
"""By name, with both ends included."""
Sizes = dict[str, int]
"""A value for each name."""
_TYPED = re.compile(r"([+-]?[0-9]{1,18})(?:\s*(?:\.\.\.?|\u2026|-|\u2013|:)\s*([+-]?[0-9]{1,18}))?")


@dataclass(frozen=True)
class Coverage:
    """How far a network's ranges are tuned for, where they have no end, and their usual sizes."""

    tuned: Ranges
    usual: Ranges

    @classmethod
    def of(cls, ranges: Ranges) -> "Coverage":
        return cls(ranges, ranges)


def checked(given: object) -> Ranges:
    """From what `ranges=` may be. One number is a range of one size."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise HarlError("ranges must be a dict by name, such as {'m': (1, 512)}.")
    return {name: checked_range(name, value) for name, value in given.items()}


def checked_range(name: str, given: object) -> tuple[int, int]:
    if isinstance(given, range) and given.step == 1:
        given = given.start, given.stop - 1
    ends: Sequence[Any] = given if isinstance(given, list | tuple) else [given] * 2
    whole = all(isinstance(end, numbers.Integral) and not isinstance(end, bool) for end in ends)
    if len(ends) != 2 or not whole:
        raise HarlError(f"The range of {name} is {given!r}. Give its two ends, as in (1, 512).")
    low, high = (operator.index(end) for end in ends)
    if low > high:
        raise HarlError(f"The range of {name}, {low}..{high}, is empty: its lower end goes first.")
    if low < 1 or high >= UNBOUNDED:
        raise HarlError(f"The range of {name}, {low}..{high}, must lie in 1..{UNBOUNDED - 1:,}.")
    return low, high


def parse_range(name: str, text: str) -> tuple[int, int]:
    if not (match := _TYPED.fullmatch(text.strip())):
        raise HarlError(f"Can't read {text!r} as the range of {name}. Type it as 1..512.")
    return checked_range(name, (int(match[1]), int(match[2] or match[1])))


def parse_ranges(texts: Sequence[str]) -> Ranges:
    """From `m=1..512`."""
    found: Ranges = {}
    for text in texts:
        name, _, ends = map(str.strip, text.rpartition("="))
        if not name or name in found:
            raise HarlError(f"Can't read {text!r}. Type each range once, as in --range m=1..512.")
        found[name] = parse_range(name, ends)
    return found


def require_known(ranges: Ranges, names: Collection[str]) -> None:
    for name in ranges.keys() - {*names}:
        known = f"Those that can vary are {', '.join(names)}." if names else "None is symbolic."
        raise HarlError(f"There is no dimension {name!r}.{suggestion(name, names)} {known}")


def text_of(ranges: Ranges) -> str:
    return ", ".join(f"{name}={low}..{high}" for name, (low, high) in ranges.items())


def cells_of(ranges: Ranges, most: int) -> list[Ranges]:
    """A geometric grid. The last name's cells follow one another."""
    ratios = {name: high / max(low, 1) for name, (low, high) in ranges.items()}
    counts = dict.fromkeys(ranges, 1)
    while widths := {name: ratios[name] ** (1 / count) for name, count in counts.items()}:
        name = max(widths, key=widths.__getitem__)
        grown = math.prod(counts.values()) // counts[name] * (counts[name] + 1)
        if widths[name] <= RANGES.widest_ratio or grown > most:
            break
        counts[name] += 1
    sides = []
    for name, (low, high) in ranges.items():
        cuts = _spaced(low, high, counts[name])[1:-1]
        ends = sorted({low - 1, *(int(cut + 1e-6) for cut in cuts), high})
        sides.append([(before + 1, end) for before, end in itertools.pairwise(ends)])
    return [dict(zip(ranges, cell, strict=True)) for cell in itertools.product(*sides)]


def middle_of(cell: Ranges) -> Sizes:
    return {name: (low + high + 1) // 2 for name, (low, high) in cell.items()}


def measured_in(cell: Ranges) -> list[Sizes]:
    """Both ends, and an odd size between, which leaves every tile an edge."""
    odd = {n: min(math.isqrt(low * high) + 1 | 1, high) for n, (low, high) in cell.items()}
    low, high = ({name: max(ends[side], 1) for name, ends in cell.items()} for side in (0, 1))
    return list({str(each): each for each in (low, odd, high)}.values())


def corners_of(ranges: Ranges) -> list[Sizes]:
    """Those that are measured, then each name's two ends beside the others' opposite ones."""
    found = measured_in(ranges)
    for name, side in itertools.product(ranges, (0, 1)):
        found.append({each: ends[side ^ (each != name)] for each, ends in ranges.items()})
    return list({str(each): each for each in found}.values())


def along(ranges: Ranges, count: int) -> list[Sizes]:
    """Up to so many, from all the lower ends to all the upper ones, in even ratios."""
    columns = [_spaced(low, high, count - 1) for low, high in ranges.values()]
    rows = dict.fromkeys(tuple(round(each[n]) for each in columns) for n in range(count))
    return [dict(zip(ranges, row, strict=True)) for row in rows]


def drawn_from(ranges: Ranges, count: int = RANGES.draws) -> list[Sizes]:
    """Evenly on a logarithmic scale, and the same each time."""
    shuffled = random.Random(0).sample
    columns = [
        shuffled([size + 1e-6 for size in _spaced(low, high + 1, count)[:-1]], count)
        for low, high in ranges.values()
    ]
    return [dict(zip(ranges, map(int, row), strict=True)) for row in zip(*columns, strict=True)]


def holds(cell: Ranges, sizes: Sizes) -> bool:
    return all(low <= sizes[name] <= high for name, (low, high) in cell.items())


def resized(sample: "Array", shape: Sequence[int]) -> "Array":
    """Cut or repeated along each axis."""
    for axis, size in enumerate(shape):
        sample = (
            sample if sample.shape[axis] == size else sample.take(range(size), axis, mode="wrap")
        )
    return sample


def _spaced(low: int, high: int, steps: int) -> list[float]:
    """From end to end, in even ratios."""
    return [max(low, 1) * (high / max(low, 1)) ** (n / steps) for n in range(steps + 1)]
