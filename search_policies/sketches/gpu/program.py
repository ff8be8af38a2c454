"""A program with one sum of products: the stages before it, its epilogue, and those after."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import tvm
import tvm_ffi
from tvm import tirx

from harl.core.dtypes import HALVES, bits, is_float
from harl.search_policies.sketches.contraction import (
    Contraction,
    contraction_of,
    is_plain,
    use_of,
)
from harl.search_policies.sketches.inlining import begin
from harl.sizes.ranges import Sizes
from harl.tir.blocks import DIVISIONS, Block, blocks_of, constant, find, identity, limit
from harl.tir.indices import Expr, Index

_REDUCERS = (tirx.Add, tirx.Mul, tirx.Max, tirx.Min)
_MOST_ELEMENTS = 2**29
"""Of a buffer, which padded keeps to indices of 32 bits. Stored kernels are held to it."""


@dataclass(frozen=True)
class Program:
    func: tirx.PrimFunc
    before: tuple[Block, ...]
    main: Block
    contraction: Contraction
    epilogue: Block | None
    """It maps each sum to the same place in its own output, which may be smaller."""
    after: tuple[Block, ...]

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Of the sums, then of the two operands."""
        return tuple(str(access.buffer.dtype) for access in self.main.accesses)

    @property
    def last(self) -> Block:
        """The block that stores what becomes of the sums."""
        return self.epilogue or self.main

    @cached_property
    def extents(self) -> list[int]:
        """Of the sum's axes, as far as the epilogue uses them."""
        return [self.main.count(each) for each in self._extents]

    @cached_property
    def limits(self) -> list[Index]:
        """The same, as a kernel computes them."""
        return list(map(limit, self._extents))

    @cached_property
    def _extents(self) -> list[Expr]:
        extents = [axis.dom.extent for axis in self.main.axes]
        for axis, size in zip(axes_by_dimension(self.main), _written(self.last).shape, strict=True):
            extents[axis] = size
        return extents

    def varies(self, axis: int) -> bool:
        return not isinstance(self.limits[axis], int)

    def at(self, sizes: Sizes) -> Program:
        """The same structure, with its extents and its shapes at these sizes."""
        if not sizes:
            return self
        before, after = (tuple(b.at(sizes) for b in each) for each in (self.before, self.after))
        epilogue = self.epilogue and self.epilogue.at(sizes)
        return replace(
            self, before=before, main=self.main.at(sizes), epilogue=epilogue, after=after
        )

    def place(self, axes: Mapping[int, Index]) -> Expr:
        """Where the sum at these values of its axes goes."""
        return _written(self.last)[tuple(place_of(self.last, self._axes_of_last(axes)))]

    def result(self, axes: Mapping[int, Index], total: Expr) -> Expr:
        """What the epilogue makes of that sum."""
        total, sums = total.astype(self.dtypes[0]), _written(self.main)
        if self.epilogue is None:
            return total
        value = at(self.epilogue, self.epilogue.node.body.value, self._axes_of_last(axes))
        swap = tvm.ir.TensorLoad, lambda load: total if load.source.same_as(sums) else load
        return tvm_ffi.structural_map(value, swap)

    def _axes_of_last(self, axes: Mapping[int, Index]) -> dict[int, Index]:
        pairs = zip(*map(axes_by_dimension, (self.last, self.main)), strict=True)
        return {theirs: axes.get(ours, 0) for theirs, ours in pairs}

    def only_for(self, reader: Block, buffer: tirx.Buffer) -> bool:
        """Whether nothing else needs a buffer's values."""
        blocks = (*self.before, self.main, self.epilogue, *self.after)
        readers = [b for b in blocks if b and any(buffer.same_as(x) for x in _read(b))]
        private = not any(buffer.same_as(each) for each in self.func.params)
        return private and len(readers) == 1 and readers[0] is reader


def structure_of(mod: tvm.IRModule) -> list[Block]:
    """Its blocks, at sizes where what holds of their shapes and strides holds at any size."""
    return [block.at(block.variables.generic) for block in blocks_of(mod)]


def program_of(mod: tvm.IRModule) -> Program | None:
    """None for any other program, and for one whose stages can't each run in any order."""
    given = structure_of(mod := _with_plain_indices(mod))
    sums = [block for block in given if any(block.reductions)]
    if len(sums) != 1 or not is_dataflow(mod["main"], given):
        return None
    operands = set(map(identity, _read(sums[0])))
    producers = [block.name for block in given if identity(_written(block)) in operands]
    inlined = begin(mod, keep=producers).mod
    blocks = structure_of(inlined)
    at = next(i for i, block in enumerate(blocks) if any(block.reductions))
    before, main, after = tuple(blocks[:at]), blocks[at], tuple(blocks[at + 1 :])
    if (contraction := contraction_of(main, mixed=True)) is None or not _sums_products(main):
        return None
    apart = Program(inlined["main"], before, main, contraction, None, after)
    if after and apart.only_for(after[0], _written(main)) and _keeps_places(after[0], main):
        return Program(apart.func, before, main, contraction, after[0], after[1:])
    return apart


