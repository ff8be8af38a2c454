"""Writes a nest from top to bottom, and turns expressions into its statements.

`for i in builder.loop(n):` runs its body once, to write the loop's. An expression that holds a lane
variable is a vector. One that has been computed in an enclosing body is not computed again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

from harl.core.dtypes import is_float
from harl.kernels import dots, maths, nest
from harl.kernels.expr import (
    FALSE,
    INDEX,
    TRUE,
    Expr,
    Var,
    apply,
    axis,
    index,
    linear,
    nodes,
    select,
    terms_of,
)
from harl.kernels.halves import narrow
from harl.kernels.nest import Memory, Value

_DIVISIONS = ("div", "mod", "floordiv", "floormod")
_WHOLE = "load", "linear", "word"
"""These compute their own operands, as far as they need them."""
_TESTS = ("lt", "le", "eq", "isnan")


class Lane(Var):
    """A vector's lane. Only the first `width` are in use, and the others hold anything."""

    def __init__(self, lanes: int, width: Expr) -> None:
        super().__init__("lane", INDEX, (0, min(width.high, lanes) - 1))
        self.lanes, self.width = lanes, width

    def __bool__(self) -> bool:
        """So that `lane_of(x)` also says whether `x` is a vector."""
        return True


def lane_of(x: Expr) -> Lane | None:
    return next((each for each in x.free if isinstance(each, Lane)), None)


def lane_count(x: Expr) -> int:
    return lane.lanes if (lane := lane_of(x)) else 1


def instructions_of(vector_bytes: int, dot_product: str, extensions: Collection[str]) -> set[str]:
    """What a kernel may take for granted in a CPU with these vectors."""
    by_width = {16: (), 32: ("fma",), 64: ("fma", "ldexp")}
    return {dot_product, *extensions, *by_width[vector_bytes]} - {""}


