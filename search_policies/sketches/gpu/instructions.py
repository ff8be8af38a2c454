"""CUDA functions for what TIR can't say. A kernel carries the source of those that it calls.

Shared memory is only reached through them, so TVM adds no barrier and moves no access.
"""

import functools
from dataclasses import dataclass

_INLINE = "static __forceinline__ __device__"
_VECTORS = f"""
#ifndef HARL_VECTORS
#define HARL_VECTORS
template <typename T, int N> struct alignas(sizeof(T) * N) harl_vector {{ T at[N]; }};
template <int N, typename T> {_INLINE} void harl_load(T* to, const void* from, bool valid) {{
  harl_vector<T, N> vector = {{}};
  if (valid) vector = *(const harl_vector<T, N>*)from;
  #pragma unroll
  for (int i = 0; i < N; i++) to[i] = vector.at[i];
}}
template <int N, typename T> {_INLINE} void harl_store(void* to, const T* from) {{
  harl_vector<T, N> vector;
  #pragma unroll
  for (int i = 0; i < N; i++) vector.at[i] = from[i];
  *(harl_vector<T, N>*)to = vector;
}}
template <typename T> {_INLINE} void harl_shuffle(T* to, T value, int lanes) {{
  *to = __shfl_xor_sync(0xffffffff, value, lanes);
}}
#endif
"""
_SHARED = "unsigned at = (unsigned)__cvta_generic_to_shared(shared);"


@dataclass(frozen=True)
class Function:
    name: str
    source: str


def load(count: int) -> Function:
    """`(registers, memory, valid)`: one aligned vector, or zeros."""
    return Function(f"harl_load<{count}>", _VECTORS)


def store(count: int) -> Function:
    """`(memory, registers)`"""
    return Function(f"harl_store<{count}>", _VECTORS)


SHUFFLE = Function("harl_shuffle", _VECTORS)
"""`(register, value, mask)`: the value of the lane whose number differs by the mask."""


def copy(size: int) -> Function:
    """`(shared, global, valid)`: so many bytes, or zeros, in the background."""
    return _function(
        f"copy{size}(void* shared, const void* from, bool valid)",
        f"{_SHARED} int size = valid ? {size} : 0;",
        f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [%0], [%1], %2, %3;",
        f': "r"(at), "l"(from), "n"({size}), "r"(size) : "memory"',
    )


def commit() -> Function:
    """Ends a group of copies."""
    return _function("commit()", "", "cp.async.commit_group;", ': : "memory"')


def wait(pending: int) -> Function:
    """Until only so many of this thread's groups are under way."""
    operands = f': "n"({pending}) : "memory"'
    return _function(f"wait{pending}()", "", "cp.async.wait_group %0;", operands)


def load_fragment(*, transposed: bool) -> Function:
    """`(registers, shared)`: four matrices of 8 lines of 16 bytes. Each lane names one line."""
    return _function(
        f"ldmatrix{'_trans' * transposed}(unsigned* to, const void* shared)",
        _SHARED,
        f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {_list(0, 4)}, [%4];",
        f'{_operands("=r", "to", 4)} : "r"(at) : "memory"',
    )


@functools.cache
def multiply(kind: str, halves: int) -> Function:
    """`(sums, a, b)` for 16 rows and 8 columns, and a depth of so many times 16 bytes."""
    depth, a, b = halves * (4 if kind == "tf32" else 8), 2 * halves, halves
    registers = ", ".join([_list(0, 4), _list(4, a), _list(4 + a, b), _list(0, 4)])
    return _function(
        f"mma_{kind}_{depth}(float* sums, const unsigned* a, const unsigned* b)",
        "",
        f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 {registers};",
        f"{_operands('+f', 'sums', 4)} : {_operands('r', 'a', a)}, {_operands('r', 'b', b)}",
    )


def round_to_tf32() -> Function:
    """`(register)`. Tensor cores would cut the bits off, which biases a sum."""
    return _function(
        "tf32(unsigned* bits)",
        "float value = __uint_as_float(*bits);",
        "cvt.rna.tf32.f32 %0, %1;",
        '"=r"(bits[0]) : "f"(value)',
    )


def _function(head: str, before: str, instruction: str, operands: str) -> Function:
    body = f'  {before}\n  asm volatile("{instruction}" : {operands});'
    source = f"{_INLINE} void harl_{head} {{\n{body}\n}}\n"
    return Function(f"harl_{head.partition('(')[0]}", source)


def _list(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def _operands(constraint: str, name: str, count: int) -> str:
    return ", ".join(f'"{constraint}"({name}[{i}])' for i in range(count))
