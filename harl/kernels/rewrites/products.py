"""A stage seen as a batch of matrix products, and the rewrites that give it other operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from harl.core.dtypes import bits
from harl.kernels import dots
from harl.kernels.expr import (
    LARGEST,
    TRUE,
    Expr,
    Reduction,
    Var,
    apply,
    axis,
    load,
    substituted,
    transformed,
)
from harl.kernels.multiplication import narrowest
from harl.kernels.program import Fold, Program, Stage, folded, guarded, loads_in, stage_of
from harl.kernels.rewrites.inlining import inlined_into, pruned
from harl.kernels.work import outermost, panels_of, scatter_of, table_axes, work

OF_BYTES, OF_HALVES = ("int32", "int8", "int8"), ("float32", "bfloat16", "bfloat16")
"""The types of a sum and of its two operands."""
CHEAP = 16
"""The most work for an element of a stage that a copy of it computes again, such as a border."""
_FEWEST_COLUMNS = 4
_GROWTH = 64
"""How much larger than at its typical sizes a buffer may become within a cell of its ranges."""


class Product(NamedTuple):
    """A stage whose one reduction sums `left * right`. Only the right depends on its `column`."""

    stage: Stage
    reduction: Reduction
    left: Expr
    right: Expr
    column: Var

    @classmethod
    def of(cls, program: Program, stage: Stage) -> Product | None:
        """The column is the stage's last axis, or else the longest that can be."""
        is_plain = stage.scan is None and stage.places is None and not scatter_of(stage)
        if not is_plain or table_axes(stage) or len(found := outermost(stage.values)) != 1:
            return None
        (reduction,), fold = found, Fold.of(found[0])
        if fold is None or (fold.op, fold.term.op) != ("add", "mul") or fold.test is not TRUE:
            return None
        pairs = zip(reduction.axes, reduction.extents, strict=True)
        if any(a.extent is not extent or extent.op != "const" for a, extent in pairs):
            return None
        steps, options = set(reduction.axes), []
        for left, right in (fold.term.args, fold.term.args[::-1]):
            own = [a for a in stage.axes if a in right.free and a not in left.free]
            # A convolution's image has an index in which a step is added to an axis.
            indices = (i.free for x in loads_in([right]) for i in x.args[1:])
            slides = any(each & steps and each & set(own) for each in indices)
            options += [(cls(stage, reduction, left, right, a), slides) for a in own]

        def merit(option: tuple[Product, bool]) -> tuple[object, ...]:
            column, size = option[0].column, program.typical(option[0].column.extent)
            is_last = column is stage.axes[-1] and size >= _FEWEST_COLUMNS
            return not option[1], column in panels_of(stage), is_last, size

        return max(options, key=merit)[0] if options else None

    @property
    def rows(self) -> list[Var]:
        """The axes that only the left operand depends on."""
        return [a for a in self.stage.axes if a in self.left.free and a not in self.right.free]

    def with_sum(self, total: Expr) -> tuple[Expr, ...]:
        """The stage's values, with this in the place of the reduction's result."""
        (old,) = self.reduction.results()
        return tuple(transformed(self.stage.values, lambda x: total if x is old else x))

    def placed(self, axes: Sequence[Var], old: Mapping[Var, Expr], values: Sequence[Expr]) -> Stage:
        """The stage over other axes, from which its `old` ones follow."""
        places = tuple(old.get(each, each) for each in self.stage.axes)
        return Stage(self.stage.outputs, tuple(axes), tuple(values), places=places)


