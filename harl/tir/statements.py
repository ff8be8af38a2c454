"""The statements of a loop nest as TIR. A subclass for each TVM gives what differs between them."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from harl.core.dtypes import bits
from harl.kernels.expr import INDEX
from harl.kernels.nest import (
    Address,
    Allocate,
    Call,
    Compute,
    If,
    Load,
    Loop,
    Memory,
    Nest,
    Prefetch,
    Statement,
    Store,
    Value,
)
from harl.tir.operations import NODES, Node, Operations, type_name

_SLOTS = 64
"""In each array of values. LLVM's time to split an array grows faster than its length."""
_DEEPEST = 8
"""How far values are nested in one expression. Some of TVM's passes are quadratic in that."""
_OF_FLOATS = ("add", "sub", "mul", "div", "min", "max", "lt", "le", "eq")


@dataclass
class _Thread:
    """The function's body or a parallel loop's, each of which becomes a function in LLVM."""

    outside: list[Node] = field(default_factory=list)
    """The statements before the parallel loop."""
    declarations: list[Node] = field(default_factory=list)
    values: dict[Value, Node] = field(default_factory=dict)
    slots: dict[tuple[str, str, int], tuple[Node, int]] = field(default_factory=dict)
    """By name, type and lanes: the latest array, and how many of its slots are taken."""