def _with_plain_indices(mod: tvm.IRModule) -> tvm.IRModule:
    """An index such as `co // 64 * 32 + ci`, of a convolution with one group, is just `ci`."""
    analyzer = tvm.sym.Analyzer()
    for axis in (each for block in blocks_of(mod) for each in block.axes):
        if constant(axis.dom.extent) > 1:
            analyzer.bind(axis.var, axis.dom, True)

    def plain(index: Expr) -> Expr:
        new = analyzer.simplify(index) if find(index, DIVISIONS) else index
        return index if find(new, DIVISIONS) else new

    def load(old: Expr) -> Expr:
        return old.source[tuple(map(plain, old.indices))] if find(old.indices, DIVISIONS) else old

    func = mod["main"]
    body = tvm_ffi.structural_map(func.body, (tvm.ir.TensorLoad, load))
    return tvm.IRModule({"main": func.with_body(body)})


def at(block: Block, expr: Expr, axes: Mapping[int, Index]) -> Expr:
    """An expression of a block, at these values of its axes. The others are zero."""
    values = {}
    for number, axis in enumerate(block.axes):
        value, dtype = axes.get(number, 0), str(axis.var.ty.dtype)
        typed = tirx.const(value, dtype) if isinstance(value, int) else value.astype(dtype)
        values[identity(axis.var)] = typed
    fresh = {identity(let.var): tirx.Var("t", let.var.ty) for let in find(expr, tirx.Let)}
    values |= fresh
    return tvm_ffi.structural_map(expr, (tirx.Var, lambda var: values.get(identity(var), var)))


def place_of(block: Block, axes: Mapping[int, Index]) -> list[Expr]:
    return [at(block, index, axes) for index in block.node.body.indices]


def axes_by_dimension(block: Block) -> list[int]:
    """The axis that indexes each dimension of a stage's output."""
    numbers = {identity(axis.var): number for number, axis in enumerate(block.axes)}
    return [numbers[identity(index)] for index in block.node.body.indices]


def loads_of(block: Block) -> list[Expr]:
    """The two factors of a sum's term, as they are stored."""
    term = block.node.body.value.b
    return [side.value if isinstance(side, tirx.Cast) else side for side in (term.a, term.b)]


def is_dataflow(func: tirx.PrimFunc, blocks: list[Block]) -> bool:
    """Each buffer is written whole by one block, before any reads it."""
    root, untouchable = func.body.block, set[int]()
    buffers = [*func.params, *root.alloc_buffers]
    statements = list(root.body.seq) if isinstance(root.body, tirx.SeqStmt) else [root.body]
    if root.match_buffers or len(statements) != len(blocks):
        return False
    if not all(_is_dense(each, blocks[0].at(blocks[0].variables.largest)) for each in buffers):
        return False
    for block in blocks:
        if not is_plain(block) or block.node.match_buffers or block.node.alloc_buffers:
            return False
        loaded = [identity(load.source) for load in find(block.node.body, tvm.ir.TensorLoad)]
        written, dims = identity(_written(block)), use_of(block, block.accesses[0]).dims
        whole = dims and len(dims) == sum(not reduces for _, reduces in block.domain)
        if not whole or written in untouchable or loaded.count(written) != any(block.reductions):
            return False
        if block.extents != [extent for extent, _ in block.domain] or any(
            not tvm_ffi.structural_equal(x.min, x.extent * 0) for x in block.loops
        ):
            return False
        untouchable |= {written, *loaded}
    return True


def is_exchangeable(block: Block) -> bool:
    """Each part of a reduction starts from its first value, so that must change nothing."""
    store, start = block.node.body, block.node.init
    dtype, kind = str(store.buffer.dtype), type(store.value)
    if kind not in _REDUCERS or not isinstance(start, tirx.BufferStore):
        return False
    if not isinstance(start.value, tirx.FloatImm | tirx.IntImm):
        return False
    neutral = {tirx.Add: 0, tirx.Mul: 1}.get(kind, start.value.value) == start.value.value
    first = tvm_ffi.structural_equal(store.value.a, store.buffer[tuple(store.indices)])
    return neutral and first and (dtype in HALVES or bits(dtype) >= 32)


def _is_dense(buffer: tirx.Buffer, block: Block) -> bool:
    """And small enough for indices of 32 bits, at the block's sizes."""
    size = math.prod(map(block.count, buffer.shape))
    return not buffer.strides and size <= _MOST_ELEMENTS


def _sums_products(block: Block) -> bool:
    store, start = block.node.body, block.node.init
    if not isinstance(start, tirx.BufferStore) or not isinstance(store.value, tirx.Add):
        return False
    total, term = store.value.a, store.value.b
    return (
        (is_float(str(store.buffer.dtype)) or str(store.buffer.dtype) == "int32")
        and isinstance(start.value, tirx.FloatImm | tirx.IntImm)
        and start.value.value == 0
        and tvm_ffi.structural_equal(total, store.buffer[tuple(store.indices)])
        and isinstance(term, tirx.Mul)
        and all(isinstance(side, tvm.ir.TensorLoad) for side in loads_of(block))
    )


def _keeps_places(consumer: Block, main: Block) -> bool:
    places = consumer.node.body.indices
    reads = [each for each in consumer.accesses if each.buffer.same_as(_written(main))]
    return all(tvm_ffi.structural_equal(each.indices, places) for each in reads)


def _written(block: Block) -> tirx.Buffer:
    return block.accesses[0].buffer


def _read(block: Block) -> list[tirx.Buffer]:
    return [each.buffer for each in block.accesses if not each.write]
