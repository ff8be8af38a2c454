"""What the emitter makes of a plan for a GPU, and what a printer turns into a TVM's TIR."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harl.kernels.expr import Expr, Var
from harl.kernels.nest import Memory, Statement, Value


@dataclass(frozen=True)
class Kernel:
    """Its `body` is what each thread does. There, two of `Memory` with one name are the same."""

    blocks: Expr
    threads: int
    resident: int
    """The blocks for which a multiprocessor's registers must suffice."""
    shared: Mapping[str, int]
    """The bytes of each buffer in shared memory, which are multiples of 16."""
    steps: Expr | None
    """If it is launched for each step of a scan, how many those are."""
    sizes: Mapping[Var, Value]
    numbers: tuple[Value, Value, Value]
    """Of the block, the thread and the step."""
    body: Sequence[Statement]


@dataclass(frozen=True)
class Launches:
    arguments: Sequence[Memory]
    """In the order of the function's parameters."""
    scratch: Mapping[Memory, Expr]
    """What its kernels pass to one another in global memory, with the elements of each."""
    kernels: Sequence[Kernel]
