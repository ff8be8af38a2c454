"""A warp's sums of products on its tensor cores.

A fragment is four matrices of 8 lines by 16 bytes, and each is one register of each lane. The left
operand's come as rows 0 and 8 of the first half of the depth, and then of the second. The right's
come as both halves for columns 0, and then for columns 8.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from harl.core.dtypes import bits
from harl.core.gpu import REGISTER_BYTES, VECTOR_BYTES
from harl.kernels.expr import (
    INDEX,
    LARGEST,
    TRUE,
    Expr,
    Reduction,
    Var,
    apply,
    bitcast,
    cast,
    const,
    index,
    least,
    most,
    select,
    substituted,
)
from harl.kernels.gpu import instructions
from harl.kernels.gpu.builder import ThreadBuilder
from harl.kernels.gpu.memory import Accesses, is_aligned
from harl.kernels.gpu.traits import FRAGMENT, TensorProduct
from harl.kernels.nest import Value
from harl.kernels.tile import Span, Tile, Totals, pieces

Point = Mapping[Var, Expr]
_UNROLL = 8
"""The fragments' depths in one iteration of a loop."""


class TensorCores:
    def __init__(
        self,
        builder: ThreadBuilder,
        accesses: Accesses,
        tile: Tile,
        lane: Expr,
        capability: int,
    ) -> None:
        self._builder, self._accesses, self._tile = builder, accesses, tile
        self._lane, self._capability = lane, capability

    def multiply(
        self, product: TensorProduct, grid: Sequence[Sequence[Point]], corner: Point
    ) -> None:
        """Define the reduction at each of this lane's rows and columns. `corner` has the warp's
        first row and first column, in that order."""
        builder, whole = self._builder, Reduction.of(product.node)
        points = [each for row in grid for each in row]
        nodes = [substituted([product.node], each)[0] for each in points]
        self._tile.prepare(starts := [Reduction.of(each).starts[0] for each in nodes])
        totals, extents = Totals(builder, [(each, TRUE) for each in starts]), list(whole.extents)
        wanted = TRUE
        if extents[0].op == "spare":
            test, extents[0] = extents[0].args
            self._tile.prepare(tests := [substituted([test], each)[0] for each in points])
            own = builder.value(_any(tests))
            wanted = builder.variable(builder.call(instructions.ANY, own, dtype="bool"), TRUE)
        for _ in builder.only_if(wanted):
            for outer in self._outer_steps(whole.axes[:-1], extents, points[0]):
                (extent,) = substituted(extents[-1:], outer)
                for firsts, end in self._depths(extent, product.depth):
                    sums = [builder.value(each) for each in totals.read()]
                    for first in firsts:
                        step = _Step(product, outer, whole.axes[-1], first, end)
                        self._add(step, sums, corner, len(grid), len(grid[0]))
                    totals.write([builder.variable(each, TRUE) for each in sums])
        for node, total in zip(nodes, totals.read(), strict=True):
            builder.define(Reduction.of(node).results()[0], builder.value(total))
            builder.define(node, Value("tuple"))

    def _outer_steps(
        self, axes: Sequence[Var], extents: Sequence[Expr], point: Point
    ) -> Iterator[Point]:
        if not axes:
            yield point
            return
        for place in self._builder.loop(substituted(extents[:1], point)[0]):
            yield from self._outer_steps(axes[1:], extents[1:], {**point, axes[0]: place})

    def _depths(self, extent: Expr, depth: int) -> Iterator[tuple[list[Expr], Expr | None]]:
        """The first steps of some instructions, with the end if that lies inside their depth."""
        count = extent // depth
        for piece in pieces(
            self._builder, Span(index(0), count), _UNROLL if count.op == "const" else 1
        ):
            yield [each * depth for each in piece.places], None
        for _ in self._builder.only_if(most(extent, 0) % depth > 0):
            yield [count * depth], extent

    def _add(self, step: _Step, sums: list[Value], corner: Point, rows: int, columns: int) -> None:
        """`sums` are those of this lane's rows, one row after another."""
        builder, product = self._builder, step.product
        (row, top), (column, first) = corner.items()
        lefts = [self._fragment(step, 0, row, top + FRAGMENT * n) for n in range(rows // 2)]
        rights = [
            self._fragment(step, 1, column, first + FRAGMENT * n) for n in range(columns // 4)
        ]
        function = instructions.multiply(*product.kinds, self._capability)
        for i, a in enumerate(lefts):
            for j in range(columns // 2):
                own = [(2 * i + down) * columns + 2 * j + n for down in (0, 1) for n in (0, 1)]
                b, old = rights[j // 2][j % 2 * 2 :][:2], [sums[each] for each in own]
                new = builder.call(function, *a, *b, *old, dtype=old[0].dtype, lanes=4)
                for number, value in zip(own, builder.lanes_of(new), strict=True):
                    sums[number] = value

    def _fragment(self, step: _Step, side: int, free: Var, first: Expr) -> list[Value]:
        builder, lane, item = self._builder, self._lane, step.product.item
        half_depth, order = VECTOR_BYTES // item, -1 if side else 1

        def at(line: Expr, depth: Expr) -> Expr:
            places = {**step.point, free: first + line, step.axis: depth}
            return substituted([step.product.operands[side]], places)[0]

        half, eight = (lane // 16, lane // 8 % 2)[::order]
        lines = {
            False: (eight * 8 + lane % 8, step.first + half * half_depth),
            True: (eight * 8, step.first + half * half_depth + lane % 8),
        }
        found = None
        for transposed in (False, True)[: 1 + (item == 2)] if step.end is None else ():
            any_line, any_depth = (Var("i", INDEX, (0, LARGEST)) for _ in range(2))
            ends = at(any_line, any_depth), at(any_line + transposed, any_depth + (not transposed))
            found = found or self._by_lines(at(*lines[transposed]), ends, transposed)
        if found is None:
            words = []
            for number in range(4):
                half, eight = map(index, divmod(number, 2)[::order])
                depth = step.first + half * half_depth + lane % 4 * (REGISTER_BYTES // item)
                line, parts = eight * 8 + lane // 4, []
                for each in (depth + n for n in range(REGISTER_BYTES // item)):
                    x = at(line, each if step.end is None else least(each, step.end - 1))
                    parts.append(
                        x if step.end is None else select(each < step.end, x, const(0, x.dtype))
                    )
                words.append(_word(parts))
            self._accesses.expect(words)
            found = list(map(builder.value, words))
        if step.product.kinds[side] == "tf32":
            return [builder.call(instructions.round_to_tf32(), x, dtype="uint32") for x in found]
        return found

    def _by_lines(self, line: Expr, ends: Sequence[Expr], transposed: bool) -> list[Value] | None:
        """With one instruction, if the line that each lane names is 16 bytes of shared memory.

        `ends` are any two elements that must be adjacent for that.
        """
        accesses = self._accesses
        if any(each.op != "load" for each in (line, *ends)) or not accesses.is_shared(line):
            return None
        offset, count = accesses.offset(line), VECTOR_BYTES * 8 // bits(line.dtype)
        is_adjacent = accesses.offset(ends[1]) - accesses.offset(ends[0]) is index(1)
        if not is_adjacent or not is_aligned(offset, count):
            return None
        # A line outside the region feeds only sums that are never stored.
        offset = select(line.args[0], offset, accesses.storages[line.value.name].base)
        function = instructions.load_fragment(transposed=transposed)
        vector = self._builder.call(
            function, accesses.address(line, offset), dtype="uint32", lanes=4
        )
        return self._builder.lanes_of(vector)


class _Step(NamedTuple):
    """The depth of one instruction, from the step `first` of the reduction's last `axis` on."""

    product: TensorProduct
    point: Point
    axis: Var
    first: Expr
    end: Expr | None


def _word(parts: Sequence[Expr]) -> Expr:
    if len(parts) == 1:
        return bitcast(parts[0], "uint32")
    low, high = (cast(bitcast(each, "uint16"), "uint32") for each in parts)
    return low | apply("shl", high, 16)


def _any(tests: Sequence[Expr]) -> Expr:
    return functools.reduce(Expr.__or__, dict.fromkeys(tests))
