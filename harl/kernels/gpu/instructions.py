"""The PTX that CUDA's C++ has no word for. A kernel carries the functions that it calls."""

import functools
from typing import NamedTuple

from harl.core.gpu import ASYNC_FROM

INLINE = "static __forceinline__ __device__"
_SHARED = "const unsigned at = (unsigned)__cvta_generic_to_shared(shared);"


class Function(NamedTuple):
    name: str
    source: str = ""
    """Empty for one that is built in."""


BARRIER = Function("__syncthreads")
SHUFFLE, ANY = Function("harl_shuffle"), Function("harl_any")
"""`(value, mask)`: that of the lane whose number differs by the mask. `(test)`: in any lane."""


def atomic(op: str) -> Function:
    """`(address, value)`"""
    return Function(f"atomic{op.title()}")


def copy(size: int) -> Function:
    """`(shared, global, valid)`: so many bytes, or zeros, in the background."""
    instruction = _asm(
        f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [%0], [%1], %2, %3;",
        f': "r"(at), "l"(from), "n"({size}), "r"(size) : "memory"',
    )
    head = f"copy{size}(void* shared, const void* from, bool valid)"
    return _function("void", head, _SHARED, f"const int size = valid ? {size} : 0;", instruction)


def commit() -> Function:
    """Ends a group of copies."""
    return _function("void", "commit()", _asm("cp.async.commit_group;", ': : "memory"'))


def wait(pending: int) -> Function:
    """Until only so many of this thread's groups are under way."""
    instruction = _asm("cp.async.wait_group %0;", f': "n"({pending}) : "memory"')
    return _function("void", f"wait{pending}()", instruction)


def load_fragment(*, transposed: bool) -> Function:
    """`(shared)`: four matrices of 8 lines of 16 bytes. Each lane names one line."""
    instruction = _asm(
        f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {_list(0, 4)}, [%4];",
        f'{_operands("=r", [f"to.at[{n}]" for n in range(4)])} : "r"(at) : "memory"',
    )
    kind, head = "harl_vector<unsigned, 4>", f"ldmatrix{'_trans' * transposed}(const void* shared)"
    return _function(kind, head, _SHARED, f"{kind} to;", instruction, "return to;")


@functools.cache
def multiply(left: str, right: str, capability: int) -> Function:
    """`(a0..a3, b0, b1, c0..c3)`: the sums of 16 rows and 8 columns, after a depth of 32 bytes.

    Before sm_80, an instruction takes half of that depth, and of bytes also half of the rows.
    """
    is_whole, of_bytes = capability >= ASYNC_FROM, left in ("s8", "u8")
    total, kind, constraint = ("int", "s32", "+r") if of_bytes else ("float", "f32", "+f")
    depth = (32 if of_bytes else 8 if left == "tf32" else 16) // (1 if is_whole else 2)
    parts = [([0, 1, 2, 3], [0, 1], [0, 1, 2, 3])]
    if not is_whole:
        rows = [[0], [1]] if of_bytes else [[0, 1]]
        parts = [
            ([2 * half + n for n in each], [half], [2 * n + e for n in each for e in (0, 1)])
            for half in (0, 1)
            for each in rows
        ]
    lines = []
    for a, b, c in parts:
        sums, first = _list(0, len(c)), len(c) + len(a)
        text = f"mma.sync.aligned.m{4 * len(c)}n8k{depth}.row.col.{kind}.{left}.{right}.{kind}"
        lines.append(
            _asm(
                f"{text} {sums}, {_list(len(c), len(a))}, {_list(first, len(b))}, {sums};",
                f"{_operands(constraint, [f'c{n}' for n in c])} : "
                + _operands("r", [*(f"a{n}" for n in a), *(f"b{n}" for n in b)]),
            )
        )
    names = [f"unsigned {x}" for x in ("a0", "a1", "a2", "a3", "b0", "b1")]
    names += [f"{total} c{n}" for n in range(4)]
    head = f"mma_{left}_{right}_{depth}({', '.join(names)})"
    return _function(f"harl_vector<{total}, 4>", head, *lines, "return {{c0, c1, c2, c3}};")


def dot(op: str) -> Function:
    """`(a, b, total)`, for one of `dots.OPERATIONS`."""
    instruction = _asm(
        f"dp4a.{'u32' if op == 'dot_uint8' else 's32'}.s32 %0, %1, %2, %0;",
        '"+r"(total) : "r"(a), "r"(b)',
    )
    return _function("int", f"{op}(int a, int b, int total)", instruction, "return total;")


def round_to_tf32() -> Function:
    """`(bits)`. Tensor cores would cut the last bits off, which biases a sum."""
    lines = (
        "const float value = __uint_as_float(bits);",
        _asm("cvt.rna.tf32.f32 %0, %1;", '"=r"(bits) : "f"(value)'),
    )
    return _function("unsigned", "tf32(unsigned bits)", *lines, "return bits;")


def _function(kind: str, head: str, *lines: str) -> Function:
    """The kernels of one module may each carry it, so it is defined only once."""
    name, body = f"harl_{head.partition('(')[0]}", "".join(f"  {each}\n" for each in lines)
    source = f"{INLINE} {kind} harl_{head} {{\n{body}}}"
    return Function(name, f"#ifndef {name.upper()}\n#define {name.upper()}\n{source}\n#endif\n")


def _asm(instruction: str, operands: str) -> str:
    return f'asm volatile("{instruction}" : {operands});'


def _list(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def _operands(constraint: str, names: list[str]) -> str:
    return ", ".join(f'"{constraint}"({each})' for each in names)
