"""A function's symbolic extents, and the cell of their ranges that it is tuned for."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr

from harl.sizes import symbolic
from harl.sizes.ranges import Ranges, Sizes, middle_of

CELL_KEY = "harl.cell"
"""The function's attribute that holds each variable's two ends."""
_PRIMES = (1009, 1013, 1019, 1021, 1031, 1033, 1039, 1049)
MOST_VARIABLES = len(_PRIMES)
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Div: operator.floordiv,
    tirx.FloorDiv: operator.floordiv,
    tirx.Mod: operator.mod,
    tirx.FloorMod: operator.mod,
    tirx.Min: symbolic.least,
    tirx.Max: symbolic.most,
}


@dataclass(frozen=True)
class Variables:
    by_name: Mapping[str, tirx.Var] = field(default_factory=dict)
    cell: Ranges = field(default_factory=dict)

    @classmethod
    def of(cls, func: tirx.PrimFunc) -> Variables:
        if not func.attrs or CELL_KEY not in func.attrs:
            return cls()
        found, cell = {str(var.name): var for var in variables_in(func)}, func.attrs[CELL_KEY]
        return cls(found, {name: (int(cell[name][0]), int(cell[name][1])) for name in found})

    @cached_property
    def typical(self) -> Sizes:
        return middle_of(self.cell)

    @cached_property
    def largest(self) -> Sizes:
        return {name: high for name, (_, high) in self.cell.items()}

    @cached_property
    def generic(self) -> Sizes:
        """Values at which no two sizes are equal, and none is one, by chance."""
        return dict(zip(self.by_name, _PRIMES, strict=False))

    def name_of(self, var: Expr) -> str | None:
        return next((name for name, each in self.by_name.items() if each.same_as(var)), None)

    def value(self, extent: Expr | int, values: Mapping[str, int]) -> int:
        """The values may be `Size`s. It raises `LookupError` if anything else is in the extent."""
        if isinstance(extent, int | tirx.IntImm):
            return int(extent)
        if isinstance(extent, tirx.Cast):
            return self.value(extent.value, values)
        if isinstance(extent, tirx.Var):
            return values[self.name_of(extent) or ""]
        return _ARITHMETIC[type(extent)](self.value(extent.a, values), self.value(extent.b, values))

    def knows(self, extent: Expr) -> bool:
        try:
            self.value(extent, self.typical)
        except LookupError:
            return False
        return True

    def fewest(self, extent: Expr | int) -> int:
        """The least that it can be, at any size from the cell's on."""
        onwards = {
            n: symbolic.symbol(n, low, symbolic.UNBOUNDED) for n, (low, _) in self.cell.items()
        }
        return max(symbolic.lowest(self.value(extent, onwards)), 0)


def variables_in(func: tirx.PrimFunc) -> list[tirx.Var]:
    """Those in the shapes of its parameters."""
    found: list[tirx.Var] = []
    for extent in (extent for param in func.params for extent in param.shape):
        tvm_ffi.structural_walk(extent, (tirx.Var, found.append))
    return list({var.__chandle__(): var for var in found}.values())


def in_cell(func: tirx.PrimFunc, cell: Ranges) -> tirx.PrimFunc:
    return func.with_attr(CELL_KEY, {name: list(ends) for name, ends in cell.items()})


def is_varying(func: tirx.PrimFunc) -> bool:
    return bool(func.attrs) and CELL_KEY in func.attrs


def expression(size: int, variables: Mapping[str, Expr], dtype: str) -> Expr:
    if not symbolic.varies(size):
        return tirx.IntImm(dtype, size)
    return symbolic.value_of(size, variables, tirx.min)
