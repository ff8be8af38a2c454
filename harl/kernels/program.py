"""A tensor program: stages, each of which defines every element of its buffers by an expression.

A reduction is a node of an expression, so inlining a product into its activation, or into another
reduction, is the same as inlining any stage.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from harl.kernels.expr import (
    INDEX,
    TRUE,
    Buffer,
    Expr,
    Reduction,
    Var,
    apply,
    axis,
    every,
    index,
    linear,
    load,
    nodes,
    substituted,
    terms_of,
    transformed,
)

ASSOCIATIVE = ("add", "mul", "max", "min", "and", "or", "xor")


class UnsupportedError(Exception):
    """A function says something that a `Program` can't. The message says what, to a user."""


@dataclass(frozen=True, eq=False)
class Stage:
    """`outputs[n][axes] = values[n]`, for all values of the axes, whose extents are the shape."""

    outputs: tuple[Buffer, ...]
    axes: tuple[Var, ...]
    values: tuple[Expr, ...]
    scan: Var | None = None
    """The axis along which the stage reads its own outputs, always at an earlier index."""
    places: tuple[Expr, ...] | None = None
    """Where a value is stored, if not at its axes. No two have one place, and one whose place is
    outside the shape is dropped."""

    @property
    def name(self) -> str:
        return self.outputs[0].name

    def element(self, output: Buffer) -> Expr:
        """A load of what it stores there."""
        return load(output, self.axes) if self.places is None else guarded_load(output, self.places)

    def changed(self, change: Callable[[Expr], Expr]) -> Stage:
        """`change` gets each node of its values once, with its operands already changed."""
        return replace(self, values=tuple(transformed(self.values, change)))

    @cached_property
    def loads(self) -> list[Expr]:
        return loads_in(self.values)


@dataclass(frozen=True, eq=False)
class Program:
    """Each buffer is an input, or the output of one stage. A stage follows those that it reads."""

    arguments: tuple[Buffer, ...]
    stages: tuple[Stage, ...]
    sizes: Mapping[Var, int] = field(default_factory=dict)
    """The symbolic sizes, each with a typical value. Its `low` is the least that it may be."""

    @cached_property
    def readers(self) -> Mapping[str, set[int]]:
        """By a buffer's name, the numbers of the stages that load it."""
        readers = defaultdict[str, set[int]](set)
        for number, stage in enumerate(self.stages):
            for each in stage.loads:
                readers[each.value.name].add(number)
        return readers

    @cached_property
    def has_several_results(self) -> bool:
        """Whether more than one stage writes an argument."""
        names = {each.name for each in self.arguments}
        return sum(any(x.name in names for x in each.outputs) for each in self.stages) > 1

    def typical(self, extent: Expr) -> int:
        """The value of a size, or of any expression of the symbolic sizes."""
        if extent.free:
            (extent,) = substituted([extent], {each: index(n) for each, n in self.sizes.items()})
        return int(extent.high)


class Fold(NamedTuple):
    """A reduction whose step is `accumulator = op(accumulator, term)` wherever `test` holds.

    Its operation is associative, so its terms may be taken in any order.
    """

    op: str
    term: Expr
    test: Expr

    @classmethod
    def of(cls, reduction: Reduction) -> Fold | None:
        (total, *others), update, test = reduction.accumulators, reduction.updates[0], TRUE
        if update.op == "select" and update.args[2] is total:
            test, update = update.args[:2]
        if update.op == "fma" and update.args[2] is total:
            update = total + update.args[0] * update.args[1]
        if others or update.op not in ASSOCIATIVE or total not in update.args:
            return None
        term = update.args[update.args[0] is total]
        return None if total in term.free | test.free else cls(update.op, term, test)


class Scatter(NamedTuple):
    """A fold in which each step belongs to one element, as in a histogram.

    Its test says that some of the stage's axes equal `places`, which don't depend on those axes.
    So the steps are taken once for all the elements, and not once for each.
    """

    reduction: Reduction
    fold: Fold
    """With the rest of its test."""
    places: Mapping[Var, Expr]

    @classmethod
    def of(cls, stage: Stage) -> Scatter | None:
        is_plain = stage.scan is None and stage.places is None and not stage.values[1:]
        if not is_plain or stage.values[0].op != "result":
            return None
        reduction = Reduction.of(stage.values[0].args[0])
        if (fold := Fold.of(reduction)) is None:
            return None
        places, rest = dict[Var, Expr](), []
        for test in conjuncts(fold.test):
            is_equation = test.op == "eq" and test.args[0].dtype == INDEX
            terms = terms_of(test.args[0])[0] if is_equation else {}
            solved = [a for a in stage.axes if abs(terms.get(a, 0)) == 1 and a not in places]
            if solved and not test.free.isdisjoint(reduction.axes):
                places[solved[-1]] = solved[-1] - test.args[0] * terms[solved[-1]]
            else:
                rest.append(test)
        if not places or any(
            x.free & places.keys() for x in (*places.values(), *reduction.extents)
        ):
            return None
        return cls(reduction, fold._replace(test=every(rest)), places)


def folded(op: str, axes: Sequence[Var], term: Expr, start: Expr) -> Expr:
    """The reduction of `term` over these axes, by an associative operation."""
    total = Var("total", term.dtype)
    extents = tuple(each.extent for each in axes)
    return Reduction(tuple(axes), extents, (total,), (start,), (apply(op, total, term),)).results()[
        0
    ]


def stage_of(name: str, axes: Sequence[Var], value: Expr) -> Stage:
    """With axes of its own, so that it can be inlined into the stage that these came from."""
    own = [axis(each.value, each.extent) for each in axes]
    output = Buffer(name, value.dtype, tuple(each.extent for each in axes))
    values = substituted([value], dict(zip(axes, own, strict=True)))
    return Stage((output,), tuple(own), tuple(values))


def factors_of(term: Expr, most: int = 8) -> list[Expr]:
    """It stops once there are too many, since a power by squaring has exponentially many."""
    factors = [term]
    while len(factors) <= most and any(each.op == "mul" for each in factors):
        factors = [x for each in factors for x in (each.args if each.op == "mul" else [each])]
    return factors


def conjuncts(test: Expr) -> Iterator[Expr]:
    """The tests that must all hold for this one to."""
    parts = nodes([test], lambda each: each.op == "and")
    return (each for each in parts if each.op != "and" and each is not TRUE)


def loads_in(roots: Iterable[Expr]) -> list[Expr]:
    return [node for node in nodes(roots) if node.op == "load"]


def guarded(roots: Sequence[Expr]) -> list[Expr]:
    """The same values, safe to compute anywhere: each load that may leave its buffer tests that.

    It is for the branches of a condition, which may be computed where they are not chosen.
    """
    return transformed(roots, lambda x: guarded_load(x.value, x.args[1:]) if x.op == "load" else x)


def guarded_load(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    ends = [
        end for i, size in zip(indices, buffer.shape, strict=True) for end in (-1 - i, i - size)
    ]
    return load(buffer, indices, every(end < 0 for end in ends if highest(end).high >= 0))


def highest(x: Expr) -> Expr:
    """An upper bound in which the symbolic extents of its axes can cancel."""
    terms, constant = terms_of(x)

    def top(atom: Expr, n: int) -> Expr:
        is_axis = isinstance(atom, Var) and atom.extent is not atom
        return atom.extent - 1 if isinstance(atom, Var) and is_axis and n > 0 else atom

    return linear(((top(atom, n), n) for atom, n in terms.items()), constant)
