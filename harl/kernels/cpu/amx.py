"""Intel's AMX. An instruction multiplies up to 16 rows by a vector's 16 lanes, over 16 steps.

Its operands are loaded from memory with one stride each, and its sums are stored there. Linux lets
a process use it only on request, and may refuse, so each register tile also has vector code.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from harl.core.dtypes import bits
from harl.kernels import dots, nest
from harl.kernels.builder import Builder, lane_of
from harl.kernels.cpu.matrices import AMX_SIDE, AMX_VECTORS, Grid, amx_steps
from harl.kernels.cpu.memory import Accesses
from harl.kernels.expr import TRUE, Expr, Reduction, Var, apply, cast, const, index, substituted
from harl.kernels.nest import Address, Memory, Value

_REQUEST = 158, 0x1023, 18
"""`arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`, by the system call's number."""
_PRODUCTS = {"dot_uint8": "tdpbusd", "dot_int8": "tdpbssd", "dot_bfloat16": "tdpbf16ps"}
_LEFT, _RIGHT = 4, (6, 7)
"""The operands' tiles. Those before them hold sums."""
_ROW_BYTES = 64


class _Operand(NamedTuple):
    """Its rows lie `stride` elements apart."""

    memory: Memory
    offset: Expr
    stride: Expr


class Amx:
    """It is made at the start of a kernel, and each of its tasks is then begun and ended."""

    def __init__(self, builder: Builder) -> None:
        self._builder, status = builder, Value("int64")
        arguments = [Value("int64", 1, each) for each in _REQUEST]
        builder.body.append(nest.Call(status, "syscall", "", arguments))
        self._status = builder.variable(status, TRUE)
        self._shape: Address
        """Tells the rows and steps that this thread's tiles are configured for, or is 0."""

    def begin_task(self) -> None:
        self._shape = self._on_stack("shape", "int32", 1)
        self._builder.write(self._shape, Value("int32", 1, 0))

    def end_task(self) -> None:
        """Tiles that are in use make each switch of threads slower."""
        for _ in self._builder.only_if(~self._has_shape(0)):
            self._call("tilerelease")

    def parts(self, grid: Grid, accesses: Accesses) -> list[Grid]:
        """Those that it can take, each in one loop."""
        if not amx_steps(grid.first.extents[-1]) or _rows(grid, accesses) is None:
            return []
        own = [b for b in grid.vectors if _steps(b, grid.first.axes, accesses)]
        return [grid.part(own[n : n + AMX_VECTORS]) for n in range(0, len(own), AMX_VECTORS)]

    def sums(
        self,
        grid: Grid,
        accesses: Accesses,
        steps_of: Callable[[Reduction], Iterable[Sequence[Expr]]],
        by_vectors: Callable[[], None],
    ) -> dict[Expr, Value]:
        """The vector of each cell. `by_vectors` writes the same reductions with no AMX."""
        builder, first, count = self._builder, grid.first, len(grid.cells)
        memory = self._on_stack("sums", first.starts[0].dtype, count * AMX_SIDE)
        cells = [grid.cells[a, b] for b in grid.vectors for a in grid.rows]
        places = [Address(memory.memory, memory.base, n * AMX_SIDE) for n in range(count)]

        def store(values: Iterable[Expr]) -> None:
            for place, each in zip(places, values, strict=True):
                builder.write(place, builder.spread(builder.value(each), AMX_SIDE))

        for _ in builder.only_if(is_allowed := apply("eq", self._status, 0)):
            depth, starts = amx_steps(first.extents[-1]), [Reduction.of(x).starts[0] for x in cells]
            self._configure(len(grid.rows), depth)
            tiles = [(_tile(n), x, _ROW_BYTES) for n, x in enumerate(places[:: len(grid.rows)])]
            if not (is_zero := set(starts) == {const(0, starts[0].dtype)}):
                store(starts)
            for each in tiles:
                self._call("tilezero" if is_zero else "tileloadd64", *each[: 1 if is_zero else 3])
            blocks = first._replace(extents=(*first.extents[:-1], first.extents[-1] // depth))
            for *outer, block in steps_of(blocks):
                self._multiply(
                    grid, accesses, dict(zip(first.axes, (*outer, block * depth), strict=True))
                )
            for each in tiles:
                self._call("tilestored64", *each)
        for _ in builder.only_if(~is_allowed):
            by_vectors()
            store(Reduction.of(each).results()[0] for each in cells)
        return {x: builder.read(place, AMX_SIDE) for x, place in zip(cells, places, strict=True)}

    def _multiply(self, grid: Grid, accesses: Accesses, step: dict[Var, Expr]) -> None:
        def load(tile: int, operand: _Operand | None) -> None:
            assert operand is not None
            memory, offset, stride = operand
            address = accesses.address(memory, substituted([offset], step)[0])
            stride_bytes = cast(stride, "int64") * (bits(memory.dtype) // 8)
            self._call("tileloadd64", _tile(tile), address, self._builder.value(stride_bytes))

        load(_LEFT, _rows(grid, accesses))
        for number, vector in enumerate(grid.vectors):
            load(right := _RIGHT[number % 2], _steps(vector, grid.first.axes, accesses))
            self._call(_PRODUCTS[grid.op], *map(_tile, (number, _LEFT, right)))

    def _configure(self, rows: int, steps: int) -> None:
        """That takes some hundred cycles, so it is only done when the shape changes."""
        builder, table = self._builder, np.zeros(64, np.uint8)
        table[0] = 1  # The palette. The tiles' widths in bytes and their heights follow.
        table[16:32:2] = [_ROW_BYTES] * _LEFT + [dots.WORD * steps] * 2 + [_ROW_BYTES] * 2
        table[48:56] = [rows] * _RIGHT[0] + [steps] * 2
        for _ in builder.only_if(~self._has_shape(shape := rows << 8 | steps)):
            memory = self._on_stack("configuration", "int32", 16)
            for n, word in enumerate(table.view("<i4").tolist()):
                builder.write(Address(memory.memory, memory.base, n), Value("int32", 1, word))
            self._call("ldtilecfg", memory)
            builder.write(self._shape, Value("int32", 1, shape))

    def _has_shape(self, shape: int) -> Expr:
        return apply("eq", self._builder.variable(self._builder.read(self._shape, 1), TRUE), shape)

    def _on_stack(self, name: str, dtype: str, size: int) -> Address:
        memory = self._builder.allocate(name, dtype, size, registers=True)
        return Address(memory, self._builder.value(index(0)))

    def _call(self, name: str, *arguments: Value | Address | int) -> None:
        given = [Value("int64", 1, x) if isinstance(x, int) else x for x in arguments]
        self._builder.body.append(nest.Call(None, f"llvm.x86.{name}", "", given))


def _tile(number: int) -> Value:
    return Value("int8", 1, number)


def _rows(grid: Grid, accesses: Accesses) -> _Operand | None:
    """The left operand, if each row's steps are adjacent and the rows lie evenly apart."""
    places, axes = [x for a in grid.rows if (x := accesses.place_of_word(a))], grid.first.axes
    if len(places) < len(grid.rows) or len(places) > AMX_SIDE or len({x for x, _ in places}) > 1:
        return None
    (stride, *others), (memory, offset) = {b - a for (_, a), (_, b) in pairwise(places)}, places[0]
    is_even = not others and stride.free.isdisjoint(axes)
    return _Operand(memory, offset, stride) if is_even and _is_dense(*places[0], axes[-1]) else None


def _steps(vector: Expr, axes: Sequence[Var], accesses: Accesses) -> _Operand | None:
    """A right operand, if it has all its lanes, which are adjacent, and its steps lie evenly."""
    lane, place = lane_of(vector), accesses.place_of_word(vector)
    if not lane or not place or lane.width is not index(AMX_SIDE) or not _is_dense(*place, lane):
        return None
    (offset,) = substituted([place[1]], {lane: index(0)})
    stride = _slope(offset, axes[-1])
    return _Operand(place[0], offset, stride) if stride.free.isdisjoint(axes) else None


def _is_dense(memory: Memory, offset: Expr, along: Var) -> bool:
    return _slope(offset, along) is index(8 * dots.WORD // bits(memory.dtype))


def _slope(offset: Expr, along: Var) -> Expr:
    """It depends on that variable unless the offset is linear in it."""
    return substituted([offset], {along: along + 1})[0] - offset
