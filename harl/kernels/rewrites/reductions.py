"""Rewrites of reductions whose operation is associative.

They change the order of a sum's terms, or multiply a sum instead of each of its terms. Either way
the error stays within the plain sum's bound: its length times epsilon, times its terms' magnitudes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from harl.core.dtypes import is_float
from harl.kernels.expr import (
    INDEX,
    TRUE,
    Expr,
    Reduction,
    Var,
    apply,
    axis,
    const,
    every,
    least,
    load,
    select,
    substituted,
    terms_of,
    transformed,
)
from harl.kernels.multiplication import Multiplication
from harl.kernels.program import (
    Fold,
    Program,
    Stage,
    conjuncts,
    factors_of,
    folded,
    loads_in,
    stage_of,
)
from harl.kernels.work import elements, scatter_of, steps, with_loops

_FEW_RESULTS, _MANY_STEPS = 256, 256
"""A reduction is split if it has at most so many results for each core, and so many steps."""
_FEW_ROWS = 64
_BLOCK_ROWS = 16, 12, 10, 14, 8, 20, 9, 11, 13, 15, 7, 17, 19
"""The first that divides a sum's rows is taken. More rows of a few tensors would leave a cache."""
_MOST_FACTORS = 8


def separated(program: Program) -> Program:
    """A reducer whose values don't depend on one another, such as a sum and a sum of squares,
    becomes a reduction for each. They still share their loops."""

    def change(node: Expr) -> Expr:
        if node.op != "result" or len((whole := Reduction.of(node.args[0])).starts) == 1:
            return node
        pairs = zip(whole.accumulators, whole.updates, strict=True)
        if any(update.free & set(whole.accumulators) - {total} for total, update in pairs):
            return node
        own = slice(node.value, node.value + 1)
        return Reduction(*whole[:2], *(each[own] for each in whole[2:])).results()[0]  # type: ignore[arg-type]

    return _with_values(program, change)


def narrowed(program: Program) -> Program:
    """A fold under a test such as `k <= i` takes only the steps that pass it."""

    def change(node: Expr) -> Expr:
        if node.op != "reduce" or not (fold := Fold.of(reduction := Reduction.of(node))):
            return node
        first, extent, tests = reduction.axes[0], reduction.extents[0], list(conjuncts(fold.test))
        for sign, test in itertools.product((1, -1), tests):
            if test.op != "lt" or test.args[0].dtype != INDEX or len(reduction.axes) > 1:
                continue
            rest = test.args[0] - first * sign
            if terms_of(test.args[0])[0].get(first) == sign and first not in rest.free:
                # Under a lower bound the steps run backwards, so that all rows start together.
                fold = fold._replace(test=every(each for each in tests if each is not test))
                count = least(-rest if sign > 0 else extent - 1 - rest, extent)
                steps = {first: first if sign > 0 else extent - 1 - first}
                updates = tuple(substituted([_update(reduction, fold)], steps))
                return reduction._replace(extents=(count,), updates=updates).results()[0].args[0]
        return node

    return _with_values(program, change)


def split(program: Program, cores: int) -> Program:
    """A reduction with few results gets a few parts for each core."""

    def parts(stage: Stage, node: Expr) -> int:
        is_few = elements(program, stage) <= _FEW_RESULTS * cores
        if not is_few or steps(program, [node]) < _MANY_STEPS:
            return 1
        return min(4 * cores, program.typical(Reduction.of(node).extents[0]))

    return _in_parts(program, "part", parts)


