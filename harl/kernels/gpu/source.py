"""A kernel's body as a function in CUDA's C++, whose steps mean what `kernels.expr` says.

TVM gets only a call of that function. So its simplifier can rearrange nothing, its passes take no
time, and the same text serves TVM 0.19 and 0.27.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harl.core.dtypes import HALVES, bits, is_float, numpy_dtype
from harl.kernels import nest
from harl.kernels.expr import INDEX
from harl.kernels.gpu.instructions import INLINE
from harl.kernels.gpu.launches import Kernel
from harl.kernels.nest import Address, Value

_TYPES = {
    INDEX: "int", "bool": "bool", "float32": "float", "float64": "double",
    "int8": "signed char", "int16": "short", "int32": "int", "int64": "long long",
    "uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned",
    "uint64": "unsigned long long", "float16": "unsigned short", "bfloat16": "unsigned short",
}  # fmt: skip
"""A half is only moved and converted, so its bits stand for it."""
_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "lt": "<", "le": "<=", "eq": "==",
    "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
}  # fmt: skip
_HELPERS = f"""#ifndef HARL_HELPERS
#define HARL_HELPERS
template <typename T, int N>
struct alignas(sizeof(T) * N) harl_vector {{ T at[N]; }} __attribute__((may_alias));
template <typename To, typename From> {INLINE} To harl_as(From x) {{
  To same;
  memcpy(&same, &x, sizeof same);
  return same;
}}
template <typename T> {INLINE} T harl_div(T a, T b) {{
  return (T)-1 < 0 && b == (T)-1 ? (T)(0ull - a) : a / b;
}}
template <typename T> {INLINE} T harl_mod(T a, T b)
{{ return (T)-1 < 0 && b == (T)-1 ? 0 : a % b; }}
template <typename T> {INLINE} T harl_floordiv(T a, T b) {{
  return harl_div(a, b) - (harl_mod(a, b) != 0 && (a < 0) != (b < 0));
}}
template <typename T> {INLINE} T harl_floormod(T a, T b) {{
  const T rest = harl_mod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}}
