"""An operand's way from global to shared memory, and where its elements lie there."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from harl.core.gpu import REGISTER_BYTES, VECTOR_BYTES
from harl.core.gpu_tiles import Source, Tile, Tiles
from harl.search_policies.sketches.gpu import instructions
from harl.search_policies.sketches.gpu.code import GpuCode, address
from harl.search_policies.sketches.gpu.product import Operand, Product
from harl.tir.indices import Expr, Index, Indices, least

CHUNKS = 8
"""Of 16 bytes, in one pass over the banks."""


@dataclass(frozen=True)
class Work:
    """One thread's view of its block's work."""

    code: GpuCode
    product: Product
    tiles: Tiles
    thread: Expr
    shared: tirx.Buffer
    batch: Indices
    first_turn: Index
    turns: Index


class SharedTile:
    def __init__(self, work: Work, *, right: bool, first: Index) -> None:
        """`first` is the block's first row, or its first column."""
        product, tiles, self._work, self._first = work.product, work.tiles, work, first
        self._operand: Operand = product.right if right else product.left
        self._source: Source = product.problem.right if right else product.problem.left
        self._free = product.columns if right else product.rows
        self._item = product.problem.item_bytes
        tile: Tile = tiles.right if right else tiles.left
        self.along_depth, self.swizzled = bool(tile.along_depth), bool(tile.swizzled)
        self.direct, self._turned = bool(tile.direct), bool(tile.turned)
        self._side, self._depth, self._run = int(tile.side), int(tiles.depth), int(tile.run)
        self._vector, self._passes, self._pitch = map(
            int, (tile.vector, tile.passes, tile.pitch_bytes)
        )
        self._start = int(tiles.left.bytes) * right
        self._stride = int(tiles.left.bytes + tiles.right.bytes)
        # Pairs of 16-bit floats wait in one register.
        size = self._vector * self._item
        wide = self._item >= REGISTER_BYTES
        dtype = product.dtype if wide else "uint32" if size >= REGISTER_BYTES else "uint16"
        self._words = self._vector if wide else math.ceil(size / REGISTER_BYTES)
        shape = [self._passes, self._words]
        self._held = None if self.direct else work.code.buffer("fetched", shape, dtype)

    def at(self, stage: Index, line: Index, byte: Index, key: "Index | None" = None) -> Expr:
        """A line's chunks change places, so that no eight lines have one of them in the same banks.

        `key` is any number that equals the line but for a multiple of 8.
        """
        if self.swizzled and (count := math.gcd(self._pitch // VECTOR_BYTES, CHUNKS)) > 1:
            key = tirx.convert(line if key is None else key)
            chunk = (key >> int(math.log2(CHUNKS // count))) & (count - 1)
            byte = tirx.convert(byte) ^ (chunk * VECTOR_BYTES)
        return address(
            self._work.shared, self._start + stage * self._stride + line * self._pitch + byte
        )

    def fetch(self, turn: Index, stage: Index) -> None:
        """Rows past the last repeat it, and are never stored. Steps past the last are zeros."""
        work, code, product = self._work, self._work.code, self._work.product
        count, turn = product.count(self._free), code.opaque(work.first_turn + turn)
        for number, line, offset in self._vectors():
            free, step = (line, offset) if self._source.along_depth else (offset, line)
            free = self._first + free
            if not isinstance(count, int) or count % self._side:
                free = least(free, count - (1 if self._source.along_depth else self._vector))
            axes = dict(zip(product.batch, work.batch, strict=True))
            axes |= product.axes(code, self._free, code.opaque(free))
            axes |= zip(product.depth, self._steps(turn, step), strict=True)
            load, guards = self._operand.place(axes)
            depth = product.count(product.depth)
            if not isinstance(depth, int) or depth != work.tiles.split * work.turns * self._depth:
                guards.append(turn * self._depth + step < depth)
            source, valid = tirx.address_of(load), tirx.all(*guards) if guards else tirx.const(True)
            if self._held is None:
                copy = instructions.copy(self._vector * self._item)
                code.call(copy, self._target(stage, line, offset), source, valid)
            else:
                code.call(
                    instructions.load(self._words), address(self._held, number, 0), source, valid
                )

    def put(self, stage: Index) -> None:
        """What `fetch` has left in registers."""
        code = self._work.code
        for number, line, offset in () if self._held is None else self._vectors():
            for part in code.unrolled(self._vector if self._turned else 1):
                store = instructions.store(1 if self._turned else self._words)
                target = self._target(stage, line, offset + part)
                code.call(store, target, address(self._held, number, part))

    def _target(self, stage: Index, line: Index, offset: Index) -> Expr:
        line, offset = (offset, line) if self._turned else (line, offset)
        return self.at(stage, line, offset * self._item)

    def _vectors(self) -> Iterator[tuple[Index, Index, Index]]:
        """This thread's, each with its line of the source and its first element there."""
        code, thread, threads = self._work.code, self._work.thread, int(self._work.tiles.threads)
        lines, in_line = self._side * self._depth // self._run, self._run // self._vector
        for number in code.unrolled(self._passes):
            if threads % in_line == 0:
                line, vector = code.split(thread, [lines, in_line])
                line = line + number * (threads // in_line)
            else:
                line, vector = code.split(thread + number * threads, [lines, in_line])
            inside = [tirx.convert(line) < lines] * bool(lines * in_line % threads)
            with code.only_if(inside):
                yield number, line, vector * self._vector

    def _steps(self, turn: Index, step: Index) -> Sequence[Index]:
        """The sum's indices. Where no tile leaves the last axis, all threads share the others."""
        code, (*outer, last) = self._work.code, self._work.product.sizes(self._work.product.depth)
        if not isinstance(last, int) or last % self._depth:
            return code.split(turn * self._depth + step, [*outer, last])
        *taps, tile = code.split(turn, [*outer, last // self._depth])
        return [*taps, tile * self._depth + step]