class Builder:
    """`instructions` are as `instructions_of` gives them."""

    def __init__(self, instructions: Collection[str]) -> None:
        self.instructions = instructions
        self.body: list[nest.Statement] = []
        self.load: Callable[[Expr], Value]
        """Writes the statements of a `load` node."""
        self.load_word: Callable[[Expr], Value | None] = lambda _: None
        """The same of a `word`, unless its parts must be loaded one by one."""
        self.load_broadcast: Callable[[Expr, int], Value | None] = lambda *_: None
        """The same of a `load` of one number into all lanes, unless that is left to LLVM."""
        self._known: dict[object, Value] = {}
        self._expanded = functools.partial(maths.expanded, ldexp="ldexp" in instructions)
        self.lane = functools.cache(Lane)

    def value(self, x: Expr) -> Value:
        known = self._known
        if x not in known:
            for node in nodes([x], lambda each: each not in known and each.op not in _WHOLE):
                if node not in known:
                    known[node] = self._computed(node)
        return known[x]

    def knows(self, key: object) -> bool:
        return key in self._known

    def define(self, key: object, value: Value) -> None:
        """For the rest of this body."""
        self._known[key] = value

    def once(self, key: object, write: Callable[[], Value]) -> Value:
        if key not in self._known:
            self._known[key] = write()
        return self._known[key]

    def variable(self, value: Value, like: Expr) -> Var:
        """An expression for a value. It has the lanes of the expression that it is `like`."""
        variable = Var("x", value.dtype)
        variable.free |= {lane} if (lane := lane_of(like)) and value.lanes > 1 else set()
        self.define(variable, value)
        return variable

    def bounded(self, x: Expr, low: float, high: float) -> Expr:
        """The same index, of which it is known that it lies between these two."""
        self.define(variable := Var("i", INDEX, (low, high)), self.value(x))
        return variable

    def compute(self, op: str, *operands: Value, dtype: str = "", lanes: int = 0) -> Value:
        dtype = dtype or ("bool" if op in _TESTS else operands[-1].dtype)
        result = Value(dtype, lanes or max(each.lanes for each in operands))
        self.body.append(nest.Compute(result, op, operands))
        return result

    def shuffle(self, vectors: Sequence[Value], picks: Sequence[int]) -> Value:
        if list(picks) == list(range(vectors[0].lanes)):
            return vectors[0]
        self.body.append(
            nest.Compute(result := Value(vectors[0].dtype, len(picks)), "shuffle", vectors, picks)
        )
        return result

    def spread(self, value: Value, lanes: int) -> Value:
        return value if value.lanes == lanes else self.compute("broadcast", value, lanes=lanes)

    def across(self, op: str, vector: Value) -> Value:
        """Its lanes combined into one, half by half."""
        while half := vector.lanes // 2:
            halves = (self.shuffle([vector], range(first, first + half)) for first in (0, half))
            vector = self.compute(op, *halves)
        return vector

    def in_use(self, lane: Lane | None) -> Expr:
        """Whether a lane is. Its bounds say that it always is, so the test is of a full one."""
        return TRUE if lane is None else self.lane(lane.lanes, index(lane.lanes)) < lane.width

    def allocate(
        self, name: str, dtype: str, size: Expr | int, *, registers: bool = False
    ) -> Memory:
        memory, count = Memory(name, dtype), self.value(index(size))
        self.body.append(nest.Allocate(memory, count, registers))
        return memory

    def read(self, address: nest.Address, lanes: int) -> Value:
        self.body.append(nest.Load(result := Value(address.memory.dtype, lanes), address))
        return result

    def write(self, address: nest.Address, value: Value) -> None:
        self.body.append(nest.Store(value, address))

    def loop(self, count: Expr | int, *, parallel: bool = False) -> Iterator[Expr]:
        if (count := index(count)).high <= 0 or count is index(1):
            yield from [index(0)] * (count.high > 0)
            return
        counter, loop = axis("i", count), nest.Loop(Value(INDEX), self.value(count), parallel)
        with self._inside(loop):
            self.define(counter, loop.counter)
            yield counter

    def only_if(self, test: Expr) -> Iterator[None]:
        if test is TRUE:
            yield
        elif test is not FALSE:
            with self._inside(nest.If(self.value(test))):
                yield

    @contextlib.contextmanager
    def _inside(self, statement: nest.Loop | nest.If) -> Iterator[None]:
        outer, count = self.body, len(self._known)
        outer.append(statement)
        self.body = statement.body
        yield
        self.body = outer
        while len(self._known) > count:
            self._known.popitem()

    def _computed(self, node: Expr) -> Value:
        if node.op == "const":
            return Value(node.dtype, 1, node.value)
        if node.op == "load":
            return self.load(node)
        if node.op == "linear":
            return self._linear(node)
        if isinstance(node, Lane):
            return self.compute("iota", dtype=INDEX, lanes=node.lanes)
        if node.op == "spare":
            return self.value(select(node.args[0], node.args[1], 0))
        if node.op == "word":
            return self.load_word(node) or self.value(dots.word_of(node.args))
        if node.op in dots.OPERATIONS:
            if form := dots.form_of(node.op, lane_count(node), self.instructions):
                return self._of_vectors(f"{node.op}.{form}", node.args, lane_count(node))
            return self.value(dots.expanded(node))
        if node.op == "fma" and "fp16fml" in self.instructions and lane_count(node) == 4:
            halves = [narrow(each) for each in node.args[:2]]
            if node.dtype == "float32" and {each.dtype for each in halves} == {"float16"}:
                return self._of_vectors("fmlal", [*halves, node.args[2]], 4)
        if (expansion := self._expanded(node)) is not node:
            return self.value(expansion)
        op, operands = node.op, list(node.args)
        if op in _DIVISIONS and not is_float(node.dtype):
            a, b = operands
            if (
                op.startswith("floor")
                and b.op == "const"
                and b.value > 0
                and b.value.bit_count() == 1
            ):
                op, by = (
                    ("shr", b.value.bit_length() - 1) if op == "floordiv" else ("and", b.value - 1)
                )
                return self.compute(op, self.value(a), Value(b.dtype, 1, by))
            if a.low >= 0 and b.low >= 0:
                op = op.removeprefix("floor")
            if (b.low <= 0 and b.op != "const") or b.high == 0 or lane_of(b):
                operands[1] = select(
                    apply("eq", safe := self.variable(self.value(b), b), 0), 1, safe
                )
        lanes, values = lane_count(node), list(map(self.value, operands))
        for number, each in enumerate(operands if lanes > 1 else ()):
            if each.op == "load" and values[number].lanes == 1:
                values[number] = self.load_broadcast(each, lanes) or values[number]
        return self.compute(op, *values, dtype=node.dtype)

    def _of_vectors(self, op: str, operands: Sequence[Expr], lanes: int) -> Value:
        return self.compute(op, *(self.spread(self.value(each), lanes) for each in operands))

    def _linear(self, node: Expr) -> Value:
        """The terms of outer loops come first, so that their sum is shared."""
        terms, constant = terms_of(node)
        last = next((atom for atom in terms if lane_of(atom)), None)
        if last is None and constant:
            return self.compute("add", self.value(node - constant), self.value(index(constant)))
        last = next(reversed(terms)) if last is None else last
        rest = linear((terms | {last: 0}).items(), constant)
        if rest is index(0):
            return self.compute("mul", self.value(last), self.value(index(terms[last])))
        return self.compute("add", self.value(rest), self.value(last * terms[last]))
