"""Winograd's algorithm, for any sum of products whose left operand slides under a window.

Each output of a tile rounds like the largest terms of the whole tile, and one NaN reaches them all.
So a tile is kept only if its input pixels are finite and of similar magnitude, and its output
pixels too. Any other tile is summed directly. A pixel's magnitude is that of its largest channel.
Magnitudes are compared by their bits, as integers: a NaN is then the largest of all, and a ratio is
a difference.

The columns are cut into blocks that are judged apart, so that a job need not compute them all.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from harl.core.dtypes import bits, roundings
from harl.kernels.expr import (
    FALSE,
    TRUE,
    Buffer,
    Expr,
    Reduction,
    Var,
    axis,
    bitcast,
    const,
    index,
    least,
    load,
    most,
    select,
    substituted,
)
from harl.kernels.program import Program, Stage, folded, stage_of
from harl.kernels.rewrites.inlining import pruned
from harl.kernels.rewrites.products import Product, at, digits, with_products
from harl.kernels.rewrites.toom_cook import POINTS, applied, transforms
from harl.kernels.work import by_work

INPUT_RATIO = 32
"""Of a safe tile's largest input pixel to its smallest."""
OUTPUT_RATIO = 64
"""The same for its outputs. It is wider, since a few filters may all be near 0 by chance."""
HUGE = 2.0**64
"""A tile with a magnitude this large is unsafe in any case: its transforms may overflow."""
_MOST_WINDOWS, _MOST_POSITIONS, _WIDE_VECTORS = 3, 100, 8
_TRANSFORM_COST, _WEIGHT_COST = 2.5, 3
"""Of one transformed vector of the data or the sums, and of the weights, in multiplications, for
each axis."""

Sizes = tuple[int, ...]
"""A tile's outputs along each window. A window with 1 is not transformed."""


class Window(NamedTuple):
    """The left operand depends on these axes only through their sum, or their difference."""

    row: Var
    tap: Var
    is_reversed: bool

    @property
    def length(self) -> int:
        return int(self.tap.extent.value)


def transformed_by(
    program: Program, sizes: Sizes, vector_bytes: int, sums: Buffer | None = None
) -> Program:
    """Of each product that has as many windows, and stays accurate with tiles of these sizes.

    The `sums` of the transformed products may be given, as [tile, position, column].
    """

    def change(product: Product) -> list[Stage] | None:
        windows = windows_of(product)
        if sizes not in _sizes(product, windows):
            return None
        # With no product to tile, wider blocks read the sums in longer stretches.
        return Tiles(product, windows, sizes, vector_bytes, is_wide=sums is not None).stages(sums)

    return with_products(program, change, copies=True)


def before_product(program: Program, sizes: Sizes, vector_bytes: int) -> Program:
    """For a program of one product: its last argument becomes the transformed left operand, as
    [tile, position, term]."""
    stages = transformed_by(program, sizes, vector_bytes).stages
    (data,) = (each.outputs[0] for each in stages if each.name.endswith(".data"))
    return pruned(Program((*program.arguments[:-1], data), stages))


def after_product(
    program: Program, sizes: Sizes, vector_bytes: int, sums: Buffer
) -> Program | None:
    """The rest, with the `sums` for a first argument. None if these sizes don't apply."""
    found = transformed_by(program, sizes, vector_bytes, sums)
    return Program((sums, *found.arguments), found.stages) if found.readers[sums.name] else None


def promising(program: Program, vector_bytes: int) -> list[tuple[Sizes, float]]:
    """For its heaviest stage, best first: sizes, and about what share of the work they leave."""
    product = Product.of(program, program.stages[by_work(program)[0]])
    if product is None or not (windows := windows_of(product)):
        return []
    lanes = vector_bytes * 8 // bits(product.left.dtype)
    rows = math.prod(program.typical(each.extent) for each in product.rows)
    terms: int = math.prod(each.value for each in product.reduction.extents)
    vectors: int = math.ceil(product.column.extent.value / lanes)

    def share(sizes: Sizes) -> float:
        tiles, depth, positions = float(rows), terms, 1
        for size, window in zip(sizes, windows, strict=True):
            extent = program.typical(window.row.extent)
            tiles *= math.ceil(extent / size) / extent
            depth //= window.length if size > 1 else 1
            positions *= size + window.length - 1 if size > 1 else 1
        passes = 1 + sum(size > 1 for size in sizes)
        moved = _TRANSFORM_COST * passes * tiles * (math.ceil(depth / lanes) + vectors)
        return (
            positions
            * ((tiles + _WEIGHT_COST * passes / 2) * depth * vectors + moved)
            / rows
            / terms
            / vectors
        )

    shares = sorted(((each, share(each)) for each in _sizes(product, windows)), key=lambda x: x[1])
    return [each for each in shares if each[1] < 1]


