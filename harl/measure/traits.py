"""What a program does with its data, which decides the inputs that can show a fault in it."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import ml_dtypes
import numpy as np

from harl.core.dtypes import extremes, is_float, is_integer, is_narrow, numpy_dtype
from harl.measure.check import Argument, Precision, Role
from harl.measure.settings import CHECK
from harl.sizes.ranges import Sizes

Element = tuple[int, int]
"""An argument's number, and a place in its flattened data."""


class Reduced(NamedTuple):
    """A reduction or a scan of more than one step."""

    reducer: str | None
    """`add` or `mul`. None for one that selects among its terms, as a maximum or an `any` does."""
    length: int
    results: int
    dtypes: Sequence[str]
    is_product: bool
    """Whether each term is a product of two operands."""
    feedback: int = 0
    """Of a scan of floats, in which a rounding may grow: the most terms of a sum in one step."""


class Traits(ABC):
    """Only a `thorough` check has extreme values, and probes for the ends of reductions.

    The reference and the kernel are `alike` if one compiler makes both for one CPU. A subclass
    reads the attributes below off one form of program.
    """

    _reductions: list[Reduced]
    _stages: int
    _stored: set[str]
    """The types of what its stages store."""
    _compared: set[float]
    """The constants that it compares data with."""
    _adds: bool
    """Whether a reduction adds floats."""
    _has_calls: bool
    _is_inexact: bool
    """Whether it has a quotient, a function, or a constant of many bits."""
    _may_fuse_products: bool
    """Whether inlining can make a multiply-add of a product of floats."""
    _clamps: bool
    """Whether it takes the minimum or the maximum of two floats."""
    _has_fragile_integers: bool
    """A CPU traps on a division by zero, and a shift by the type's width is undefined."""
    _takes_any_data = True
    _is_attention = False

    def __init__(self, *, thorough: bool, alike: bool) -> None:
        self._thorough, self._alike = thorough, alike

    @abstractmethod
    def _masked(self) -> set[int]:
        """The arguments that a sum multiplies by a border of zeros. Those terms may be skipped."""

    @abstractmethod
    def _converts(self, source: Callable[[str], bool], result: Callable[[str], bool]) -> bool:
        """Whether it converts data from one kind of type to another."""

    @abstractmethod
    def _reads(
        self, end: int, sizes: Sizes, rng: np.random.Generator
    ) -> Iterator[Iterator[Element]]:
        """For the `_probed_outputs` of each reduction, what the first or the last step reads."""

    @cached_property
    def precision(self) -> Precision:
        floats = [Precision(dtype) for dtype in self._stored if is_float(dtype)] or [Precision()]
        coarsest = max(floats, key=lambda each: each.epsilon)
        selecting, sums, products = map(self._those, (None, "add", "mul"))
        # Under `exp`, a large score's rounding would count. A sum of peaks is to stay exact.
        peak = max(CHECK.peak, *(4 * abs(each) for each in [0, *self._thresholds]))
        if self._sums:
            peak = max(coarsest.epsilon**-0.5 / 3 * (not self._has_calls), CHECK.low_peak)
        # Sums of sums may leave the integers that their type holds. An input's deviation is 2.2.
        deviation = 2.2 * math.prod(2.2 * math.sqrt(each.length) for each in sums)
        outgrows = len(sums) > 1 and CHECK.safety_sigmas * deviation * coarsest.epsilon > 1
        inexact = self._is_inexact and not self._is_exact
        return Precision(
            coarsest.dtype,
            max((each.length for each in self._reductions), default=1),
            factors=1 + all(each.is_product for each in sums),
            selection=max((each.length for each in selecting), default=0)
            * (not self._is_attention),
            logical=any(each.dtypes[0] == "bool" for each in selecting),
            product=max((each.length for each in products), default=0),
            feedback=self._feedback,
            sums=self._sums,
            inexact=self._is_inexact or outgrows or bool(self._feedback or products),
            rounds=bool(self._feedback)
            or (outgrows and self._sums)
            or (inexact and (self._sums or self._stages > 1)),
            peak=peak,
            takes_any_data=self._takes_any_data,
            thorough=self._thorough,
        )

    def described(self, arguments: Sequence[Argument], sizes: Sizes) -> list[Argument]:
        """With the extreme values that each may hold, and the places that its reductions end at."""
        if not self._thorough or not self.precision.takes_any_data:
            return list(arguments)
        ends = [self._ends(end, sizes) for end in (0, 1)]
        return [
            replace(
                argument,
                unusual=self._unusual(number, argument.dtype),
                wraps=is_integer(argument.dtype) and self._integers_may_wrap,
                ends=tuple(tuple(tuple(each[number]) for each in end) for end in ends),
            )
            if argument.role is Role.INPUT and not argument.steers and not is_narrow(argument.dtype)
            else argument
            for number, argument in enumerate(arguments)
        ]

    def _those(self, reducer: str | None) -> list[Reduced]:
        return [each for each in self._reductions if each.reducer == reducer]

    def _unusual(self, number: int, dtype: str) -> tuple[float, ...]:
        """Only values for which the program has one right result, whatever the schedule."""
        if not is_float(dtype):
            low, high = extremes(dtype)
            usable = [0, *(int(each) for each in self._thresholds if low <= each <= high)]
            return () if self._has_fragile_integers else tuple(usable)
        if self._converts(is_float, is_integer):  # LLVM leaves a value beyond the range undefined.
            return ()
        limits, values = ml_dtypes.finfo(numpy_dtype(dtype)), list[float]()
        values += [each for each in self._thresholds if abs(each) <= limits.max and not self._sums]
        if not self._has_unordered_nan and number not in self._without_nans:
            # A product's overflow meets a zero, or doesn't, by the order of its factors.
            values += [math.nan] if self.precision.product else [0.0, math.nan, math.inf, -math.inf]
        if self._is_exact and (values or not self._reductions):
            values += [min(2.0 ** (limits.nmant + 7), 2.0 ** (limits.maxexp - 2))]
        return tuple(values)

    @cached_property
    def _without_nans(self) -> set[int]:
        return self._masked()

    @cached_property
    def _feedback(self) -> int:
        return max((each.feedback for each in self._reductions), default=0)

    @cached_property
    def _sums(self) -> bool:
        """Whether it has a sum of floats, whose rounding depends on the order of its terms."""
        return bool(self._feedback) or self._adds

    @cached_property
    def _is_exact(self) -> bool:
        """Whether each schedule rounds as the reference does."""
        in_order = not self._sums and not self._those("mul")
        return self._alike and in_order and not self._may_fuse_products

    @cached_property
    def _has_unordered_nan(self) -> bool:
        """A maximum keeps or loses a NaN by the order of its terms, and on a GPU by other rules."""
        selects = any(is_float(dtype) for each in self._those(None) for dtype in each.dtypes)
        return selects or (not self._alike and self._clamps)

    @cached_property
    def _integers_may_wrap(self) -> bool:
        rounds = self._converts(is_float, is_integer) or not self._is_exact
        return not self._has_fragile_integers and not (
            rounds and self._converts(is_integer, is_float)
        )

    @cached_property
    def _thresholds(self) -> list[float]:
        return sorted(each for each in self._compared if 0 < abs(each) < CHECK.largest_threshold)

    def _ends(self, end: int, sizes: Sizes) -> list[defaultdict[int, list[int]]]:
        """The inputs' places that the first or the last step reads: the leading one, and others."""
        found = [defaultdict[int, list[int]](list) for _ in range(2)]
        for elements in self._reads(end, sizes, np.random.default_rng(0)):
            for turn, (number, place) in enumerate(itertools.islice(elements, CHECK.probed_reads)):
                found[turn > 0][number].append(place)
        return found

    def _probed_outputs(self, reduced: Reduced, *, is_plain: bool) -> int:
        """None, unless its outputs are so few that random data may let a step decide none of them.

        A term `is_plain` if it is an input, or a product of two.
        """
        is_sum = reduced.reducer == "add"
        rarity = max(1 / self.precision.room**2, 1) if is_sum else reduced.length
        may_hide = not (rarity == 1 and is_plain) and reduced.results < CHECK.chances * rarity
        return min(reduced.results, CHECK.probed_outputs) * may_hide


def has_many_bits(constant: float, dtype: str) -> bool:
    """A type's extreme doesn't count: it starts a maximum, or masks a score."""
    largest = min(1e30, float(ml_dtypes.finfo(numpy_dtype(dtype)).max))
    return abs(constant) < largest and math.frexp(constant)[0] * 16 % 1 > 0
