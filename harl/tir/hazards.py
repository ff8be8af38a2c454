"""Finding where the compilers would change an operator's values.

An ordinary operator has no such hazard and stays as it is, so stock TVM still finds its records in
a database. Stages may be inlined into each other, so a load is judged by what its stage computes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from harl.core.dtypes import extremes, is_float, is_narrow
from harl.tir.blocks import find, identity, uses
from harl.tir.seals import Expr, type_of
from harl.tir.variables import variables_in

_ORDERS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
COMPARISONS = (*_ORDERS, tirx.EQ, tirx.NE)
RING = (tirx.Add, tirx.Sub, tirx.Mul)
_CONSTANTS = (tirx.IntImm, tirx.FloatImm)
_ANY_SIZE = 1024
"""A size that varies is taken to be no more than this, where only its overflow is in question."""
_MOST_TERMS = 2**23
"""So many bytes have a sum that an `int32` holds."""


@dataclass(frozen=True)
class Stage:
    """Of TE or of TIR."""

    values: Sequence[Expr]
    target: Hashable = None
    """What it writes, if it has one value. That of a reduction is its term."""
    reduces: bool = False


def load_of(x: Expr) -> tuple[Hashable, Sequence[Expr]] | None:
    """What a load reads, and its indices. None for any other expression."""
    if isinstance(x, tvm.ir.TensorLoad):
        return identity(x.source), x.indices
    if isinstance(x, tvm.ir.Call) and x.args and isinstance(x.args[0], te.Tensor):
        return key_of(x.args[0]), x.args[1:]
    return None


def key_of(tensor: te.Tensor) -> Hashable:
    return identity(tensor.op), int(tensor.value_index)


def branches_of(x: Expr) -> tuple[Expr, Expr, Expr] | None:
    """A choice's condition and its two values."""
    if isinstance(x, tirx.Select):
        return x.condition, x.true_value, x.false_value
    is_choice = isinstance(x, tvm.ir.Call) and getattr(x.op, "name", "").endswith("if_then_else")
    return tuple(x.args) if is_choice else None


def is_plain_product(x: Expr) -> bool:
    """Of two loads, perhaps converted: the term that the fast kernels look for.

    An integer's square is not one. LLVM takes it for positive, even where it overflows.
    """
    sides = (x.a, x.b) if isinstance(x, tirx.Mul) else ()
    if sides and type_of(x) in _INTEGERS and tvm_ffi.structural_equal(*sides):
        return False
    return bool(sides) and all(load_of(s.value if isinstance(s, tirx.Cast) else s) for s in sides)


def term_of(store: tirx.BufferStore) -> Expr | None:
    """What a reduction's usual update combines with its own output."""
    total: Expr = getattr(store.value, "a", None)
    updates = isinstance(total, tvm.ir.TensorLoad) and total.source.same_as(store.buffer)
    usual = isinstance(store.value, tirx.Add | tirx.Max | tirx.Min) or (
        isinstance(store.value, tirx.Mul) and is_float(type_of(store.value))
    )
    same = updates and tvm_ffi.structural_equal(total.indices, store.indices)
    return store.value.b if usual and same else None