def fewest_products(program: Program) -> float:
    """Of its heaviest stage, over the plain sum's, with the largest tile and no edge."""
    product = Product.of(program, program.stages[by_work(program)[0]])
    lengths = [each.length for each in windows_of(product)] if product else []
    tiles = _sizes(product, windows_of(product)) if product else ()
    pairs = (zip(sizes, lengths, strict=True) for sizes in tiles)
    return min((math.prod((n + m - 1) / (n * m) for n, m in each) for each in pairs), default=1)


def windows_of(product: Product) -> list[Window]:
    if product.left.dtype not in ("float32", "float64") or product.column.extent.op != "const":
        return []
    found = list[Window]()
    for tap, row, sign in itertools.product(product.reduction.axes, product.rows, (1, -1)):
        is_new = all(row is not each.row and tap is not each.tap for each in found)
        is_short = 1 < tap.extent.value < max(POINTS) and tap in product.right.free
        if is_new and is_short:
            place = axis("i", row.extent + tap.extent - 1)
            step = tap if sign > 0 else tap.extent - 1 - tap
            if tap not in substituted([product.left], {row: place - step})[0].free:
                found.append(Window(row, tap, sign < 0))
    return found[-_MOST_WINDOWS:]


def _sizes(product: Product, windows: Sequence[Window]) -> Iterator[Sizes]:
    """Those that round no more than the check allows any kernel to."""
    terms = math.prod(each.value for each in product.reduction.extents)
    for sizes in itertools.product(*(range(1, max(POINTS) + 2 - x.length) for x in windows)):
        used = [(n, each.length) for n, each in zip(sizes, windows, strict=True) if n > 1]
        depth = terms // math.prod(length for _, length in used)
        # Fitted: the largest error of some million outputs, over their median, in epsilons.
        error = 1.25 * math.sqrt(depth + 16) * math.prod(transforms(*x).amplification for x in used)
        fits = math.prod(n + length - 1 for n, length in used) <= _MOST_POSITIONS
        if used and fits and depth > 1 and error <= roundings(terms):
            yield sizes


