"""A sum skips the zeros of a dilated operand, as a transposed convolution has.

Such a term is left out even where the other factor is infinite, as it is in any library.
"""

from collections.abc import Iterator
from dataclasses import replace

from harl.kernels.expr import (
    INDEX,
    TRUE,
    Expr,
    Reduction,
    Var,
    axis,
    const,
    every,
    select,
    substituted,
    terms_of,
)
from harl.kernels.program import Fold, Program, Stage, conjuncts, guarded_load
from harl.kernels.rewrites.inlining import inlined_into
from harl.kernels.work import outermost, scatter_of


def undilated(program: Program) -> Program:
    """A dilated stage that only sums read keeps just the elements between its zeros."""
    arguments, stages = {each.name for each in program.arguments}, list(program.stages)
    for number, stage in enumerate(stages):
        users = program.readers[stage.name]
        is_summed = all(outermost(stages[each].values) for each in users) and number not in users
        if is_summed and stage.name not in arguments and (parts := _compacted(stage)):
            stages[number] = parts[0]
            for user in users:
                stages[user] = inlined_into(parts[1], stages[user])
        if not scatter_of(stage := stages[number]):
            stages[number] = stage.changed(_skipping)
    return replace(program, stages=tuple(stages))


def _masked(value: Expr) -> tuple[list[Expr], Expr]:
    """The tests that must all hold for it not to be zero, and what it then is."""
    tests = list[Expr]()
    while value.op == "select" and value.args[2] is const(0, value.dtype):
        tests, value = [*tests, *conjuncts(value.args[0])], value.args[1]
    return tests, value


def _periods(tests: list[Expr], axes: tuple[Var, ...]) -> Iterator[tuple[Expr, Var, int, Expr]]:
    """Each test that holds for every so many values of an axis, with the first of those values."""
    seen = set[Var]()
    for test in tests:
        remainder = test.args[0] if test.op == "eq" and test.args[0].dtype == INDEX else TRUE
        if remainder.op == "floormod" and (period := remainder.args[1]).op == "const":
            terms = terms_of(remainder.args[0])[0]
            own = [each for each in axes if each in remainder.free]
            if len(own) == 1 and abs(sign := terms.get(own[0], 0)) == 1 and own[0] not in seen:
                first = (own[0] - remainder.args[0] * sign) % period
                if own[0] not in first.free:
                    seen.add(own[0])
                    yield test, own[0], period.value, first


def _compacted(stage: Stage) -> tuple[Stage, Stage] | None:
    """The stage without its zeros, and the old one as a view of that."""
    tests, _ = _masked(stage.values[0])
    periods = [each for each in _periods(tests, stage.axes) if each[3].op == "const"]
    if not periods or stage.values[1:]:
        return None
    axes, old, new = {a: a for a in stage.axes}, dict[Var, Expr](), dict[Var, Expr]()
    for _, each, period, first in periods:
        axes[each] = axis(each.value, (each.extent - first + period - 1) // period)
        old[each], new[each] = axes[each] * period + first, (each - first) // period
    if any(each.extent.low < 1 for each in axes.values()):
        return None
    shape = tuple(each.extent for each in axes.values())
    output = stage.outputs[0]._replace(name=f"{stage.name}.compact", shape=shape)
    element = guarded_load(output, [new.get(each, each) for each in stage.axes])
    view = select(every(each[0] for each in periods), element, 0)
    compact = Stage((output,), tuple(axes.values()), tuple(substituted(stage.values, old)))
    return compact, replace(stage, values=(view,))


def _skipping(node: Expr) -> Expr:
    """A sum of products whose steps are only those at which its dilated factor isn't zero."""
    if node.op != "reduce" or not (fold := Fold.of(old := Reduction.of(node))):
        return node
    if fold.op != "add" or fold.term.op != "mul" or fold.test is not TRUE:
        return node
    if any(extent.op != "const" for extent in old.extents):
        return node
    for factor, other in (fold.term.args, fold.term.args[::-1]):
        tests, value = _masked(factor)
        if not (periods := list(_periods(tests, old.axes))):
            continue
        axes, extents = list(old.axes), list(old.extents)
        steps = dict[Var, Expr]()
        for test, each, period, first in periods:
            place = axes.index(each)
            axes[place] = axis(each.value, (extents[place] + period - 1) // period)
            steps[each] = axes[place] * period + first
            extents[place] = (extents[place] - first + period - 1) // period
            tests.remove(test)
        (term,) = substituted([select(every(tests), value, 0) * other], steps)
        total, starts = old.accumulators[0], old.starts
        new = Reduction(tuple(axes), tuple(extents), (total,), starts, (total + term,))
        return new.results()[0].args[0]
    return node
