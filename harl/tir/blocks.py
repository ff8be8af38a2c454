"""Reading a PrimFunc: its innermost blocks, the loops around each, and what each accesses."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Expr, Node

from harl.search_policies.describe.slopes import Position, position, slope
from harl.search_policies.describe.statement import Operand, Slopes, operation_kind
from harl.sizes.ranges import Sizes
from harl.tir.variables import Variables

DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
_TENSORIZE = "meta_schedule.auto_tensorize"


@dataclass(frozen=True)
class BufferAccess:
    buffer: tirx.Buffer
    indices: list[Expr]
    write: bool
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Block:
    """An innermost block, as a `Statement`. `realizes` are the blocks around it, and itself."""

    loops: tuple[tirx.For, ...]
    realizes: tuple[s_tir.SBlockRealize, ...]
    packed: frozenset[int] = frozenset()
    variables: Variables = field(default_factory=Variables)
    sizes: Sizes = field(default_factory=dict)
    """The variables' values, at which it gives its extents and its shapes."""

    def at(self, sizes: Sizes) -> "Block":
        return self if sizes == self.sizes else replace(self, sizes=sizes)

    def count(self, extent: Expr) -> int:
        """At the generic sizes, none that varies is taken for a dimension of one."""
        if self.sizes and not isinstance(extent, tirx.IntImm):
            with contextlib.suppress(LookupError):
                found = self.variables.value(extent, self.sizes)
                return found if found > 1 or self.sizes != self.variables.generic else 3 - found
        return constant(extent)

    @cached_property
    def limits(self) -> list["Expr | int"]:
        """Each axis's extent as a kernel computes it, in 32 bits."""
        return [limit(axis.dom.extent) for axis in self.axes]

    @cached_property
    def node(self) -> s_tir.SBlock:
        return self.realizes[-1].block

    @cached_property
    def name(self) -> str:
        return str(self.node.name_hint)

    @cached_property
    def extents(self) -> list[int]:
        return [self.count(loop.extent) for loop in self.loops]

    @cached_property
    def axes(self) -> list[tirx.IterVar]:
        """Its iteration variables. Inside a tensor core's tile, those over the tiles come first."""
        tiles = [r.block for r in self.realizes[:-1] if _TENSORIZE in r.block.annotations]
        return [axis for block in (*tiles, self.node) for axis in block.iter_vars]

    @cached_property
    def domain(self) -> list[tuple[int, bool]]:
        return [
            (self.count(axis.dom.extent), axis.iter_type == tirx.IterVar.CommReduce)
            for axis in self.axes
        ]

    @property
    def iterations(self) -> int:
        return math.prod(extent for extent, _ in self.domain)

    @cached_property
    def steps(self) -> int:
        """Its iterations, times those of the loops inside it, as of a scan."""
        totals: dict[int, int] = {}

        def most(node: Node) -> int:
            loops = find(node, tirx.For)
            for each in loops:
                if identity(each) not in totals:
                    totals[identity(each)] = self.count(each.extent) * most(each.body)
            return max((totals[identity(each)] for each in loops), default=1)

        return self.iterations * most(self.node.body)

    @cached_property
    def reductions(self) -> list[bool]:
        """For each loop, whether it feeds a reduction variable."""
        feeding: set[int] = set()
        for realize in self.realizes:
            for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
                if axis.iter_type == tirx.IterVar.CommReduce:
                    feeding.update(identity(var) for var in find(value, tirx.Var))
        return [identity(loop.loop_var) in feeding for loop in self.loops]

    @cached_property
    def accesses(self) -> list[BufferAccess]:
        """Its stores, then its loads; the load of an accumulator is left out."""
        found = [(s.buffer, s.indices, True) for s in find(self.node.body, tirx.BufferStore)]
        written = {identity(buffer) for buffer, *_ in found}
        loads = find(self.node.body, tvm.ir.TensorLoad)
        found += [(x.source, x.indices, False) for x in loads if identity(x.source) not in written]
        return [BufferAccess(*each, tuple(map(self.count, each[0].shape))) for each in found]

    @cached_property
    def thread_axes(self) -> list[str]:
        return [str(getattr(loop.thread_binding, "thread_tag", "")) for loop in self.loops]

    @property
    def parallel(self) -> bool:
        return bool(self.loops) and self.loops[0].kind == tirx.ForKind.PARALLEL

    @cached_property
    def loop_keys(self) -> list[int]:
        return [identity(loop) for loop in self.loops]

    @cached_property
    def operands(self) -> list[Operand]:
        return [
            Operand(
                buffer=str(access.buffer.name),
                shape=access.shape,
                item_bytes=max(access.buffer.dtype.itemsize, 1),
                write=access.write,
                scope=str(access.buffer.scope()),
                packed=identity(access.buffer) in self.packed,
            )
            for access in self.accesses
        ]

    def operations(self) -> Counter[str]:
        counts: Counter[str] = Counter()

        def visit(node: Expr) -> tvm_ffi.WalkResult | None:
            counts[operation_kind(node)] += 1
            return tvm_ffi.WalkResult.SKIP if isinstance(node, tvm.ir.TensorLoad) else None

        for store in find(self.node.body, tirx.BufferStore):
            tvm_ffi.structural_walk(store.value, (tvm.ir.Expr, visit), order="pre")
        return counts

    def loop_slopes(self, depth: int, extent: int) -> Slopes:
        return self._slopes(self.loops[depth].loop_var, extent)

    def axis_slopes(self, axis: int) -> Slopes:
        return self._slopes(self.axes[axis].var, self.domain[axis][0])

    def _slopes(self, var: tirx.Var, extent: int) -> Slopes:
        points = [self._indices_at(var, step) for step in (0, 1, extent - 1)]
        return [
            tuple(
                slope([point[t][d] for point in points], extent, size)
                for d, size in enumerate(access.shape)
            )
            for t, access in enumerate(self.accesses)
        ]

    def _indices_at(self, var: tirx.Var, step: int) -> list[list[Position]]:
        values: dict[int, Position] = {identity(var): step}
        values |= {identity(self.variables.by_name[name]): n for name, n in self.sizes.items()}

        def lookup(variable: tirx.Var) -> Position:
            return values.get(identity(variable), 0)

        for realize in self.realizes:
            for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
                values.setdefault(identity(axis.var), position(value, lookup))
        return [[position(index, lookup) for index in access.indices] for access in self.accesses]