class Arithmetic:
    """A program's expressions, with the ranges of its integers."""

    def __init__(
        self, stages: Sequence[Stage], axes: Iterable[tirx.IterVar], sizes: Iterable[tirx.Var]
    ) -> None:
        self._stages, self._analyzer = stages, tvm.sym.Analyzer()
        self._inlined = {each.target: each.values[0] for each in stages if each.target}
        sums = {each.target for each in stages if each.reduces and each.target}
        self._terms = {target: self._inlined.pop(target) for target in sums}
        lets = find([list(each.values) for each in stages], tirx.Let)
        self._inlined |= {identity(each.var): each.value for each in lets}
        self._forms: dict[int, int] = {}
        self._with_data: set[int] = set()
        for size in sizes:
            self._analyzer.update(size, tvm.sym.ConstIntBound(1, _ANY_SIZE), True)
        self._loaded_axes: list[tirx.Var] = []
        for axis in axes:
            self._loaded_axes += [axis.var] * self.is_loaded([axis.dom.min, axis.dom.extent])
            low, high = self.bounds(axis.dom.min)[0], self.bounds(axis.dom.min + axis.dom.extent)[1]
            if math.isfinite(low) and math.isfinite(high):
                self._analyzer.update(axis.var, tvm.sym.ConstIntBound(low, high - 1), True)

    @classmethod
    def of(cls, func: tirx.PrimFunc) -> Arithmetic:
        blocks, loops = find(func.body, s_tir.SBlock), find(func.body, tirx.For)
        starts = {
            identity(s) for block in blocks if block.init for s in find(block.init, tirx.Stmt)
        }
        stores = find(func.body, tirx.BufferStore)
        totals = {identity(each.buffer) for each in stores if term_of(each) is not None}
        starts |= {
            identity(s) for s in stores if identity(s.buffer) in totals and term_of(s) is None
        }
        stages = []
        for store in find(func.body, (tirx.BufferStore, tirx.Bind)):
            if isinstance(store, tirx.Bind):
                stages.append(Stage([store.value], identity(store.var)))
                continue
            term = term_of(store)
            target = None if identity(store) in starts else identity(store.buffer)
            target = target if term is None or isinstance(store.value, tirx.Add) else None
            value = store.value if term is None else term
            stages += [Stage([value], target, term is not None), Stage(store.indices)]
        # TVM negates a statement's condition where it finds that neater.
        tests = [each.condition for each in find(func.body, (tirx.IfThenElse, tirx.While))]
        tests += [each.predicate for each in find(func.body, s_tir.SBlockRealize)]
        stages += [Stage([tirx.Not(test)]) for test in tests]
        axes = [
            tirx.IterVar(tvm.ir.Range.from_min_extent(loop.min, loop.extent), loop.loop_var, 0)
            for loop in reversed(loops)
        ]
        axes += [axis for block in reversed(blocks) for axis in block.iter_vars]
        return cls(stages, axes, variables_in(func))

    def has_hazard(self) -> bool:
        orders: dict[frozenset[int], tuple[bool, int]] = {}
        for stage, x in self._nodes():
            compares = isinstance(x, COMPARISONS) and is_float(type_of(x.a))
            if compares and isinstance(x, _ORDERS):
                lesser = x.a if isinstance(x, tirx.LT | tirx.LE) else x.b
                order = isinstance(x, tirx.LT | tirx.GT), self._form(lesser)
                # Another order of the same two values is taken for this one's opposite.
                if orders.setdefault(frozenset(map(self._form, (x.a, x.b))), order) != order:
                    return True
            # A sum may skip the terms on a border of zeros.
            is_term = stage.reduces and any(map(x.same_as, stage.values))
            if (compares and self._may_be_equal(x.a, x.b)) or self._cancels(x):
                return True
            if is_inequality(x) or self._negates_test(x) or self._reads_overflow(x):
                return True
            if (not is_term and self.factors_of_zero(x)) or self._reads_rounded(x):
                return True
            if is_term and stage.target is None and any(map(self.overflows, self._outcomes(x))):
                return True  # A maximum compares its terms.
        return False

    def factors_of_zero(self, x: Expr) -> list[Expr]:
        """A float product's operands that TVM may drop, where it finds the other to be zero."""
        if not isinstance(x, tirx.Mul | tirx.Div) or not is_float(type_of(x)):
            return []
        pairs = [(x.a, x.b), (x.b, x.a)][: 1 + isinstance(x, tirx.Mul)]
        return [other for one, other in pairs if self._is_masked(one) and self._has_data(other)]

    def sum_overflows(self, term: Expr | None) -> bool:
        """Whether a sum of such terms may, while LLVM may know their sign and rule that out."""
        if term is None or type_of(term) not in _INTEGERS or is_plain_product(term):
            return False
        computed = (self.bounds(each) for each in self._outcomes(term) if not load_of(each))
        most = _INTEGERS[type_of(term)][1] / _MOST_TERMS
        return term.ty.dtype.bits > 16 and any(max(-low, high) > most for low, high in computed)

    def is_loaded(self, x: object) -> bool:
        """Whether it has a load of TIR's, or an axis whose range has one."""
        return bool(find(x, tvm.ir.TensorLoad)) or (
            bool(self._loaded_axes) and uses(x, self._loaded_axes)
        )

    def bounds(self, x: Expr) -> tuple[float, float]:
        found = self._analyzer.const_int_bound(x)
        low, high = found.min_value, found.max_value
        return (
            -math.inf if low <= found.NEG_INF else low,
            math.inf if high >= found.POS_INF else high,
        )

    def _nodes(self) -> Iterator[tuple[Stage, Expr]]:
        """Operands come before their operations, and stages before their readers."""
        for stage in self._stages:
            for x in filter(tvm.ir.is_prim_expr, find(list(stage.values), Expr)):
                load, operands = load_of(x), _operands(x)
                is_value = isinstance(x, tirx.Var) and is_float(type_of(x))
                if definition := self._definition(x):
                    operands = definition
                    form = self._form(operands[0])
                elif load or is_value:
                    form = hash(load[0] if load else identity(x))
                    self._with_data.add(identity(x))
                else:
                    label = repr(x.value) if isinstance(x, _CONSTANTS) else getattr(x, "op", None)
                    form = hash((type(x), label, *map(self._form, operands)))
                self._forms[identity(x)] = form
                if any(map(self._has_data, operands)):
                    self._with_data.add(identity(x))
                yield stage, x

    def scanned(self) -> list[Expr]:
        """All of its expressions."""
        return [x for _, x in self._nodes()]

    def _definition(self, x: Expr) -> list[Expr]:
        """The value of the stage that a load reads, or of a variable, if there is one."""
        key = load[0] if (load := load_of(x)) else identity(x)
        return [self._inlined[key]] if key in self._inlined else []

    def _form(self, x: Expr) -> int:
        """Equal for expressions that differ only in their indices, once stages are inlined."""
        return self._forms.get(identity(x), 0)

    def _has_data(self, x: Expr) -> bool:
        return identity(x) in self._with_data

    def _outcomes(self, x: Expr) -> list[Expr]:
        """What it may become, once stages are inlined and choices are made."""
        found, left = {identity(x): x}, [x]
        while left:
            choice = branches_of(each := left.pop())
            inlined = [each.body] if isinstance(each, tirx.Let) else self._definition(each)
            new = [y for y in (choice[1:] if choice else inlined) if identity(y) not in found]
            found |= {identity(y): y for y in new}
            left += new
        return list(found.values())

    def _may_be_equal(self, a: Expr, b: Expr) -> bool:
        return self._form(a) == self._form(b) and self._has_data(a) and not self._are_apart(a, b)

    def _are_apart(self, a: Expr, b: Expr) -> bool:
        """Two loads of one stage, at a fixed distance from each other."""
        first, second = load_of(a), load_of(b)
        pairs = zip(first[1], second[1], strict=False) if first and second else ()
        gaps = (self._analyzer.simplify(i - j) for i, j in pairs)
        return any(isinstance(gap, tirx.IntImm) and gap.value != 0 for gap in gaps)

    def _cancels(self, x: Expr) -> bool:
        if not isinstance(x, tirx.Sub) or not is_float(type_of(x)):
            return False
        pairs = itertools.product(self._outcomes(x.a), self._outcomes(x.b))
        for whole, part in (pair for a, b in pairs for pair in ((a, b), (b, a))):
            addends = [whole.a, whole.b] if isinstance(whole, tirx.Add) else []
            addends = [each for addend in addends for each in self._outcomes(addend)]
            if any(self._may_be_equal(each, part) for each in [whole, *addends]):
                return True
            if any(self._form(y) == self._form(part) for y in addends if isinstance(y, _CONSTANTS)):
                return True
        return False

    def _negates_test(self, x: Expr) -> bool:
        left, seen = [x.a] if isinstance(x, tirx.Not) else [], set[int]()
        while left:
            for each in (y for y in self._outcomes(left.pop()) if identity(y) not in seen):
                if isinstance(each, COMPARISONS) and is_float(type_of(each.a)):
                    return True
                seen.add(identity(each))
                left += _operands(each) if isinstance(each, tirx.And | tirx.Or | tirx.Not) else []
        return False

    def _is_masked(self, x: Expr) -> bool:
        """Whether it is zero, at places that are known when the kernel is compiled."""
        outcomes = self._outcomes(x)
        choices = [choice for each in outcomes if (choice := branches_of(each))]
        fixed = not choices or any(not self._has_data(choice[0]) for choice in choices)
        return fixed and any(
            each.value == 0
            if isinstance(each, tirx.FloatImm)
            else isinstance(each, tirx.Cast)
            and type_of(each.value) == "bool"
            and not self._has_data(each)
            for each in outcomes
        )

    def _reads_rounded(self, x: Expr) -> bool:
        """TVM keeps a `bfloat16` that is not an argument as a `float32`, and never rounds it."""
        return not branches_of(x) and any(
            isinstance(y, tirx.Cast) and type_of(y) == "bfloat16" and self._has_data(y)
            for operand in _operands(x)
            for y in self._outcomes(operand)
        )

    def _reads_overflow(self, x: Expr) -> bool:
        """A sum that overflows is safe to add to or to clamp. No compiler learns anything of it."""
        operands = _operands(x)
        constant = any(isinstance(each, _CONSTANTS) for each in operands)
        if (isinstance(x, tirx.Add) and not constant) or branches_of(x):
            return False
        clamps = constant and isinstance(x, tirx.Max | tirx.Min)
        return any(
            not (clamps and isinstance(y, tirx.Add) and load_of(y.a) and load_of(y.b))
            for operand in operands
            if "int" in type_of(operand)
            for y in self._outcomes(operand)
            if self.overflows(y) or self.sum_overflows(self._terms.get((load_of(y) or [0])[0]))
        )

    def overflows(self, x: Expr) -> bool:
        dtype, kinds = type_of(x), (*RING, tirx.Cast, tvm.ir.prim.LShift)
        if not isinstance(x, kinds) or dtype not in _INTEGERS:
            return False
        least, most = _INTEGERS[dtype]
        if isinstance(x, tirx.Cast):
            # TVM finds a narrowed value within both its own range and that of the type.
            low, high = self.bounds(x.value) if type_of(x.value) in _INTEGERS else (0, 0)
            return (low < least) != (high > most)
        (low, high), (first, last) = self.bounds(x.a), self.bounds(x.b)
        if isinstance(x, tirx.Add):
            ends = [low + first, high + last]
        elif isinstance(x, tirx.Sub):
            ends = [low - last, high - first]
        else:
            factors = (first, last) if isinstance(x, tirx.Mul) else (1, 2 ** min(max(last, 0), 64))
            ends = [a * b if a and b else 0 for a in (low, high) for b in factors]
        return min(ends) < least or max(ends) > most


_INTEGERS: Mapping[str, tuple[float, float]] = {
    name: extremes(name) for name in (f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))
}


def is_inequality(x: Expr) -> bool:
    """Of floats. TVM's code finds a NaN neither equal nor unequal to anything."""
    if isinstance(x, tirx.Cast):
        return type_of(x) == "bool" and is_wide_float(x.value)
    return isinstance(x, tirx.NE) and is_wide_float(x.a)


def is_wide_float(x: Expr) -> bool:
    return is_float(dtype := type_of(x)) and not is_narrow(dtype) and x.ty.dtype.lanes == 1


def _operands(x: Expr) -> list[Expr]:
    """But for a load's indices."""
    if load_of(x) or isinstance(x, _CONSTANTS):
        return []
    if choice := branches_of(x):
        return list(choice)
    if isinstance(x, tvm.ir.Call):
        return [each for each in x.args if tvm.ir.is_prim_expr(each)]
    return [getattr(x, name) for name in ("a", "b", "value", "body") if hasattr(x, name)]
