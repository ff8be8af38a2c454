"""TIR's expressions as the generator's. Seals are removed, since those are never rearranged.

It imports no TVM, and knows a node by the name of its class, so that it serves 0.19 and 0.27.
"""

from collections.abc import Callable, Generator
from typing import Any, TypeAlias

import numpy as np

from harl.core.dtypes import bits, is_float, is_integer, numpy_dtype
from harl.kernels import dots, halves
from harl.kernels.expr import INDEX, Buffer, Expr, apply, bitcast, cast, const, load, select
from harl.kernels.program import UnsupportedError, guarded_load
from harl.tir.reader.indices import RING, Indices, as_index, fits, index_operation

_TYPES = {
    *(f"{kind}{width}" for kind in ("int", "uint") for width in (8, 16, 32, 64)),
    *("bool", "bfloat16", "float16", "float32", "float64"),
}
_OPERATIONS = {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Div": "div",
    "Mod": "mod",
    "FloorDiv": "floordiv",
    "FloorMod": "floormod",
    "Min": "min",
    "Max": "max",
    "And": "and",
    "Or": "or",
    "LShift": "shl",
    "RShift": "shr",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
}
_BITWISE_CALLS = {"shift_left": "shl", "shift_right": "shr"} | {
    f"bitwise_{op}": op for op in ("and", "or", "xor")
}
"""TVM 0.19 has calls for these."""
_COMPARISONS = {"LT": "lt", "LE": "le", "EQ": "eq", "GT": "lt", "GE": "le"}
_FUNCTIONS = {
    **{name: name for name in ("exp", "exp2", "exp10", "expm1", "log", "log2", "log10", "log1p")},
    **{name: name for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{name: name for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    **{name: name for name in ("sqrt", "rsqrt", "cbrt", "pow", "hypot", "atan2", "fmod", "fma")},
    **{name: name for name in ("erf", "erfc", "sigmoid", "copysign", "nextafter", "isnan")},
    **{name: name for name in ("floor", "ceil", "trunc", "rint", "round", "popcount", "clz")},
    "fabs": "abs",
    "nearbyint": "rint",
}

Node: TypeAlias = Any
_Request: TypeAlias = tuple[Node, bool, str | None]
"""A node; whether it is in a branch of a condition; and any integer type to truncate it to."""
_Reading: TypeAlias = Generator[_Request, Expr, Expr]


class Expressions:
    """An integer is read as an index wherever it can be one, and `bfloat16` as `float32`."""

    def __init__(
        self,
        type_of: Callable[[Node], str],
        identity: Callable[[Node], int],
        rounding: str = "rint",
        dot_of: Callable[[Node], tuple[str, Node, Node] | None] = lambda _: None,
    ) -> None:
        """`rounding` is what TVM's `round` means. In 0.27 it takes a half to the even neighbour.

        `dot_of` gives the operation and the words of a `Let` that sums products of their bytes.
        """
        self._dot_of = dot_of
        self._type_of, self._identity, self._rounding = type_of, identity, rounding
        self.indices = Indices()
        self.buffers: dict[int, tuple[Buffer, tuple[Expr, ...]]] = {}
        """With the indices that come first, if it is allocated inside loops: those loops."""
        self._variables: dict[int, Expr] = {}
        self._stored: dict[tuple[Buffer, tuple[Expr, ...]], Expr] = {}
        self._known: dict[tuple[int, bool, str | None], tuple[Node, Expr]] = {}

    def bind(self, variable: Node, value: Expr) -> None:
        if self._variables.setdefault(self._identity(variable), value) is not value:
            self._variables[self._identity(variable)] = value
            self._known.clear()

    def remember(self, stored: dict[tuple[Buffer, tuple[Expr, ...]], Expr]) -> None:
        """From now on, a load of one of these elements gives the value just stored there."""
        self._stored = stored
        self._known.clear()

    def read(self, root: Node) -> Expr:
        """Each node is read by a generator that yields its operands, so none is too deep."""
        stack: list[tuple[_Request, _Reading]] = []
        request: _Request = root, False, None
        while True:
            node, value = request[0], None
            if known := self._known.get((self._identity(node), *request[1:])):
                value = known[1]
            else:
                stack.append((request, self._reading(*request)))
            while stack:
                try:
                    request = stack[-1][1].send(value)  # type: ignore[arg-type]
                    break
                except StopIteration as stop:
                    (node, guarded, narrow), value = stack.pop()[0], as_index(stop.value)
                    self._known[self._identity(node), guarded, narrow] = node, value
            else:
                assert value is not None
                return value

    def index(self, x: Node) -> Expr:
        return self.indices.lowered(self.read(x))[0]

    def place(self, buffer: Node) -> tuple[Buffer, tuple[Expr, ...]]:
        if self._identity(buffer) not in self.buffers:
            raise UnsupportedError(f"{buffer.name} is a view of another buffer")
        return self.buffers[self._identity(buffer)]

    def _reading(self, x: Node, guarded: bool, narrow: str | None) -> _Reading:
        x = _unsealed(x)
        if narrow:
            return (yield from self._truncated(x, guarded, narrow))
        kind, dtype = _kind(x), checked_type(self._type_of(x))
        if kind in ("IntImm", "FloatImm"):
            return _number(x.value, dtype)
        if kind in ("Var", "SizeVar"):
            if self._identity(x) not in self._variables:
                raise UnsupportedError(f"{x.name} is neither an axis nor an argument's size")
            return self._variables[self._identity(x)]
        if kind in ("TensorLoad", "ProducerLoad"):
            buffer = x.source if kind == "TensorLoad" else x.producer
            return (yield from self._load(buffer, x, guarded))
        if kind == "Call":
            return (yield from self._call(x, guarded, dtype))
        if kind == "Let" and (dot := self._dot_of(x)):
            a, b = (yield dot[1], guarded, None), (yield dot[2], guarded, None)
            return apply(dot[0], typed(a, "int32"), typed(b, "int32"), const(0, dtype))
        if kind == "Let":
            self.bind(x.var, (yield x.value, guarded, None))
            return (yield x.body, guarded, None)
        if kind == "Select":
            return (yield from self._select([x.condition, x.true_value, x.false_value], guarded))
        if kind == "Cast":
            source = self._type_of(x.value)
            if is_integer(dtype) and source == f"uint{2 * bits(dtype)}":
                return (yield x.value, guarded, dtype)
            return _converted((yield x.value, guarded, None), dtype)
        if kind in ("Not", "BitwiseNot"):
            return ~typed((yield x.a, guarded, None), dtype)
        if kind not in _OPERATIONS and kind not in (*_COMPARISONS, "NE"):
            raise UnsupportedError(f"it has an expression of the kind {kind}")
        a, b = (yield x.a, guarded, None), (yield x.b, guarded, None)
        if kind not in _OPERATIONS:
            return self._compared(kind, a, b, self._type_of(x.a))
        if kind == "Add" and b.op in dots.OPERATIONS and b.args[2] is const(0, dtype):
            return apply(b.op, *b.args[:2], typed(a, dtype))
        if kind == "Add" and is_float(dtype):
            for side, product, rest in ((x.b, b, a), (x.a, a, b)):
                if _kind(side) == "Mul":
                    return apply("fma", *product.args, typed(rest, dtype))
        return _applied(_OPERATIONS[kind], a, b, dtype)

    def _truncated(self, x: Node, guarded: bool, dtype: str) -> _Reading:
        """It undoes `seals.wrapping`: the low bits of a sum or a product need only low bits."""
        op, source = _OPERATIONS.get(_kind(x)), self._type_of(x)
        if source != dtype and op in RING:
            a, b = (yield x.a, guarded, dtype), (yield x.b, guarded, dtype)
            if op == a.op == "add" and b.op == "const" and b.value == 1 and a.args[1].op == "not":
                op, a, b = "sub", as_index(a.args[0]), as_index(~a.args[1])
            return _applied(op, a, b, dtype)
        if source != dtype and _kind(x) == "Cast":
            inner = self._type_of(x.value)
            if is_integer(inner) and (inner == "uint128" or bits(inner) >= bits(dtype)):
                return (yield x.value, guarded, dtype)
        return _converted((yield x, guarded, None), dtype)

    def _load(self, source: Node, x: Node, guarded: bool) -> _Reading:
        buffer, indices = self.place(source)
        for each in x.indices:
            indices += (self.indices.lowered((yield each, guarded, None))[0],)
        if (buffer, indices) in self._stored:
            return self._stored[buffer, indices]
        guarded = guarded or any(map(self.indices.depends_on_data, indices))
        return (guarded_load if guarded else load)(buffer, indices)

    def _select(self, parts: list[Node], guarded: bool) -> _Reading:
        test = _converted((yield parts[0], guarded, None), "bool")
        a, b = (yield parts[1], True, None), (yield parts[2], True, None)
        if a.dtype == b.dtype and not (a.dtype == INDEX and self.indices.depends_on_data(test)):
            return select(test, *(widened(each) for each in (a, b)))
        return select(test, *(typed(each, self._type_of(parts[1])) for each in (a, b)))

    def _call(self, x: Node, guarded: bool, dtype: str) -> _Reading:
        name, parts = str(getattr(x.op, "name", x.op)).rpartition(".")[2], list(x.args)
        if name == "if_then_else":
            return (yield from self._select(parts, guarded))
        if name == "likely":
            return (yield parts[0], guarded, None)
        if name == "bitwise_not":
            return ~typed((yield parts[0], guarded, None), dtype)
        if name in _BITWISE_CALLS:
            a, b = (yield parts[0], guarded, None), (yield parts[1], guarded, None)
            return _applied(_BITWISE_CALLS[name], a, b, dtype)
        if name == "reinterpret":
            return _reinterpreted(
                stored((yield parts[0], guarded, None), self._type_of(parts[0])), dtype
            )
        if name == "call_pure_extern":
            name = str(getattr(parts[0], "value", parts[0]))
            name, parts = name.removesuffix("f" * (dtype == "float32")), parts[1:]
        elif name == "round":
            name = self._rounding
        if name not in _FUNCTIONS:
            raise UnsupportedError(f"it calls {name}")
        operands = []
        for each in parts:
            operands.append(typed((yield each, guarded, None), self._type_of(each)))
        return _converted(apply(_FUNCTIONS[name], *operands), dtype)

    def _compared(self, kind: str, a: Expr, b: Expr, dtype: str) -> Expr:
        if kind == "NE":
            if is_float(dtype):
                return _differ(typed(a, dtype), typed(b, dtype))
            return ~self._compared("EQ", a, b, dtype)
        op, (a, b) = _COMPARISONS[kind], (b, a) if kind in ("GT", "GE") else (a, b)
        if a.dtype == b.dtype == INDEX and (fits(a - b) and fits(a - b - 1)):
            return apply(op, a, b)
        found = self.indices.compared(op, a, b)
        return apply(op, typed(a, dtype), typed(b, dtype)) if found is None else found


def checked_type(dtype: str) -> str:
    if dtype not in _TYPES:
        raise UnsupportedError(f"it has values of the type {dtype}")
    return dtype


def typed(x: Expr, dtype: str) -> Expr:
    """A value that was read, in the type that its arithmetic has."""
    return cast(x, dtype) if x.dtype == INDEX else widened(x)


def widened(x: Expr) -> Expr:
    return halves.wide(x) if x.dtype == "bfloat16" else x


def stored(x: Expr, dtype: str) -> Expr:
    """A value that was read, as a buffer of that type holds it."""
    if dtype != "bfloat16":
        return typed(x, dtype)
    return x if x.dtype == dtype else halves.rounded(x, dtype)


def _kind(x: Node) -> str:
    return type(x).__name__


def _unsealed(x: Node) -> Node:
    while _kind(x) == "BitwiseNot" and _kind(x.a) == "BitwiseNot":
        x = x.a.a
    return x


def _applied(op: str, a: Expr, b: Expr, dtype: str) -> Expr:
    found = index_operation(op, a, b) if a.dtype == b.dtype == INDEX else None
    if found is not None and fits(found, dtype):
        return found
    if op in ("mod", "floordiv", "floormod") and is_float(dtype):
        raise UnsupportedError("it applies an integer's division to floats")
    return apply(op, typed(a, dtype), typed(b, dtype))


def _number(value: float, dtype: str) -> Expr:
    """TVM keeps a float's constant in 64 bits until it generates code."""
    if not is_float(dtype):
        return const(value, dtype)
    dtype = "float32" if dtype == "bfloat16" else dtype
    with np.errstate(over="ignore"):
        return const(np.asarray(value).astype(dtype).item(), dtype)


def _differ(a: Expr, b: Expr) -> Expr:
    """TVM's `!=` is false for a NaN."""
    return (a < b) | (b < a)


def _converted(x: Expr, dtype: str) -> Expr:
    if x.dtype == dtype:
        return x
    x = widened(x)
    if dtype == "bool":
        if x.op == "cast" and x.args[0].dtype == "bool":
            return x.args[0]
        return _differ(x, const(0, x.dtype)) if is_float(x.dtype) else ~apply("eq", x, 0)
    if x.op == "const" and is_float(dtype):
        return _number(x.value, dtype)
    return cast(x, "float32" if dtype == "bfloat16" else dtype)


def _reinterpreted(x: Expr, dtype: str) -> Expr:
    if x.op == "const" and dtype != "bfloat16":
        value = np.asarray(x.value, numpy_dtype(x.dtype)).view(dtype).item()
        return const(value, dtype)
    return bitcast(x, dtype)
