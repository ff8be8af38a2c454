"""PyTorch's symbolic numbers as ours: integers as sizes, and the rest as tensors of one element."""

import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

from harl.graph.ops import arithmetic, checks
from harl.graph.ops.tensor import Tensor, constant
from harl.sizes.symbolic import UNBOUNDED, highest, least, lowest, most

NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
Formula = Any
"""An expression of SymPy's."""
_OF_SIZES: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": most,
    "Min": least,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: a // _nonzero(b)),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a % _nonzero(b)),
}
_OF_TENSORS: dict[str, Callable[..., Tensor]] = {
    "Add": lambda a, *rest: sum(rest, a),
    "Mul": lambda a, *rest: math.prod(rest, start=a),
    "ToFloat": lambda a: a,
    "OpaqueUnaryFn_sqrt": lambda a: a.map("sqrt"),
    "Max": lambda *parts: functools.reduce(lambda a, b: a.map("maximum", b), parts),
    "Min": lambda *parts: functools.reduce(lambda a, b: a.map("minimum", b), parts),
    "FloorToInt": lambda a: a.map("floor"),
    "CeilToInt": lambda a: a.map("ceil"),
    "TruncToInt": lambda a: a.map("trunc"),
    "RoundToInt": lambda a: a.map("rint"),
    "Abs": abs,
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), operator.truediv),
    **dict.fromkeys(("FloatPow", "Pow"), arithmetic.power),
    "Equality": Tensor.eq,
    "Unequality": lambda a, b: ~a.eq(b),
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": lambda *parts: functools.reduce(operator.and_, parts),
    "Or": lambda *parts: functools.reduce(operator.or_, parts),
    "Not": operator.invert,
}
_PRINTER: Any = PythonPrinter()
_MOST_DENOMINATOR = 2**10
"""With so few bits, a float's product with a size is exact."""


class Symbols:
    """Each method raises `LookupError` on a number that depends on data, or on a rare function."""

    def __init__(self, known: Mapping[Formula, int] | None = None) -> None:
        self._known = dict(known or {})

    def size(self, value: Any) -> int:
        return self._size(value.node.expr) if isinstance(value, torch.SymInt) else value

    def shape(self, like: torch.Tensor) -> tuple[int, ...]:
        return tuple(map(self.size, like.shape))

    def number(self, value: Any) -> int | Tensor:
        return self.size(value) if isinstance(value, torch.SymInt) else self.tensor(value.node.expr)

    def tensor(self, formula: Formula) -> Tensor:
        if formula.is_Boolean and not formula.args and not formula.is_Symbol:
            return constant(bool(formula))
        if formula.is_Number:
            return constant(float(formula), "float64")
        if formula.is_Symbol or getattr(formula, "is_integer", False):
            with contextlib.suppress(LookupError):
                return constant(self._size(formula), "float64")
        return _OF_TENSORS[type(formula).__name__](*map(self.tensor, formula.args))

    def forbid_division_by_zero(self, formula: Formula) -> None:
        for division in sorted(formula.atoms(FloorDiv, Mod, PythonMod), key=str):
            if not (divisor := division.args[1]).is_Number:
                message = f"divides by {self.text(divisor)}, which is zero at these sizes"
                checks.forbid(self.tensor(divisor).eq(0), message)

    def has(self, formula: Formula) -> bool:
        return bool(formula.free_symbols <= self._known.keys())

    def text(self, formula: Formula) -> str:
        """As Python, with our names for the symbols."""
        names = {str(each): str(size) for each, size in self._known.items()}
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), _PRINTER.doprint(formula))

    def knows(self, node: Node) -> bool:
        leaves = pytree.tree_leaves(node.meta.get("val"))
        try:
            for number in (n for each in leaves for n in getattr(each, "shape", [each])):
                if isinstance(number, NUMBERS):
                    self.number(number)
        except LookupError:
            return False
        return True

    def _size(self, formula: Formula) -> int:
        kind = type(formula).__name__
        if formula.is_Integer:
            return int(formula)
        if formula in self._known or formula.is_Symbol:
            return self._known[formula]
        if kind in ("Pow", "PowByNatural") and formula.args[1].is_Integer and formula.args[1] > 0:
            return math.prod([self._size(formula.args[0])] * int(formula.args[1]))
        if kind in ("FloorToInt", "TruncToInt", "CeilToInt"):
            size, factor = self._scaled(formula.args[0])
            rounding = (factor.denominator - 1) * (kind == "CeilToInt")
            return (size * factor.numerator + rounding) // factor.denominator
        return functools.reduce(_OF_SIZES[kind], map(self._size, formula.args))

    def _scaled(self, formula: Formula) -> tuple[int, Fraction]:
        """A float that is not negative, as a size times a fraction."""
        kind = type(formula).__name__
        if formula.is_Number and formula > 0:
            factor = Fraction(float(formula))
            if factor.denominator > _MOST_DENOMINATOR:
                raise LookupError(formula)
            return 1, factor
        if kind == "Mul":
            sizes, factors = zip(*map(self._scaled, formula.args), strict=True)
            return math.prod(sizes), math.prod(factors, start=Fraction(1))
        if kind in ("IntTrueDiv", "FloatTrueDiv") and formula.args[1].is_Number:
            size, factor = self._scaled(formula.args[0])
            return size, factor / self._scaled(formula.args[1])[1]
        if not (formula := formula.args[0] if kind == "ToFloat" else formula).is_nonnegative:
            raise LookupError(formula)
        return self._size(formula), Fraction(1)


def _nonzero(size: int) -> int:
    """One in place of zero. A kernel that divided by zero would end the process before a check."""
    may_be_zero = lowest(size) <= 0 <= highest(size)
    return size + 1 - least(most(size, -size), 1) if may_be_zero else size


def bounds_of(bounds: Any) -> tuple[int, int]:
    """Of PyTorch's `ValueRanges`."""
    return int(max(bounds.lower, 0)), int(min(bounds.upper, UNBOUNDED))


def traced_at(size: Any) -> int:
    """What a size was while it was traced."""
    return int(size.node.hint or 2) if isinstance(size, torch.SymInt) else int(size)


def memory_order(like: torch.Tensor) -> list[int]:
    return sorted(range(like.dim()), key=lambda axis: -traced_at(like.stride(axis)))