class Printer(Operations):
    """It prints one nest. A declaration lasts to the end of the sequence that holds it."""

    boolean = "bool"

    def __init__(self) -> None:
        self._threads, self._lines = [_Thread()], list[Node]()
        self._buffers: dict[Memory, Node] = {}
        self._definitions: dict[Value, Compute] = {}
        self._uses: Counter[Value | None] = Counter()
        self._waiting: dict[Value, Node] = {}
        """The latest values, in order, which the next statement may compute in place."""
        self._depths: Counter[Value] = Counter()
        self._places: dict[tuple[object, ...], Node] = {}
        self._indices: dict[float, Node] = {}
        self.imports = {}

    @abstractmethod
    def sequence(self, lines: Sequence[Node]) -> Node:
        """One statement, from any number of statements and declarations."""

    @abstractmethod
    def view(self, name: str, dtype: str, size: Node, data: Node, lines: list[Node]) -> Node:
        """A flat buffer at a pointer. Its declaration is appended to `lines`."""

    @abstractmethod
    def allocation(self, dtype: str, size: Node, lines: list[Node]) -> Node:
        """A pointer to new memory. Its declaration is appended to `lines`."""

    @abstractmethod
    def masked_load(self, dtype: str, buffer: Node, index: Node, mask: Node) -> Node: ...

    @abstractmethod
    def masked_store(self, buffer: Node, value: Node, index: Node, mask: Node) -> Node: ...

    def body(self, nest: Nest, arguments: Sequence[Node], sizes: Mapping[str, Node]) -> Node:
        """`arguments` are the function's buffers, and `sizes` the variables in their shapes."""
        tir, (thread,) = self.tir, self._threads
        thread.values |= {x: sizes[name].astype("int32") for name, x in nest.sizes.items()}
        for memory, buffer in zip(nest.arguments, arguments, strict=True):
            size = tir.IntImm("int32", 1)
            for extent in buffer.shape:
                size *= extent.astype("int32")
            self._buffers[memory] = self.view(
                memory.name, _stored(memory.dtype), size, buffer.data, thread.declarations
            )
        self._count_uses(nest.body)
        lines = self._block(nest.body)
        body = self.sequence(thread.declarations + lines)
        for text in self.imports.values():
            body = tir.AttrStmt(self._index(0), "pragma_import_llvm", text, body)
        return body

    def read(self, value: Value, lanes: int = 1) -> Node:
        thread = self._threads[-1]
        if value.constant is not None and value.dtype == INDEX:
            node = self._index(value.constant)
        elif (node := thread.values.get(value)) is None:
            lines, self._lines = self._lines, thread.declarations
            if value.constant is not None:
                self.define(value, self.literal(value.constant, value.dtype))
            else:
                self.define(value, self._shared(value))
            node, self._lines = thread.values[value], lines
        return node if value.lanes >= lanes else self.tir.Broadcast(node, self._index(lanes))

    def define(self, value: Value, node: Node) -> Value:
        thread = self._threads[-1]
        thread.values[value] = self._slot(value, node, thread, self._lines)
        return value

    def _shared(self, value: Value) -> Node:
        """An array that a parallel loop reads stays in memory, so it holds no other values."""
        outer, inner = self._threads
        return self._slot(value, outer.values[value], outer, inner.outside)

    def _slot(self, value: Value, node: Node, thread: _Thread, lines: list[Node]) -> Node:
        """Store the expression in a new slot of that thread's, and give the load of it."""
        name = "values" if thread is self._threads[-1] else "shared"
        array, taken = thread.slots.get(key := (name, value.dtype, value.lanes), (None, _SLOTS))
        if taken == _SLOTS:
            array, taken = self._on_stack(*key, _SLOTS, thread.declarations), 0
        thread.slots[key], place = (array, taken + 1), [self._index(taken)]
        lines.append(self.tir.BufferStore(array, self._to_memory(node, value), place))
        return self._from_memory(self.tir.BufferLoad(array, place), value)

    def _on_stack(self, name: str, dtype: str, lanes: int, size: int, lines: list[Node]) -> Node:
        """TVM's own allocations leave the stack at 1 KiB, and may be merged with one another."""
        words = bits(_stored(dtype)) * lanes * size // 64 + 1
        data = self.tir.tvm_stack_alloca("shape", words)
        return self.view(name, _stored(dtype, lanes), self._index(size), data, lines)

    def _index(self, number: float) -> Node:
        if (node := self._indices.get(number)) is None:
            node = self._indices[number] = self.literal(number, INDEX)
        return node

    def _to_memory(self, node: Node, value: Value) -> Node:
        return self.tir.Cast(_stored("bool", value.lanes), node) if value.dtype == "bool" else node

    def _from_memory(self, node: Node, value: Value) -> Node:
        is_bool = value.dtype == "bool"
        return self.tir.Cast(type_name(self.boolean, value.lanes), node) if is_bool else node

    def _count_uses(self, body: Iterable[Statement]) -> None:
        for each in body:
            if isinstance(each, Compute):
                self._definitions[each.result] = each
                self._uses.update(each.operands)
            elif isinstance(each, Loop | If):
                self._uses[each.count if isinstance(each, Loop) else each.test] += 1
                self._count_uses(each.body)
            elif isinstance(each, Call):
                self._uses.update(x.base if isinstance(x, Address) else x for x in each.arguments)
            elif isinstance(each, Load | Store | Prefetch):
                stored = each.value if isinstance(each, Store) else None
                self._uses.update((each.address.base, each.address.mask, stored))

    def _block(self, body: Sequence[Statement]) -> list[Node]:
        outer, self._lines = self._lines, []
        for statement in body:
            self._print(statement)
        self._in_place(())
        # TVM would let a buffer overwrite the one that it is made from, if that had no later use.
        for each in body:
            if isinstance(each, Allocate) and not each.registers:
                self._lines.append(self.tir.Evaluate(self._buffers[each.memory].data))
        lines, self._lines = self._lines, outer
        return lines

    def _in_place(self, operands: Sequence[Value], lanes: int = 1) -> list[Node]:
        """The operands, with those that were defined just before them computed in place.

        Any other value that waits gets its slot now, so the order of operations is kept.
        """
        found = {}
        while self._waiting and (last := next(reversed(self._waiting))) in operands:
            node = self._waiting.pop(last)
            found[last] = node if last.lanes == lanes else self.tir.Broadcast(node, lanes)
        for value, node in self._waiting.items():
            self.define(value, node)
        self._waiting.clear()
        return [found[x] if x in found else self.read(x, lanes) for x in operands]

    def _print(self, statement: Statement) -> None:
        tir = self.tir
        if isinstance(statement, Compute | Load):
            result = statement.result
            self._waiting[result] = (
                self._load(statement) if isinstance(statement, Load) else self._compute(statement)
            )
            if self._uses[result] != 1 or self._depths[result] >= _DEEPEST:
                self._in_place(())
            return
        if isinstance(statement, Store):
            (node,) = self._in_place([statement.value], statement.value.lanes)
            self._lines.append(self._store(node, statement.value, statement.address))
            return
        self._in_place(())
        match statement:
            case Prefetch(address, level, write):
                hints = map(self._index, (int(write), 4 - level, 1))
                call = self.intrinsic("void", "prefetch", self._argument(address), *hints)
                self._lines.append(tir.Evaluate(call))
            case Call(answer, name, source, arguments):
                given = map(self._argument, arguments)
                if answer is None:
                    call = self.intrinsic("void", name.removeprefix("llvm."), *given)
                    self._lines.append(tir.Evaluate(call))
                else:
                    self.imports |= {name: source} if source else {}
                    kind = type_name(answer.dtype, answer.lanes)
                    self.define(answer, tir.call_extern(kind, name, *given))
            case Allocate(memory, size, registers=True):
                count, lines = int(self._size(size)), self._threads[-1].declarations
                self._buffers[memory] = self._on_stack(memory.name, memory.dtype, 1, count, lines)
            case Allocate(memory, size):
                # Through a view, or TVM would shrink it by indices that it can't follow.
                dtype, extent = _stored(memory.dtype), self._size(size)
                data = self.allocation(dtype, extent, self._lines)
                self._buffers[memory] = self.view(memory.name, dtype, extent, data, self._lines)
            case If(test, body):
                branch = self.sequence(self._block(body))
                self._lines.append(tir.IfThenElse(self.read(test), branch, None))
            case Loop():
                self._loop(statement)

    def _argument(self, x: Value | Address) -> Node:
        """A constant stays one, as an instruction's immediate operand must."""
        if isinstance(x, Value):
            return self.read(x) if x.constant is None else self.literal(x.constant, x.dtype)
        return self.tir.address_of(
            self.tir.BufferLoad(self._buffers[x.memory], [self._place(x, 1)])
        )

    def _loop(self, loop: Loop) -> None:
        if loop.count.constant is not None and loop.count.constant <= 0:
            return
        if loop.parallel:
            self._threads.append(_Thread(self._lines))
        is_shared = loop.parallel and loop.count.constant is None
        count = self._shared(loop.count) if is_shared else self.read(loop.count)
        counter = self._threads[-1].values[loop.counter] = self.tir.Var("i", "int32")
        lines = self._block(loop.body)
        body = self.sequence(self._threads.pop().declarations + lines if loop.parallel else lines)
        kind = self.tir.ForKind.PARALLEL if loop.parallel else self.tir.ForKind.SERIAL
        self._lines.append(self.tir.For(counter, self._index(0), count, kind, body))

    def _compute(self, compute: Compute) -> Node:
        result, operands = compute.result, compute.operands
        inner = [self._depths[each] for each in operands if each in self._waiting]
        self._depths[result] = 1 + max(inner, default=0)
        if compute.op == "fma" and "float" in result.dtype:
            args = self._in_place(operands, result.lanes)
            return self.intrinsic(type_name(result.dtype, result.lanes), "fmuladd", *args)
        if compute.op == "broadcast":
            return self._in_place(operands, result.lanes)[0]
        if compute.op in _OF_FLOATS and "float" in operands[0].dtype and self._is_opaque(operands):
            return getattr(self.tir, NODES[compute.op])(*self._in_place(operands, result.lanes))
        self._in_place(())
        if compute.op == "iota":
            return self._ramp(self._index(0), 1, result.lanes)
        if compute.op == "shuffle":
            total = sum(each.lanes for each in operands)
            return self.lanes_of([self.read(each) for each in operands], compute.picks, total)
        return self.expression(compute.op, result, operands)

    def _is_opaque(self, operands: Sequence[Value]) -> bool:
        """Whether just one waits, and is a load or a call, which the simplifier can't rearrange."""
        waiting = [self._definitions.get(each) for each in operands if each in self._waiting]
        return len(waiting) == 1 and (waiting[0] is None or waiting[0].op == "fma")

    def _size(self, value: Value) -> Node:
        """As an expression of the symbolic sizes, since TVM moves allocations outwards."""
        if (compute := self._definitions.get(value)) is None:
            return self._threads[0].values[value] if value.constant is None else self.read(value)
        a, b = map(self._size, compute.operands)
        if compute.op in ("shr", "and"):  # By a power of two. TVM can't bound these.
            return a // 2 ** int(b) if compute.op == "shr" else a % (int(b) + 1)
        return getattr(self.tir, NODES[compute.op])(a, b)

    def _place(self, address: Address, lanes: int) -> Node:
        tir, base = self.tir, address.base
        if base.constant is not None:
            key = base.constant + address.offset, address.stride, lanes
            if (place := self._places.get(key)) is None:
                place = self._places[key] = self._ramp(self._index(key[0]), *key[1:])
            return place
        first = self.read(base)
        if address.offset:
            first = tir.Add(first, self.read(Value(INDEX, 1, address.offset), base.lanes))
        return self._ramp(first, address.stride, lanes // base.lanes)

    def _ramp(self, first: Node, stride: int, lanes: int) -> Node:
        return self.tir.Ramp(first, self._index(stride), self._index(lanes)) if lanes > 1 else first

    def _load(self, load: Load) -> Node:
        result, address = load.result, load.address
        if address.base in self._waiting or address.mask in self._waiting:
            self._in_place(())
        buffer, lanes = self._buffers[address.memory], result.lanes
        place = self._place(address, lanes)
        if address.mask is None:
            return self._from_memory(self.tir.BufferLoad(buffer, [place]), result)
        mask, dtype = self.read(address.mask, lanes), _stored(result.dtype)
        zero = self.tir.const(0, dtype)
        if lanes == 1:
            node = self.tir.if_then_else(mask, self.tir.BufferLoad(buffer, [place]), zero)
        else:  # Otherwise the other lanes would be LLVM's poison.
            node = self.masked_load(type_name(dtype, lanes), buffer, place, mask)
            node = self.tir.Select(mask, node, self.tir.Broadcast(zero, lanes))
        return self._from_memory(node, result)

    def _store(self, node: Node, value: Value, address: Address) -> Node:
        buffer, node = self._buffers[address.memory], self._to_memory(node, value)
        place = self._place(address, value.lanes)
        if address.mask is None:
            return self.tir.BufferStore(buffer, node, [place])
        mask = self.read(address.mask, value.lanes)
        if value.lanes == 1:
            return self.tir.IfThenElse(mask, self.tir.BufferStore(buffer, node, [place]), None)
        return self.masked_store(buffer, node, place, mask)


def _stored(dtype: str, lanes: int = 1) -> str:
    return type_name("int8" if dtype == "bool" else dtype, lanes)