def with_products(
    program: Program, change: Callable[[Product], Sequence[Stage] | None], *, copies: bool
) -> Program:
    """`change` gives the stages that replace a product's. If it `copies` the left operand, cheap
    stages that make that are inlined first."""
    stages, writers = list[Stage](), dict[str, Stage]()
    for stage in program.stages:
        product = Product.of(program, stage)
        for node in loads_in([product.left]) if product and copies else ():
            writer = writers.get(node.value.name)
            if writer and not outermost(writer.values) and work(program, writer) <= CHEAP:
                product = product and Product.of(program, inlined_into(writer, product.stage))
        new = (product and change(product)) or [stage]
        sizes = (math.prod(map(program.typical, each.outputs[0].shape)) for each in new)
        stages += new if max(sizes) * (_GROWTH if program.sizes else 1) <= LARGEST else [stage]
        if stage.scan is None and stages[-1] is stage:
            writers |= {each.name: stage for each in stage.outputs}
    return pruned(replace(program, stages=tuple(stages)))


def flattened(program: Program, *, copies: bool) -> Program:
    """A product's rows become one axis, so that a register tile can cross the end of an image's
    line. With `copies`, each row's terms are first gathered into a matrix (im2col)."""

    def change(product: Product) -> list[Stage] | None:
        stage, reduction, rows = product.stage, product.reduction, product.rows
        if not rows or not (rows[1:] or (copies and reduction.axes[1:])):
            return None
        if any(each.extent.op != "const" for each in rows[1:]):
            return None
        row = axis("row", math.prod((each.extent for each in rows[1:]), start=rows[0].extent))
        old = dict(zip(rows, digits(row, [each.extent for each in rows]), strict=True))
        others = [each for each in stage.axes if each not in rows]
        batch = [each for each in others if each in product.left.free]
        axes, before = [*batch, row, *(each for each in others if each not in batch)], []
        left, right, start = substituted([product.left, product.right, *reduction.starts], old)
        if copies:
            own = [*batch, row, *(each for each in reduction.axes if each in left.free)]
            before.append(stage_of(f"{stage.name}.columns", own, left))
            left = load(before[0].outputs[0], own)
        total = folded("add", reduction.axes, left * right, start)
        return [*before, product.placed(axes, old, substituted(product.with_sum(total), old))]

    return with_products(program, change, copies=copies)


def in_words(program: Program, kinds: tuple[str, str, str]) -> Program:
    """A step of a sum of products takes a word of terms, as a CPU's instructions do.

    `kinds` is `OF_BYTES` or `OF_HALVES`. A stage of its own packs the right operand into words.
    """
    count = 8 * dots.WORD // bits(kinds[1])

    def change(product: Product) -> list[Stage] | None:
        stage, reduction = product.stage, product.reduction
        left, right = narrowest(product.left), narrowest(product.right)
        found = product.left.dtype, left.dtype.removeprefix("u"), right.dtype
        *outer, last = reduction.axes
        if found != kinds or last.extent.value % count:
            return None
        step = axis(last.value, last.extent // count)
        places = [{last: step * count + n} for n in range(count)]
        a, b = (apply("word", *(substituted([x], at)[0] for at in places)) for x in (left, right))
        batch = [each for each in stage.axes if each is not product.column]
        own = [each for each in (*batch, *outer, step, product.column) if each in b.free]
        words, (total,) = stage_of(f"{stage.name}.words", own, b), reduction.accumulators
        update = apply(f"dot_{left.dtype}", a, load(words.outputs[0], own), total)
        extents = *reduction.extents[:-1], step.extent
        new = Reduction((*outer, step), extents, (total,), reduction.starts, (update,))
        return [words, replace(stage, values=product.with_sum(new.results()[0]))]

    return with_products(program, change, copies=False)


def digits(number: Expr, sizes: Sequence[Expr]) -> list[Expr]:
    """The indices of an element of a dense array, from its number."""
    found = list[Expr]()
    for size in reversed(sizes[1:]):
        number, found = number // size, [number % size, *found]
    return [number, *found][: len(sizes)]


def at(value: Expr, places: Mapping[Var, Expr]) -> Expr:
    """The value where these axes may lie past their ends. It is then any value."""
    return guarded(substituted([value], places))[0]