class Tiles:
    """The stages of one product. They share these axes, of which `stage_of` makes each its own."""

    def __init__(
        self,
        product: Product,
        windows: Sequence[Window],
        sizes: Sizes,
        vector_bytes: int,
        *,
        is_wide: bool,
    ) -> None:
        self._product, self._dtype = product, product.left.dtype
        self._windows = [each for each, n in zip(windows, sizes, strict=True) if n > 1]
        self._sizes = {x.row: n for x, n in zip(windows, sizes, strict=True) if n > 1}
        self._matrices = [transforms(self._sizes[x.row], x.length) for x in self._windows]
        rows, column, taps = product.rows, product.column, {x.tap for x in self._windows}
        self._batch = [a for a in product.stage.axes if a not in (*rows, column)]
        depth = (each for each in product.reduction.axes if each not in taps)
        self._depth = sorted(depth, key=lambda each: each.extent.value)
        counts = [(a.extent + self._sizes.get(a, 1) - 1) // self._sizes.get(a, 1) for a in rows]
        self._tile = axis("tile", math.prod(counts, start=index(1)))
        pairs = zip(rows, digits(self._tile, counts), strict=True)
        self._corner = {a: number * self._sizes.get(a, 1) for a, number in pairs}
        self._positions = [axis("position", len(each.of_data)) for each in self._matrices]
        self._pixels = [axis("pixel", len(each.of_sums)) for each in self._matrices]
        width = _block_width(column.extent.value, vector_bytes, self._dtype, is_wide)
        self._block = axis("block", (column.extent + width - 1) // width)
        self._lane = axis(column.value, width)
        self._column = _used(self._block) * width + self._lane
        self._stages = list[Stage]()

    def stages(self, sums: Buffer | None) -> list[Stage]:
        is_even, stored = self._is_even(), self._sums() if sums is None else FALSE

        def total(position: Sequence[int]) -> Expr:
            if sums is None:
                return substituted([stored], _fixed(self._positions, position))[0]
            place = np.ravel_multi_index(position, [len(x.of_data) for x in self._matrices])
            return self._of_column(load(sums, [_used(self._tile), int(place), self._column]))

        value = applied([each.of_sums for each in self._matrices], self._pixels, total)
        own = [*self._batch, self._block, self._tile]
        outputs = self._stage("outputs", [*own, *self._pixels, self._lane], value)
        # Every weight is part of this sum. A huge one that meets only the border cancels in each
        # output, and takes the other terms with it.
        is_safe = is_even & self._are_even(outputs, total([1] * len(self._positions)))
        result = self._result(self._stage("safe", own, is_safe), outputs)
        return [*self._stages, result]

    def _stage(self, name: str, axes: Sequence[Var], value: Expr) -> Expr:
        """It gives a load of the new stage, at these axes."""
        axes = [a for a in axes if a.extent is not index(1) and a in value.free]
        (value,) = substituted([value], {a: index(0) for a in value.free if a.extent is index(1)})
        self._stages.append(stage_of(f"{self._product.stage.name}.{name}", axes, value))
        return load(self._stages[-1].outputs[0], axes)

    def _left(self, places: Sequence[Expr], others: dict[Var, Expr]) -> Expr:
        """At these input pixels along the windows. Past the last pixel, that is read again."""
        values = dict(others)
        for window, place in zip(self._windows, places, strict=True):
            values[window.row] = least(place, window.row.extent + window.length - 2)
            values[window.tap] = index((window.length - 1) * window.is_reversed)
        return at(self._product.left, values)

    def _places(self, offsets: Sequence[Expr | int]) -> list[Expr]:
        return [self._corner[x.row] + n for x, n in zip(self._windows, offsets, strict=True)]

    def _of_column(self, value: Expr) -> Expr:
        return select(self._column < self._product.column.extent, at(value, {}), 0)

    def _sums(self) -> Expr:
        def weight(taps: Sequence[int]) -> Expr:
            pairs = zip(self._windows, taps, strict=True)
            values = {x.tap: index(x.length - 1 - n if x.is_reversed else n) for x, n in pairs}
            values[self._product.column] = self._column
            return self._of_column(substituted([self._product.right], values)[0])

        def datum(offsets: Sequence[int]) -> Expr:
            return self._left(self._places(offsets), self._corner)

        batch, positions, depth = self._batch, self._positions, self._depth
        value = applied([each.of_data for each in self._matrices], positions, datum)
        data = self._stage("data", [*batch, self._tile, *positions, *depth], value)
        value = applied([each.of_weights for each in self._matrices], positions, weight)
        own = [*batch, self._block, *positions]
        weights = self._stage("weights", [*own, *depth, self._lane], value)
        total = folded("add", depth, data * weights, const(0, self._dtype))
        return self._stage("sums", [*own, self._tile, self._lane], total)

    def _is_even(self) -> Expr:
        """Of a tile's input pixels. Those of zeros, such as a border's, add no error."""
        rows, huge, zero = self._product.rows, self._bits(HUGE), self._bits(0)
        places = {x.row: axis(x.row.value, x.row.extent + x.length - 1) for x in self._windows}
        value = folded("max", self._depth, self._size(self._left([*places.values()], {})), zero)
        pixel = self._stage("pixels", [*self._batch, *(places.get(a, a) for a in rows)], value)
        offsets = [axis("offset", each.extent) for each in self._positions]
        pairs = zip(places.values(), self._places(offsets), strict=True)
        (pixel,) = substituted(
            [pixel], self._corner | {a: least(i, a.extent - 1) for a, i in pairs}
        )
        largest = folded("max", offsets, pixel, zero)
        smallest = folded("min", offsets, select(pixel < 1, huge, pixel), huge)
        is_even = (largest < huge) & (smallest >= self._divided(largest, INPUT_RATIO))
        return self._stage("even", [*self._batch, self._tile], is_even)

    def _are_even(self, outputs: Expr, total: Expr) -> Expr:
        """This finds what the weights cause, and windows that hold nothing but zeros.

        One huge weight makes one column large, so a pixel needs two large columns out of four or
        more. Mostly two are large in all the pixels, and no pixel needs a count of its own.
        """
        lane, pixels, zero = self._lane, self._pixels, const(0, "int32")
        lasts = (x.row.extent - 1 - self._corner[x.row] for x in self._windows)
        inside = dict(zip(pixels, map(least, pixels, lasts), strict=True))
        size = self._size(substituted([outputs], inside)[0])

        def over(op: str, axes: Sequence[Var], term: Expr, start: Expr) -> Expr:
            own = [axis(each.value, each.extent) for each in axes]
            return folded(op, own, substituted([term], dict(zip(axes, own, strict=True)))[0], start)

        largest = most(over("max", pixels, size, self._bits(0)), self._size(total))
        largest = over("max", [lane], largest, self._bits(0))
        columns = self._product.column.extent - (self._column - lane)
        needed, limit = (
            select(columns >= 4, const(2, "int32"), 1),
            self._divided(largest, OUTPUT_RATIO),
        )

        def has_enough(size: Expr) -> Expr:
            return over("add", [lane], select(size >= limit, const(1, "int32"), 0), zero) >= needed

        everywhere, so_far = has_enough(over("min", pixels, size, largest)), Var("so_far", "bool")
        extents = select(everywhere, 0, pixels[0].extent), *(each.extent for each in pixels[1:])
        update = select(has_enough(size), so_far, FALSE)
        (each_has,) = Reduction(tuple(pixels), extents, (so_far,), (TRUE,), (update,)).results()
        return (largest < self._bits(HUGE)) & each_has

    def _result(self, is_safe: Expr, outputs: Expr) -> Stage:
        """The direct sum starts from a safe tile's output, and then takes no step."""
        product, old = self._product, self._product.reduction
        pairs = zip(self._windows, self._places(self._pixels), strict=True)
        places = self._corner | {x.row: i for x, i in pairs} | {product.column: self._column}
        extents = select(is_safe, 0, old.extents[0]), *old.extents[1:]
        start = select(is_safe, outputs, 0)
        start = start if old.starts[0] is const(0, self._dtype) else start + old.starts[0]
        (total,) = old._replace(extents=extents, starts=(start,)).results()
        axes = [*self._batch, self._block, self._tile, *self._pixels, self._lane]
        ones = {each: index(0) for each in axes if each.extent is index(1)}
        places = dict(zip(places, substituted([*places.values()], ones), strict=True))
        values = [at(each, places | ones) for each in product.with_sum(total)]
        return product.placed([each for each in axes if each not in ones], places, values)

    def _size(self, value: Expr) -> Expr:
        whole = f"int{bits(self._dtype)}"
        return bitcast(value, whole) & const(np.iinfo(whole).max, whole)

    def _divided(self, size: Expr, ratio: int) -> Expr:
        return size - int(self._bits(ratio).value - self._bits(1).value)

    def _bits(self, value: float) -> Expr:
        whole = f"int{bits(self._dtype)}"
        return const(int(np.array(value, self._dtype).view(whole)), whole)


def _block_width(columns: int, vector_bytes: int, dtype: str, is_wide: bool) -> int:
    """As many vectors as a register tile takes, with little padding."""
    lanes = vector_bytes * 8 // bits(dtype)
    counts = (2, 3, 4) if vector_bytes == 64 else (2, 3, 4, 6)
    vectors = math.ceil(columns / lanes)
    if is_wide and vectors > 1:
        return lanes * math.ceil(vectors / math.ceil(vectors / _WIDE_VECTORS))
    if vectors <= counts[-1] - 1:
        return columns if vectors == 1 else vectors * lanes
    return lanes * min(counts, key=lambda n: (-vectors % n, -n if vectors >= 4 * n else n))


def _used(each: Var) -> Expr:
    return index(0) if each.extent is index(1) else each


def _fixed(axes: Sequence[Var], values: Sequence[int]) -> dict[Var, Expr]:
    return dict(zip(axes, map(index, values), strict=True))
