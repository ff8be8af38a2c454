"""The data that kernels are run on, and whether their outputs agree. No TVM."""

import enum
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from harl.core.dtypes import Array, DType, numpy_dtype, roundings
from harl.measure.settings import CHECK


class Role(enum.Enum):
    INPUT = "input"
    """Read, and perhaps updated in place."""
    INDEX = "index"
    """Its values index another buffer."""
    OUTPUT = "output"
    UNKNOWN = "unknown"
    """All that is known is its shape: as an integer it may be an index or a divisor."""


class Domain(enum.Enum):
    """Made-up floats. Each is tried where the one before gives mostly NaN, as `log` would."""

    SIGNED = 0
    POSITIVE = 1
    FRACTIONS = 2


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

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Precision:
    """How a program rounds: its coarsest float type, and the most terms that meet in one sum."""

    dtype: str = "float32"
    reduction: int = 1
    fast_math: bool = False
    """TVM compiles CUDA with approximate functions and division."""
    tf32: bool = False

    @property
    def epsilon(self) -> float:
        return float(ml_dtypes.finfo(numpy_dtype(self.dtype)).eps)

    @property
    def tolerance(self) -> float:
        error = self.epsilon * roundings(self.reduction) + CHECK.fast_math_error * self.fast_math
        return min(error + CHECK.tf32_error * self.tf32, CHECK.max_tolerance)


def digest_of_samples(arguments: Sequence[Argument]) -> str | None:
    samples = [each.sample.tobytes() for each in arguments if each.sample is not None]
    return hashlib.sha256(b"".join(samples)).hexdigest()[:16] if samples else None


def initial_values(
    argument: Argument,
    precision: Precision,
    rng: np.random.Generator,
    domain: Domain = Domain.SIGNED,
) -> Array:
    dtype, size = numpy_dtype(argument.dtype), math.prod(argument.shape)
    values: Array
    if argument.sample is not None:
        values = argument.sample
    elif argument.role is Role.OUTPUT:
        values = _poison(dtype, size)
    elif argument.role is Role.INDEX:
        values = rng.integers(min(argument.bound, np.iinfo(dtype).max), size=size)
    elif dtype.kind == "b":
        values = rng.integers(2, size=size)
    elif dtype.kind in "iu" and argument.role is Role.UNKNOWN:
        values = np.ones(size, dtype)
    else:
        values = _small_integers(size, precision, rng)
        values = abs(values) if dtype.kind == "u" or domain is not Domain.SIGNED else values
        values = values / 4 if domain is Domain.FRACTIONS and dtype.kind not in "iu" else values
    return np.array(values, dtype, order="C").reshape(argument.shape)


def mismatch(name: str, actual: Array, expected: Array, precision: Precision) -> str | None:
    """Where and how an output is wrong; None if it is right."""
    if actual.tobytes() == expected.tobytes():
        return None
    if expected.dtype.kind in "iub":
        wrong = actual != expected
    else:
        wrong = _beyond_tolerance(actual.astype(np.float64), expected.astype(np.float64), precision)
    if not wrong.any():
        return None
    first = np.unravel_index(np.argmax(wrong), wrong.shape)
    return (
        f"wrong output: {wrong.sum()} of the {wrong.size} elements of {name} differ; "
        f"{name}{[int(i) for i in first]} is {actual[first]}, not {expected[first]}"
    )


def safe_bounds(expected: Array, precision: Precision) -> list[Array]:
    """An output between these two is right. Where a right one is likely to be equal, only one."""
    if expected.dtype.kind in "iub" or _whole_numbers(wide := expected.astype(np.float64)):
        return [expected]
    bounds = []
    with np.errstate(all="ignore"):
        for sign in (-1, 1):
            bound = (wide + sign * _allowed_error(wide, precision) / 2).astype(expected.dtype)
            unsafe = ~np.isfinite(wide) | _beyond_tolerance(
                bound.astype(np.float64), wide, precision
            )
            bounds.append(np.where(unsafe, expected, bound))
    return bounds


def _beyond_tolerance(actual: Array, expected: Array, precision: Precision) -> Array:
    with np.errstate(invalid="ignore"):
        close = np.isfinite(expected) & (
            abs(actual - expected) <= _allowed_error(expected, precision)
        )
    beyond: Array = ~(close | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))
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


def _small_integers(size: int, precision: Precision, rng: np.random.Generator) -> Array:
    """Signed, and small enough that a sum of their products stays an integer that the type holds.

    None is zero, which would hide a factor or be divided by, unless the sum is too long otherwise.
    """
    room = 2 / precision.epsilon / CHECK.safety_sigmas / math.sqrt(precision.reduction)
    magnitudes = [1, 2, 3] if room >= 14 / 3 else [1]
    choices = np.array([*magnitudes, *(-m for m in magnitudes)], np.int8)
    values: Array = choices[rng.integers(len(choices), size=size, dtype=np.int8)]
    return values if room >= 1 else values * (rng.random(size) < room)


def _poison(dtype: DType, size: int) -> Array:
    """Huge values of both signs. A NaN would be lost in a maximum, or match an expected NaN."""
    if dtype.kind == "b":
        return np.arange(size) % 2
    limits = np.iinfo(dtype) if dtype.kind in "iu" else ml_dtypes.finfo(dtype)
    values = np.full(size, limits.max, dtype)
    values[1::2] = limits.min
    return values
