"""The sets of inputs that a kernel is checked on, and the choice among them. No TVM.

Values are small integers times a power of two, so that a sum is exact in any order. No one set
shows every fault: each long maximum of small integers is the same number, for one.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import ml_dtypes
import numpy as np

from harl.core.dtypes import Array, DType, numpy_dtype
from harl.measure.check import Argument, Precision, Role, beyond_tolerance
from harl.measure.settings import CHECK


class Kind(enum.Enum):
    """Each value is how a message names it."""

    SAMPLES = "the given inputs"
    PLAIN = "small integers"
    PEAKS = "inputs with rare peaks"
    DIPS = "inputs with rare dips"
    UNITS = "factors near 1"
    UNUSUAL = "inputs with extreme values"
    HIGH = "a peak at the end of a reduction"
    LOW = "a dip at the end of a reduction"
    ZERO = "a zero at the end of a reduction"


@dataclass(frozen=True)
class Probe:
    kind: Kind = Kind.PLAIN
    positive: bool = False
    """Signed inputs would give NaN, as under `log`."""
    scale: float = 1.0
    """Of the floats. Larger ones would saturate the outputs, as under `exp`."""
    end: int = 0
    """0 for the first step of each reduction, and 1 for its last."""
    flipped: bool = False
    """Whether the outputs start with the opposite values."""


Outputs = dict[int, Array]
"""The outputs after a run, and any other argument that it has changed, by their numbers."""


class Inputs:
    """What each argument holds before a run."""

    def __init__(self, arguments: Sequence[Argument], precision: Precision) -> None:
        self._arguments, self._precision = arguments, precision
        self._kept: dict[Probe, list[Array]] = {}

    @property
    def first(self) -> Probe:
        given = any(each.sample is not None for each in self._arguments)
        return Probe(Kind.SAMPLES if given else Kind.PLAIN)

    def of(self, probe: Probe, *, keep: bool = False) -> list[Array]:
        if (found := self._kept.get(probe)) is None:
            found = [self._values(number, probe) for number in range(len(self._arguments))]
            if keep or sum(each.nbytes for each in found) <= CHECK.kept_bytes:
                self._kept[probe] = found
        return found

    def nudged(self, probe: Probe) -> Iterator[list[Array]]:
        """Twice, with each float a little larger or smaller at random, and then the other way."""
        precision = self._precision
        share = max(min(precision.tolerance, CHECK.largest_nudge), precision.epsilon)
        for sign in (1, -1):
            rng, values = np.random.default_rng(2), list(self.of(probe))
            for number, each in enumerate(self._arguments):
                if each.role is Role.INPUT and "float" in each.dtype and not each.steers:
                    factors = 1 + sign * share * rng.uniform(-1, 1, each.shape)
                    values[number] = np.asarray(values[number] * factors, values[number].dtype)
            yield values

    def forget(self) -> None:
        self._kept.clear()

    @cached_property
    def _draws(self) -> list[Array]:
        """Of each made-up input, in a byte each."""
        rng = np.random.default_rng(0)
        return [
            _small_integers(math.prod(a.shape) * (a.role is not Role.OUTPUT), self._precision, rng)
            for a in self._arguments
        ]

    def _values(self, number: int, probe: Probe) -> Array:
        argument, rng = self._arguments[number], np.random.default_rng([1, number])
        dtype, size = numpy_dtype(argument.dtype), math.prod(argument.shape)
        # Integers that the user has given may be valid only as they are.
        needed = probe.kind is Kind.SAMPLES or argument.steers or dtype.kind in "iu"
        values: Array
        if argument.sample is not None and needed:
            values = argument.sample
        elif argument.role is Role.OUTPUT:
            values = _poison(dtype, size, probe.flipped)
        elif argument.role is Role.INDEX:
            values = rng.integers(min(argument.bound, np.iinfo(dtype).max), size=size)
        elif argument.pairs:
            draws = self._draws[number] * np.float32(probe.scale)
            values = np.stack([draws, draws[::-1]], -1).astype(ml_dtypes.bfloat16).view(dtype)
        elif dtype.kind in "iu" and argument.role is Role.UNKNOWN:
            values = np.ones(size, dtype)
        else:
            probe = replace(probe, kind=Kind.PLAIN) if argument.steers or not size else probe
            values = _Maker(argument, self._precision, probe, rng).made(self._draws[number])
        return np.require(values, dtype, "C").reshape(argument.shape)


class _Maker:
    """One made-up input: a background, with other values at a few places."""

    def __init__(
        self, argument: Argument, precision: Precision, probe: Probe, rng: np.random.Generator
    ) -> None:
        self._argument, self._precision, self._probe, self._rng = argument, precision, probe, rng
        self._dtype, self._size = numpy_dtype(argument.dtype), math.prod(argument.shape)
        self._is_float = self._dtype.kind not in "iub"
        self._positive = self._dtype.kind == "u" or (probe.positive and self._dtype.kind != "b")
        held = 2 ** ml_dtypes.finfo(self._dtype).nmant if self._is_float else 120
        self._peak = int(min(precision.peak, held))

    def made(self, draws: Array) -> Array:
        plain = abs(draws) if self._positive else draws
        match self._probe.kind:
            case Kind.PEAKS | Kind.DIPS:
                return self._with_peaks(plain)
            case Kind.UNITS:
                return self._units(plain)
            case Kind.UNUSUAL:
                # Reversed, so that no scratch buffer still holds what the kernel should write.
                return self._with_unusual(self._typed(plain[::-1]))
            case Kind.HIGH | Kind.LOW | Kind.ZERO:
                return self._with_ends(plain)
        return self._typed(plain)

    def _with_peaks(self, plain: Array) -> Array:
        """About as many as there are reductions, each with a height of its own."""
        up, precision = self._probe.kind is Kind.PEAKS, self._precision
        places = self._places(CHECK.peaks[precision.logical] / max(precision.selection, 2))
        heights = self._rng.integers(4, self._peak + 1, len(places))
        if precision.sums or (up and self._positive):
            values = self._typed(plain)  # A sum of one sign would not stay exact.
        elif self._positive:
            values, heights = (
                self._typed(np.full(self._size, self._peak + 1, np.int16)),
                heights - 3,
            )
        else:
            values = self._typed(-abs(plain) if up else abs(plain))
        values[places] = self._typed(heights if up or self._positive else -heights)
        return values

    def _units(self, plain: Array) -> Array:
        """A long product of these neither overflows nor vanishes."""
        values, places = self._typed(np.sign(plain)), self._places(2 / self._precision.product)
        factors = self._rng.choice((2, 0.5) if self._is_float else (3, 5), len(places))
        values[places] = factors.astype(self._dtype)
        return values

    def _with_unusual(self, values: Array) -> Array:
        for value in self._argument.unusual:
            share = CHECK.unusual_share / len(self._argument.unusual) / self._precision.reduction
            values[self._places(share)] = value
        if self._argument.wraps:
            places, limits = self._places(CHECK.unusual_share), np.iinfo(self._dtype)
            drawn = self._rng.integers(limits.min, limits.max, len(places), self._dtype, True)
            drawn[::8] = limits.max
            values[places] = drawn | (drawn == 0)  # It may be a divisor.
        return values

    def _with_ends(self, plain: Array) -> Array:
        """Against an even background, the one term that differs decides each reduction."""
        kind, (leading, others) = self._probe.kind, self._argument.ends[self._probe.end]
        lowest = 0 if self._dtype.kind == "u" and self._argument.unusual else 1
        background, first, rest = {
            Kind.HIGH: (lowest if self._positive else -1, self._peak, 2),
            Kind.LOW: (2, lowest, 2) if self._positive else (1, -self._peak, 2),
            Kind.ZERO: (1, 0, 0) if self._is_float or self._argument.unusual else (2, 1, 1),
        }[kind]
        even = np.full(self._size, background, np.int8)
        values = self._typed(plain if self._precision.sums else even)
        values[list(others)] = self._typed(np.array([rest]))
        values[list(leading)] = self._typed(np.array([first]))
        return values

    def _places(self, share: float) -> Array:
        return self._rng.integers(self._size, size=math.ceil(min(share, 0.5) * self._size))

    def _typed(self, integers: Array) -> Array:
        if self._dtype.kind == "b":
            return integers > 0
        scaled = self._is_float and self._probe.scale != 1
        return (integers * np.float32(self._probe.scale) if scaled else integers).astype(
            self._dtype
        )


def chosen(
    arguments: Sequence[Argument],
    precision: Precision,
    inputs: Inputs,
    answer: Callable[[Probe], Outputs],
    in_time: Callable[[], bool],
) -> Iterator[tuple[int, Probe, Outputs]]:
    """Each probe with its place in the list, where a better one may replace it. 0 is for timing.

    `answer` runs the reference. While that is `in_time`, more probes are tried.
    """

    def best(place: int, probes: Sequence[Probe]) -> Iterator[tuple[int, Probe, Outputs]]:
        """The first whose outputs vary enough, or else the one whose outputs vary the most."""
        most = -1.0 if place == 0 else 0.0
        for probe in probes:
            if most >= CHECK.enough_variety or not (most < 0 or in_time()):
                break
            outputs = answer(probe)
            if (variety := _variety(outputs, precision)) > most:
                most, found[place] = variety, (probe, outputs)
                yield place, probe, outputs

    def kept(*probes: Probe) -> Iterator[tuple[int, Probe, Outputs]]:
        """The first that adds no NaN, which a maximum keeps or loses by the order of its terms."""
        for probe in dict.fromkeys(probes):
            unusual = probe.kind is Kind.UNUSUAL
            if not in_time() and not (unusual and len(found) == 1):
                return
            if _undefined(outputs := answer(probe)) <= _undefined(first_outputs) or unusual:
                found[len(found)] = probe, outputs
                yield len(found) - 1, probe, outputs
                return

    found: dict[int, tuple[Probe, Outputs]] = {}
    if inputs.first.kind is Kind.SAMPLES:
        yield from best(0, [inputs.first])
        if not precision.takes_any_data:
            return
    floats = any("float" in each.dtype for each in arguments if each.role is not Role.OUTPUT)
    scales = CHECK.scales if floats else (1.0,)
    if floats and precision.feedback > 1:  # With larger weights, a rounding grows at each step.
        scales = (2.0 ** -math.ceil(math.log2(CHECK.damping * math.sqrt(precision.feedback))),)
    forms = [(positive, scale) for scale in scales for positive in (False, True)]
    yield from best(place := len(found), [Probe(Kind.PLAIN, *form) for form in forms])
    plain, first_outputs = found.get(place, (Probe(), {}))
    for kind in (Kind.PEAKS, Kind.DIPS) if precision.selection else ():
        forms = [(p, s) for s in scales[:: len(scales) - 1 or 1] for p in (plain.positive, True)]
        yield from best(len(found), [Probe(kind, *form) for form in dict.fromkeys(forms)])
    if precision.product:
        yield from kept(Probe(Kind.UNITS, plain.positive))
    if not precision.thorough:
        return
    yield from kept(replace(plain, kind=Kind.UNUSUAL))
    starts = inputs.of(plain)
    if any((starts[n] == x).any() for n, x in first_outputs.items() if _is_output(arguments[n])):
        yield from kept(replace(plain, flipped=True))  # An unwritten element could pass for right.
    for end in (0, 1) if any(any(each.ends[0]) or any(each.ends[1]) for each in arguments) else ():
        for kind in (Kind.HIGH, Kind.LOW, Kind.ZERO):
            tried = plain.scale if precision.sums else 1.0, scales[-1]
            yield from kept(*(Probe(kind, plain.positive, scale, end) for scale in tried))


def _is_output(argument: Argument) -> bool:
    return argument.role is Role.OUTPUT


def _undefined(outputs: Outputs) -> float:
    return max((float(np.mean(~np.isfinite(each))) for each in outputs.values()), default=0.0)


def _variety(outputs: Outputs, precision: Precision) -> float:
    """The share of elements that are numbers, and differ from the next along some axis.

    It is the mean over the outputs, and next to nothing where a quarter of one is undefined.
    """
    shares = []
    for output in outputs.values():
        values = output.ravel()[:: output.size // CHECK.judged_elements | 1].astype(np.float64)
        # A single number shows nothing if it has saturated.
        others = np.roll(values, 1) if values.size > 1 else values.round().clip(-1, 1)
        finite = np.isfinite(values) & np.isfinite(others)
        differs = finite & beyond_tolerance(values, others, precision)
        shares.append(differs.mean() if values.size > 1 or "float" in output.dtype.name else 1)
    undefined, share = _undefined(outputs), float(np.mean(shares or [0]))
    return share if undefined <= CHECK.max_undefined else -undefined / 2


def _small_integers(size: int, precision: Precision, rng: np.random.Generator) -> Array:
    """Signed, and small enough that a sum of their products stays an integer that the type holds.

    None is zero, which would hide a factor or be divided by, unless the sum is too long otherwise.
    """
    density = precision.room ** (2 / precision.factors)
    magnitudes = [1, 2, 3] if precision.room >= 14 / 3 else [1]
    choices = np.array([*magnitudes, *(-m for m in magnitudes)], np.int8)
    values: Array = choices[rng.integers(len(choices), size=size, dtype=np.int8)]
    return values if precision.room >= 1 else values * (rng.random(size) < density)


def _poison(dtype: DType, size: int, flipped: bool) -> Array:
    """Huge values of both signs. A NaN would be lost in a maximum, or match an expected NaN."""
    low, high = 0, 1
    if dtype.kind != "b":
        limits = np.iinfo(dtype) if dtype.kind in "iu" else ml_dtypes.finfo(dtype)
        low, high = limits.min, limits.max
    values = np.full(size, high, dtype)
    values[1 - flipped :: 2] = low
    return values
