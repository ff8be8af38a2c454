"""The operations of a loop nest as TIR expressions, with the meaning that `kernels.expr` states.

TVM's simplifier takes floats for real numbers and integers for unbounded ones, and it substitutes
bound variables into their uses, which takes exponential time on a DAG. So each value is stored in
a slot of an array on the stack, and each operation reads its operands from there. The simplifier
then sees one operation at a time, on operands that it knows nothing of. LLVM's first pass turns
the slots into registers.

This module imports no TVM, since it serves both 0.19 and 0.27.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from harl.core.dtypes import bits, is_float, is_signed
from harl.kernels.expr import INDEX
from harl.kernels.nest import Value

Node: TypeAlias = Any
"""An expression, a statement or a buffer, of either TVM."""

NODES = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "mod": "Mod", "min": "Min",
    "max": "Max", "floordiv": "FloorDiv", "floormod": "FloorMod", "lt": "LT", "le": "LE",
    "eq": "EQ", "select": "Select",
}  # fmt: skip
_BITWISE = {
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "bitwise_not",
    "shl": "shift_left", "shr": "shift_right",
}  # fmt: skip
_INTRINSICS = {"fma": "fmuladd", "abs": "fabs", "popcount": "ctpop", "hide": "arithmetic.fence"} | {
    name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "round", "copysign")
}
_DIVISIONS = ("div", "mod", "floordiv", "floormod")
_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_DOTS = {
    "dot_uint8.vnni": "x86.avx512.vpdpbusd.{bits}",
    "dot_int8.sdot": "aarch64.neon.sdot",
    "dot_uint8.mmla": "aarch64.neon.usmmla",
    "dot_int8.mmla": "aarch64.neon.smmla",
    "dot_bfloat16.avx512bf16": "x86.avx512bf16.dpbf16ps.{bits}",
    "dot_bfloat16.bf16": "aarch64.neon.bfdot.v4f32.v8bf16",
    "dot_bfloat16.mmla": "aarch64.neon.bfmmla",
}
_OF_HALVES = """
declare <{1} x float> @llvm.{name}(<{1} x float>, <{0} x bfloat>, <{0} x bfloat>)
define <{1} x float> @{own}(<{1} x float> %total, <{1} x i32> %a, <{1} x i32> %b) alwaysinline {{
  %x = bitcast <{1} x i32> %a to <{0} x bfloat>
  %y = bitcast <{1} x i32> %b to <{0} x bfloat>
  %sum = call <{1} x float> @llvm.{name}(<{1} x float> %total, <{0} x bfloat> %x, <{0} x bfloat> %y)
  ret <{1} x float> %sum
}}
"""
"""TVM can't spell LLVM's type `bfloat`, which these intrinsics take."""
_CURRENT_ROUNDING = 4
"""x86's `_MM_FROUND_CUR_DIRECTION`."""


@functools.cache
def type_name(dtype: str, lanes: int = 1) -> str:
    """A `bfloat16` is only moved, so its bits stand for it."""
    name = {INDEX: "int32", "bfloat16": "uint16"}.get(dtype, dtype)
    return name if lanes == 1 else f"{name}x{lanes}"


