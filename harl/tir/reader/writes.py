"""Turning a write around: from the element that each step stores, to the steps of each element."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from harl.core.dtypes import extremes
from harl.kernels.expr import (
    TRUE,
    Buffer,
    Expr,
    Reduction,
    Var,
    apply,
    axis,
    const,
    every,
    index,
    nodes,
    select,
    substituted,
    terms_of,
    transformed,
)
from harl.kernels.program import ASSOCIATIVE, UnsupportedError, conjuncts, guarded, loads_in
from harl.tir.reader.indices import inside

if TYPE_CHECKING:  # `reduced` also serves TVM 0.19, which can't import this.
    from harl.tir.reader.loops import Write


class Solved:
    """A write, as the element at `axes` sees it."""

    def __init__(self, write: Write, axes: tuple[Var, ...]) -> None:
        self.write, self.axes = write, axes
        self.steps = _inverse(write, axes)
        """The loops that have one value for the element. The others are a reduction's."""
        self.expressions = [write.test, *write.indices, *write.values.values()]
        self.expressions += [each.extent for each in write.loops]

    def precedes(self, other: Write, indices: Sequence[Expr], *, in_text: bool) -> bool:
        """Whether it is done with the element at `indices` when a step of another write runs."""
        element = dict(zip(self.axes, indices, strict=True))
        for loop in (each for each in self.write.loops if each in other.loops):
            if loop not in self.steps:
                return False
            (step,) = substituted([self.steps[loop]], element)
            if step is not loop:
                return (step < loop) is TRUE
        return in_text

    def values(self) -> tuple[Expr, dict[Buffer, Var], Reduction]:
        """Which elements it writes, and the reduction of each one, without its start."""
        write, renamed, loops = self.write, dict(self.steps), list[Var]()
        own = {each: Var("total", each.dtype) for each in write.values}

        def accumulated(x: Expr) -> Expr:
            return own.get(x.value, x) if x.op == "load" and x.args[1:] == write.indices else x

        test, *values = transformed([write.test, *write.values.values()], accumulated)
        used = frozenset[Var]().union(*(each.free for each in self.expressions))
        repeats = any(not each.free.isdisjoint(own.values()) for each in (test, *values))
        for loop in write.loops:
            if loop not in renamed and (repeats or loop in used or loop.extent.low < 1):
                renamed[loop] = axis(loop.value, *substituted([loop.extent], renamed))
                loops.append(renamed[loop])  # type: ignore[arg-type]
        ranges = substituted([each.extent for each in self.steps], renamed)
        places = zip(substituted(write.indices, renamed), self.axes, strict=True)
        tests = [
            apply("eq", a, each)
            for each, a in places
            if a.extent is not index(1) or each.op != "const" or each.value
        ]
        test, *values = substituted([test, *values], renamed)
        test = every([inside(list(self.steps.values()), ranges), *tests, test])
        inner = [
            each for each in conjuncts(test) if not each.free.isdisjoint([*loops, *own.values()])
        ]
        cover = every(each for each in conjuncts(test) if each not in inner)
        extents = [each.extent for each in loops]
        if test is not TRUE:
            cover, *values = guarded([cover, *values])
            inner, extents = guarded(inner), guarded(extents)
        totals = tuple(own.values())
        updates = tuple(select(every(inner), *each) for each in zip(values, totals, strict=True))
        return cover, own, Reduction(tuple(loops), tuple(extents), totals, (), updates)


