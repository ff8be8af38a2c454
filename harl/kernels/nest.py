"""The loop nest that the emitter writes, and that a printer turns into a TVM's TIR.

It is in static single assignment form, with explicit vectors, and is already unrolled. A value may
be used after its statement, in the same body or in one inside that. A printer must keep each
operation's meaning in `expr`: it may not let TVM rearrange floats, or rule out an overflow.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """`lanes` is a power of two. The type `index` is an `int32` that never overflows."""

    dtype: str
    lanes: int = 1
    constant: float | None = None
    """A scalar that has one needs no statement to define it."""


@dataclass(frozen=True, eq=False, slots=True)
class Memory:
    """A flat array. No two overlap."""

    name: str
    dtype: str

    @property
    def storage_dtype(self) -> str:
        """To allocate it with. TVM would compute in a wider type what holds bfloat16."""
        return {"bfloat16": "uint16", "bool": "int8"}.get(self.dtype, self.dtype)


@dataclass(frozen=True, slots=True)
class Compute:
    """An operation of `expr`. A scalar operand of a vector's operation stands for every lane.

    Of indices there are no `linear`, and `div` and `mod` are used where the operands' signs allow.
    No integer divisor is zero. These operations are the nest's own:

    - `broadcast`: its scalar operand in every lane.
    - `dot_uint8.vnni` and its like: that operation of vectors, by that form in `dots`.
    - `dot_int8.mmla` and its like: Arm's product of two rows and two columns, as in `cpu.mmla`.
    - `fmlal`: an `fma` of `float32` whose first two operands are `float16`.
    - `hide`: its operand, a float, which LLVM then can't fold away.
    - `iota`: the indices 0, 1, 2 and so on.
    - `shuffle`: for each of `picks`, that lane of its one or two vectors laid end to end.
    """

    result: Value
    op: str
    operands: Sequence[Value]
    picks: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Address:
    """Lane `n` lies at `base + offset + n * stride`. A `base` that is a vector has no stride."""

    memory: Memory
    base: Value
    offset: int = 0
    stride: int = 1
    mask: Value | None = None
    """Only where lanes are adjacent. A lane that it leaves out touches no memory."""


@dataclass(frozen=True, slots=True)
class Load:
    result: Value
    address: Address


@dataclass(frozen=True, slots=True)
class Store:
    value: Value
    address: Address


@dataclass(frozen=True, slots=True)
class Prefetch:
    """Into the cache of that level. No address faults."""

    address: Address
    level: int
    write: bool = False


@dataclass(frozen=True, slots=True)
class Allocate:
    """It lasts to the end of its body, and is aligned to 64 bytes."""

    memory: Memory
    size: Value
    registers: bool = False
    """Whether it is small, and is accessed only at constant offsets, so that it needs no memory."""


@dataclass(frozen=True, slots=True)
class Loop:
    """`counter` runs from 0 up to `count`, which may not be positive. Parallel ones don't nest."""

    counter: Value
    count: Value
    parallel: bool = False
    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class If:
    test: Value
    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Call:
    """Of a function in a GPU's own language. `source` defines it, unless it is built in.

    On a CPU that language is LLVM's. Its intrinsics, which give no result, and the C library's
    functions are built in.
    """

    result: Value | None
    name: str
    source: str
    arguments: Sequence[Value | Address]


Statement: TypeAlias = Compute | Load | Store | Prefetch | Allocate | Loop | If | Call


@dataclass(frozen=True)
class Nest:
    arguments: Sequence[Memory]
    """In the order of the function's parameters."""
    sizes: Mapping[str, Value]
    """The symbolic sizes, by their names in the function."""
    body: Sequence[Statement]
