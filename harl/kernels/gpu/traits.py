"""What a block's threads need to know of a group's members, whatever the knobs are."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from harl.core.dtypes import bits
from harl.core.gpu import ASYNC_FROM, TENSOR_CORES_FROM
from harl.kernels.expr import INDEX, Buffer, Expr, Reduction, Var, index, substituted, terms_of
from harl.kernels.multiplication import Multiplication
from harl.kernels.program import Fold, Program, Stage, loads_in
from harl.kernels.regions import reads_across, whole_axes
from harl.kernels.structure import Group, Layout, Style, is_valid
from harl.kernels.work import scatter_of, steps, table_axes, with_loops

FRAGMENT, FRAGMENT_BYTES = 16, 32
"""The rows or the columns that a warp gives its tensor cores at once, and the depth of those."""
_KINDS = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32"}
_BYTE_KINDS = {"dot_int8": ("s8", "s8"), "dot_uint8": ("u8", "s8")}
_RARE, _LONGEST_LAG = 8, 4


class TensorProduct(NamedTuple):
    """A reduction for tensor cores. Its left operand has the rows, and its right the columns."""

    node: Expr
    operands: tuple[Expr, ...]
    kinds: tuple[str, ...]
    """The operands' types, as PTX names them."""

    @property
    def item(self) -> int:
        return bits(self.operands[0].dtype) // 8

    @property
    def depth(self) -> int:
        """The steps that one instruction takes."""
        return FRAGMENT_BYTES // self.item

    @property
    def least_capability(self) -> int:
        return ASYNC_FROM if self.kinds[0] in ("bf16", "tf32") else TENSOR_CORES_FROM


def tensor_products(values: tuple[Expr, ...], row: Expr, column: Expr) -> list[TensorProduct]:
    found = []
    for node, _ in with_loops(values):
        product = Multiplication.of(Reduction.of(node)) if node.op == "reduce" else None
        if product is None or product.reduction.starts[0].dtype not in ("float32", "int32"):
            continue
        (a, b), extents = product.operands, product.reduction.extents
        kinds = _BYTE_KINDS.get(product.op) or tuple(_KINDS.get(x.dtype, "") for x in (a, b))
        order = 1 if row in a.free else -1
        left, right = (a, b)[::order]
        is_outer = row in left.free - right.free and column in right.free - left.free
        counts = [x.args[1] if x.op == "spare" else x for x in extents]
        is_even = not loads_in(counts) and not any({row, column} & each.free for each in counts)
        is_plain = not any(x.op == "reduce" for x, _ in with_loops((a, b)))
        if all(kinds) and a.dtype == b.dtype and is_outer and is_even and is_plain:
            found.append(TensorProduct(node, (left, right), kinds[::order]))
    return found


def products_of(stage: Stage, style: Style) -> list[TensorProduct]:
    """Those that tensor cores would take, with the style's rows and columns."""
    if style.row is None or style.vector is None:
        return []
    if stage.scan is not None or scatter_of(stage) or table_axes(stage):
        return []
    return tensor_products(stage.values, stage.axes[style.row], stage.axes[style.vector])


def suits_gpu(stage: Stage, style: Style, capability: int) -> bool:
    """Whether a stored style makes a right kernel. Only reductions and scans are taken in steps."""
    lockstep = stage.axes.index(stage.scan) if reads_across(stage) else None
    slides = None, len(stage.axes), lockstep
    if not is_valid(stage, style) or style.slide not in slides or style.kept:
        return False
    products = products_of(stage, style) if style.tensor else []
    return bool(products) == style.tensor and all(
        x.least_capability <= capability for x in products
    )