def blocks_of(mod: tvm.IRModule, *, packs_weights: bool = False) -> list[Block]:
    """The blocks of a module's one function that store something, in program order.

    Where its sizes vary, they are those in the middle of its cell.
    """
    (func,) = mod.functions.values()
    free = func.attrs.get("layout_free_buffers", []) if packs_weights and func.attrs else []
    packed = frozenset(identity(func.params[int(index)]) for index in free)
    known = packed, (variables := Variables.of(func)), variables.typical
    blocks = [Block(each.loops, each.realizes, *known) for each in _leaves(func.body, (), ())]
    return [block for block in blocks if find(block.node.body, tirx.BufferStore)]


def kind_of(mod: tvm.IRModule) -> tuple[int, int]:
    """The same for programs of a like throughput: the heaviest block's operands and sums."""
    heaviest = max(blocks_of(mod), key=lambda block: block.iterations, default=None)
    return (len(heaviest.accesses), sum(heaviest.reductions)) if heaviest else (0, 0)


def _leaves(
    node: tirx.Stmt, loops: tuple[tirx.For, ...], realizes: tuple[s_tir.SBlockRealize, ...]
) -> Iterator[Block]:
    if isinstance(node, tirx.For):
        yield from _leaves(node.body, (*loops, node), realizes)
    elif isinstance(node, tirx.SeqStmt):
        for child in node.seq:
            yield from _leaves(child, loops, realizes)
    elif isinstance(node, s_tir.SBlockRealize):
        realizes = (*realizes, node)
        yield from list(_leaves(node.block.body, loops, realizes)) or [Block(loops, realizes)]
    elif isinstance(node, tirx.IfThenElse):
        for branch in (node.then_case, node.else_case):
            yield from _leaves(branch, loops, realizes)
    elif hasattr(node, "body"):
        yield from _leaves(node.body, loops, realizes)


def find(root: Node, kind: type | tuple[type, ...]) -> list[Node]:
    """Every node of a kind under a statement or an expression."""
    found: list[Node] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def size_of(root: Node, most: float = math.inf) -> int:
    """Its expressions, each as often as it is used. The count stops once it is over the `most`."""
    count = 0

    def visit(_: Expr) -> tvm_ffi.VisitInterrupt | None:
        nonlocal count
        count += 1
        return tvm_ffi.VisitInterrupt() if count > most else None

    tvm_ffi.structural_walk(root, (Expr, visit), order="pre")
    return count


def changed(block: s_tir.SBlock, **changes: object) -> s_tir.SBlock:
    names = "iter_vars", "reads", "writes", "name_hint", "body", "init", "alloc_buffers"
    fields = {name: getattr(block, name) for name in (*names, "match_buffers", "annotations")}
    return s_tir.SBlock(**fields | changes)


def uses(node: Node, variables: Sequence[Expr]) -> bool:
    return not set(map(identity, variables)).isdisjoint(map(identity, find(node, tirx.Var)))


def substituted(node: Node, variables: Sequence[Expr], values: Sequence[Expr]) -> Node:
    pairs = zip(variables, values, strict=True)
    new = {identity(var): value.astype(str(var.ty.dtype)) for var, value in pairs}
    return tvm_ffi.structural_map(node, (tirx.Var, lambda var: new.get(identity(var), var)))


def identity(node: Node) -> int:
    """A key for one IR node. `==` on expressions builds a comparison instead."""
    return int(node.__chandle__())


def constant(extent: Expr) -> int:
    """An extent that isn't a constant is described as 1."""
    return int(extent.value) if isinstance(extent, tirx.IntImm) else 1


def limit(extent: "Expr | int") -> "Expr | int":
    return int(extent) if isinstance(extent, int | tirx.IntImm) else extent.astype("int32")


def conjuncts(test: tvm.ir.Expr) -> list[tvm.ir.Expr]:
    """The tests that must all hold for this one to."""
    return [*conjuncts(test.a), *conjuncts(test.b)] if isinstance(test, tirx.And) else [test]