template <typename T> {INLINE} T harl_shuffle(T x, int mask) {{
  return (T)__shfl_xor_sync(0xffffffff, +x, mask);
}}
{INLINE} bool harl_any(bool test) {{ return __any_sync(0xffffffff, test); }}
#endif
"""


class Source(NamedTuple):
    """The function takes a pointer to each of the `buffers`, one to shared memory, the symbolic
    sizes, and the numbers of the block, the thread and the step."""

    name: str
    text: str
    buffers: Sequence[str]
    """The names of those in global memory that it uses."""


def source_of(kernel: Kernel) -> Source:
    printer = _Printer()
    scalars = [f"int {printer.name(x)}" for x in (*kernel.sizes.values(), *kernel.numbers)]
    printer.body(kernel.body, "  ")
    lines, offset = [], 0
    for name, size in kernel.shared.items():
        if name in printer.pointers:
            lines.append(f"  void* const {printer.pointers[name]} = (char*)shared + {offset};")
        offset += size
    buffers = [name for name in printer.pointers if name not in kernel.shared]
    pointers = [
        f"{'const ' * (name not in printer.written)}void* __restrict__ {printer.pointers[name]}"
        for name in buffers
    ]
    body = "\n".join([*lines, *printer.lines])
    rest = f"({', '.join([*pointers, 'void* shared', *scalars])}) {{\n{body}\n}}"
    name = f"harl_kernel_{hashlib.sha256(rest.encode()).hexdigest()[:16]}"
    header = "#include <cuda_fp16.h>\n" * ("half" in body)
    text = "".join([header, _HELPERS, *printer.functions, f"{INLINE} void {name}{rest}\n"])
    return Source(name, text, buffers)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.functions: dict[str, None] = {}
        self.pointers: dict[str, str] = {}
        """By a buffer's name. A user's names never reach the source."""
        self.written: set[str] = set()
        self._names: dict[object, str] = {}

    def name(self, x: Value | nest.Memory) -> str:
        if isinstance(x, Value) and x.constant is not None:
            return _literal(x.constant, x.dtype)
        return self._names.setdefault(x, f"v{len(self._names)}")

    def body(self, statements: Sequence[nest.Statement], margin: str) -> None:
        for each in statements:
            if isinstance(each, nest.Loop):
                i, count = self.name(each.counter), self.name(each.count)
                self.lines.append(f"{margin}#pragma unroll 1")  # nvcc would unroll it, and spill.
                self.lines.append(f"{margin}for (int {i} = 0; {i} < {count}; {i}++) {{")
            elif isinstance(each, nest.If):
                self.lines.append(f"{margin}if ({self.name(each.test)}) {{")
            else:
                self.lines.append(margin + self._line(each))
                continue
            self.body(each.body, margin + "  ")
            self.lines.append(margin + "}")

    def _line(self, statement: nest.Statement) -> str:
        match statement:
            case nest.Compute(result):
                return f"const {_type(result)} {self.name(result)} = {self._computed(statement)};"
            case nest.Allocate(memory):
                return f"{_TYPES[memory.dtype]} {self.name(memory)};"
            case nest.Load(result, address):
                kind, name, place = _type(result), self.name(result), self._place(address, result)
                if address.mask is None:
                    return f"const {kind} {name} = {place};"
                return f"{kind} {name} = {{}}; if ({self.name(address.mask)}) {name} = {place};"
            case nest.Store(value, address):
                self.written.add(address.memory.name)
                test = "" if address.mask is None else f"if ({self.name(address.mask)}) "
                return f"{test}{self._place(address, value)} = {self.name(value)};"
            case nest.Call(result, name, source, arguments):
                self.functions[source] = None
                if name.startswith("atomic") and isinstance(target := arguments[0], Address):
                    self.written.add(target.memory.name)
                given = (
                    self._pointer(x) if isinstance(x, Address) else self.name(x) for x in arguments
                )
                kept = f"const {_type(result)} {self.name(result)} = " if result else ""
                return f"{kept}{name}({', '.join(given)});"
        raise AssertionError(statement)

    def _pointer(self, address: Address) -> str:
        start = self.pointers.setdefault(address.memory.name, f"m{len(self.pointers)}")
        kind = _TYPES[address.memory.dtype]
        return f"({kind}*){start} + {self.name(address.base)} + {address.offset}"

    def _place(self, address: Address, value: Value) -> str:
        """What was allocated in the body is one register."""
        return self._names.get(address.memory) or f"*({_type(value)}*)({self._pointer(address)})"

    def _computed(self, compute: nest.Compute) -> str:
        op, result, dtype = compute.op, compute.result, compute.operands[-1].dtype
        args, kind = list(map(self.name, compute.operands)), _TYPES[result.dtype]
        if op in ("shuffle", "vector"):
            return (
                _lane(args[0], dtype, compute.picks[0]) if compute.picks else _vector(args, dtype)
            )
        if op == "cast":
            return _converted(args[0], dtype, result.dtype)
        if op == "bitcast":
            return f"harl_as<{kind}>({args[0]})"
        if op == "select":
            return f"{args[0]} ? {args[1]} : {args[2]}"
        if op in ("min", "max"):
            return f"{args[0]} {'<' if op == 'min' else '>'} {args[1]} ? {args[0]} : {args[1]}"
        if op in ("lt", "le", "eq", "isnan"):
            return f"{args[0]} {_SIGNS.get(op, '!=')} {args[-1]}"
        return _of_floats(op, dtype, args) if is_float(dtype) else _of_integers(op, dtype, args)


def _of_floats(op: str, dtype: str, args: Sequence[str]) -> str:
    if op in ("add", "sub", "div"):
        return f"{args[0]} {_SIGNS[op]} {args[1]}"
    is_single = dtype == "float32"
    # nvcc would merge a plain product with a sum.
    names = {"mul": "__fmul_rn" if is_single else "__dmul_rn", "fast_exp": "__expf"}
    name = names.get(op) or ("fabs" if op == "abs" else op) + "f" * is_single
    return f"{name}({', '.join(args)})"


def _of_integers(op: str, dtype: str, args: Sequence[str]) -> str:
    """Data wraps, so it is computed without its sign."""
    kind, width = _TYPES[dtype], 32 if dtype == INDEX else bits(dtype)
    same = "" if dtype == INDEX else "(unsigned long long)" if width == 64 else "(unsigned)"
    a, b = args[0], args[-1]
    match op:
        case "udiv" | "umod":
            return f"(int)((unsigned){a} {_SIGNS[op[1:]]} (unsigned){b})"
        case "div" | "mod" | "floordiv" | "floormod":
            return f"harl_{op}<{kind}>({a}, {b})"
        case "add" | "sub" | "mul" | "shl":
            return f"({kind})({same}{a} {_SIGNS[op]} {same}{b})"
        case "fma":
            return f"({kind})({same}{a} * {same}{args[1]} + {same}{b})"
        case "not":
            return f"!{a}" if dtype == "bool" else f"({kind})~{a}"
        case "abs":
            return f"{a} < 0 ? ({kind})(0 - {same}{a}) : {a}"
        case "popcount" | "clz":
            unsigned = f"(unsigned long long)({_TYPES[f'uint{width}']}){a}"
            return (
                f"__popcll({unsigned})"
                if op == "popcount"
                else f"__clzll({unsigned}) - {64 - width}"
            )
    return f"({kind})({a} {_SIGNS[op]} {b})"


def _converted(x: str, old: str, new: str) -> str:
    x = f"__half2float(__ushort_as_half({x}))" if old == "float16" else x
    if new == "float16":
        half = f"__double2half({x})" if old == "float64" else f"__float2half_rn((float){x})"
        return f"__half_as_ushort({half})"
    return f"({_TYPES[new]}){x}"


def _type(value: Value) -> str:
    """A vector of narrow elements is held in words, or nvcc would move them one by one."""
    if value.lanes == 1:
        return _TYPES[value.dtype]
    if (width := bits(value.dtype)) >= 32:
        return f"harl_vector<{_TYPES[value.dtype]}, {value.lanes}>"
    return f"harl_vector<unsigned, {value.lanes * width // 32}>"


def _lane(vector: str, dtype: str, number: int) -> str:
    if (width := bits(dtype)) >= 32:
        return f"{vector}.at[{number}]"
    word, shift = divmod(number * width, 32)
    return f"({_TYPES[dtype]})({_TYPES[f'uint{width}']})({vector}.at[{word}] >> {shift})"


def _vector(parts: Sequence[str], dtype: str) -> str:
    if (width := bits(dtype)) < 32:
        kind, count = _TYPES[f"uint{width}"], 32 // width
        parts = [f"(unsigned)({kind}){x} << {n % count * width}" for n, x in enumerate(parts)]
        parts = [" | ".join(parts[n : n + count]) for n in range(0, len(parts), count)]
    return f"{{{{{', '.join(parts)}}}}}"


def _literal(number: float, dtype: str) -> str:
    if dtype == INDEX:
        return str(number) if number >= 0 else f"({number})"
    if not is_float(dtype):
        return f"({_TYPES[dtype]}){int(number) % 2**64}ull"
    with np.errstate(over="ignore"):
        item = np.asarray(number).astype(numpy_dtype(dtype))
    if dtype not in HALVES and math.isfinite(item):
        return f"({float(item):.17e}{'f' * (dtype == 'float32')})"
    pattern = _literal(item.view(whole := f"uint{bits(dtype)}").item(), whole)
    return pattern if dtype in HALVES else f"harl_as<{_TYPES[dtype]}>({pattern})"
