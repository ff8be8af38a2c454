"""A kernel's arguments, and whether its outputs agree with the reference's. No TVM."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from harl.core.dtypes import Array, numpy_dtype, roundings
from harl.measure.settings import CHECK


class Role(enum.Enum):
    INPUT = "input"
    """Read, and perhaps updated in place."""
    INDEX = "index"
    """Its values index another buffer."""
    OUTPUT = "output"
    UNKNOWN = "unknown"
    """All that is known is its shape: as an integer it may be an index or a divisor."""


@dataclass(frozen=True)
class Argument:
    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Role
    bound: int = 1
    """An index is less than this."""
    sample: Array | None = None
    weight: bool = False
    """A constant of a network, which has left the caches by its next use."""
    steers: bool = False
    """Whether an index follows from its values."""
    unusual: tuple[float, ...] = ()
    """Values for which the program is defined, and at which a kernel may go wrong, such as NaN."""
    wraps: bool = False
    """Whether it may hold any integer of its type."""
    ends: Sequence[Sequence[Sequence[int]]] = (((), ()), ((), ()))
    """Its places that the first and the last steps of some reductions read, first and later."""
    pairs: bool = False
    """Whether each of its integers holds two `bfloat16`."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Precision:
    """How a program rounds and reduces: its coarsest float type, and its longest reduction."""

    dtype: str = "float32"
    reduction: int = 1
    factors: int = 2
    """In a term of its sums."""
    tf32: bool = False
    library_maths: bool = False
    """Whether the kernel's `exp` and its like are another library's than the reference's."""
    selection: int = 0
    """The most terms that one reduction selects among, as a maximum or an `any` does."""
    logical: bool = False
    product: int = 0
    """The most factors of a product."""
    feedback: int = 0
    """The most terms of a sum in a scan's step."""
    sums: bool = True
    """Whether it has a sum of floats."""
    inexact: bool = False
    """Whether small integers may give it results that are rounded."""
    rounds: bool = False
    """Whether it has inexact steps, which a sum's order or a fused multiply-add may change."""
    peak: float = CHECK.low_peak
    """The largest made-up value."""
    takes_any_data: bool = True
    """False if its data may keep it from ending."""
    thorough: bool = False

    @property
    def epsilon(self) -> float:
        return float(ml_dtypes.finfo(numpy_dtype(self.dtype)).eps)

    @property
    def tolerance(self) -> float:
        epsilons = roundings(self.reduction) + CHECK.library_epsilons * self.library_maths
        return min(self.epsilon * epsilons + CHECK.tf32_error * self.tf32, CHECK.max_tolerance)

    @property
    def room(self) -> float:
        """The deviation that a term may have, if the longest sum is to stay an exact integer."""
        return 2 / self.epsilon / CHECK.safety_sigmas / math.sqrt(self.reduction or 1)


def mismatch(
    name: str, actual: Array, expected: Array, precision: Precision, slack: Array | None = None
) -> str | None:
    """Where and how an output is wrong; None if it is right. `slack` is from `slack_of`."""
    bits = f"u{expected.itemsize}"
    if np.array_equal(actual.view(bits), expected.view(bits)):
        return None
    if not (wrong := wrong_elements(actual, expected, precision, slack)).any():
        return None
    first = np.unravel_index(np.argmax(wrong), wrong.shape)
    return (
        f"wrong output: {wrong.sum()} of the {wrong.size} elements of {name} differ; "
        f"{name}{[int(i) for i in first]} is {actual[first]}, not {expected[first]}"
    )


def wrong_elements(
    actual: Array, expected: Array, precision: Precision, slack: Array | None
) -> Array:
    wrong: Array = actual != expected
    if expected.dtype.kind not in "iub" and (wrong := wrong & ~_both_nan(actual, expected)).any():
        wrong = beyond_tolerance(actual.astype(np.float64), expected.astype(np.float64), precision)
    if slack is not None and wrong.any():
        with np.errstate(invalid="ignore"):
            wrong &= ~(abs(actual.astype(np.float64) - expected.astype(np.float64)) <= slack)
    return wrong


def _both_nan(a: Array, b: Array) -> Array:
    return np.asarray(np.isnan(a) & np.isnan(b))


def margin_of(expected: Array, precision: Precision, slack: Array | None) -> Array:
    """How far each element of a float output may be off. It is kept, as it is slow to compute."""
    allowed = np.fmax(
        _allowed_error(expected.astype(np.float64), precision), 0 if slack is None else slack
    )
    with np.errstate(over="ignore"):
        margin = (allowed * 0.99).astype(expected.dtype)
    return np.where(np.isfinite(expected) & np.isfinite(margin), margin, 0)


def is_within(actual: Array, expected: Array, margin: Array) -> bool:
    """If it is, there is no `mismatch`."""
    with np.errstate(all="ignore"):
        others = ~(abs(actual - expected) <= margin)
    return np.array_equal(actual[others], expected[others], equal_nan=True)


def slack_of(expected: Array, nudged: Sequence[Array], precision: Precision) -> Array | None:
    """How far each element may be off for its sensitivity. None if the tolerance covers that.

    `nudged` are the reference's outputs for inputs that differ by about a sum's rounding. Where
    terms cancel, one element may stay by chance, so the largest small move counts for all. One that
    jumps, as at a comparison, counts only for itself.
    """
    wide = expected.astype(np.float64)
    with np.errstate(all="ignore"):
        moves = np.nan_to_num(np.max([abs(x.astype(np.float64) - wide) for x in nudged], 0), nan=0)
        moved = moves > (0 if expected.dtype.kind in "iub" else _allowed_error(wide, precision) / 4)
    if not moved.any():
        return None
    largest = np.max(abs(wide), where=np.isfinite(wide), initial=0)
    is_small = moved & ((moves < CHECK.jump * largest) | (moves < CHECK.jump))
    slack: Array = CHECK.slack * np.maximum(moves * moved, moves.max(where=is_small, initial=0))
    return slack


def safe_bounds(expected: Array, precision: Precision) -> list[Array]:
    """An output between these two is right. Where a right one is likely to be equal, only one."""
    if expected.dtype.kind in "iub":
        return [expected]
    if _whole_numbers((wide := expected.astype(np.float64))[~np.isnan(expected)]):
        return [expected]
    bounds = []
    with np.errstate(all="ignore"):
        for sign in (-1, 1):
            bound = (wide + sign * _allowed_error(wide, precision) / 2).astype(expected.dtype)
            unsafe = ~np.isfinite(wide) | beyond_tolerance(
                bound.astype(np.float64), wide, precision
            )
            bounds.append(np.where(unsafe, expected, bound))
    return bounds


def beyond_tolerance(actual: Array, expected: Array, precision: Precision) -> Array:
    with np.errstate(invalid="ignore"):
        close = np.isfinite(expected) & (
            abs(actual - expected) <= _allowed_error(expected, precision)
        )
    beyond: Array = ~(close | (actual == expected) | _both_nan(actual, expected))
    return beyond


def _allowed_error(expected: Array, precision: Precision) -> Array:
    sizes = abs(expected[np.isfinite(expected)])
    # The median, because an element that the program doesn't write still holds its poison.
    scale = np.median(sizes[sizes > 0]) if sizes.any() else 0.0
    allowed: Array = precision.tolerance * (abs(expected) + scale)
    if _whole_numbers(sizes):
        # Sums of small integers are exact in any order, and one lost term is off by at least 1.
        allowed = np.where(abs(expected) < 1 / precision.epsilon, np.minimum(allowed, 0.5), allowed)
    return allowed


def _whole_numbers(values: Array) -> bool:
    return bool((values == values.round()).all())
