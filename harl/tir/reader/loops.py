"""A function's statements, as a list of writes, each with the loops and the tests around it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tvm import s_tir, tirx

from harl.kernels.expr import LARGEST, TRUE, Buffer, Expr, Var, axis, every, index, substituted
from harl.kernels.program import UnsupportedError, conjuncts, loads_in
from harl.tir.blocks import identity
from harl.tir.dot_products import dot_of
from harl.tir.reader.expressions import Expressions, checked_type, stored
from harl.tir.seals import type_of
from harl.tir.variables import Variables

_KINDS = {"While": "a while loop", "Evaluate": "a call that writes memory, such as a sort"}


@dataclass(eq=False)
class Write:
    """Stores at one index of buffers of one shape. Every value is read before any is stored."""

    loops: tuple[Var, ...]
    test: Expr
    indices: tuple[Expr, ...]
    values: dict[Buffer, Expr]

    @property
    def name(self) -> str:
        return next(iter(self.values)).name

    @property
    def shape(self) -> tuple[Expr, ...]:
        return next(iter(self.values)).shape


class Statements:
    def __init__(self, func: tirx.PrimFunc) -> None:
        self.expressions, self._names = Expressions(type_of, identity, dot_of=dot_of), set[str]()
        self.writes: list[Write] = []
        self.sizes: dict[Var, int] = {}
        self._is_open = False
        """Whether the next store directly follows those of the last write."""
        variables, self._largest = Variables.of(func), dict[Var, Expr]()
        for name, variable in variables.by_name.items():
            size = Var(name, bounds=(variables.cell[name][0], LARGEST))
            self.sizes[size], self._largest[size] = (
                variables.typical[name],
                index(variables.largest[name]),
            )
            self.expressions.bind(variable, size)
            self.expressions.indices.is_symbolic.add(size)
        self.arguments = tuple(self._declare(each, ()) for each in func.params)
        self._read(func.body, (), TRUE)

    def _declare(self, buffer: tirx.Buffer, loops: tuple[Var, ...]) -> Buffer:
        """A buffer that is allocated inside loops gets a dimension for each of them."""
        name = given = str(buffer.name)
        while name in self._names:
            name = f"{given}_{len(self._names)}" if name == given else f"{name}_"
        self._names.add(name)
        shape = *(each.extent for each in loops), *map(self.expressions.index, buffer.shape)
        if any(each.free - self.sizes.keys() or loads_in([each]) for each in shape):
            raise UnsupportedError(
                f"the shape of {given} doesn't follow from the arguments' shapes"
            )
        if math.prod(each.high for each in substituted(shape, self._largest)) > LARGEST:
            raise UnsupportedError(f"{given} has over {LARGEST:,} elements")
        declared = Buffer(name, checked_type(str(buffer.dtype)), shape)
        self.expressions.buffers[identity(buffer)] = declared, loops
        return declared

    def _read(self, node: tirx.Stmt, loops: tuple[Var, ...], test: Expr) -> None:
        """A `Bind` holds until the end of its sequence."""
        with ExitStack() as scope:
            for each in node.seq if isinstance(node, tirx.SeqStmt) else [node]:
                if isinstance(each, tirx.Bind):
                    self.expressions.bind(each.var, value := self.expressions.read(each.value))
                    scope.enter_context(self._evaluated([value], loops))
                elif isinstance(each, tirx.BufferStore):
                    self._store(each, loops, test)
                elif isinstance(each, tirx.AllocBuffer):
                    self._declare(each.buffer, loops)
                else:
                    self._close()
                    self._nested(each, loops, test)
                    self._close()

    def _nested(self, node: tirx.Stmt, loops: tuple[Var, ...], test: Expr) -> None:
        if isinstance(node, tirx.For):
            self._loop(node, loops, test)
        elif isinstance(node, s_tir.SBlockRealize):
            self._block(node, loops, test)
        elif isinstance(node, tirx.IfThenElse):
            chosen = self.expressions.read(node.condition)
            with self._evaluated([chosen], loops):
                for case, holds in ((node.then_case, chosen), (node.else_case, ~chosen)):
                    if case is not None:
                        self._read(case, loops, test & holds)
                        self._close()
        elif isinstance(node, tirx.SeqStmt):
            self._read(node, loops, test)
        elif not (isinstance(node, tirx.Evaluate) and isinstance(node.value, tirx.IntImm)):
            kind = type(node).__name__
            raise UnsupportedError(f"it has {_KINDS.get(kind, f'a statement of the kind {kind}')}")

    def _loop(self, node: tirx.For, loops: tuple[Var, ...], test: Expr) -> None:
        start, extent = map(self.expressions.index, (node.min, node.extent))
        if node.step is not None and self.expressions.index(node.step) is not index(1):
            raise UnsupportedError(f"the loop over {node.loop_var.name} has a step")
        if extent.op == "const" and extent.value > LARGEST:
            raise UnsupportedError(f"a loop has over {LARGEST:,} steps")
        inner, indices = (
            () if extent is index(1) else (axis(str(node.loop_var.name), extent),),
            self.expressions.indices,
        )
        for each in inner:
            indices.is_data[each] = indices.depends_on_data(extent)
            if not extent.free.isdisjoint(indices.is_symbolic):
                indices.is_symbolic.add(each)
        self.expressions.bind(node.loop_var, sum(inner, start))
        with self._evaluated([start, extent], loops):
            self._read(node.body, loops + inner, test)

    def _block(self, node: s_tir.SBlockRealize, loops: tuple[Var, ...], test: Expr) -> None:
        block, reduced = node.block, set[Var]()
        values = [self.expressions.index(each) for each in node.iter_values]
        for variable, value in zip(block.iter_vars, values, strict=True):
            self.expressions.bind(variable.var, value)
            reduced |= (
                value.free - self.sizes.keys()
                if variable.iter_type == variable.CommReduce
                else set()
            )
        for each in block.alloc_buffers:
            self._declare(each, loops)
        chosen = self.expressions.read(node.predicate)
        if block.init is not None:
            spatial = [
                v
                for a, v in zip(block.iter_vars, values, strict=True)
                if a.iter_type != a.CommReduce
            ]
            reduced -= {each for value in spatial for each in value.free}
            always = every(
                each for each in conjuncts(test & chosen) if reduced.isdisjoint(each.free)
            )
            self._read(block.init, tuple(each for each in loops if each not in reduced), always)
            self._close()
        with self._evaluated([chosen, *values], loops):
            self._read(block.body, loops, test & chosen)

    def _store(self, node: tirx.BufferStore, loops: tuple[Var, ...], test: Expr) -> None:
        buffer, first = self.expressions.place(node.buffer)
        indices = *first, *map(self.expressions.index, node.indices)
        value = stored(self.expressions.read(node.value), buffer.dtype)
        if not self._is_open or (self.writes[-1].indices, self.writes[-1].shape) != (
            indices,
            buffer.shape,
        ):
            self.writes.append(Write(loops, test, indices, {}))
        self._is_open, values = True, self.writes[-1].values
        values[buffer] = value
        self.expressions.remember({(each, indices): value for each, value in values.items()})

    def _close(self) -> None:
        self._is_open = False
        self.expressions.remember({})

    @contextmanager
    def _evaluated(self, values: Sequence[Expr], loops: tuple[Var, ...]) -> Iterator[None]:
        """Values that are computed once, before some statements, become parts of their writes.

        That is right only if those statements leave what the values have loaded as it was.
        """
        first, loaded = len(self.writes) - self._is_open, {each.value for each in loads_in(values)}
        yield
        later = self.writes[first:] if loaded else []
        for write in later:
            if loaded & write.values.keys() and (write is not later[-1] or write.loops != loops):
                raise UnsupportedError(f"it uses a value of {write.name} after overwriting it")
