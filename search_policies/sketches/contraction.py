"""A reduction of two operands, read off how its loops index its buffers."""

import math
from dataclasses import dataclass

import tvm
from tvm import tirx

from harl.tir.blocks import DIVISIONS, Block, BufferAccess, constant, find, identity


@dataclass(frozen=True)
class Use:
    """How a buffer is indexed. Axes are numbered as the block's iteration variables are."""

    axes: frozenset[int]
    dims: tuple[int, ...] | None
    """The axis that indexes each dimension; None unless each is one axis, over all of it."""
    strides: tuple[float, ...]
    """The elements that a step of each axis moves by."""
    contiguous: int | None
    """The axis that walks along its rows, and moves no other index but the panel's."""
    panel: int | None = None
    """The length of a row, if that axis goes on in the next panel: `[n // 16, k, n % 16]`."""


@dataclass(frozen=True)
class Contraction:
    """Axes of one iteration are in neither `spatial` nor `reduced`."""

    extents: tuple[int, ...]
    spatial: tuple[int, ...]
    reduced: tuple[int, ...]
    output: Use
    operands: tuple[Use, ...]
    """In the order of the block's reads."""
    item_bytes: int
    peels: bool
    """False with 64-bit indices: TVM narrows a loop, and then can't find the hint to peel it."""

    @property
    def depth(self) -> int:
        """The terms in each sum."""
        return math.prod(self.extents[axis] for axis in self.reduced)

    def wide(self, axis: int) -> list[int]:
        """The operands that are loaded as vectors when `axis` is vectorised."""
        return [i for i, operand in enumerate(self.operands) if axis in operand.axes]

    def row_axes(self, axis: int) -> list[int]:
        """The spatial axes along which a vector of an operand can be used again."""
        options = [
            [other for other in self.spatial if other not in self.operands[i].axes]
            for i in self.wide(axis)
        ]
        return max(options, key=len, default=[])


def contraction_of(block: Block) -> Contraction | None:
    """None for mixed dtypes, a gathered operand, or a division, which padding could break."""
    node, accesses = block.node, block.accesses
    reads = [identity(region.source) for region in node.reads]
    loads = {identity(access.buffer): access for access in accesses[1:]}
    if not is_plain(block) or (len(accesses), len(loads)) != (3, 2):
        return None
    if sorted(reads) != sorted(loads):
        return None
    dtypes = {str(access.buffer.dtype) for access in accesses}
    if len(dtypes) > 1 or _divides(node.body.value):
        return None
    if any(find(index, tvm.ir.TensorLoad) for access in accesses for index in access.indices):
        return None
    live = [(axis, reduces) for axis, (extent, reduces) in enumerate(block.domain) if extent > 1]
    contraction = Contraction(
        extents=tuple(extent for extent, _ in block.domain),
        spatial=tuple(axis for axis, reduces in live if not reduces),
        reduced=tuple(axis for axis, reduces in live if reduces),
        output=use_of(block, accesses[0]),
        operands=tuple(use_of(block, loads[read]) for read in reads),
        item_bytes=block.operands[0].item_bytes,
        peels=all(str(loop.loop_var.ty.dtype) == "int32" for loop in block.loops),
    )
    return contraction if contraction.reduced and contraction.output.dims else None


def is_plain(block: Block) -> bool:
    """One store, in one serial loop for each of its axes, directly under the root."""
    realize = block.realizes[-1]
    return (
        len(block.realizes) == 2
        and isinstance(block.node.body, tirx.BufferStore)
        and list(map(identity, realize.iter_values)) == [identity(x.loop_var) for x in block.loops]
        and all(loop.kind == tirx.ForKind.SERIAL for loop in block.loops)
        and isinstance(realize.predicate, tirx.IntImm)
        and bool(realize.predicate.value)
    )


def use_of(block: Block, access: BufferAccess) -> Use:
    numbers = {identity(axis.var): number for number, axis in enumerate(block.axes)}
    mentions = [
        {numbers.get(identity(var), -1) for var in find(index, tirx.Var)}
        for index in access.indices
    ]
    dims = tuple(numbers.get(identity(index), -1) for index in access.indices)
    place = next(i for i, each in enumerate(block.accesses) if each is access)
    pitches = [math.prod(access.shape[d + 1 :]) for d in range(len(access.shape))]
    strides = tuple(
        sum(s * pitch for s, pitch in zip(block.axis_slopes(axis)[place], pitches, strict=True))
        for axis in range(len(block.axes))
    )
    along = [
        axis
        for axis, (extent, _) in enumerate(block.domain)
        if extent > 1 and strides[axis] == 1 and sum(axis in each for each in mentions) == 1
    ]
    panel = _panel(access)
    if panel is not None:
        along = [numbers[identity(access.indices[-1].a)]]
    whole = -1 not in dims and tuple(block.domain[axis][0] for axis in dims) == access.shape
    return Use(
        axes=frozenset().union(*mentions),
        dims=dims if whole and len(set(dims)) == len(dims) else None,
        strides=strides,
        contiguous=along[0] if along else None,
        panel=panel,
    )


def fuses_safely(block: Block) -> bool:
    """In a fused loop TVM loses the offset of an index such as `(x + 1) % 2`."""
    divisions = [n for t in block.accesses for kind in DIVISIONS for n in find(t.indices, kind)]
    sums = [n for each in divisions for kind in (tirx.Add, tirx.Sub) for n in find(each.a, kind)]
    return not any(isinstance(side, tirx.IntImm) for each in sums for side in (each.a, each.b))


def divides_an_index(block: Block) -> bool:
    """Once its loops are fused or its producers are moved, such an index may get an offset."""
    return any(find(access.indices, DIVISIONS) for access in block.accesses)


def _panel(access: BufferAccess) -> int | None:
    last = access.indices[-1] if access.indices else None
    if not isinstance(last, tirx.FloorMod) or constant(last.b) != access.shape[-1]:
        return None
    others = [i for i in access.indices[:-1] if any(v.same_as(last.a) for v in find(i, tirx.Var))]
    split = len(others) == 1 and isinstance(others[0], tirx.FloorDiv)
    same = split and others[0].a.same_as(last.a) and constant(others[0].b) == access.shape[-1]
    return access.shape[-1] if same else None


def _divides(value: tvm.ir.Expr) -> bool:
    """Outside of its indices."""
    loads = find(value, tvm.ir.TensorLoad)
    return any(
        len(find(value, kind)) > sum(len(find(load, kind)) for load in loads) for kind in DIVISIONS
    )
