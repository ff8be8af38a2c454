"""A sum of products as a batch of matrix products. A convolution's matrices are never stored."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import tvm
from tvm import tirx
from tvm.sym import Analyzer

from harl.core.dtypes import HALVES, bits
from harl.core.gpu import VECTOR_BYTES
from harl.core.gpu_tiles import ASYNC_FROM, Matmul, Source
from harl.search_policies.sketches.gpu.code import GpuCode
from harl.search_policies.sketches.gpu.program import Program, at, axes_by_dimension, loads_of
from harl.tir.blocks import Block, find, limit
from harl.tir.indices import Expr, Index, flat

Axes = Mapping[int, Index]


@dataclass(frozen=True)
class Operand:
    """A load, in the axes of the sum's block. It is zero where its `guard` doesn't hold."""

    main: Block
    load: Expr
    guard: Expr | None = None
    border: Block | None = None
    """The stage that the guard stands for."""

    def place(self, axes: Axes) -> tuple[Expr, list[Expr]]:
        guards = [] if self.guard is None else [at(self.main, self.guard, axes)]
        return at(self.main, self.load, axes), guards

    def uses(self, axis: int) -> bool:
        return _mentions([self.load, self.guard], self.main.axes[axis].var)

    def run(self, axis: int, extent: int, limit: Index) -> tuple[int, int]:
        """The neighbours in memory along an axis, and how many of them one load may take."""
        follows, vector = _alignment(self.load, self.main.axes[axis].var, limit)
        guarded = _mentions([self.guard], self.main.axes[axis].var)
        return extent if follows else 1, 1 if guarded else vector


class Product:
    """The columns are on the side that has the output's last axis."""

    def __init__(self, program: Program, *, tensor_cores: bool, capability: int) -> None:
        self.program, self._tensor_cores, self.capability = program, tensor_cores, capability
        main, contraction = program.main, program.contraction
        self._usual = program.at(main.variables.typical)
        self.dtype, self._extents = program.dtypes[1], [max(n, 1) for n in self._usual.extents]
        spatial = [axis for axis in axes_by_dimension(main) if axis in contraction.spatial]
        operands = [_operand(program, load) for load in loads_of(main)]
        own = [[a for a in spatial if each.uses(a)] for each in operands]
        single = [a for a in spatial if (a in own[0]) != (a in own[1])]
        step = -1 if single and single[-1] in own[0] else 1
        (self.left, self.right), own = operands[::step], own[::step]
        self.batch = [axis for axis in spatial if axis in own[0] and axis in own[1]]
        self.columns = [axis for axis in own[1] if axis not in self.batch]
        rows = [axis for axis in spatial if axis not in own[1]]
        self.rows = sorted(rows, key=lambda axis: self._run(self.left, [axis]))
        self.depth = sorted(
            contraction.reduced, key=lambda a: [self._run(x, [a]) for x in (self.left, self.right)]
        )

    def sizes(self, axes: Sequence[int]) -> list[Index]:
        return [self.program.limits[axis] for axis in axes]

    def count(self, axes: Sequence[int]) -> Index:
        return math.prod(self.sizes(axes))

    def axes(self, code: GpuCode, group: Sequence[int], number: Index) -> dict[int, Index]:
        """The values of a group's axes, at one of its places."""
        return dict(zip(group, code.split(number, self.sizes(group)), strict=True))

    @cached_property
    def before(self) -> list[Block]:
        borders = self.left.border, self.right.border
        return [b for b in self.program.before if all(b is not each for each in borders)]

    @cached_property
    def problem(self) -> Matmul:
        counts = self.program.epilogue.operations() if self.program.epilogue else {}
        sides = self.batch, self.rows, self.columns, self.depth
        batch, rows, columns, depth = (math.prod(self._extents[a] for a in each) for each in sides)
        return Matmul(
            self._tensor_cores,
            *(batch, rows, columns, depth),
            item_bytes=bits(self.dtype) // 8,
            left=self._source(self.left, self.rows),
            right=self._source(self.right, self.columns),
            output_vector=self._output_vector(),
            epilogue=counts.get("arithmetic", 0) + 8 * counts.get("call", 0),
            other_stages=tuple(
                2 * block.at(block.variables.typical).iterations * block.operands[0].item_bytes
                for block in (*self.before, *self.program.after)
            ),
            depth_varies=any(map(self.program.varies, self.depth)),
        )

    def _run(self, operand: Operand, axes: Sequence[int]) -> tuple[int, int]:
        if not axes:
            return 1, 1
        return operand.run(axes[-1], self._extents[axes[-1]], self.program.limits[axes[-1]])

    def _source(self, operand: Operand, free: Sequence[int]) -> Source:
        along, across = self._run(operand, self.depth), self._run(operand, free)
        tests = 0 if operand.guard is None else len(find(operand.guard, tirx.And))
        size = math.prod(map(self._usual.main.count, operand.load.source.shape))
        return Source(size, along >= across, *max(along, across), len(self.depth) - 1 + tests)

    def _output_vector(self) -> int:
        """Without bfloat16 in hardware, TVM would widen the registers that hold a vector of it."""
        dtype = str(self.program.last.node.body.buffer.dtype)
        plain = dtype in ("float16", "float32", "float64")
        if not self.columns or not (plain or (dtype in HALVES and self.capability >= ASYNC_FROM)):
            return 1
        axes = {number: axis.var for number, axis in enumerate(self.program.main.axes)}
        place, column = self.program.place(axes), self.columns[-1]
        return _alignment(place, axes[column], self.program.limits[column])[1]


def _operand(program: Program, load: Expr) -> Operand:
    """A border of zeros costs no stage of its own: the copy to shared memory makes it."""
    main = program.main
    for block in program.before if program.only_for(main, load.source) else ():
        if not block.node.body.buffer.same_as(load.source):
            continue
        axes = dict(zip(axes_by_dimension(block), load.indices, strict=True))
        value = at(block, block.node.body.value, axes)
        if isinstance(value, tvm.ir.Call) and value.op.name.endswith("if_then_else"):
            guard, inner, filler = value.args
            zero = isinstance(filler, tirx.FloatImm) and filler.value == 0
            if zero and isinstance(inner, tvm.ir.TensorLoad) and len(find(value, type(inner))) == 1:
                return Operand(main, inner, guard, block)
    return Operand(main, load)


def _alignment(load: Expr, var: tirx.Var, extent: Index) -> tuple[bool, int]:
    """Whether a step of `var` is one of an element, and the widest vector that is then aligned."""
    offset = tirx.convert(flat(load.indices, list(map(limit, load.source.shape))))
    rest = (analyzer := Analyzer()).simplify(offset - var)
    if _mentions([rest], var):
        return False, 1
    steps = [analyzer.modular_set(each) for each in (rest, tirx.convert(extent))]
    most = VECTOR_BYTES // load.source.dtype.itemsize
    return True, math.gcd(most, *(int(n) for each in steps for n in (each.coeff, each.base)))


def _mentions(exprs: Sequence[Expr | None], var: tirx.Var) -> bool:
    return any(var.same_as(v) for each in exprs if each is not None for v in find(each, tirx.Var))