@dataclass(frozen=True, eq=False)
class Access:
    """Loads of one stage whose indices differ by constants, or its store."""

    program: Program
    nodes: tuple[Expr, ...]
    loops: tuple[Expr, ...]
    """The reductions whose steps make it, outermost first."""

    @cached_property
    def item(self) -> int:
        return bits(self.nodes[0].dtype) // 8

    @cached_property
    def buffer(self) -> Buffer:
        found: Buffer = self.nodes[0].value
        return found

    def moves(self, along: Var) -> tuple[int | None, ...]:
        return _moves(self.program, self.nodes[0], along)

    def stride(self, along: Var, innermost: int | None) -> int:
        """The elements of a step along the axis, if it moves only the innermost dimension."""
        moves = dict(enumerate(self.moves(along)))
        found = moves.pop(-1 if innermost is None else innermost, 0)
        return (found or 0) * all(each == 0 for each in moves.values())

    def window(self, along: Var) -> float:
        """How many steps along the axis load the same element, as those of a stencil do."""
        places = [n for n, each in enumerate(self.nodes[0].args[1:]) if along in each.free]
        if len(places) != 1 or not (stride := self.moves(along)[places[0]]):
            return 1
        indices = {each.args[1 + places[0]] for each in self.nodes}
        taps = (a for each in self.loops for a in each.value[0] if a in next(iter(indices)).free)
        width = len(indices) * math.prod(self.program.typical(a.extent) for a in taps)
        return max(width / abs(stride), 1)


