"""The traits of a function of TVM 0.27, from its blocks. It need not be a `Program`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from harl.core.dtypes import is_float, is_integer
from harl.measure.settings import CHECK
from harl.measure.traits import Element, Reduced, Traits, has_many_bits
from harl.search_policies.describe.slopes import evaluate
from harl.sizes.ranges import Sizes
from harl.tir.attention import ATTENTION_KEY
from harl.tir.blocks import DIVISIONS, Block, blocks_of, find, identity, uses
from harl.tir.hazards import COMPARISONS, Arithmetic, branches_of, is_plain_product
from harl.tir.seals import Expr, type_of

_SHIFTS = (tvm.ir.prim.LShift, tvm.ir.prim.RShift)


class BlockTraits(Traits):
    def __init__(self, mod: tvm.IRModule, *, thorough: bool = True, alike: bool = True) -> None:
        super().__init__(thorough=thorough, alike=alike)
        self._func, every = mod["main"], self._every
        self._blocks = blocks = [block.at(block.variables.largest) for block in blocks_of(mod)]
        reducing, stores = [each for each in blocks if _length(each) > 1], every(tirx.BufferStore)
        self._stages, self._reductions = len(blocks), list(map(_reduced, reducing))
        self._stored = {str(each.buffer.dtype) for each in stores}
        sides = [y for x in every(COMPARISONS) if find(x, tvm.ir.TensorLoad) for y in (x.a, x.b)]
        self._compared = {x.value for x in sides if isinstance(x, tirx.IntImm | tirx.FloatImm)}
        updates = [
            x.value for b in reducing for x in find(b.node.body, (tirx.BufferStore, tirx.Bind))
        ]
        parts = (each for update in updates for each in [update, *getattr(update, "args", [])])
        self._adds = any(isinstance(each, tirx.Add) and is_float(type_of(each)) for each in parts)
        self._has_calls = any(block.operations()["call"] for block in blocks)
        bodies = [block.node.body for block in blocks]
        constants = every(tirx.FloatImm)
        self._is_inexact = any(has_many_bits(x.value, type_of(x)) for x in constants) or any(
            is_float(type_of(x)) and not branches_of(x) and _name(x) not in ("reinterpret", "fabs")
            for x in find(bodies, (tirx.Div, tvm.ir.Call))
        )
        results = (each.value for each in stores if is_float(str(each.buffer.dtype)))
        is_sealed = any(_name(each) == "reinterpret" for each in results)
        self._may_fuse_products = not is_sealed and any(
            is_float(type_of(x)) for x in every(tirx.Mul)
        )
        self._clamps = any(is_float(type_of(each)) for each in every((tirx.Max, tirx.Min)))
        self._has_fragile_integers = any(
            is_integer(type_of(x)) and find(x.b, tvm.ir.TensorLoad)
            for x in every((*DIVISIONS, *_SHIFTS))
        )
        self._takes_any_data = not every(tirx.While)
        self._is_attention = ATTENTION_KEY in self._func.attrs

    def _masked(self) -> set[int]:
        arithmetic = Arithmetic.of(self._func)
        factors = [each for x in arithmetic.scanned() for each in arithmetic.factors_of_zero(x)]
        found = {identity(load.source) for load in find(factors, tvm.ir.TensorLoad)}
        for block in reversed(self._blocks):
            if any(each.write and identity(each.buffer) in found for each in block.accesses):
                found |= {identity(each.buffer) for each in block.accesses}
        return {n for n, each in enumerate(self._func.params) if identity(each) in found}

    def _converts(self, source: Callable[[str], bool], result: Callable[[str], bool]) -> bool:
        casts = [
            x for x in self._every(tirx.Cast) if source(type_of(x.value)) and result(type_of(x))
        ]
        return any(find(each, tvm.ir.TensorLoad) for each in casts)

    def _every(self, kind: type | tuple[type, ...]) -> list[Expr]:
        return find(self._func.body, kind)

    def _reads(
        self, end: int, sizes: Sizes, rng: np.random.Generator
    ) -> Iterator[Iterator[Element]]:
        blocks = [block.at(sizes) for block in self._blocks]
        writers = {identity(x.buffer): b for b in blocks for x in b.accesses if x.write}
        numbers = {identity(each): n for n, each in enumerate(self._func.params)}
        for block in (each for each in blocks if _length(each) > 1):
            term = _term(block)
            is_plain = isinstance(term, tvm.ir.TensorLoad) or is_plain_product(term)
            is_plain = is_plain and all(identity(x.buffer) in numbers for x in block.accesses[1:])
            for _ in range(self._probed_outputs(_reduced(block), is_plain=is_plain)):
                point = {
                    identity(axis.var): int(rng.integers(extent))
                    for axis, (extent, _) in zip(block.axes, block.domain, strict=True)
                }
                elements = _read(block, point, end, writers, CHECK.probed_depth)
                yield ((numbers.get(buffer, -1), place) for buffer, place in elements)


def _reduced(block: Block) -> Reduced:
    dtypes = [str(each.buffer.dtype) for each in block.accesses if each.write]
    is_scan = _is_recurrence(block) and is_float(_dtype(block))
    return Reduced(
        {tirx.Add: "add", tirx.Mul: "mul", None: None}[_reducer(block)],
        length := _length(block),
        results=block.iterations // length,
        dtypes=dtypes or [_dtype(block)],
        is_product=isinstance(_term(block), tirx.Mul) and bool(block.accesses[2:]),
        feedback=max(_length(block, steps=False), 1) if is_scan else 0,
    )


def _read(
    block: Block, point: dict[int, int], end: int, writers: dict[int, Block], depth: int
) -> Iterator[Element]:
    """What one element of a block's output takes from the inputs, at one end of its reduction.

    A buffer is given by its identity.
    """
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
