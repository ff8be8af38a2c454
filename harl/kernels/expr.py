"""Scalar expressions, as an immutable DAG in which equal subexpressions are one object.

Data keeps the arithmetic of its type, and is never rearranged: floats follow IEEE 754, and integers
wrap. An index has the type `INDEX`, never overflows, and is kept in a canonical form, so that two
spellings of one index are the same object.

These are the operations. Operands have the result's type unless a line says otherwise.

- `const`, `var`, `load`, and `reduce` with `result`: see the functions and classes below.
- `linear`: an index that is a constant plus multiples of its operands.
- `add`, `sub`, `mul`, and `fma`, which is `a * b + c` and may round once or twice.
- `div` and `mod` truncate, and `floordiv` and `floormod` round down. An integer's division by zero
  gives any value, but doesn't trap.
- `min` and `max` give their second operand if either is a NaN.
- `lt`, `le` and `eq` give a `bool`, which is false for a NaN.
- `and`, `or`, `xor` and `not` are logical for a `bool`, and bitwise for an integer. `shl`, `shr`.
- `select` takes a `bool` and two values. Both values may be computed.
- `spare`: see the function below.
- `dot_uint8` and `dot_int8` add to their third operand the four products of the bytes of the first
  two, which are `int32`. The name gives the first one's bytes, and the second one's are signed.
- `dot_bfloat16` adds to a `float32` the two products of such words' halves. See `dots`.
- `word` is the `int32` that holds its operands, four bytes or two `bfloat16`, from the lowest.
- `share` is `exp` of a value that is not positive, or zero if that is below `maths.NEGLIGIBLE`.
- `cast` converts a value, and `bitcast` keeps its bits.
- `abs`, `sqrt`, `floor`, `ceil`, `trunc`, `rint`, `round`, `isnan` (a `bool`), `popcount`, `clz`.
- Any other name is a function of C's maths library, such as `exp`; or `sigmoid`, or `rsqrt`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from harl.core.dtypes import extremes, is_float

INDEX = "index"
LARGEST = 2**29
"""The most elements in a buffer. With padding, an index then still has 32 bits."""
Operand: TypeAlias = "Expr | int | float"

_interned: weakref.WeakValueDictionary[object, Expr] = weakref.WeakValueDictionary()
_ORDER = operator.attrgetter("order")
_serials = itertools.count()


class Expr:
    """Make one with the functions of this module, or with Python's operators.

    `a == b` asks whether two are the same expression. `apply("eq", a, b)` compares their values.
    """

    op: str
    dtype: str
    args: tuple[Expr, ...]
    value: Any
    free: frozenset[Var]
    """The variables that it depends on."""
    low: float
    high: float
    """Bounds on an integer's value."""

    @functools.cached_property
    def order(self) -> tuple[object, ...]:
        """A key that sorts the terms of an index in the same way in every run."""
        return 1, self.op, repr(self.value), [each.order for each in self.args]

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply("mul", other, self)

    def __neg__(self) -> Expr:
        return apply("mul", self, -1)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("div", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return apply("floordiv", self, other)

    def __mod__(self, other: Operand) -> Expr:
        return apply("floormod", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("or", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("An expression has no truth value. Compare it with TRUE or FALSE.")

    def __repr__(self) -> str:
        if self.op == "const":
            return repr(self.value)
        if self.op == "load":
            return f"{self.value.name}{list(self.args[1:])}"
        if self.op == "linear":
            terms, constant = terms_of(self)
            return f"({' + '.join(f'{n}*{atom}' for atom, n in terms.items())} + {constant})"
        return f"{self.op}({', '.join(map(repr, self.args))})"


class Var(Expr):
    """An axis, a symbolic size, or a reduction's accumulator. Each one is distinct."""

    def __init__(self, name: str, dtype: str = INDEX, bounds: Sequence[float] = ()) -> None:
        self.op, self.dtype, self.args, self.value = "var", dtype, (), name
        self.low, self.high = bounds or _range_of(dtype)
        self.free, self.order = frozenset([self]), (0, next(_serials))
        self.extent: Expr = self
        """Of an axis, how many values it takes."""

    def __repr__(self) -> str:
        return str(self.value)


class Buffer(NamedTuple):
    """A dense array. Two of one name are views of the same memory."""

    name: str
    dtype: str
    shape: tuple[Expr, ...]


class Reduction(NamedTuple):
    """Nested loops, outermost first, whose every step replaces the accumulators by the updates.

    An extent may depend on outer axes, or be loaded. If it is not positive, there is no step.
    """

    axes: tuple[Var, ...]
    extents: tuple[Expr, ...]
    accumulators: tuple[Var, ...]
    starts: tuple[Expr, ...]
    updates: tuple[Expr, ...]

    @classmethod
    def of(cls, node: Expr) -> Reduction:
        """The parts of a `reduce` node."""
        (axes, accumulators), first = node.value, len(node.value[0])
        middle = first + len(accumulators)
        return cls(
            axes, node.args[:first], accumulators, node.args[first:middle], node.args[middle:]
        )

    def results(self) -> list[Expr]:
        """The accumulators' values after the last step."""
        parts = *self.extents, *self.starts, *self.updates
        node = _node("reduce", "tuple", parts, (self.axes, self.accumulators))
        return [_node("result", each.dtype, (node,), n) for n, each in enumerate(self.accumulators)]


def axis(name: str, extent: Expr | int) -> Var:
    """A variable that counts from 0 up to `extent`, which it doesn't reach."""
    extent = index(extent)
    variable = Var(name, INDEX, (0, min(max(extent.high - 1, 0), LARGEST)))
    variable.extent = extent
    return variable


def const(value: float, dtype: str) -> Expr:
    if dtype == INDEX:
        return _number(value)
    value = float(value) if is_float(dtype) else bool(value) if dtype == "bool" else int(value)
    return _node("const", dtype, (), value)


def index(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else _number(value)


@functools.lru_cache(maxsize=4096)
def _number(value: int) -> Expr:
    return _node("const", INDEX, (), int(value))


def load(buffer: Buffer, indices: Iterable[Expr | int], guard: Expr | None = None) -> Expr:
    """Its operands are the guard and the indices. Where the guard is false, it reads no memory
    outside the buffer, and gives any value."""
    guard = TRUE if guard is None else guard
    if guard is FALSE:
        return const(0, buffer.dtype)
    return _node("load", buffer.dtype, (guard, *map(index, indices)), buffer)


def cast(x: Expr, dtype: str) -> Expr:
    low, high = _range_of(dtype)
    if x.dtype == dtype:
        return x
    if _is_whole(x.dtype) and _is_whole(dtype) and low <= x.low and x.high <= high:
        if x.op == "const":
            return const(x.value, dtype)
        if x.op == "cast" and x.args[0].dtype == dtype and x.args[0].high == x.high:
            return x.args[0] if x.args[0].low == x.low else _node("cast", dtype, (x,))
    return _node("cast", dtype, (x,))


def bitcast(x: Expr, dtype: str) -> Expr:
    x = x.args[0] if x.op == "bitcast" else x
    return x if x.dtype == dtype else _node("bitcast", dtype, (x,))


def select(test: Expr, a: Operand, b: Operand) -> Expr:
    x, y = _typed((a, b))
    if test.op == "const" or x is y:
        return y if test is FALSE else x
    return _node("select", x.dtype, (test, x, y))


def spare(test: Expr, count: Expr) -> Expr:
    """A reduction's extent. Where the test is false, its steps make no difference that matters, so
    a register tile takes all of them or none."""
    if test.op == "const":
        return count if test is TRUE else index(0)
    return _node("spare", INDEX, (test, count))


def apply(op: str, *operands: Operand) -> Expr:
    """Any operation that has no function of its own here. A number takes the others' type."""
    args = _typed(operands)
    dtype = args[0].dtype
    if dtype == INDEX and op in _INDEX_OPERATIONS:
        return _INDEX_OPERATIONS[op](*args)
    if op == "not" and args[0].op == "not":
        return args[0].args[0]
    if dtype == "bool" and op == "not" and args[0].op == "const":
        return const(not args[0].value, dtype)
    if dtype == "bool" and op in ("and", "or"):
        decisive = FALSE if op == "and" else TRUE
        rest = list(dict.fromkeys(each for each in args if each.op != "const"))
        if decisive in args or len(rest) < 2:
            return decisive if decisive in args else (*rest, args[0])[0]
    return _node(op, _RESULT_TYPES.get(op, dtype), args)


def least(a: Operand, b: Operand) -> Expr:
    return apply("min", a, b)


def most(a: Operand, b: Operand) -> Expr:
    return apply("max", a, b)


def every(tests: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__and__, tests, TRUE)


def flat(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """An element's number in a dense array."""
    return dot(indices, _pitches(tuple(shape)))


def dot(indices: Sequence[Expr], pitches: Sequence[Expr]) -> Expr:
    pairs = zip(indices, pitches, strict=True)
    return linear((i, n.value) if n.op == "const" else (i * n, 1) for i, n in pairs)


@functools.lru_cache(maxsize=256)
def _pitches(shape: tuple[Expr, ...]) -> list[Expr]:
    return [math.prod(shape[n + 1 :], start=index(1)) for n in range(len(shape))]


def terms_of(x: Expr) -> tuple[dict[Expr, int], int]:
    """An index as the coefficient of each of its terms, and a constant."""
    if x.op == "linear":
        return dict(zip(x.args, x.value[0], strict=True)), x.value[1]
    return ({}, x.value) if x.op == "const" else ({x: 1}, 0)


def linear(parts: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    """The index that is the sum of these multiples, and of a constant."""
    terms: dict[Expr, int] = {}
    for part, factor in parts:
        if part.op == "const":
            constant += factor * part.value
        elif part.op == "linear":
            constant += factor * part.value[1]
            for atom, n in zip(part.args, part.value[0], strict=True):
                terms[atom] = terms.get(atom, 0) + factor * n
        else:
            terms[part] = terms.get(part, 0) + factor
    for atom, n in terms.items():
        if n and atom.op == "floormod" and (divisor := atom.args[1]).op == "const":
            quotient = atom.args[0] // divisor
            if terms.get(quotient) == n * divisor.value:  # d * (x // d) + x % d is x.
                return linear(
                    [*(terms | {atom: 0, quotient: 0}).items(), (atom.args[0], n)], constant
                )
    atoms = sorted(filter(terms.get, terms), key=_ORDER)
    factors = tuple(map(terms.__getitem__, atoms))
    if not atoms or (factors == (1,) and not constant):
        return atoms[0] if atoms else index(constant)
    return _node("linear", INDEX, tuple(atoms), (factors, constant))


def nodes(roots: Iterable[Expr], enter: Callable[[Expr], bool] = lambda _: True) -> Iterator[Expr]:
    """Each node once, after its operands. The operands of one that isn't entered are left out."""
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                if node.args and enter(node):
                    stack.append((node, iter(node.args)))
                    break
                yield node
        else:
            if (done := stack.pop()[0]) is not None:
                yield done


def rebuilt(node: Expr, args: Sequence[Expr]) -> Expr:
    """The same operation on other operands, simplified."""
    if tuple(args) == node.args:
        return node
    match node.op:
        case "linear":
            return linear(zip(args, node.value[0], strict=True), node.value[1])
        case "load":
            return load(node.value, args[1:], args[0])
        case "select":
            return select(*args)
        case "spare":
            return spare(*args)
        case "cast" | "bitcast":
            return (cast if node.op == "cast" else bitcast)(args[0], node.dtype)
        case "reduce" | "result":
            return _node(node.op, node.dtype, tuple(args), node.value)
    return apply(node.op, *args)


def transformed(roots: Sequence[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """`change` gets each node once, with its operands already changed."""
    new: dict[Expr, Expr] = {}
    for node in nodes(roots):
        new[node] = change(rebuilt(node, [new[each] for each in node.args]))
    return [new[root] for root in roots]


def substituted(roots: Sequence[Expr], values: Mapping[Var, Expr]) -> list[Expr]:
    new: dict[Expr, Expr] = {**values}  # type: ignore[dict-item]
    changed = frozenset(values)
    for node in nodes(roots, lambda each: not changed.isdisjoint(each.free)):
        if node.args and not changed.isdisjoint(node.free):
            new[node] = rebuilt(node, [new.get(each, each) for each in node.args])
    return [new.get(root, root) for root in roots]


def _typed(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    dtypes = [each.dtype for each in operands if isinstance(each, Expr)] or [INDEX]
    return tuple([each if isinstance(each, Expr) else const(each, dtypes[0]) for each in operands])


def _node(op: str, dtype: str, args: tuple[Expr, ...], value: object = None) -> Expr:
    key = op, dtype, args, value.hex() if isinstance(value, float) else value
    if (node := _interned.get(key)) is None:
        node = _interned[key] = Expr()
        node.op, node.dtype, node.args, node.value = op, dtype, args, value
        node.free = frozenset().union(*[each.free for each in args])
        if op == "reduce":
            node.free = node.free.difference(*node.value)
        node.low, node.high = _bounds(node) if _is_whole(dtype) else (-math.inf, math.inf)
    return node


@functools.cache
def _is_whole(dtype: str) -> bool:
    return "int" in dtype or dtype in (INDEX, "bool")


@functools.cache
def _range_of(dtype: str) -> tuple[float, float]:
    return extremes("int32" if dtype == INDEX else dtype)


def _bounds(node: Expr) -> tuple[float, float]:
    low, high = _unlimited_bounds(node)
    lowest, highest = _range_of(node.dtype)
    exact = node.dtype == INDEX and node.op != "cast" and math.isfinite(high - low)
    return (low, high) if exact or lowest <= low <= high <= highest else (lowest, highest)


def _unlimited_bounds(node: Expr) -> tuple[float, float]:
    if node.op == "const":
        return node.value, node.value
    if node.op == "linear":
        low = high = node.value[1]
        for atom, n in zip(node.args, node.value[0], strict=True):
            low += n * (atom.low if n > 0 else atom.high)
            high += n * (atom.high if n > 0 else atom.low)
        return low, high
    a, b = node.args[-2:][0], node.args[-1]
    match node.op:
        case "cast":
            return a.low, a.high
        case "select":
            return min(a.low, b.low), max(a.high, b.high)
        case "spare":
            return min(b.low, 0), max(b.high, 0)
        case "min" | "max":
            pick = min if node.op == "min" else max
            return pick(a.low, b.low), pick(a.high, b.high)
        case "mul":
            ends = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
            return min(ends), max(ends)
        case "floordiv" if b.low > 0:
            return min(a.low // b.low, a.low // b.high), max(a.high // b.low, a.high // b.high)
        case "floormod" if b.low > 0:
            return 0, b.high - 1
        case "and" if b.low >= 0:
            return 0, b.high
    return -math.inf, math.inf


def _product(a: Expr, b: Expr) -> Expr:
    if "const" in (a.op, b.op):
        return linear([(a, b.value)] if b.op == "const" else [(b, a.value)])
    (left, first), (right, second) = terms_of(a), terms_of(b)
    pairs = [
        (_node("mul", INDEX, tuple(sorted((x, y), key=lambda each: each.order))), m * n)
        for x, m in left.items()
        for y, n in right.items()
    ]
    return linear([*pairs, (a, second), (b, first)], -first * second)


def _multiples(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    """A quotient and a rest, from the terms that the divisor divides and from the others."""
    terms, constant = terms_of(x)
    whole = [(atom, n // divisor) for atom, n in terms.items() if n % divisor == 0]
    rest = [(atom, n) for atom, n in terms.items() if n % divisor]
    return linear(whole, constant // divisor), linear(rest, constant % divisor)


@functools.lru_cache(maxsize=4096)
def _divided(x: Expr, by: Expr) -> tuple[Expr, Expr]:
    """The quotient and the remainder."""
    if by.op != "const" or (divisor := by.value) <= 0:
        if x.low >= 0 and (x < by) is TRUE:
            return index(0), x
        return _node("floordiv", INDEX, (x, by)), _node("floormod", INDEX, (x, by))
    whole, rest = _multiples(x, divisor)
    if (turns := int(rest.low // divisor)) == rest.high // divisor:
        return whole + turns, rest - turns * divisor
    for factor in sorted({math.gcd(n, divisor) for n in terms_of(rest)[0].values()} - {1})[::-1]:
        coarse, fine = _multiples(rest, factor)
        if (turns := int(fine.low // factor)) == fine.high // factor:
            quotient, remainder = _divided(coarse + turns, index(divisor // factor))
            return whole + quotient, (remainder - turns) * factor + fine
    remainder = _node("floormod", INDEX, (rest, by))
    if rest.op == "floordiv" and rest.args[1].op == "const" and rest.args[1].value > 0:
        return whole + rest.args[0] // (rest.args[1] * divisor), remainder
    return whole + _node("floordiv", INDEX, (rest, by)), remainder


@functools.lru_cache(maxsize=4096)
def _extreme(op: str, a: Expr, b: Expr) -> Expr:
    gap = a - b if op == "min" else b - a
    if gap.high <= 0 or gap.low >= 0:
        return a if gap.high <= 0 else b
    parts = [terms_of(each) for each in (a, b)]
    if (factor := math.gcd(*(n for terms, rest in parts for n in (*terms.values(), rest)))) > 1:
        return _extreme(op, *(_multiples(each, factor)[0] for each in (a, b))) * factor
    return _node(op, INDEX, (a, b))


def _is_negative(x: Expr) -> Expr:
    if x.high < 0 or x.low >= 0:
        return const(x.high < 0, "bool")
    return _node("lt", "bool", (x, index(0)))


def _is_zero(x: Expr) -> Expr:
    if x.low == x.high or not x.low <= 0 <= x.high:
        return const(x.low == x.high == 0, "bool")
    return _node("eq", "bool", (x, index(0)))


_RESULT_TYPES = dict.fromkeys(("lt", "le", "eq", "isnan"), "bool")
_RESULT_TYPES |= {"word": "int32", "dot_bfloat16": "float32"}
_INDEX_OPERATIONS: dict[str, Callable[..., Expr]] = {
    "add": lambda a, b: linear([(a, 1), (b, 1)]),
    "sub": lambda a, b: linear([(a, 1), (b, -1)]),
    "mul": _product,
    "floordiv": lambda a, b: _divided(a, b)[0],
    "floormod": lambda a, b: _divided(a, b)[1],
    "min": functools.partial(_extreme, "min"),
    "max": functools.partial(_extreme, "max"),
    "lt": lambda a, b: _is_negative(a - b),
    "le": lambda a, b: _is_negative(a - b - 1),
    "eq": lambda a, b: _is_zero(a - b),
}
TRUE, FALSE = const(True, "bool"), const(False, "bool")
