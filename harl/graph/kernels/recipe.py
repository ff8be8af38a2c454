"""One call of a kernel whose program is only written if no earlier call has the same."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from tvm import tirx

from harl.graph.kernels.extents import Extents
from harl.graph.ops.tensor import Tensor


@dataclass(frozen=True)
class Recipe:
    name: str
    key: Hashable
    """Equal for calls of the same program."""
    write: Callable[[], tirx.PrimFunc]
    arguments: Sequence[Tensor]
    results: Sequence[Tensor]
    extents: Extents | None = None
    """None if its sizes are fixed."""
    multiplies: bool = False
    finish: Callable[[], tirx.PrimFunc] | None = None
    """If `write` gives only its signature, this gives the kernel, once it is to run."""