def in_row_blocks(program: Program) -> Program:
    """A fold down a tensor's columns takes its rows in blocks, and all that needs it comes last.

    A block can then share its tile with the stages that read the same rows, as the gradients of a
    norm's weights do with that of its input.
    """

    def parts(stage: Stage, node: Expr) -> int:
        reduction = Reduction.of(node)
        first, rows = reduction.axes[0], reduction.extents[0]
        is_down = any(
            x.args[1:2] == (first,) and x.free >= {*stage.axes, *reduction.axes}
            for x in loads_in(reduction.updates)
        )
        if not is_down or not stage.axes or rows.op != "const" or rows.value < _FEW_ROWS:
            return 1
        return next((rows.value // each for each in _BLOCK_ROWS if rows.value % each == 0), 1)

    new = _in_parts(program, "rows", parts)
    later = {each.name for each in new.stages} - {each.name for each in program.stages}
    early, late = list[Stage](), list[Stage]()
    for stage in new.stages:
        is_late = any(each.value.name in later for each in stage.loads)
        (late if is_late else early).append(stage)
        later.update(each.name for each in stage.outputs if is_late)
    return replace(new, stages=(*early, *late))


def _in_parts(program: Program, suffix: str, parts: Callable[[Stage, Expr], int]) -> Program:
    """A stage of partial results comes first, with an axis for the parts."""

    def parted(stage: Stage, node: Expr, fold: Fold, name: str) -> tuple[list[Stage], Expr] | None:
        reduction = Reduction.of(node)
        if not reduction.axes or (count := parts(stage, node)) < 2:
            return None
        first, extent, start = reduction.axes[0], reduction.extents[0], reduction.starts[0]
        length = (extent + count - 1) // count
        part, step, again = axis("part", count), axis(first.value, length), axis("part", count)
        places = {first: part * length + step}
        partial = Reduction(
            (step, *reduction.axes[1:]),
            (least(length, extent - part * length), *substituted(reduction.extents[1:], places)),
            reduction.accumulators,
            (identity(fold.op, start),),
            tuple(substituted(reduction.updates, places)),
        )
        new = stage_of(name, [part, *stage.axes], partial.results()[0])
        return [new], folded(fold.op, [again], load(new.outputs[0], [again, *stage.axes]), start)

    return _with_folds(program, suffix, parted)


def factored(program: Program) -> Program:
    """In a sum of products, the operands that alone use an axis are summed over it first.

    An infinite factor gives a NaN in the plain sum if the other terms have both signs, but not
    here. So wherever the result is not finite, the plain sum is computed instead.
    """

    def in_pairs(
        stage: Stage, node: Expr, fold: Fold, name: str
    ) -> tuple[list[Stage], Expr] | None:
        reduction, factors, stages = Reduction.of(node), factors_of(fold.term), list[Stage]()
        if fold.op != "add" or fold.test is not TRUE or len(factors) > _MOST_FACTORS:
            return None
        left, zero = list(reduction.axes), const(0, fold.term.dtype)
        while choice := min(_partial_sums(program, stage, factors, left), default=None):
            chosen = [factors[n] for n in choice[1]]
            factors = [each for n, each in enumerate(factors) if n not in choice[1]]
            term = functools.reduce(Expr.__mul__, chosen)
            summed = [a for a in left if not any(a in each.free for each in factors)]
            left = [each for each in left if each not in summed]
            kept = [each for each in (*stage.axes, *left) if each in term.free]
            stages.append(stage_of(f"{name}{len(stages)}", kept, folded("add", summed, term, zero)))
            factors.append(load(stages[-1].outputs[0], kept))
        if not stages:
            return None
        value = folded("add", left, functools.reduce(Expr.__mul__, factors), reduction.starts[0])
        if is_float(value.dtype):
            is_finite = apply("abs", value) < math.inf
            extents = select(is_finite, 0, reduction.extents[0]), *reduction.extents[1:]
            plain = _renamed(reduction._replace(extents=extents))
            value = select(is_finite, value, plain.results()[0])
        return stages, value

    return _with_folds(program, "factor", in_pairs)


def separable(program: Program) -> Program:
    """A fold over a window of several axes, such as a box filter, takes one axis after another.

    Overlapping windows then share the results of their rows.
    """

    def by_rows(stage: Stage, node: Expr, fold: Fold, name: str) -> tuple[list[Stage], Expr] | None:
        reduction = Reduction.of(node)
        if fold.test is not TRUE or not reduction.axes[1:]:
            return None
        first, *others = reduction.axes
        for each, stride in itertools.product(stage.axes, (1, 2)):
            row = axis(each.value, (each.extent - 1) * stride + first.extent)
            window, place = Var("i"), Var("i")
            (term,) = substituted([fold.term], {each: window, first: place - window * stride})
            if window in term.free or each not in fold.term.free or first.extent.low <= stride:
                continue
            rows = folded(
                fold.op,
                others,
                substituted([term], {place: row})[0],
                identity(fold.op, reduction.starts[0]),
            )
            if each in rows.free:
                return None
            new = stage_of(name, [row if a is each else a for a in stage.axes], rows)
            element = load(
                new.outputs[0], [a * stride + first if a is each else a for a in stage.axes]
            )
            return [new], folded(fold.op, [first], element, reduction.starts[0])
        return None

    return _with_folds(program, "rows", by_rows)


def identity(op: str, start: Expr) -> Expr:
    """What a part of a fold starts from. A maximum may take its start twice, but a sum may not."""
    neutral = {"add": -0.0, "xor": 0, "mul": 1}.get(op)
    return start if neutral is None else const(neutral, start.dtype)


def _with_values(program: Program, change: Callable[[Expr], Expr]) -> Program:
    stages = (each if scatter_of(each) else each.changed(change) for each in program.stages)
    return replace(program, stages=tuple(stages))


def _with_folds(
    program: Program,
    suffix: str,
    change: Callable[[Stage, Expr, Fold, str], tuple[list[Stage], Expr] | None],
) -> Program:
    """`change` gets each outermost fold of plain extents, and a name for its new stages."""
    stages: list[Stage] = []
    for stage in program.stages:
        new: dict[Expr, Expr] = {}
        for node, loops in with_loops(stage.values) if stage.scan is None else ():
            if node.op != "reduce" or loops or not (fold := _fold_of(each := Reduction.of(node))):
                continue
            pairs = zip(each.axes, each.extents, strict=True)
            is_plain = all(a.extent is n and _is_size(program, n) for a, n in pairs)
            if is_plain and (
                found := change(
                    stage, node, fold, f"{stage.name}.{suffix}{len(program.stages)}.{len(new)}"
                )
            ):
                stages += found[0]
                new[each.results()[0]] = found[1]
        values = transformed(stage.values, lambda x, new=new: new.get(x, x))  # type: ignore[misc]
        stages.append(replace(stage, values=tuple(values)) if new else stage)
    return replace(program, stages=tuple(stages))


def _fold_of(reduction: Reduction) -> Fold | None:
    """A sum of words' products counts as one too."""
    if (product := Multiplication.of(reduction)) is None or product.op == "mul":
        return Fold.of(reduction)
    zero = const(0, reduction.starts[0].dtype)
    return Fold("add", apply(product.op, *product.operands, zero), TRUE)


def _is_size(program: Program, extent: Expr) -> bool:
    return extent.op == "const" or all(each in program.sizes for each in terms_of(extent)[0])


def _update(reduction: Reduction, fold: Fold) -> Expr:
    (total,) = reduction.accumulators
    return select(fold.test, apply(fold.op, total, fold.term), total)


def _renamed(reduction: Reduction) -> Reduction:
    own = tuple(axis(each.value, each.extent) for each in reduction.axes)
    updates = substituted(reduction.updates, dict(zip(reduction.axes, own, strict=True)))
    return reduction._replace(axes=own, updates=tuple(updates))


def _partial_sums(
    program: Program, stage: Stage, factors: list[Expr], axes: list[Var]
) -> Iterator[tuple[int, list[int]]]:
    """For each axis, the steps of summing the factors that use it, and their numbers."""
    for each in axes:
        users = [n for n, factor in enumerate(factors) if each in factor.free]
        others = frozenset[Var]().union(*(x.free for n, x in enumerate(factors) if n not in users))
        if users and not others.isdisjoint(axes):
            used = (a for a in (*stage.axes, *axes) if any(a in factors[n].free for n in users))
            yield math.prod(program.typical(a.extent) for a in used), users
