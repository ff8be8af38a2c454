"""What a program does with its data, which decides the inputs that can show a fault in it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import ml_dtypes
import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from harl.core.dtypes import extremes, is_float, is_integer, is_narrow, numpy_dtype
from harl.measure.check import Argument, Precision, Role
from harl.measure.settings import CHECK
from harl.search_policies.describe.slopes import evaluate
from harl.sizes.ranges import Sizes
from harl.tir.attention import ATTENTION_KEY
from harl.tir.blocks import DIVISIONS, Block, blocks_of, find, identity, uses
from harl.tir.hazards import COMPARISONS, Arithmetic, branches_of, is_plain_product
from harl.tir.seals import Expr, type_of

_SHIFTS = (tvm.ir.prim.LShift, tvm.ir.prim.RShift)
Element = tuple[int, int]
"""A buffer's identity, and a place in its flattened data."""


class Traits:
    """Only a `thorough` check has extreme values, and probes for the ends of reductions.

    The reference and the kernel are `alike` if one compiler makes both for one CPU.
    """

    def __init__(self, mod: tvm.IRModule, *, thorough: bool = True, alike: bool = True) -> None:
        self._func, self._thorough, self._alike = mod["main"], thorough, alike
        self._blocks = [block.at(block.variables.largest) for block in blocks_of(mod)]
        self._reductions = [block for block in self._blocks if _length(block) > 1]

    @cached_property
    def precision(self) -> Precision:
        stored = {str(store.buffer.dtype) for store in self._every(tirx.BufferStore)}
        floats = [Precision(dtype) for dtype in stored if is_float(dtype)] or [Precision()]
        coarsest = max(floats, key=lambda each: each.epsilon)
        selecting = [block for block in self._reductions if _reducer(block) is None]
        sums = [block for block in self._reductions if _reducer(block) is tirx.Add]
        products = [block for block in self._reductions if _reducer(block) is tirx.Mul]
        # Under `exp`, a large score's rounding would count. A sum of peaks is to stay exact.
        calls = any(block.operations()["call"] for block in self._blocks)
        peak = max(CHECK.peak, *(4 * abs(each) for each in [0, *self._thresholds]))
        if self._sums:
            peak = CHECK.low_peak if calls else max(coarsest.epsilon**-0.5 / 3, CHECK.low_peak)
        # Sums of sums may leave the integers that their type holds. An input's deviation is 2.2.
        deviation = 2.2 * math.prod(2.2 * math.sqrt(_length(block)) for block in sums)
        outgrows = len(sums) > 1 and CHECK.safety_sigmas * deviation * coarsest.epsilon > 1
        inexact = self._is_inexact and not self._is_exact
        return Precision(
            coarsest.dtype,
            max(map(_length, self._blocks), default=1),
            factors=1 + all(isinstance(_term(b), tirx.Mul) and bool(b.accesses[2:]) for b in sums),
            selection=max(map(_length, selecting), default=0)
            * (ATTENTION_KEY not in self._func.attrs),
            logical=any(_dtype(block) == "bool" for block in selecting),
            product=max(map(_length, products), default=0),
            feedback=max((_length(each, steps=False) for each in self._scans), default=0),
            sums=self._sums,
            inexact=self._is_inexact or outgrows or bool(self._scans or products),
            rounds=bool(self._scans)
            or (outgrows and self._sums)
            or (inexact and (self._sums or len(self._blocks) > 1)),
            peak=peak,
            takes_any_data=not self._every(tirx.While),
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
                unusual=self._unusual(buffer),
                wraps=is_integer(argument.dtype) and self._integers_may_wrap,
                ends=tuple(tuple(tuple(each[identity(buffer)]) for each in end) for end in ends),
            )
            if argument.role is Role.INPUT and not argument.steers and not is_narrow(argument.dtype)
            else argument
            for buffer, argument in zip(self._func.params, arguments, strict=True)
        ]

    def _unusual(self, buffer: tirx.Buffer) -> tuple[float, ...]:
        """Only values for which the program has one right result, whatever the schedule."""
        dtype = str(buffer.dtype)
        if not is_float(dtype):
            low, high = extremes(dtype)
            usable = [0, *(int(each) for each in self._thresholds if low <= each <= high)]
            return () if self._has_fragile_integers else tuple(usable)
        if self._converts(is_float, is_integer):  # LLVM leaves a value beyond the range undefined.
            return ()
        limits, values = ml_dtypes.finfo(numpy_dtype(dtype)), list[float]()
        values += [each for each in self._thresholds if abs(each) <= limits.max and not self._sums]
        if not self._has_unordered_nan and identity(buffer) not in self._masked:
            # A product's overflow meets a zero, or doesn't, by the order of its factors.
            values += [math.nan] if self.precision.product else [0.0, math.nan, math.inf, -math.inf]
        if self._is_exact and (values or not self._reductions):
            values += [min(2.0 ** (limits.nmant + 7), 2.0 ** (limits.maxexp - 2))]
        return tuple(values)

    @cached_property
    def _scans(self) -> list[Block]:
        """Those of floats, in which a rounding may grow from step to step."""
        return [x for x in self._reductions if _is_recurrence(x) and is_float(_dtype(x))]

    @cached_property
    def _sums(self) -> bool:
        """Whether it has a sum of floats, whose rounding depends on the order of its terms."""
        updates = [s.value for b in self._reductions for s in find(b.node.body, tirx.BufferStore)]
        updates += [each.value for b in self._reductions for each in find(b.node.body, tirx.Bind)]
        return bool(self._scans) or any(
            isinstance(each, tirx.Add) and is_float(type_of(each))
            for update in updates
            for each in [update, *getattr(update, "args", [])]
        )

    @cached_property
    def _is_inexact(self) -> bool:
        """Whether it has a quotient, a function, or a constant of many bits."""
        bodies = [block.node.body for block in self._blocks]
        if any(
            math.frexp(x.value)[0] * 16 % 1 > 0
            for x in find(bodies, tirx.FloatImm)
            if abs(x.value) < 1e30
        ):
            return True
        return any(
            is_float(type_of(x)) and not branches_of(x) and _name(x) not in ("reinterpret", "fabs")
            for x in find(bodies, (tirx.Div, tvm.ir.Call))
        )

    @cached_property
    def _is_exact(self) -> bool:
        """Whether each schedule rounds as the reference does. Inlining can fuse a multiply-add."""
        results = [s.value for s in self._every(tirx.BufferStore) if is_float(str(s.buffer.dtype))]
        multiplies = any(is_float(type_of(each)) for each in self._every(tirx.Mul))
        is_sealed = any(_name(each) == "reinterpret" for each in results)
        in_order = not self._sums and tirx.Mul not in map(_reducer, self._reductions)
        return self._alike and in_order and (is_sealed or not multiplies)

    @cached_property
    def _has_unordered_nan(self) -> bool:
        """A maximum keeps or loses a NaN by the order of its terms, and on a GPU by other rules."""
        selecting = [block for block in self._reductions if _reducer(block) is None]
        if any(
            is_float(str(each.buffer.dtype)) for b in selecting for each in b.accesses if each.write
        ):
            return True
        clamps = any(is_float(type_of(each)) for each in self._every((tirx.Max, tirx.Min)))
        return clamps and not self._alike

    @cached_property
    def _masked(self) -> set[int]:
        """The buffers that a sum multiplies by a border of zeros. Those terms may be skipped."""
        arithmetic = Arithmetic.of(self._func)
        factors = [each for x in arithmetic.scanned() for each in arithmetic.factors_of_zero(x)]
        found = {identity(load.source) for load in find(factors, tvm.ir.TensorLoad)}
        for block in reversed(self._blocks):
            if any(each.write and identity(each.buffer) in found for each in block.accesses):
                found |= {identity(each.buffer) for each in block.accesses}
        return found

    @cached_property
    def _has_fragile_integers(self) -> bool:
        """A CPU traps on a division by zero, and a shift by the type's width is undefined."""
        operations = self._every((*DIVISIONS, *_SHIFTS))
        return any(is_integer(type_of(x)) and find(x.b, tvm.ir.TensorLoad) for x in operations)

    @cached_property
    def _integers_may_wrap(self) -> bool:
        rounds = self._converts(is_float, is_integer) or not self._is_exact
        return not self._has_fragile_integers and not (
            rounds and self._converts(is_integer, is_float)
        )

    @cached_property
    def _thresholds(self) -> list[float]:
        """The constants that it compares data with."""
        tests = [x for x in self._every(COMPARISONS) if find(x, tvm.ir.TensorLoad)]
        sides = [side for x in tests for side in (x.a, x.b)]
        found = {x.value for x in sides if isinstance(x, tirx.IntImm | tirx.FloatImm)}
        return sorted(each for each in found if 0 < abs(each) < CHECK.largest_threshold)

    def _converts(self, source: Callable[[str], bool], result: Callable[[str], bool]) -> bool:
        casts = [
            x for x in self._every(tirx.Cast) if source(type_of(x.value)) and result(type_of(x))
        ]
        return any(find(each, tvm.ir.TensorLoad) for each in casts)

    def _every(self, kind: type | tuple[type, ...]) -> list[Expr]:
        return find(self._func.body, kind)

    def _ends(self, end: int, sizes: Sizes) -> list[defaultdict[int, list[int]]]:
        """The inputs' places that the first or the last step reads: the leading one, and others."""
        found = [defaultdict[int, list[int]](list) for _ in range(2)]
        blocks, rng = [block.at(sizes) for block in self._blocks], np.random.default_rng(0)
        writers = {identity(x.buffer): b for b in blocks for x in b.accesses if x.write}
        for block in filter(self._may_hide_a_step, blocks):
            for _ in range(min(block.iterations // _length(block), CHECK.probed_outputs)):
                point = {
                    identity(axis.var): int(rng.integers(extent))
                    for axis, (extent, _) in zip(block.axes, block.domain, strict=True)
                }
                elements = _read(block, point, end, writers, CHECK.probed_depth)
                for number, (buffer, place) in zip(
                    range(CHECK.probed_reads), elements, strict=False
                ):
                    found[number > 0][buffer].append(place)
        return found

    def _may_hide_a_step(self, block: Block) -> bool:
        """Whether its outputs are so few that random data may let a step decide none of them."""
        if (length := _length(block)) <= 1:
            return False
        rarity = length if _reducer(block) is not tirx.Add else max(1 / self.precision.room**2, 1)
        term = _term(block)
        is_plain = isinstance(term, tvm.ir.TensorLoad) or is_plain_product(term)
        inputs = {identity(each) for each in self._func.params}
        if (
            rarity == 1
            and is_plain
            and all(identity(x.buffer) in inputs for x in block.accesses[1:])
        ):
            return False
        return block.iterations // length < CHECK.chances * rarity


def _read(
    block: Block, point: dict[int, int], end: int, writers: dict[int, Block], depth: int
) -> Iterator[Element]:
    """What one element of a block's output takes from the inputs, at one end of its reduction."""
    values = point | {identity(block.variables.by_name[name]): n for name, n in block.sizes.items()}
    for axis, (extent, reduces) in zip(block.axes, block.domain, strict=True):
        values |= {identity(axis.var): end * (extent - 1)} if reduces else {}
    for access in (each for each in block.accesses if not each.write):
        index = [evaluate(each, lambda var: values.get(identity(var))) for each in access.indices]
        inside = [
            i
            for i, size in zip(index, access.shape, strict=True)
            if i is not None and 0 <= i < size
        ]
        if len(inside) < len(index):
            continue
        if (writer := writers.get(identity(access.buffer))) is None:
            yield identity(access.buffer), int(np.ravel_multi_index(inside, access.shape))
        elif depth:
            axes = dict(zip(map(identity, writer.accesses[0].indices), inside, strict=False))
            yield from _read(writer, axes, end, writers, depth - 1)


def _length(block: Block, *, steps: bool = True) -> int:
    """The most terms of one element, also from loops inside the block, and a scan's `steps`."""
    own = math.prod(extent for extent, reduces in block.domain if reduces)
    loops = [] if isinstance(block.node.body, tirx.BufferStore) else find(block.node.body, tirx.For)
    if not loops:
        return own

    def count(loop: tirx.For) -> int:
        """A loaded extent is no longer than any dimension that its loop indexes."""
        if block.variables.knows(loop.extent):
            return block.count(loop.extent)
        pairs = (pair for x in block.accesses for pair in zip(x.indices, x.shape, strict=True))
        return min(
            (n for i, n in pairs if _moves_with(i, loop)),
            default=max(block.accesses[-1].shape, default=1),
        )

    lengths = [max(map(count, loops))] if steps and _is_recurrence(block) else []
    for store in find(block.node.body, tirx.BufferStore):
        around = (x for x in loops if any(map(store.same_as, find(x, tirx.BufferStore))))
        lengths.append(math.prod(count(x) for x in around if not _moves_with(store.indices, x)))
    return own * max(lengths)


def _moves_with(index: object, loop: tirx.For) -> bool:
    """Whether it has the loop's variable other than in the index of a load."""
    bare = tvm_ffi.structural_map(index, (tvm.ir.TensorLoad, lambda x: tirx.Var("x", x.ty)))
    return uses(bare, [loop.loop_var])


def _is_recurrence(block: Block) -> bool:
    """Whether it loads an element of its output that it doesn't store in the same step."""
    stores = find(block.node.body, tirx.BufferStore)
    for load in find(block.node.body, tvm.ir.TensorLoad):
        places = [each.indices for each in stores if each.buffer.same_as(load.source)]
        if places and not any(tvm_ffi.structural_equal(load.indices, each) for each in places):
            return True
    return False


def _update(block: Block) -> Expr:
    """The value of its last store."""
    return find(block.node.body, tirx.BufferStore)[-1].value


def _name(x: Expr) -> str:
    """Of the function that it calls."""
    return str(getattr(getattr(x, "op", None), "name", "")).rpartition(".")[2]


def _term(block: Block) -> Expr | None:
    return getattr(_update(block), "b", None)


def _dtype(block: Block) -> str:
    return str(block.accesses[0].buffer.dtype)


def _reducer(block: Block) -> type | None:
    """`Add` or `Mul`. None for one that selects among its terms, as a maximum or an `any` does."""
    value = _update(block)
    while isinstance(value, tirx.Cast | tvm.ir.prim.BitwiseNot):  # An integer's product is sealed.
        value = value.value if isinstance(value, tirx.Cast) else value.a
    return (
        type(value) if isinstance(value, tirx.Add | tirx.Mul) and _dtype(block) != "bool" else None
    )
