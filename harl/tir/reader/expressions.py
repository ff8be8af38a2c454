"""TIR's expressions as the generator's. Seals are removed, since those are never rearranged."""

from collections.abc import Generator
from typing import TypeAlias

import numpy as np
import tvm
from tvm import tirx

from harl.core.dtypes import bits, is_float, is_integer, numpy_dtype
from harl.kernels.expr import INDEX, Buffer, Expr, apply, bitcast, cast, const, load, select
from harl.kernels.program import UnsupportedError, guarded_load
from harl.tir import seals
from harl.tir.blocks import identity
from harl.tir.reader.indices import RING, Indices, as_index, fits, index_operation

_TYPES = {
    *(f"{kind}{width}" for kind in ("int", "uint") for width in (8, 16, 32, 64)),
    *("bool", "bfloat16", "float16", "float32", "float64"),
}
_OPERATIONS = {
    tirx.Add: "add",
    tirx.Sub: "sub",
    tirx.Mul: "mul",
    tirx.Div: "div",
    tirx.Mod: "mod",
    tirx.FloorDiv: "floordiv",
    tirx.FloorMod: "floormod",
    tirx.Min: "min",
    tirx.Max: "max",
    tirx.And: "and",
    tirx.Or: "or",
    tirx.LShift: "shl",
    tirx.RShift: "shr",
    tirx.BitwiseAnd: "and",
    tirx.BitwiseOr: "or",
    tirx.BitwiseXor: "xor",
}
_COMPARISONS = {tirx.LT: "lt", tirx.LE: "le", tirx.EQ: "eq", tirx.GT: "lt", tirx.GE: "le"}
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

_Request: TypeAlias = tuple[seals.Expr, bool, str | None]
"""A node; whether it is in a branch of a condition; and any integer type to truncate it to."""
_Reading: TypeAlias = Generator[_Request, Expr, Expr]


