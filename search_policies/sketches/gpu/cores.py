"""A thread's sums, and how it adds a pair of shared tiles to them: by itself, or with its warp."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import tirx

from harl.core.gpu import REGISTER_BYTES, VECTOR_BYTES
from harl.core.gpu_tiles import ASYNC_FROM, FRAGMENT, STEP_BYTES, WARP, MatmulKnob
from harl.search_policies.sketches.gpu import instructions
from harl.search_policies.sketches.gpu.code import address
from harl.search_policies.sketches.gpu.tiles import SharedTile, Work
from harl.tir.indices import Expr, Index

Sums = tuple[Index, Index, int, Callable[[Index], Expr]]
"""A row of the block, a column, how many sums follow one another there, and each of those."""
_KINDS = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32"}


@dataclass(frozen=True)
class _Side:
    tile: SharedTile
    count: int
    """A thread's elements, or a warp's fragments."""
    threads: int
    place: Index
    """Of this thread, or its warp, among them."""


def _sides(work: Work, tiles: list[SharedTile], places: list[Index]) -> list[_Side]:
    knobs = work.tiles.knobs.tolist()
    counts = knobs[MatmulKnob.ROWS], knobs[MatmulKnob.COLUMNS]
    threads = knobs[MatmulKnob.ROW_THREADS], knobs[MatmulKnob.COLUMN_THREADS]
    return [_Side(*each) for each in zip(tiles, counts, threads, places, strict=True)]


class ScalarCores:
    """A warp's lanes lie 4 by 8, so that each load from shared memory serves several of them."""

    def __init__(self, work: Work, tiles: list[SharedTile]) -> None:
        self._code, self._dtype, self._depth = work.code, work.product.dtype, int(work.tiles.depth)
        self._item = work.product.problem.item_bytes
        down = int(work.tiles.knobs[MatmulKnob.ROW_THREADS])
        across = int(work.tiles.knobs[MatmulKnob.COLUMN_THREADS])
        wide = max(min(across, 8), WARP // down)
        high = WARP // wide
        a, b, c, d = work.code.split(work.thread, [down // high, across // wide, high, wide])
        self._left, self._right = _sides(work, tiles, [a * high + c, b * wide + d])
        self._sums = work.code.buffer("sums", [self._left.count, self._right.count], self._dtype)
        for i, j in self._places():
            work.code.store(self._sums, [i, j], tirx.const(0, self._dtype))

    def multiply(self, stage: Index) -> None:
        code, lanes = self._code, VECTOR_BYTES // self._item
        sides = self._left, self._right
        a, b = (
            code.buffer("operand", [s.count, lanes if s.tile.along_depth else 1], self._dtype)
            for s in sides
        )
        for chunk in code.unrolled(self._depth // lanes):
            for side, held in zip(sides, (a, b), strict=True):
                for i in code.unrolled(side.count) if side.tile.along_depth else ():
                    source = side.tile.at(stage, self._element(side, i), chunk * VECTOR_BYTES)
                    code.call(instructions.load(lanes), address(held, i, 0), source, True)
            for step in code.unrolled(lanes):
                for side, held in zip(sides, (a, b), strict=True):
                    width = self._width(side)
                    for i in () if side.tile.along_depth else code.unrolled(side.count // width):
                        first = self._element(side, i) * self._item
                        source = side.tile.at(stage, chunk * lanes + step, first)
                        code.call(
                            instructions.load(width), address(held, i * width, 0), source, True
                        )
                for i, j in self._places():
                    term = (
                        a[i, step * self._left.tile.along_depth]
                        * b[j, step * self._right.tile.along_depth]
                    )
                    code.store(self._sums, [i, j], self._sums[i, j] + term)

    def results(self) -> Iterator[Sums]:
        code, left, right = self._code, self._left, self._right
        high, wide = self._width(left), self._width(right)
        for i in code.unrolled(left.count // high):
            for row in code.unrolled(high):
                for j in code.unrolled(right.count // wide):

                    def total(lane: Index, i: Index = i * high + row, j: Index = j * wide) -> Expr:
                        return self._sums[i, j + lane]

                    yield self._element(left, i) + row, self._element(right, j), wide, total

    def _places(self) -> Iterator[tuple[Index, Index]]:
        for i in self._code.unrolled(self._left.count):
            for j in self._code.unrolled(self._right.count):
                yield i, j

    def _width(self, side: _Side) -> int:
        """A thread's elements come in vectors, and its neighbour has the next vector."""
        return 1 if side.tile.along_depth else math.gcd(side.count, VECTOR_BYTES // self._item)

    def _element(self, side: _Side, vector: Index) -> Index:
        return (vector * side.threads + side.place) * self._width(side)


class TensorCores:
    """A fragment is four matrices of 8 rows by 16 bytes, and each is one register of each lane.

    The left's come as rows 0 and 8 of the first half of the depth, then of the second. The right's
    come as both halves for columns 0, then for columns 8.
    """

    def __init__(self, work: Work, tiles: list[SharedTile]) -> None:
        self._code, self._product = work.code, work.product
        self._item = work.product.problem.item_bytes
        self._steps = int(work.tiles.depth) * self._item // STEP_BYTES
        counts = [
            int(work.tiles.knobs[k]) for k in (MatmulKnob.ROW_THREADS, MatmulKnob.COLUMN_THREADS)
        ]
        *places, self._lane = work.code.split(work.thread, [*counts, WARP])
        self._left, self._right = _sides(work, tiles, places)
        shape = [self._left.count, 2 * self._right.count, 4]
        self._sums = work.code.buffer("sums", shape, "float32")
        for i, j in self._places():
            for part in work.code.unrolled(4):
                work.code.store(self._sums, [i, j, part], tirx.const(0, "float32"))

    def multiply(self, stage: Index) -> None:
        code, kind = self._code, _KINDS[self._product.dtype]
        halves = 2 if self._product.capability >= ASYNC_FROM else 1
        a, b = (
            code.buffer("fragments", [s.count * 4], "uint32") for s in (self._left, self._right)
        )
        for step in code.unrolled(self._steps):
            for side, held in ((self._left, a), (self._right, b)):
                for i in code.unrolled(side.count):
                    self._load(side, stage, step, i, held)
            for half in code.unrolled(2 // halves):
                for i, j in self._places():
                    operands = address(a, 4 * i + 2 * half), address(b, 2 * j + half)
                    code.call(
                        instructions.multiply(kind, halves), address(self._sums, i, j, 0), *operands
                    )

    def results(self) -> Iterator[Sums]:
        row, pair = self._code.split(self._lane, [8, 4])
        top, first = (side.place * side.count * FRAGMENT for side in (self._left, self._right))
        for i in self._code.unrolled(self._left.count):
            for low in self._code.unrolled(2):
                for j in self._code.unrolled(2 * self._right.count):

                    def total(lane: Index, at: tuple[Index, ...] = (i, j, 2 * low)) -> Expr:
                        return self._sums[at[0], at[1], at[2] + lane]

                    yield top + i * FRAGMENT + low * 8 + row, first + j * 8 + 2 * pair, 2, total

    def _places(self) -> Iterator[tuple[Index, Index]]:
        for i in self._code.unrolled(self._left.count):
            for j in self._code.unrolled(2 * self._right.count):
                yield i, j

    def _load(self, side: _Side, stage: Index, step: Index, i: Index, held: tirx.Buffer) -> None:
        code, tile, order = self._code, side.tile, 1 if side is self._left else -1
        first, lanes = (side.place * side.count + i) * FRAGMENT, VECTOR_BYTES // self._item
        if tile.swizzled:
            *matrix, line = code.split(self._lane, [2, 2, 8])
            half, eight = matrix[::order]
            free, depth = first + 8 * eight, (2 * step + half) * lanes
            lines, offset = (free, depth) if tile.along_depth else (depth, free)
            source = tile.at(stage, lines + line, offset * self._item, line)
            load = instructions.load_fragment(transposed=not tile.along_depth)
            code.call(load, address(held, 4 * i), source)
        for number in () if tile.swizzled else range(4):  # No instruction turns 32-bit elements.
            half, eight = divmod(number, 2)[::order]
            free, depth = code.split(self._lane, [8, 4])
            source = tile.at(
                stage, (2 * step + half) * lanes + depth, (first + 8 * eight + free) * self._item
            )
            code.call(instructions.load(1), address(held, 4 * i + number), source, True)
        for number in code.unrolled(4) if self._item == REGISTER_BYTES else ():
            code.call(instructions.round_to_tf32(), address(held, 4 * i + number))
