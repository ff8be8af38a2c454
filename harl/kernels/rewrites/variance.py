"""The online variance, after Chan, Golub and LeVeque (1983): a long row is read only once.

A sum of `(x - mean)**2` needs the mean before its first term. Here each block of the row gives its
sum, and its deviations from its own mean, while it is in the first cache. Those are then moved to
the row's mean. The error stays within the plain sum's bound, however large the mean is, and a row
with a NaN or an infinity gives a NaN either way.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from harl.core.dtypes import is_float
from harl.kernels.expr import (
    TRUE,
    Buffer,
    Expr,
    Reduction,
    Var,
    axis,
    cast,
    const,
    least,
    load,
    substituted,
)
from harl.kernels.program import Fold, Program, Stage, folded, stage_of
from harl.kernels.work import outermost

BLOCK = 2048
"""The most terms in one."""
FEWEST_BLOCKS = 4


def in_one_pass(program: Program) -> Program:
    """The program itself, if it has no such variance."""
    stages, writers = list[Stage](), dict[Buffer, Stage]()
    for stage in program.stages:
        *means, apart = _with_means_apart(stage)
        for squares in outermost(apart.values) if stage.scan is None else ():
            if found := _mean_of(squares, writers | {each.outputs[0]: each for each in means}):
                blocks, (mean, stage) = _blocked(apart, squares, *found)
                stages += means
                stages[(place := stages.index(found[0])) : place + 1] = blocks, mean
                writers.pop(mean.outputs[0], None)
                break
        stages.append(stage)
        writers |= {stage.outputs[0]: stage} if stage.scan is None else {}
    return replace(program, stages=tuple(stages)) if len(stages) > len(program.stages) else program


def _with_means_apart(stage: Stage) -> list[Stage]:
    """A sum that a variance's own stage holds gets a stage before that."""
    for squares in outermost(stage.values):
        parts = _deviation(squares)
        total = _unscaled(parts[1]) if parts else TRUE
        if total.op == "result" and total.free <= set(stage.axes):
            rows = [each for each in stage.axes if each in total.free]
            mean = stage_of(f"{stage.name}.sum", rows, total)
            return [mean, _with(stage, total, load(mean.outputs[0], rows))]
    return [stage]


def _with(stage: Stage, old: Expr, new: Expr) -> Stage:
    return stage.changed(lambda node: new if node is old else node)


def _deviation(squares: Reduction) -> tuple[Expr, ...] | None:
    """Its `x` and its `mean`, if it is a long sum of `(x - mean)**2`."""
    term = _term(squares)
    if term is None or term.op != "mul" or term.args[0] is not term.args[1]:
        return None
    is_long = _count(squares.axes) >= FEWEST_BLOCKS * BLOCK
    return term.args[0].args if term.args[0].op == "sub" and is_long else None


def _term(reduction: Reduction) -> Expr | None:
    """Of a plain sum of floats with fixed extents, before any cast to a wider type."""
    fold, pairs = Fold.of(reduction), zip(reduction.axes, reduction.extents, strict=True)
    if fold is None or fold.op != "add" or fold.test is not TRUE:
        return None
    if any(extent is not a.extent or extent.op != "const" for a, extent in pairs):
        return None
    term = fold.term.args[0] if fold.term.op == "cast" else fold.term
    return term if term.dtype in ("float32", fold.term.dtype) and is_float(term.dtype) else None


def _unscaled(value: Expr) -> Expr:
    while value.op in ("cast", "mul", "div"):
        first, *others = sorted(value.args, key=lambda x: value.op == "mul" and x.op == "const")
        if any(each.op != "const" or not 0 < abs(each.value) < math.inf for each in others):
            break
        value = first
    return value


def _mean_of(squares: Reduction, writers: Mapping[Buffer, Stage]) -> tuple[Stage, Expr] | None:
    """If it sums squared deviations from a mean of its own terms: the mean's stage and value."""
    if (parts := _deviation(squares)) is None:
        return None
    x, mean = parts
    writer = writers.get(node.value) if (node := _unscaled(mean)).op == "load" else None
    if (
        writer is None
        or writer.outputs[1:]
        or (total := _unscaled(writer.values[0])).op != "result"
    ):
        return None
    sums = Reduction.of(total.args[0])
    if (own := _term(sums)) is None or sums.extents != squares.extents:
        return None
    places = dict(zip((*writer.axes, *sums.axes), (*node.args[1:], *squares.axes), strict=True))
    is_plain = node.args[0] is TRUE and node.free.isdisjoint(squares.axes)
    is_plain &= sums.starts[0].op == "const" and math.isfinite(sums.starts[0].value)
    return (writer, mean) if is_plain and substituted([own], places)[0] is x else None


def _count(axes: Sequence[Var]) -> int:
    return math.prod(each.extent.value for each in axes)


def _blocked(
    stage: Stage, squares: Reduction, writer: Stage, mean: Expr
) -> tuple[Stage, tuple[Stage, Stage]]:
    """The stage of the blocks, and then the mean's and the variance's, which read that."""
    sums = Reduction.of(_unscaled(writer.values[0]).args[0])
    cut = next(n for n in range(len(sums.axes)) if _count(sums.axes[n + 1 :]) <= BLOCK)
    outer, first, inner = sums.axes[:cut], sums.axes[cut], sums.axes[cut + 1 :]
    length = min(BLOCK // _count(inner), first.extent.value)
    shape = [*(each.extent for each in outer), (first.extent + length - 1) // length]

    def block_axes() -> tuple[list[Var], Expr]:
        """With the steps that the block takes along the axis that is cut."""
        own = [axis("block", each) for each in shape]
        return own, least(length, first.extent - own[-1] * length)

    rows, (parts, extent) = [axis(a.value, a.extent) for a in writer.axes], block_axes()
    x = _term(sums)
    assert x is not None

    def summed(centre: Expr | None = None, *, squared: bool = False) -> Expr:
        steps = axis(first.value, length), *(axis(a.value, a.extent) for a in inner)
        new = *rows, *parts[:-1], parts[-1] * length + steps[0], *steps[1:]
        (term,) = substituted([x], dict(zip((*writer.axes, *sums.axes), new, strict=True)))
        term, total = term if centre is None else term - centre, Var("total", x.dtype)
        extents, update = (extent, *(a.extent for a in inner)), term * term if squared else term
        start = const(0, x.dtype)
        return Reduction(steps, extents, (total,), (start,), (total + update,)).results()[0]

    centre = (whole := summed()) / cast(extent * _count(inner), x.dtype)
    values = whole, summed(centre), summed(centre, squared=True)
    sizes = tuple(each.extent for each in (*rows, *parts))
    names = "sums", "deviations", "squares"
    outputs = tuple(Buffer(f"{stage.name}.{name}", x.dtype, sizes) for name in names)

    def combined(owner: Stage, old: Reduction, row: Sequence[Expr]) -> Stage:
        (own, steps), dtype = block_axes(), old.starts[0].dtype
        loads, count = [load(each, [*row, *own]) for each in outputs], steps * _count(inner)
        term, deviation, square = (cast(each, dtype) for each in loads)
        if old is not sums:
            shift = cast(loads[0] / cast(count, x.dtype), dtype) - cast(mean, dtype)
            term = square + shift * (deviation + deviation + cast(count, dtype) * shift)
        return _with(owner, old.results()[0], folded("add", own, term, old.starts[0]))

    new = combined(writer, sums, writer.axes), combined(stage, squares, _unscaled(mean).args[1:])
    return Stage(outputs, (*rows, *parts), values), new