class Expressions:
    """An integer is read as an index wherever it can be one, and `bfloat16` as `float32`."""

    def __init__(self) -> None:
        self.indices = Indices()
        self.buffers: dict[int, tuple[Buffer, tuple[Expr, ...]]] = {}
        """With the indices that come first, if it is allocated inside loops: those loops."""
        self._variables: dict[int, Expr] = {}
        self._stored: dict[tuple[Buffer, tuple[Expr, ...]], Expr] = {}
        self._known: dict[tuple[int, bool, str | None], tuple[seals.Expr, Expr]] = {}

    def bind(self, variable: tirx.Var, value: Expr) -> None:
        if self._variables.setdefault(identity(variable), value) is not value:
            self._variables[identity(variable)] = value
            self._known.clear()

    def remember(self, stored: dict[tuple[Buffer, tuple[Expr, ...]], Expr]) -> None:
        """From now on, a load of one of these elements gives the value just stored there."""
        self._stored = stored
        self._known.clear()

    def read(self, root: seals.Expr) -> Expr:
        """Each node is read by a generator that yields its operands, so none is too deep."""
        stack: list[tuple[_Request, _Reading]] = []
        request: _Request = root, False, None
        while True:
            node, value = request[0], None
            if known := self._known.get((identity(node), *request[1:])):
                value = known[1]
            else:
                stack.append((request, self._reading(*request)))
            while stack:
                try:
                    request = stack[-1][1].send(value)  # type: ignore[arg-type]
                    break
                except StopIteration as stop:
                    (node, guarded, narrow), value = stack.pop()[0], as_index(stop.value)
                    self._known[identity(node), guarded, narrow] = node, value
            else:
                assert value is not None
                return value

    def index(self, x: seals.Expr) -> Expr:
        return self.indices.lowered(self.read(x))[0]

    def place(self, buffer: tirx.Buffer) -> tuple[Buffer, tuple[Expr, ...]]:
        if identity(buffer) not in self.buffers:
            raise UnsupportedError(f"{buffer.name} is a view of another buffer")
        return self.buffers[identity(buffer)]

    def _reading(self, x: seals.Expr, guarded: bool, narrow: str | None) -> _Reading:
        x = _unsealed(x)
        if narrow:
            return (yield from self._truncated(x, guarded, narrow))
        kind, dtype = type(x), checked_type(seals.type_of(x))
        if kind in (tirx.IntImm, tirx.FloatImm):
            return _number(x.value, dtype)
        if isinstance(x, tirx.Var):
            if identity(x) not in self._variables:
                raise UnsupportedError(f"{x.name} is neither an axis nor an argument's size")
            return self._variables[identity(x)]
        if isinstance(x, tvm.ir.TensorLoad):
            return (yield from self._load(x, guarded))
        if isinstance(x, tvm.ir.Call):
            return (yield from self._call(x, guarded, dtype))
        if kind is tirx.Let:
            self.bind(x.var, (yield x.value, guarded, None))
            return (yield x.body, guarded, None)
        if kind is tirx.Select:
            return (yield from self._select([x.condition, x.true_value, x.false_value], guarded))
        if kind is tirx.Cast:
            source = seals.type_of(x.value)
            if is_integer(dtype) and source == f"uint{2 * bits(dtype)}":
                return (yield x.value, guarded, dtype)
            return _converted((yield x.value, guarded, None), dtype)
        if kind in (tirx.Not, tirx.BitwiseNot):
            return ~typed((yield x.a, guarded, None), dtype)
        if kind not in _OPERATIONS and kind not in (*_COMPARISONS, tirx.NE):
            raise UnsupportedError(f"it has an expression of the kind {kind.__name__}")
        a, b = (yield x.a, guarded, None), (yield x.b, guarded, None)
        if kind not in _OPERATIONS:
            return self._compared(kind, a, b, seals.type_of(x.a))
        if kind is tirx.Add and is_float(dtype):
            for side, product, rest in ((x.b, b, a), (x.a, a, b)):
                if isinstance(side, tirx.Mul):
                    return apply("fma", *product.args, typed(rest, dtype))
        return _applied(_OPERATIONS[kind], a, b, dtype)

    def _truncated(self, x: seals.Expr, guarded: bool, dtype: str) -> _Reading:
        """It undoes `seals.wrapping`: the low bits of a sum or a product need only low bits."""
        op, source = _OPERATIONS.get(type(x)), seals.type_of(x)
        if source != dtype and op in RING:
            a, b = (yield x.a, guarded, dtype), (yield x.b, guarded, dtype)
            if op == a.op == "add" and b.op == "const" and b.value == 1 and a.args[1].op == "not":
                op, a, b = "sub", as_index(a.args[0]), as_index(~a.args[1])
            return _applied(op, a, b, dtype)
        if source != dtype and isinstance(x, tirx.Cast):
            inner = seals.type_of(x.value)
            if is_integer(inner) and (inner == "uint128" or bits(inner) >= bits(dtype)):
                return (yield x.value, guarded, dtype)
        return _converted((yield x, guarded, None), dtype)

    def _load(self, x: seals.Expr, guarded: bool) -> _Reading:
        buffer, indices = self.place(x.source)
        for each in x.indices:
            indices += (self.indices.lowered((yield each, guarded, None))[0],)
        if (buffer, indices) in self._stored:
            return self._stored[buffer, indices]
        guarded = guarded or any(map(self.indices.depends_on_data, indices))
        return (guarded_load if guarded else load)(buffer, indices)

    def _select(self, parts: list[seals.Expr], guarded: bool) -> _Reading:
        test = _converted((yield parts[0], guarded, None), "bool")
        a, b = (yield parts[1], True, None), (yield parts[2], True, None)
        if a.dtype == b.dtype and not (a.dtype == INDEX and self.indices.depends_on_data(test)):
            return select(test, *(widened(each) for each in (a, b)))
        return select(test, *(typed(each, seals.type_of(parts[1])) for each in (a, b)))

    def _call(self, x: seals.Expr, guarded: bool, dtype: str) -> _Reading:
        name, parts = str(getattr(x.op, "name", x.op)).rpartition(".")[2], list(x.args)
        if name == "if_then_else":
            return (yield from self._select(parts, guarded))
        if name == "likely":
            return (yield parts[0], guarded, None)
        if name == "reinterpret":
            return _reinterpreted(
                stored((yield parts[0], guarded, None), seals.type_of(parts[0])), dtype
            )
        if name == "call_pure_extern":
            name = str(getattr(parts[0], "value", parts[0]))
            name, parts = name.removesuffix("f" * (dtype == "float32")), parts[1:]
        elif name == "round":
            name = "rint"  # TVM rounds a half to the even neighbour.
        if name not in _FUNCTIONS:
            raise UnsupportedError(f"it calls {name}")
        operands = []
        for each in parts:
            operands.append(typed((yield each, guarded, None), seals.type_of(each)))
        return _converted(apply(_FUNCTIONS[name], *operands), dtype)

    def _compared(self, kind: type, a: Expr, b: Expr, dtype: str) -> Expr:
        if kind is tirx.NE:
            if is_float(dtype):
                return _differ(typed(a, dtype), typed(b, dtype))
            return ~self._compared(tirx.EQ, a, b, dtype)
        op, (a, b) = _COMPARISONS[kind], (b, a) if kind in (tirx.GT, tirx.GE) else (a, b)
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
    if x.dtype != "bfloat16":
        return x
    return bitcast(apply("shl", cast(bitcast(x, "uint16"), "uint32"), 16), "float32")


def stored(x: Expr, dtype: str) -> Expr:
    """A value that was read, as a buffer of that type holds it."""
    if dtype != "bfloat16":
        return typed(x, dtype)
    if x.dtype == dtype:
        return x
    pattern = bitcast(x, "int32")
    nearest = apply("shr", pattern + 0x7FFF + (apply("shr", pattern, 16) & 1), 16)
    return bitcast(cast(select(apply("isnan", x), 0x7FC0, nearest), "uint16"), dtype)


def _unsealed(x: seals.Expr) -> seals.Expr:
    while isinstance(x, tirx.BitwiseNot) and isinstance(x.a, tirx.BitwiseNot):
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
