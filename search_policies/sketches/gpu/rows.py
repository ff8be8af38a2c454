"""One kernel for all the stages of a softmax, a normalisation, a pooling or any other reduction.

Some threads share a row. Each reduces its share, they exchange those within their warps and then
through shared memory, and all go on with the result in a register. Element-wise stages are computed
where they are read.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx

from harl.core.dtypes import computed_as
from harl.core.gpu_tiles import WARP, Reduction, ReductionKnob
from harl.search_policies.sketches.contraction import use_of
from harl.search_policies.sketches.gpu import instructions
from harl.search_policies.sketches.gpu.code import GpuCode, address
from harl.search_policies.sketches.gpu.program import (
    at,
    axes_by_dimension,
    is_dataflow,
    is_exchangeable,
    place_of,
    structure_of,
)
from harl.search_policies.sketches.settings import GPU_KNOBS
from harl.tir.blocks import Block, blocks_of, find, identity
from harl.tir.indices import Expr, Index, ceil, flat, least, uneven

_SLOT_BYTES = 8


@dataclass(frozen=True)
class Stage:
    block: Block
    value: Expr
    """What it stores, or for a reduction its term. It reads only arguments and reductions."""
    rows: list[int]
    """The block's axes that name the row."""

    @property
    def buffer(self) -> tirx.Buffer:
        return self.block.node.body.buffer

    @property
    def reduces(self) -> bool:
        return any(self.block.reductions)

    @property
    def others(self) -> list[int]:
        axes = range(len(self.block.axes)) if self.reduces else axes_by_dimension(self.block)
        return [a for a in axes if a not in self.rows and self.block.domain[a][0] > 1]

    def sizes(self, axes: Sequence[int]) -> list[Index]:
        return [self.block.limits[axis] for axis in axes]

    def usual_count(self, axes: Sequence[int]) -> int:
        usual = self.block.at(self.block.variables.typical)
        return max(math.prod(usual.domain[axis][0] for axis in axes), 1)


@dataclass(frozen=True)
class Rows:
    func: tirx.PrimFunc
    stages: list[Stage]

    @property
    def extents(self) -> list[Index]:
        return self.stages[0].sizes(self.stages[0].rows)

    @property
    def problem(self) -> Reduction:
        first, *_ = stages = self.stages
        read = max(first.block.accesses[1:], key=lambda a: math.prod(a.shape), default=None)
        counts = [block.operations() for block in blocks_of(tvm.IRModule({"main": self.func}))]
        usual = first.block.at(first.block.variables.typical)
        return Reduction(
            rows=first.usual_count(first.rows),
            lengths=tuple(each.usual_count(each.others) for each in stages),
            sums=sum(each.reduces for each in stages),
            instructions=sum(2 + c["arithmetic"] + 8 * c["call"] for c in counts),
            bytes=sum(
                math.prod(map(usual.count, p.shape)) * p.dtype.itemsize for p in self.func.params
            ),
            along_rows=read is None or use_of(first.block, read).contiguous not in first.others,
        )


def rows_of(mod: tvm.IRModule) -> Rows | None:
    """None unless all the stages have the same rows, and read only their own row's reductions."""
    func, blocks = mod["main"], structure_of(mod)
    if not blocks or not is_dataflow(func, blocks):
        return None
    inlined: dict[int, Stage] = {}
    stages, sums = list[Stage](), set[int]()

    def expanded(load: Expr) -> Expr:
        if (stage := inlined.get(identity(load.source))) is None:
            return load
        axes = zip(axes_by_dimension(stage.block), load.indices, strict=True)
        return at(stage.block, stage.value, dict(axes))

    for block in blocks:
        store, reduces = block.node.body, any(block.reductions)
        if reduces and not is_exchangeable(block):
            return None
        term = store.value.b if reduces else store.value
        value = tvm_ffi.structural_map(term, (tvm.ir.TensorLoad, expanded))
        if len(loads := find(value, tvm.ir.TensorLoad)) > GPU_KNOBS.max_loads:
            return None
        if not reduces:
            inlined[identity(store.buffer)] = Stage(block, value, [])
        if reduces or any(map(store.buffer.same_as, func.params)):
            places = [load for load in loads if identity(load.source) in sums]
            places += [store.buffer[tuple(store.indices)]] * (reduces or not sums)
            found = {_row_axes(block, place) for place in places}
            if len(found) != 1 or -1 in (rows := list(found.pop())) or len({*rows}) < len(rows):
                return None
            stages.append(Stage(block, value, rows))
        sums |= {identity(store.buffer)} if reduces else set()
    shapes = {tuple(each.block.domain[axis][0] for axis in each.rows) for each in stages}
    return Rows(func, stages) if len(shapes) == 1 else None