@functools.lru_cache(maxsize=16384)
def _moves(program: Program, node: Expr, along: Var) -> tuple[int | None, ...]:
    """How far one step moves each index, away from the borders. None where the data decide."""
    middle = {
        a: index(program.sizes.get(a) or min(program.typical(a.extent), 2048) // 32 * 16)
        for a in node.free
        if a.dtype == INDEX
    }
    if along not in middle:
        return (0,) * len(node.args[1:])
    ends = (substituted(node.args[1:], x) for x in (middle, middle | {along: middle[along] + 1}))
    gaps = (after - before for before, after in zip(*ends, strict=True))
    return tuple(each.value if each.op == "const" else None for each in gaps)


class Traits:
    """Of one member. Its thread's tile lies along the axes `row` and `column`."""

    def __init__(self, program: Program, group: Group, number: int) -> None:
        self.program, self.member = program, group.members[number]
        self.stage, style = self.member.stage, self.member.style
        self.region, self.is_last = group.regions[number], self.member is group.last
        self.slides, self.is_blocked = group.slides[number], self.is_last and bool(group.blocked)
        self.scatter, self.tables = scatter_of(self.stage), table_axes(self.stage)
        self.products = products_of(self.stage, style) if style.tensor else []
        is_map = not self.member.reductions[0] and self.stage.scan is None and not self.tables
        reads_group = any(each.value.name in group.scratch for each in self.stage.loads)
        self.is_fetch = is_map and not reads_group and not self.is_last
        """Whether it only brings data from outside to shared memory, so that it can run ahead."""
        self.row, self.column = style.row, style.vector
        if self.is_fetch and self.member.is_pack and style.row is not None:
            self.row, self.column = None, style.row
        self.row = None if self.is_fetch or self.scatter else self.row
        self.column = None if self.scatter else self.column
        layout = self.member.layout
        self.innermost = layout[-1] if layout else None
        self.innermost = (
            self.column if self.is_fetch and self.column is not None else self.innermost
        )
        others = (n for n in reversed(layout) if n != self.innermost)
        self.transposed = next(others, None) if self.is_fetch else None
        """The dimension that is innermost in its place, under `Knob.TRANSPOSE`."""

    @cached_property
    def loads(self) -> list[Access]:
        found: dict[object, list[Expr]] = {}
        for node, loops in with_loops(self.stage.values):
            if node.op == "load" and steps(self.program, loops):
                terms = tuple(each - terms_of(each)[1] for each in node.args[1:])
                found.setdefault((loops, node.value, terms), []).append(node)
        return [Access(self.program, tuple(x), key[0]) for key, x in found.items()]  # type: ignore[index]

    @cached_property
    def stores(self) -> list[Access]:
        return [Access(self.program, (self.stage.element(x),), ()) for x in self.stage.outputs]

    @cached_property
    def frequent(self) -> list[Access]:
        """The accesses that decide how a thread's elements are laid out."""
        every = [*self.loads, *([] if self.is_fetch else self.stores)]
        counts = [steps(self.program, each.loops) for each in every]
        return [x for x, n in zip(every, counts, strict=True) if n * _RARE > max(counts)]

    @cached_property
    def folds(self) -> list[Reduction]:
        """Those whose steps a team of threads may share."""
        if self.scatter:
            is_atomic = self.scatter.fold.op in ("add", "min", "max")
            is_atomic &= self.stage.outputs[0].dtype in ("int32", "uint32")
            return [self.scatter.reduction] * (is_atomic and bool(self.scatter.reduction.axes))
        if self.is_blocked or self.products or self.is_fetch:
            return []
        return [each for each in self.member.reductions[0] if each.axes and Fold.of(each)]

    @cached_property
    def lag(self) -> int | None:
        """The most steps that a scan looks back, if it reads only its own column, a few back."""
        if (scan := self.stage.scan) is None or len(whole_axes(self.stage)) != 1:
            return None
        own = (x for x in self.stage.loads if x.value in self.stage.outputs)
        lags = [scan - x.args[1 + self.stage.axes.index(scan)] for x in own]
        is_near = all(each.op == "const" and each.value <= _LONGEST_LAG for each in lags)
        return max(each.value for each in lags) if is_near else None

    @cached_property
    def ring(self) -> int | None:
        """The dimension of a scan that keeps pace with the blocks, and holds what it needs."""
        number = None if self.stage.scan is None else self.stage.axes.index(self.stage.scan)
        return number if number is not None and self.region[number] and not self.is_last else None

    @cached_property
    def is_sized(self) -> bool:
        """Whether what it holds in shared memory has the same size at any symbolic size."""
        whole = [a for a, reach in zip(self.stage.axes, self.region, strict=True) if not reach]
        whole += [self.stage.axes[self.ring]] if self.ring is not None and not self.lag else []
        return self.is_last or all(each.extent.op == "const" for each in whole)


class GroupTraits:
    """`layouts` are those of the buffers outside the group whose layout is free."""

    def __init__(self, program: Program, group: Group, layouts: Mapping[str, Layout]) -> None:
        self.program, self.group, self._layouts = program, group, layouts
        self.members = [Traits(program, group, n) for n in range(len(group.members))]
        self.last = self.members[-1]
        self.writers = {x.name: each for each in self.members[:-1] for x in each.stage.outputs}
        """Of the buffers in shared memory."""
        self.is_sized = all(each.is_sized for each in self.members)

    def innermost(self, access: Access) -> int | None:
        """Of a buffer in global memory."""
        buffer = access.buffer
        return (self._layouts.get(buffer.name) or [None, *range(len(buffer.shape))])[-1]

    @cached_property
    def fetched_ahead(self) -> list[Traits]:
        return [x for x in self.members if x.is_fetch and x.slides and self.group.blocked]

    @cached_property
    def padded(self) -> dict[str, int]:
        """The operands of blocked sums of products, by name, with the dimension of the steps.

        They hold zeros past their ends, so a last step can be whole. Empty unless all of them do.
        """
        found = {}
        for each in self.last.member.reductions[0] if self.group.blocked else ():
            product = Multiplication.of(each)
            if product is None or each.axes[1:]:
                return {}
            for operand in product.operands:
                writer = self.writers.get(operand.value.name) if operand.op == "load" else None
                indices = operand.args[1:]
                if writer is None or writer.stage.scan is not None or each.axes[0] not in indices:
                    return {}
                number = indices.index(each.axes[0])
                if not writer.region[number] or operand.value.shape[number] is not each.extents[0]:
                    return {}
                found[operand.value.name] = number
        return found

    @cached_property
    def split_operations(self) -> list[str]:
        """What combines each blocked reduction's parts. Empty if blocks can't share their steps."""
        reductions = self.last.member.reductions[0] if self.group.blocked else []
        folds = map(Fold.of, reductions)
        pairs = zip(folds, map(Multiplication.of, reductions), strict=True)
        found = [fold.op if fold else "add" * bool(product) for fold, product in pairs]
        outside = [x for x in self.last.loads if not x.loops]
        is_apart = not any(each.buffer.name in self.writers for each in outside)
        is_apart &= all(each.stage.scan is None for each in self.members)
        return found if all(found) and is_apart else []

    def strides(self, access: Access, along: Var) -> list[int]:
        """`Access.stride`, with its buffer as it is, and transposed."""
        writer = self.writers.get(access.buffer.name)
        sides = (writer.innermost, writer.transposed) if writer else (self.innermost(access),) * 2
        return [access.stride(along, each) for each in sides]
