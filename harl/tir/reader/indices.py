"""Telling which integers are indices, whose arithmetic may be simplified."""

from collections.abc import Sequence

from harl.core.dtypes import bits, extremes, is_integer
from harl.kernels.expr import INDEX, Buffer, Expr, apply, cast, index, nodes, select
from harl.kernels.program import guarded_load

RING = ("add", "sub", "mul")
_DIVISIONS = {"div": "floordiv", "mod": "floormod", "floordiv": "floordiv", "floormod": "floormod"}


def fits(x: Expr, dtype: str = "int32") -> bool:
    """Whether every value of an integer is one of this type, and of an index too."""
    low, high = extremes(dtype)
    return max(low, -(2**31)) <= x.low and x.high <= min(high, 2**31 - 1)


def inside(indices: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    """The test that each index is within its extent, without the parts that always hold."""
    found = guarded_load(Buffer("", "bool", tuple(extents)), indices)
    return found.args[0] if found.op == "load" else found


def index_operation(op: str, a: Expr, b: Expr) -> Expr | None:
    """An integer operation on two indices, if it is one that indices have."""
    if op in (*RING, "min", "max"):
        return apply(op, a, b)
    if op in _DIVISIONS and b.low > 0 and (op == _DIVISIONS[op] or a.low >= 0):
        return apply(_DIVISIONS[op], a, b)
    if b.op == "const" and op in ("shl", "shr") and 0 <= b.value < 31:
        return apply("mul" if op == "shl" else "floordiv", a, 1 << b.value)
    if b.op == "const" and op == "and" and b.value >= 0 and not b.value & (b.value + 1):
        return a % (b + 1)
    return None


class Indices:
    def __init__(self) -> None:
        self.is_data: dict[Expr, bool] = {}
        """Whether an expression depends on a loaded value. Loops of loaded extents are added."""
        self.is_symbolic: set[Expr] = set()
        """The symbolic sizes, and the loops whose extents depend on them."""
        self._lowered: dict[Expr, tuple[Expr, bool]] = {}

    def depends_on_data(self, x: Expr) -> bool:
        known = self.is_data
        for node in nodes([x], lambda each: each not in known):
            if node not in known:
                known[node] = node.op == "load" or any(known[each] for each in node.args)
        return known[x]

    def lowered(self, x: Expr) -> tuple[Expr, bool]:
        """An integer as an index that equals it modulo 2**32, and whether it is always equal.

        The first is enough for a buffer's index or a loop's extent, which are known to be small.
        """
        known = self._lowered
        for node in nodes([x], lambda each: each not in known and _is_integer_arithmetic(each)):
            if node not in known:
                found = self._from_operands(node) if _is_integer_arithmetic(node) else None
                known[node] = found or (cast(node, INDEX), node.dtype == INDEX or fits(node))
        return known[x]

    def _from_operands(self, x: Expr) -> tuple[Expr, bool] | None:
        parts = [self._lowered[each] for each in x.args[x.op == "select" :]]
        values, exact = [value for value, _ in parts], all(exact for _, exact in parts)
        if x.op == "select":
            return select(x.args[0], *values), exact
        found = values[0] if x.op == "cast" else index_operation(x.op, values[0], values[-1])
        if found is None or not (exact or x.op in (*RING, "cast")):
            return None
        if exact and fits(found, x.dtype):
            return found, True
        if bits(x.dtype) < 32:
            return None
        # The bounds of symbolic sizes are far too wide to show that `i * n + j` fits.
        of_sizes = not x.free.isdisjoint(self.is_symbolic) and not self.depends_on_data(x)
        return found, exact and of_sizes and x.dtype.startswith("int")

    def compared(self, op: str, a: Expr, b: Expr) -> Expr | None:
        """A comparison of a loaded integer with an axis as one of indices, where that is exact."""
        if not any(each.dtype == INDEX and each.free for each in (a, b)):
            return None
        data = b if a.dtype == INDEX else a
        (left, first), (right, second) = self.lowered(a), self.lowered(b)
        if first and second and self.depends_on_data(data) and (op == "eq" or fits(left - right)):
            return apply(op, left, right)
        if op == "eq" and data.dtype == "int64" and data.op == "load":
            is_small = apply("eq", cast(cast(data, "int32"), "int64"), data)
            return is_small & apply("eq", left, right)
        return None


def as_index(x: Expr) -> Expr:
    """A small constant, or an index that was only converted to an integer type, as an index."""
    if is_integer(x.dtype) and x.op == "const" and fits(x):
        return index(x.value)
    if is_integer(x.dtype) and x.op == "cast" and x.args[0].dtype == INDEX:
        return x.args[0] if fits(x.args[0], x.dtype) else x
    return x


def _is_integer_arithmetic(x: Expr) -> bool:
    if x.op == "cast" and not (is_integer(x.args[0].dtype) or x.args[0].dtype == INDEX):
        return False
    kinds = *RING, *_DIVISIONS, "min", "max", "shl", "shr", "and", "cast", "select"
    return is_integer(x.dtype) and x.op in kinds