class Operations(ABC):
    tir: Any
    """TVM's module of TIR's constructors."""
    imports: dict[str, str]
    """By its name, the LLVM text of each function that the expressions call."""

    @abstractmethod
    def intrinsic(self, dtype: str, name: str, *operands: Node) -> Node:
        """A call of `llvm.{name}`."""

    @abstractmethod
    def read(self, value: Value, lanes: int = 1) -> Node:
        """A defined value or a constant. A scalar is broadcast to `lanes`."""

    @abstractmethod
    def define(self, value: Value, node: Node) -> Value:
        """Compute the expression here, and keep it as that value."""

    def literal(self, number: float, dtype: str) -> Node:
        """TVM's script rounds some floats, and it has no literal for the largest integers."""
        if dtype in (INDEX, "bool"):
            return self.tir.IntImm(type_name(dtype), int(number))
        if dtype == "bfloat16":
            return self.tir.IntImm("uint16", int(np.float32(number).view(np.uint32)) >> 16)
        if not is_float(dtype) and -(2**63) < number < 2**63:
            return self.tir.IntImm(dtype, int(number))
        with np.errstate(over="ignore"):
            item = np.array(number, dtype)
        if is_float(dtype) and (1e-4 < abs(item) < 6e4 or not any(item.tobytes())):
            return self.tir.FloatImm(dtype, float(item))
        pattern = item.view(whole := f"int{bits(dtype)}")
        inverse = self.define(Value(whole), self.tir.IntImm(whole, int(~pattern)))
        return self.tir.reinterpret(dtype, self.tir.bitwise_not(self.read(inverse)))

    def expression(self, op: str, result: Value, operands: Sequence[Value]) -> Node:
        tir, lanes, dtype = self.tir, result.lanes, operands[-1].dtype
        kind = type_name(result.dtype, lanes)
        if (simpler := self._expanded(op, result, operands)) is not None:
            return self.read(simpler, lanes)
        # TVM would fold `x - x`, and would refuse to convert a literal to a type that is too small.
        is_literal = op.endswith("cast") and dtype == INDEX and operands[0].constant is not None
        if is_literal or (len(operands) == 2 and operands[0] is operands[1]):
            copy = Value(dtype, operands[-1].lanes)
            operands = *operands[:-1], self.define(copy, self.read(operands[-1]))
        args = [self.read(each, lanes) for each in operands]
        if op == "broadcast" or (op in ("cast", "bitcast") and kind == type_name(dtype, lanes)):
            return args[0]
        if op in ("cast", "bitcast"):
            return (tir.Cast if op == "cast" else tir.reinterpret)(kind, args[0])
        if op in ("add", "mul") and dtype.endswith(("int32", "int64")):
            # TVM tells LLVM that these never overflow. In twice the width that is true, and LLVM
            # narrows the operation again, without the promise.
            same, wide = (type_name(f"uint{n * bits(dtype)}", lanes) for n in (1, 2))
            widened = (tir.Cast(wide, tir.Cast(same, each)) for each in args)
            return tir.Cast(kind, getattr(tir, NODES[op])(*widened))
        if op in NODES or op in _BITWISE:
            return getattr(tir, NODES.get(op) or _BITWISE[op])(*args)
        if op == "clz" or (op == "abs" and not is_float(dtype)):
            name, may_be_poison = "ctlz" if op == "clz" else op, tir.IntImm("bool", 0)
            return self.intrinsic(kind, name, *args, may_be_poison)
        if op in _INTRINSICS:
            return self.intrinsic(kind, _INTRINSICS[op], *args)
        if op.startswith("dot_"):
            return self._dot(op, args, lanes)
        if op == "fmlal":  # It reads the lower halves of two whole registers.
            halves = (self.lanes_of([each], [*range(lanes)] * 2, lanes) for each in args[:2])
            return self.intrinsic(kind, "aarch64.neon.fmlal", args[2], *halves)
        if op == "ldexp":
            return self._scaled(args, lanes)
        name = op + "f" * (dtype == "float32")
        each_lane = [
            [self.lanes_of([x], [n], lanes) if lanes > 1 else x for x in args] for n in range(lanes)
        ]
        calls = [tir.call_pure_extern(dtype, name, *each) for each in each_lane]
        return self.lanes_of(calls, range(lanes), lanes) if lanes > 1 else calls[0]

    def lanes_of(self, vectors: Sequence[Node], picks: Sequence[int], total: int) -> Node:
        """The vectors have `total` lanes. They are repeated, as TVM refuses to pick more."""
        vectors = [*vectors] * -(-len(picks) // total)
        return self.tir.Shuffle(vectors, [self.literal(n, INDEX) for n in picks])

    def _dot(self, op: str, args: Sequence[Node], lanes: int) -> Node:
        """x86's `pmaddubsw` would saturate, so bytes are widened if no other takes them."""
        tir, (*words, total), kind = self.tir, args, f"int32x{lanes}"

        def halves(word: Node, *, signed: bool) -> list[Node]:
            dtype = "int16" if signed else "uint16"
            pairs = tir.reinterpret(f"{dtype}x{2 * lanes}", word)
            eight = tir.Broadcast(tir.IntImm(dtype, 8), 2 * lanes)
            parts = (tir.shift_right(x, eight) for x in (tir.shift_left(pairs, eight), pairs))
            return [tir.reinterpret(f"int16x{2 * lanes}", each) for each in parts]

        name = _DOTS.get(op, "").format(bits=32 * lanes)
        if op.startswith("dot_bfloat16"):
            own, types = f"harl_{op}_{lanes}".replace(".", "_"), (2 * lanes, lanes)
            self.imports[own] = _OF_HALVES.format(*types, own=own, name=name)
            return tir.call_pure_extern(f"float32x{lanes}", own, total, *words)
        if name:
            octets = (tir.reinterpret(f"int8x{4 * lanes}", each) for each in words)
            return self.intrinsic(kind, name, total, *octets)
        sides = halves(words[0], signed="_int8" in op), halves(words[1], signed=True)
        for pair in zip(*sides, strict=True):
            if "vnni" in op:
                total = self.intrinsic(kind, f"x86.avx512.vpdpwssd.{32 * lanes}", total, *pair)
            else:
                total = tir.Add(total, self.intrinsic(kind, f"x86.{_PAIRS[lanes]}", *pair))
        return total

    def _scaled(self, args: Sequence[Node], lanes: int) -> Node:
        """AVX-512's `vscalefps`, which has 4, 8 or 16 lanes."""
        if (width := min(max(lanes, 4), 16)) != lanes:
            parts = []
            for first in range(0, lanes, width):
                picks = [(first + n) % lanes for n in range(width)]
                parts.append(self._scaled([self.lanes_of([x], picks, lanes) for x in args], width))
            return self.lanes_of(parts, range(lanes), lanes)
        extra = [self.tir.IntImm("int16" if lanes == 16 else "int8", -1)]
        extra += [self.literal(_CURRENT_ROUNDING, INDEX)] * (lanes == 16)
        name = f"x86.avx512.mask.scalef.ps.{32 * lanes}"
        return self.intrinsic(f"float32x{lanes}", name, *args, args[0], *extra)

    def _expanded(self, op: str, result: Value, operands: Sequence[Value]) -> Value | None:
        """The result from simpler operations, where TVM lacks this one or means another by it."""
        dtype, a, b = operands[-1].dtype, operands[0], operands[-1]

        def step(op: str, *args: Value | int, to: str = dtype) -> Value:
            values = [x if isinstance(x, Value) else Value(dtype, 1, x) for x in args]
            value = Value("bool" if op in ("lt", "le", "eq") else to, result.lanes)
            return self.define(value, self.expression(op, value, values))

        def computed_as(wider: str) -> Value:
            wide = step(op, *(step("cast", each, to=wider) for each in operands), to=wider)
            return step("cast", wide, to=result.dtype)

        if op == "cast" and result.dtype == "bool" and dtype != "bool":
            return step("not", step("eq", a, 0), to="bool")
        if op == "cast" and (dtype, result.dtype) == ("float64", "float16"):
            # TVM 0.19 links a faulty function for this. Rounding to an odd float32 loses nothing.
            back = step("cast", near := step("cast", a, to="float32"))
            is_above, is_exact = step("lt", step("abs", a), step("abs", back)), step("eq", a, back)
            whole = functools.partial(step, to="uint32")
            below = whole("sub", whole("bitcast", near), whole("cast", is_above))
            odd = whole("or", below, whole("cast", step("not", is_exact, to="bool")))
            return step("cast", step("bitcast", odd, to="float32"), to="float16")
        if op in ("broadcast", "cast", "bitcast", "select") or op in _BITWISE:
            return None
        if dtype == "bool":
            return computed_as("uint8")
        if op == "isnan":
            return step("not", step("eq", a, a), to="bool")
        if is_float(dtype):
            if dtype == "float16" and op not in NODES and op not in _INTRINSICS:
                return computed_as("float32")
            match op:
                case "rsqrt":
                    return step("div", 1, step("sqrt", a))
                case "sigmoid":
                    return step("div", 1, step("add", 1, step("exp", step("mul", a, -1))))
                case "floordiv":
                    return step("floor", step("div", a, b))
                case "floormod":
                    return step("sub", a, step("mul", step("floordiv", a, b), b))
            return None
        if op == "fma":
            return step("add", step("mul", a, operands[1]), b)
        if dtype == INDEX:
            return None
        if op == "sub":
            return step("not", step("add", step("not", a), b))
        if not is_signed(dtype):
            return a if op == "abs" else step(op[5:], a, b) if op in _DIVISIONS[2:] else None
        if op not in _DIVISIONS or (op in ("div", "mod") and (b.constant or 0) > 0):
            return None
        # The least integer divided by -1 would trap, so the magnitudes are divided.
        unsigned = f"u{dtype}"
        x, y = (step("cast", step("abs", each), to=unsigned) for each in (a, b))
        size, differ = (
            step("cast", step("div", x, y, to=unsigned)),
            step("lt", step("xor", a, b), 0),
        )
        quotient = step("select", differ, step("sub", 0, size), size)
        if op.startswith("floor"):
            is_exact = step("eq", step("mul", quotient, b), a)
            rounded = step("and", differ, step("not", is_exact, to="bool"), to="bool")
            quotient = step("sub", quotient, step("cast", rounded))
        return quotient if op.endswith("div") else step("sub", a, step("mul", quotient, b))