def _inverse(write: Write, axes: Sequence[Var]) -> dict[Var, Expr]:
    """Each index is taken for digits of loops, and the guess is kept where it proves right."""
    guesses: dict[Var, Expr] = {}
    for each, own in zip(write.indices, axes, strict=True):
        terms, _ = terms_of(each)
        digits = sorted(
            (a for a in terms if not a.free.isdisjoint(write.loops)), key=lambda a: -abs(terms[a])
        )
        rest = own - each + sum(digit * terms[digit] for digit in digits)
        for digit in digits if not loads_in([each]) else []:
            value, rest = (
                (rest // terms[digit], rest % terms[digit])
                if terms[digit] > 0
                else (-rest, index(0))
            )
            while digit.op in ("floordiv", "floormod"):
                digit, value = (
                    digit.args[0],
                    value * digit.args[1] if digit.op == "floordiv" else value,
                )
            if isinstance(digit, Var):
                guesses[digit] = value if digit in terms else guesses.get(digit, 0) + value
    back = substituted(list(guesses.values()), dict(zip(axes, write.indices, strict=True)))
    return {
        loop: guess
        for (loop, guess), found in zip(guesses.items(), back, strict=True)
        if found is loop
    }


def reduced(reduction: Reduction, starts: Sequence[Expr]) -> list[Expr]:
    """The results of a reduction from `Solved.values`."""
    totals, updates = reduction.accumulators, reduction.updates
    if not reduction.axes:
        return substituted(updates, dict(zip(totals, starts, strict=True)))
    if any(each.dtype == "bfloat16" for each in totals):
        raise UnsupportedError("it accumulates in bfloat16")
    if len(totals) == 1:
        updates = (_as_fold(updates[0], totals[0], starts[0]),)
    return reduction._replace(starts=tuple(starts), updates=updates).results()


def _as_fold(update: Expr, total: Var, start: Expr) -> Expr:
    """A term that changes nothing where a test fails becomes a step that is skipped there."""
    test = TRUE
    while update.op == "select" and total in update.args[1:] and total not in update.args[0].free:
        chosen, a, b = update.args
        test, update = (test & chosen, a) if b is total else (test & ~chosen, b)
    if update.op == "fma" and update.args[2] is total:
        update = total + update.args[0] * update.args[1]
    if update.op not in ASSOCIATIVE or total not in update.args:
        return select(test, update, total)
    op, term = update.op, update.args[update.args[0] is total]
    lowest, highest = extremes(total.dtype)
    identity = {"mul": 1, "max": lowest, "min": highest, "and": -1 if lowest else highest}.get(
        op, 0
    )
    idle = [const(identity, total.dtype), *[start] * (op in ("max", "min"))]
    while term.op == "select" and any(each in idle for each in term.args[1:]):
        chosen, a, b = term.args
        test, term = (test & chosen, a) if b in idle else (test & ~chosen, b)
    if op == "add" and term.op == "cast" and term.args[0].dtype == "bool":
        test, term = test & term.args[0], const(1, term.dtype)
    swapped = op in ("max", "min") and update.args[0] is not total  # The order decides a NaN.
    return select(test, apply(op, term, total) if swapped else apply(op, total, term), total)


def boundaries(roots: Iterable[Expr], along: Var) -> list[int]:
    """The values of an axis at which its comparisons with constants may change their results."""
    found = set()
    for node in nodes(roots):
        terms, constant = terms_of(node.args[0]) if node.op in ("lt", "eq") else ({}, 0)
        if len(terms) == 1 and abs(terms.get(along, 0)) == 1:
            found |= {-constant * terms[along], 1 - constant * terms[along]}
    return sorted(each for each in found if 0 < each <= along.high)


def restricted(roots: Sequence[Expr], along: Var, low: float, high: float) -> list[Expr]:
    """The same values for this part of an axis, simplified."""
    if low == high:
        return substituted(roots, {along: index(int(low))})
    part = Var(along.value, bounds=(low, high))
    return substituted(substituted(roots, {along: part}), {part: along})


def is_complete(covers: Sequence[Expr], axes: Sequence[Var]) -> bool:
    """Whether at least one of these tests holds for every element."""
    if TRUE in covers or any(~each in covers for each in covers):
        return True
    for along in axes:
        parts = itertools.pairwise([0, *boundaries(covers, along), along.high + 1])
        if all(TRUE in restricted(covers, along, low, end - 1) for low, end in parts):
            return True
    return False