def kernel(rows: Rows, knobs: Sequence[int]) -> tvm.IRModule:
    code, count = GpuCode(), math.prod(rows.extents)
    threads, height = knobs[ReductionKnob.THREADS], knobs[ReductionKnob.ROWS]
    for block, thread in code.launch(ceil(count, height), threads * height):
        team = _Team(code, knobs, thread, len(rows.stages))
        row = code.opaque(block * height + team.row)
        # A thread past the last row repeats it, since all must reach each barrier.
        index = code.split(code.opaque(least(row, count - 1)), rows.extents)
        inside, results = [row < count] * uneven(count, height), dict[int, Expr]()

        def known(load: Expr, results: dict[int, Expr] = results) -> Expr:
            return results.get(identity(load.source), load)

        for number, stage in enumerate(rows.stages):
            value = tvm_ffi.structural_map(stage.value, (tvm.ir.TensorLoad, known))
            own = dict(zip(stage.rows, index, strict=True))
            if not stage.reduces:
                with code.only_if(inside):
                    for axes in team.share(stage):
                        place = place_of(stage.block, own | axes)
                        code.store(stage.buffer, place, at(stage.block, value, own | axes))
                continue
            results[identity(stage.buffer)] = result = team.reduced(stage, value, own, number)
            if any(map(stage.buffer.same_as, rows.func.params)):
                with code.only_if(inside + [team.member < 1] * (threads > 1)):
                    code.store(stage.buffer, place_of(stage.block, own), result)
    return code.module(rows.func)


class _Team:
    """The threads of one row."""

    def __init__(self, code: GpuCode, knobs: Sequence[int], thread: Expr, stages: int) -> None:
        self._code, self._unroll = code, knobs[ReductionKnob.UNROLL]
        self._size, self._rows = knobs[ReductionKnob.THREADS], knobs[ReductionKnob.ROWS]
        order, apart = (-1, self._rows) if knobs[ReductionKnob.ROWS_ADJACENT] else (1, 1)
        self.row, self.member = code.split(thread, [self._rows, self._size][::order])[::order]
        masks = (apart << bit for bit in range(int(math.log2(self._size))))
        self._masks = [mask for mask in masks if mask < WARP]
        self._warps = self._size >> len(self._masks)
        self._slots = [stages, self._warps, self._rows]
        self._shared = (
            code.shared(math.prod(self._slots) * _SLOT_BYTES) if self._warps > 1 else None
        )

    def share(self, stage: Stage) -> Iterator[dict[int, Index]]:
        code, sizes = self._code, stage.sizes(stage.others)
        steps = math.ceil(stage.usual_count(stage.others) / self._size)
        unroll, length = math.ceil(steps / math.ceil(steps / self._unroll)), math.prod(sizes)
        for turn in code.rolled(ceil(length, unroll * self._size)):
            for step in code.unrolled(unroll):
                number = code.opaque((turn * unroll + step) * self._size + self.member)
                with code.only_if([number < length] * uneven(length, unroll * self._size)):
                    yield dict(zip(stage.others, code.split(number, sizes), strict=True))

    def reduced(self, stage: Stage, term: Expr, own: dict[int, Index], number: int) -> Expr:
        """Every thread of the team gets the same bits."""
        code, node, dtype = self._code, stage.block.node, computed_as(str(stage.buffer.dtype))
        combine, cells = type(node.body.value), code.buffer("partial", [2], dtype)
        code.store(cells, [0], node.init.value.astype(dtype))
        for axes in self.share(stage):
            code.store(
                cells, [0], combine(cells[0], at(stage.block, term, own | axes).astype(dtype))
            )
        for mask in self._masks:
            code.call(instructions.SHUFFLE, address(cells, 1), cells[0], mask)
            code.store(cells, [0], combine(cells[0], cells[1]))
        if self._shared is not None:
            warp, lane = code.split(self.member, [self._warps, self._size // self._warps])
            with code.only_if([tirx.convert(lane) < 1]):
                code.call(instructions.store(1), self._slot(number, warp), address(cells, 0))
            code.barrier()
            code.store(cells, [0], node.init.value.astype(dtype))
            for warp in code.unrolled(self._warps):
                code.call(instructions.load(1), address(cells, 1), self._slot(number, warp), True)
                code.store(cells, [0], combine(cells[0], cells[1]))
        return code.bind(cells[0]).astype(str(stage.buffer.dtype))

    def _slot(self, number: int, warp: Index) -> Expr:
        return address(self._shared, flat([number, warp, self.row], self._slots) * _SLOT_BYTES)


def _row_axes(block: Block, place: Expr) -> tuple[int, ...]:
    """-1 for an index that is not one whole axis."""
    numbers = {identity(axis.var): number for number, axis in enumerate(block.axes)}
    found = []
    for index, size in zip(place.indices, map(block.count, place.source.shape), strict=True):
        axis = numbers.get(identity(index), -1)
        found += [axis if block.domain[axis][0] == size else -1] * (size > 1)
    return tuple(found)
