"""The variables of a kernel whose sizes vary.

A size that shares no symbol with another, such as `batch * length` in a linear layer, is one
variable. So that kernel is tuned for a count of rows, however the rows come about.
"""

import re
from collections.abc import Sequence

from tvm import tirx

from harl.graph.kernels.scalars import Expr
from harl.graph.ops.primitives import View
from harl.graph.ops.tensor import Tensor, placeholder
from harl.graph.passes.fusion import Kernel
from harl.sizes.ranges import Ranges
from harl.sizes.symbolic import UNBOUNDED, highest, lowest, symbol, symbols_of, value_of, varies
from harl.tir.variables import expression

NARROW_INDICES_UP_TO = 2**30
"""TVM peels no tail off a 64-bit loop. Half of the 32-bit range is left for padding."""


class Extents:
    """`tuned` are the network's ranges, as far as they are tuned for."""

    def __init__(self, kernel: Kernel, tuned: Ranges, dtype: str | None = None) -> None:
        self._tuned = {name: symbol(name, *ends) for name, ends in tuned.items()}
        stored = [*kernel.parameters, kernel.result]
        staged = [t for t in kernel.members if not isinstance(t.op, View)]
        self.largest = max(highest(value_of(t.size, self._tuned)) for t in (*stored, *staged))
        self.dtype = dtype or ("int32" if self.largest < NARROW_INDICES_UP_TO else "int64")
        visible = [size for t in stored for size in t.shape]
        inner = [size for t in kernel.members for size in (*t.shape, *t.op.sizes)]
        sizes = [size for size in dict.fromkeys([*visible, *inner]) if varies(size)]
        self.meanings: dict[str, int] = {}
        """What each variable stands for, by its name."""
        for size in sizes:
            others = symbols_of(*(each for each in sizes if each != size))
            alone = size in visible and not others.keys() & symbols_of(size)
            for meaning in [size] if alone else [each.size for each in symbols_of(size).values()]:
                if meaning not in self.meanings.values():
                    self.meanings[self._new_name(meaning)] = meaning
        self._variables = {size: tirx.Var(name, self.dtype) for name, size in self.meanings.items()}
        hidden = [size for size in self.meanings.values() if size not in visible]
        self.carriers: list[Tensor] = [placeholder("size", [size], "uint8") for size in hidden]
        """Further results, which are never written. A kernel reads a variable off their shapes."""

    def __call__(self, size: int) -> Expr:
        if size in self._variables:
            return self._variables[size]
        symbols = symbols_of(size).items()
        return expression(size, {name: self._variables[s.size] for name, s in symbols}, self.dtype)

    def index(self, size: int) -> "Expr | int":
        return self(size) if varies(size) else size

    def of(self, shape: Sequence[int]) -> list[Expr]:
        return list(map(self, shape or (1,)))

    @property
    def ranges(self) -> Ranges:
        meanings = self.meanings.items()
        return {name: (max(lowest(n), 0), min(highest(n), UNBOUNDED)) for name, n in meanings}

    @property
    def tuned(self) -> Ranges:
        ends = {name: highest(value_of(n, self._tuned)) for name, n in self.meanings.items()}
        return {name: (low, max(ends[name], 1)) for name, (low, _) in self.ranges.items()}

    def _new_name(self, size: int) -> str:
        """One that C takes."""
        name = re.sub(r"\W+", "_", str(size), flags=re.ASCII).strip("_")
        name = name if name[:1].isalpha() else f"size_{name}"
        return f"{name}_{len(self.meanings)}" if name in self.meanings else name
