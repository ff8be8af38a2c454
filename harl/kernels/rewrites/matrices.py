"""A sum of products as a product of two matrices, which a GPU's block holds in shared memory.

An operand that is not a matrix already gets a stage that makes one. Fused into its reader, that
stage is the copy to shared memory, so a convolution's matrix is never stored whole. Bytes become
words of four. The terms keep their order, but for that of a sum's axes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from harl.kernels import dots
from harl.kernels.expr import (
    Expr,
    Reduction,
    Var,
    apply,
    axis,
    const,
    index,
    load,
    select,
    substituted,
)
from harl.kernels.multiplication import Multiplication, narrowest
from harl.kernels.program import Program, Stage, loads_in, stage_of
from harl.kernels.rewrites.inlining import inlined_into, pruned
from harl.kernels.rewrites.products import CHEAP, at, digits
from harl.kernels.work import outermost, scatter_of, table_axes, with_loops, work


def as_matrices(program: Program, *, flatten: bool) -> Program:
    """With `flatten`, a product's rows become one axis, and so do its columns and its steps."""
    stages, cheap = list[Stage](), dict[str, Stage]()
    for stage in program.stages:
        if stage.scan is not None or scatter_of(stage) or table_axes(stage) or stage.places:
            stages.append(stage)
            continue
        if not outermost(stage.values) and work(program, stage) <= CHEAP:
            cheap |= {each.name: stage for each in stage.outputs}
        for node in [x for each, _ in _products(stage) for x in loads_in(each.operands)]:
            writer = cheap.get(node.value.name)
            if writer and (not _is_matrix(node) or narrowest(writer.values[0]).dtype != node.dtype):
                stage = inlined_into(writer, stage)
        stages += _with_copies(_flattened(stage) if flatten else stage)
    return pruned(replace(program, stages=tuple(stages)))


def _products(stage: Stage) -> list[tuple[Multiplication, list[Var]]]:
    """Those in which each operand is used many times, with the steps of the loops around them."""
    found = []
    for node, loops in with_loops(stage.values):
        if node.op == "reduce" and (product := Multiplication.of(Reduction.of(node))):
            nests = [Reduction.of(each) for each in (*loops, node)]
            steps = [pair for each in nests for pair in zip(each.axes, each.extents, strict=True)]
            is_whole = all(a.extent is (n.args[1] if n.op == "spare" else n) for a, n in steps)
            is_whole &= all(a.extent.free.isdisjoint(stage.axes) for a, _ in steps)
            is_plain = not any(x.op == "reduce" for x, _ in with_loops(product.operands))
            is_plain &= not any(
                x.free & {*each.accumulators} for x in product.operands for each in nests
            )
            if is_whole and is_plain and all(_sides(stage, product)):
                found.append((product, [a for each in nests[:-1] for a in each.axes]))
    return found


def _sides(stage: Stage, product: Multiplication) -> list[list[Var]]:
    """For each operand, the stage's axes that only it depends on."""
    a, b = product.operands
    return [
        [x for x in stage.axes if x in own.free - other.free] for own, other in ((a, b), (b, a))
    ]


def _is_matrix(operand: Expr) -> bool:
    indices = operand.args[1:]
    is_plain = all(isinstance(each, Var) for each in indices) and len({*indices}) == len(indices)
    return operand.op == "load" and operand.args[0].op == "const" and is_plain


def _flattened(stage: Stage) -> Stage:
    products = _products(stage)
    if len(products) != 1 or [products[0][0].reduction] != outermost(stage.values):
        return stage
    product, old = products[0][0], products[0][0].reduction
    ends = {x for each in loads_in(product.operands) for x in each.args[-1].free}
    rows, columns = sorted(_sides(stage, product), key=lambda side: stage.axes.index(side[-1]))
    # An axis that runs along an operand's memory goes last, so that the copy can load vectors.
    rows, steps = (sorted(each, key=lambda a: a in ends) for each in (rows, old.axes))
    if any(a.extent.op != "const" for a in steps[1:]) or old.extents[0].op == "spare":
        return stage
    (row, column, step), places = _merged([rows, columns, steps])
    updates = tuple(substituted(old.updates, places))
    new = old._replace(axes=(step,), extents=(step.extent,), updates=updates)
    stage = stage.changed(lambda x: new.results()[0] if x is old.results()[0] else x)
    if not rows[1:] and not columns[1:]:
        return stage
    axes = *(a for a in stage.axes if a not in {*rows, *columns}), row, column
    indices = tuple(places.get(each, each) for each in stage.axes)
    return Stage(stage.outputs, axes, tuple(substituted(stage.values, places)), places=indices)


def _merged(groups: Sequence[Sequence[Var]]) -> tuple[list[Var], dict[Var, Expr]]:
    """One axis for each group, and the old axes in terms of those."""
    merged, places = [], dict[Var, Expr]()
    for group in groups:
        sizes = [each.extent for each in group]
        new = axis(group[-1].value, math.prod(sizes, start=index(1))) if group[1:] else group[0]
        places |= zip(group, digits(new, sizes), strict=True)
        merged.append(new)
    return merged, places


def _with_copies(stage: Stage) -> list[Stage]:
    copies = list[Stage]()
    arounds = {each.reduction.accumulators: around for each, around in _products(stage)}

    def copied(operand: Expr, order: Sequence[Var], product: Multiplication) -> Expr:
        a, b = product.operands
        if _is_matrix(operand) and not (a.op == b.op and a.value == b.value):
            return operand
        axes = [each for each in order if each in operand.free]
        copies.append(stage_of(f"{stage.name}.matrix{len(copies)}", axes, operand))
        return load(copies[-1].outputs[0], axes)

    def change(node: Expr) -> Expr:
        around = arounds.get(node.value[1]) if node.op == "reduce" else None
        if around is None or (product := Multiplication.of(Reduction.of(node))) is None:
            return node
        product = _in_words(product)
        order = [*stage.axes, *around, *product.reduction.axes]
        a, b = (copied(each, order, product) for each in product.operands)
        return product._replace(operands=(a, b)).rebuilt().results()[0].args[0]

    new = stage.changed(change) if arounds else stage
    return [*copies, new]


def _in_words(product: Multiplication) -> Multiplication:
    """A last word is filled up with zeros."""
    old, (a, b) = product.reduction, sorted(product.operands, key=lambda x: x.dtype == "int8")
    kinds = a.dtype.removeprefix("u"), b.dtype, old.starts[0].dtype
    if kinds != ("int8", "int8", "int32") or old.extents[-1].op == "spare":
        return product
    *outer, last = old.axes
    step = axis(last.value, (last.extent + dots.WORD - 1) // dots.WORD)
    places: list[Mapping[Var, Expr]] = [{last: step * dots.WORD + n} for n in range(dots.WORD)]

    def word(x: Expr) -> Expr:
        zero = const(0, x.dtype)
        return apply("word", *(select(k[last] < last.extent, at(x, k), zero) for k in places))

    new = old._replace(axes=(*outer, step), extents=(*old.extents[:-1], step.extent))
    return Multiplication(new, (word(a), word(b)), f"dot_{a.dtype}")
