"""A sum of products, seen as a batch of matrix products: `left[row, k] * right[k, column]`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import tvm
from tvm import tirx

from harl.core.blocking import Form, Operand, Problem, Varying
from harl.search_policies.sketches.code import Code, Expr, Index, Indices, digits, least, uneven
from harl.search_policies.sketches.contraction import Use, use_of
from harl.search_policies.sketches.program import (
    Program,
    at,
    axes_by_dimension,
    loads_of,
)
from harl.search_policies.sketches.settings import GENERATED
from harl.sizes.ranges import Sizes
from harl.tir.blocks import Block, find, identity
from harl.tir.dot_products import BYTES_KEY, operand_registers

_NONLINEAR = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max, tirx.Select)


@dataclass(frozen=True)
class Window:
    """The left operand's index depends on these two axes through their sum, or their difference."""

    row: int
    tap: int
    length: int
    reversed: bool


@dataclass(frozen=True)
class Product:
    """`column` is an axis of the sum's block. The last `transformed` windows are Winograd's."""

    program: Program
    form: Form
    column: int
    transformed: int
    lanes: int
    instruction: str = ""
    """For products of bytes, a `Hardware.dot_product`."""

    @property
    def name(self) -> str:
        kind = f"winograd{self.transformed}d" if self.transformed else self.form.value
        return f"{kind}(@{self.column})"

    @property
    def dtype(self) -> str:
        return str(self.program.main.accesses[0].buffer.dtype)

    @property
    def bytes_of(self) -> str | None:
        """If its elements are words of four bytes, the type of the left operand's."""
        attributes = self.program.func.attrs
        return str(attributes[BYTES_KEY]) if BYTES_KEY in attributes else None

    @property
    def applies(self) -> bool:
        contraction = self.program.contraction
        if set(self.program.dtypes) not in ({"float32"}, {"float64"}, {"int32"}):
            return False
        if not self._has_columns or (self.dtype == "int32" and self.transformed):
            return False
        if self.bytes_of and (self.form is Form.DOT or self._uses[1].panel is None):
            return False
        if self.form is Form.DOT and self.problem.left.depth_step != 1:
            return False
        fits = len(self.windows) == self.transformed < len(contraction.reduced)
        if not fits or (self.transformed and self.form is not Form.PACKED):
            return False
        if self.form is Form.DOT and self.problem.varying.depth is not None:
            return False
        fixed = [self.column, *contraction.reduced] if self.form is Form.PACKED else []
        return not any(map(self.program.varies, fixed)) and self._is_small

    @property
    def _has_columns(self) -> bool:
        contraction = self.program.contraction
        return self.column in contraction.spatial and len(contraction.wide(self.column)) == 1

    @property
    def _is_small(self) -> bool:
        largest = self._problem_at(self.program.main.variables.largest)
        return largest.largest_copy <= GENERATED.max_elements

    def left(self, batch: Indices, rows: Indices, depth: Indices) -> Expr:
        """A row's index along a window is its input's: the output's, plus the tap's."""
        axes = self._axes(batch, depth) | dict(zip(self._rows, rows, strict=True))
        axes |= {each.tap: (each.length - 1) * each.reversed for each in self.windows}
        return _through(self.inlined, at(self.program.main, self._loads[0], axes))

    def pixel(self, tile: Indices, sizes: Sequence[int], place: Indices) -> Indices:
        """The rows of an input of Winograd's tile. Past the last pixel, the last is read again."""
        rows = list(tile)
        for (axis, window), size, offset in zip(self.problem.windows, sizes, place, strict=True):
            rows[axis] = tile[axis] * size + offset
            if uneven(self.rows[axis], size):
                rows[axis] = least(rows[axis], self.rows[axis] + window - 2)
        return rows

    def left_in_line(self, batch: Indices, line: Index, row: Index, depth: Indices) -> Expr:
        """The last index may pass its dimension's end. Its address is right all the same."""
        outer = digits(line, self.lines)
        return self.left(
            batch, [*outer, *[0] * (self._line_axes - 1), row][: len(self._rows)], depth
        )

    def right(self, batch: Indices, taps: Indices, depth: Indices, column: Index) -> Expr:
        axes = self._axes(batch, depth) | {self.column: column}
        for window, tap in zip(self.windows, taps, strict=True):
            axes[window.tap] = window.length - 1 - tap if window.reversed else tap
        return _through(self.unpacking, at(self.program.main, self._loads[1], axes))

    def output(self, batch: Indices, rows: Indices, column: Index) -> Expr:
        return self.program.place(self._output_axes(batch, rows, column))

    def store(self, code: Code, batch: Indices, rows: Indices, column: Index, total: Expr) -> None:
        """Through the epilogue."""
        place = self.program.place(axes := self._output_axes(batch, rows, column))
        code.store(place.source, place.indices, self.program.result(axes, total))

    @cached_property
    def problem(self) -> Problem:
        return self._problem_at(self.program.main.variables.typical)

    @cached_property
    def batch(self) -> list[Index]:
        return [self.program.limits[axis] for axis in self._batch]

    @cached_property
    def rows(self) -> list[Index]:
        return [self.program.limits[axis] for axis in self._rows]

    @cached_property
    def line(self) -> Index:
        """So many rows lie evenly apart."""
        return math.prod(self.rows[len(self.lines) :])

    @property
    def lines(self) -> list[Index]:
        """The extents of the other axes of the rows."""
        return self.rows[: len(self.rows) - self._line_axes]

    @property
    def columns(self) -> Index:
        return self.program.limits[self.column]

    @cached_property
    def depth(self) -> list[Index]:
        return self._terms

    @property
    def _terms(self) -> list[Index]:
        return [math.prod(self.program.limits[axis] for axis in loop) for loop in self._depth]

    def fewest(self, extent: Index) -> int:
        return self.program.main.variables.fewest(extent)

    def _problem_at(self, sizes: Sizes) -> Problem:
        program, rows, last = self.program.at(sizes), self._rows, self._depth[-1][-1]
        accesses = [program.main.accesses[i] for i in (0, *self._places)]
        output, left, right = (use_of(program.main, each).strides for each in accesses)
        counts = program.epilogue.operations() if program.epilogue else {}
        pairs = zip(self.program.before, program.before, strict=True)
        others = [
            *(block for own, block in pairs if all(own is not each for each in self.fused)),
            *program.after,
        ]
        extents = [max(extent, 1) for extent in program.extents]
        across = 1 if self._uses[1].contiguous == self.column else int(right[self.column])
        ends = math.prod(self.rows), self.line, self.columns, self.depth[-1]
        return Problem(
            form=self.form,
            batch=math.prod(extents[axis] for axis in self._batch),
            rows=tuple(extents[axis] for axis in rows),
            line=math.prod(extents[axis] for axis in rows[len(rows) - self._line_axes :]),
            columns=extents[self.column],
            depth=tuple(math.prod(extents[axis] for axis in loop) for loop in self._depth),
            windows=tuple((rows.index(each.row), each.length) for each in self.windows),
            lanes=self.lanes,
            item_bytes=program.contraction.item_bytes,
            left=Operand(
                math.prod(accesses[1].shape), int(left[rows[-1]]) if rows else 0, int(left[last])
            ),
            right=Operand(math.prod(accesses[2].shape), across, int(right[last])),
            output=Operand(
                math.prod(extents[axis] for axis in program.contraction.spatial),
                int(output[self.column]),
            ),
            in_panels=self._uses[1].panel is not None,
            epilogue=(counts.get("arithmetic", 0), counts.get("call", 0)),
            other_vectors=sum(
                block.iterations // min(block.accesses[0].shape[-1] or 1, self.lanes)
                for block in others
            ),
            varying=Varying(*(None if isinstance(n, int) else self.fewest(n) for n in ends)),
            unpacks=self.unpacking is not None,
            operand_registers=operand_registers(self.instruction, self.bytes_of)
            if self.bytes_of
            else 1,
        )

    @cached_property
    def windows(self) -> list[Window]:
        if not self.transformed:
            return []
        found: list[Window] = []
        for tap, row in itertools.product(self.program.contraction.reduced, self._rows):
            along, across = (self._slopes(axis) for axis in (row, tap))
            length, backwards = self.program.extents[tap], along == tuple(-each for each in across)
            short = length < GENERATED.max_span and tap in self._uses[1].axes
            short &= not self.program.varies(tap)
            new = all(row != each.row and tap != each.tap for each in found)
            linear = self._is_linear(0, row) and self._is_linear(0, tap)
            if short and new and linear and any(along) and (along == across or backwards):
                found.append(Window(row, tap, length, backwards))
        return found[-self.transformed :]

    @cached_property
    def inlined(self) -> Block | None:
        """The left operand's producer, such as a border, where a copy can do its work."""
        program, buffer = self.program, self._loads[0].source
        if self.form is not Form.PACKED or not program.only_for(program.main, buffer):
            return None
        cheap = (block for block in program.before if not block.operations()["call"])
        return next((block for block in cheap if block.accesses[0].buffer.same_as(buffer)), None)

    @cached_property
    def unpacking(self) -> Block | None:
        """The stage that makes panels from low-bit weights. Their reader does its work."""
        source, before = self._loads[1].source, self.program.before if self._uses[1].panel else ()
        return next((block for block in before if block.accesses[0].buffer.same_as(source)), None)

    @property
    def fused(self) -> list[Block]:
        """The stages before that get no loops of their own."""
        return [block for block in (self.inlined, self.unpacking) if block is not None]

    @cached_property
    def _loads(self) -> list[Expr]:
        loads, var = loads_of(self.program.main), self.program.main.axes[self.column].var
        return sorted(loads, key=lambda x: any(var.same_as(v) for v in find(x.indices, tirx.Var)))

    @cached_property
    def _places(self) -> list[int]:
        """Of the two operands, among the block's accesses."""
        keys = [identity(access.buffer) for access in self.program.main.accesses]
        return [keys.index(identity(load.source)) for load in self._loads]

    @cached_property
    def _uses(self) -> list[Use]:
        return [use_of(self.program.main, self.program.main.accesses[i]) for i in self._places]

    @cached_property
    def _rows(self) -> list[int]:
        return self.program.contraction.row_axes(self.column)

    @cached_property
    def _batch(self) -> list[int]:
        return [a for a in self.program.contraction.spatial if a not in (*self._rows, self.column)]

    @cached_property
    def _line_axes(self) -> int:
        runs = list(self._runs(self._rows, [0]))
        return len(runs[-1]) if runs else 0

    @cached_property
    def _depth(self) -> list[list[int]]:
        """The axes of each loop of the sum. Those that go on where the next ends share one."""
        taps = [each.tap for each in self.windows]
        axes = [axis for axis in self.program.contraction.reduced if axis not in taps]
        if self.form is Form.PACKED:  # Its longest run in memory goes last.
            axes.sort(
                key=lambda axis: (
                    self.program.extents[axis] >= self.lanes,
                    self._step(0, axis) == 1,
                )
            )
        return list(self._runs(axes, [0, 1]))

    def _runs(self, axes: list[int], operands: list[int]) -> Iterator[list[int]]:
        run = axes[:1]
        for outer, inner in itertools.pairwise(axes):
            plain = self.inlined is None and not self.program.varies(inner)
            joins = plain and all(
                self._step(i, outer) == self._step(i, inner) * self.program.extents[inner]
                and self._is_linear(i, outer)
                and self._is_linear(i, inner)
                for i in operands
            )
            if not joins:
                yield run
            run = [*run, inner] if joins else [inner]
        yield from [run] * bool(run)

    def _step(self, operand: int, axis: int) -> int:
        return int(self._uses[operand].strides[axis])

    def _slopes(self, axis: int) -> tuple[float, ...]:
        return self.program.main.axis_slopes(axis)[self._places[0]]

    def _is_linear(self, operand: int, axis: int) -> bool:
        indices, var = self._loads[operand].indices, self.program.main.axes[axis].var
        bent = [node for kind in (*_NONLINEAR, tvm.ir.Call) for node in find(indices, kind)]
        bent += [n for n in find(indices, tirx.Mul) if find(n.a, tirx.Var) and find(n.b, tirx.Var)]
        return not any(var.same_as(each) for node in bent for each in find(node, tirx.Var))

    def _axes(self, batch: Indices, depth: Indices) -> dict[int, Index]:
        axes = [*self._batch, *(loop[-1] for loop in self._depth)]
        return dict(zip(axes, (*batch, *depth), strict=True))

    def _output_axes(self, batch: Indices, rows: Indices, column: Index) -> dict[int, Index]:
        spatial = *self._batch, *self._rows, self.column
        return dict(zip(spatial, (*batch, *rows, column), strict=True))


def _through(producer: Block | None, load: Expr) -> Expr:
    """What the producer would have stored there."""
    if producer is None:
        return load
    axes = dict(zip(axes_by_dimension(producer), load.indices, strict=True))
    return at(producer, producer.node.body.value, axes)
