"""Rewrites of axes, after which any spelling of a program has the same loops.

Axes of one element go. An axis is split where an index divides it, as a grouped convolution's does.
Axes that always move together are merged, so that short rows fill vectors. A buffer's dimensions
follow the axes of its stage, which changes no address.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from harl.kernels.expr import (
    Buffer,
    Expr,
    Reduction,
    Var,
    axis,
    flat,
    index,
    load,
    nodes,
    substituted,
    terms_of,
    transformed,
)
from harl.kernels.program import Program, Stage, guarded
from harl.kernels.regions import Reach, reach_of
from harl.kernels.work import outermost, panels_of, scatter_of

_SHORT = 8
"""A stencil's axis is merged only with one as short as this, such as an image's colours."""
_ONE = index(1)


def squeezed(program: Program) -> Program:
    """It also makes every load of a stage use the stage's own shape."""
    computed = {each.name: each for stage in program.stages for each in stage.outputs}

    def view(buffer: Buffer) -> Buffer:
        return buffer._replace(shape=tuple(size for size in buffer.shape if size is not _ONE))

    def change(node: Expr) -> Expr:
        if node.op != "load":
            return node
        buffer, indices = computed.get(node.value.name, node.value), list(node.args[1:])
        if buffer != node.value:
            place, indices = flat(indices, node.value.shape), []
            for size in reversed(buffer.shape):
                place, indices = place // size, [place % size, *indices]
        pairs = zip(indices, buffer.shape, strict=True)
        return load(view(buffer), (i for i, size in pairs if size is not _ONE), node.args[0])

    stages = []
    for stage in program.stages:
        axes = tuple(each for each in stage.axes if each.extent is not _ONE)
        values = substituted(stage.values, {a: index(0) for a in stage.axes if a not in axes})
        outputs, scan = tuple(map(view, stage.outputs)), stage.scan if stage.scan in axes else None
        stages.append(Stage(outputs, axes, tuple(transformed(values, change)), scan))
    return replace(program, stages=tuple(stages))


def split(program: Program) -> Program:
    program = _padded(program)
    stages, readers = list(program.stages), program.readers
    for number in range(len(stages)):
        refused: set[Var] = set()
        while found := next((x for x in _divided(stages[number]) if x[0] not in refused), None):
            (old, factor), stage = found, stages[number]
            users = sorted({n for each in stage.outputs for n in readers[each.name]})
            outer, inner = axis(old.value, old.extent // factor), axis(old.value, factor)
            if old in stage.axes:
                place = stage.axes.index(old)
                reads = (x for n in users for x in stages[n].loads if x.value in stage.outputs)
                is_phase = old in _phases(stage)
                if not is_phase and not all(_splits_too(x.args[1 + place], factor) for x in reads):
                    refused.add(old)
                    continue
                for user in users:
                    stages[user] = _with_dimension_split(stages[user], stage.outputs, place, factor)
            stages[number] = _with_axes(
                stages[number], [old], [outer, inner], {old: outer * factor + inner}
            )
    return replace(program, stages=tuple(stages))


def merged(program: Program) -> Program:
    stages, readers = list(program.stages), program.readers
    writers = {each.name: n for n, stage in enumerate(stages) for each in stage.outputs}
    refused: set[_Pair] = set()

    def linked(first: _Pair) -> set[_Pair] | None:
        """The pairs that must be merged with this one, since they index the same dimensions."""
        found, left = {first}, [first]
        while left:
            others = _links(left.pop(), stages, readers, writers)
            if others is None or not refused.isdisjoint(others):
                refused.update(found)
                return None
            left += set(others) - found
            found.update(others)
        axes = [(pair.stage, each) for pair in found for each in pair[1:]]
        refused.update(found if len(set(axes)) < len(axes) else ())
        return None if first in refused else found

    for number in range(len(stages)):
        while first := next((x for x in _pairs(number, stages[number]) if x not in refused), None):
            for pair in linked(first) or ():
                stages[pair.stage] = _with_pair_merged(stages[pair.stage], pair)
    return replace(program, stages=tuple(stages))


class _Pair(NamedTuple):
    stage: int
    outer: Var
    inner: Var


def _free_axes(stage: Stage) -> list[Sequence[Var | None]]:
    """The stage's axes, and each reduction's. None stands for one that must stay as it is."""
    scatter = scatter_of(stage)
    fixed = {stage.scan, *(scatter.places if scatter else ())}
    reductions = [Reduction.of(node) for node in nodes(stage.values) if node.op == "reduce"]
    for each in reductions:
        pairs = zip(each.axes, each.extents, strict=True)
        fixed |= {a for a, extent in pairs if extent is not a.extent or extent.op != "const"}
    nests = stage.axes, *(each.axes for each in reductions)
    return [[None if each in fixed else each for each in nest] for nest in nests]


def _divided(stage: Stage) -> Iterator[tuple[Var, int]]:
    """Each axis that an index divides, with the factor that it is to be split by."""
    free = {each for nest in _free_axes(stage) for each in nest}
    panels = panels_of(stage)
    for node in nodes(stage.values):
        if node.op in ("floordiv", "floormod") and node.args[1].op == "const":
            terms, divisor = terms_of(node.args[0])[0], node.args[1].value
            atom = max(terms, key=lambda each: abs(terms[each]), default=None)
            if not isinstance(atom, Var) or panels.get(atom) == divisor:
                continue
            if atom in free and atom.extent.op == "const" and divisor > 0:
                factor, size = divisor // math.gcd(terms[atom], divisor), atom.extent.value
                if (
                    size > factor > 1
                    and size % factor == 0
                    and (len(terms) == 1 or terms[atom] > 1)
                ):
                    yield atom, factor


def _phases(stage: Stage) -> dict[Var, int]:
    """The axes whose remainders decide a sum's steps, as a transposed convolution's do."""
    found = {}
    for each in outermost(stage.values) if stage.scan is None and not scatter_of(stage) else ():
        for node in nodes([*each.extents, *each.updates]):
            if node.op == "floormod" and node.args[1].op == "const" and len(node.free) == 1:
                (own,), period = node.free, node.args[1].value
                if (
                    own in stage.axes
                    and own not in panels_of(stage)
                    and own.extent.op == "const"
                    and 1 < period <= min(_SHORT // 2, own.extent.value)
                ):
                    found[own] = period
    return found


def _padded(program: Program) -> Program:
    """Each phase gets equally many elements, so that its axis can be split."""
    stages, arguments = list[Stage](), {each.name for each in program.arguments}
    larger: dict[Buffer, Buffer] = {}
    for stage in program.stages:
        if any(each.value in larger for each in stage.loads):
            stage = _with_loads(
                stage, lambda x: load(larger.get(x.value, x.value), x.args[1:], x.args[0])
            )
        odd = {a: period for a, period in _phases(stage).items() if a.extent.value % period}
        if odd and not stage.outputs[1:]:
            axes = {
                a: axis(a.value, a.extent + -a.extent % odd[a]) if a in odd else a
                for a in stage.axes
            }
            (old,), shape = stage.outputs, tuple(each.extent for each in axes.values())
            larger[old] = Buffer(f"{old.name}.padded", old.dtype, shape)
            values = guarded(substituted(stage.values, axes))
            stages.append(Stage((larger[old],), tuple(axes.values()), tuple(values)))
            if old.name not in arguments:
                continue
            stage = Stage((old,), stage.axes, (load(larger[old], stage.axes),))
        stages.append(stage)
    return replace(program, stages=tuple(stages))


def _splits_too(place: Expr, factor: int) -> bool:
    """Whether a reader's index is plain again, once its own axis is split as well."""
    terms = terms_of(place % factor)[0] if (place % factor).op == "floormod" else {}
    return all(
        len(atom.free) == 1 and all((a.extent % factor) is index(0) for a in atom.free)
        for atom in terms
    )


def _with_loads(stage: Stage, change: Callable[[Expr], Expr]) -> Stage:
    return stage.changed(lambda x: change(x) if x.op == "load" else x)


def _with_dimension_split(stage: Stage, buffers: Sequence[Buffer], place: int, by: int) -> Stage:
    def change(node: Expr) -> Expr:
        if node.value not in buffers:
            return node
        shape, indices = list(node.value.shape), list(node.args[1:])
        shape[place : place + 1] = shape[place] // by, index(by)
        indices[place : place + 1] = indices[place] // by, indices[place] % by
        return load(node.value._replace(shape=tuple(shape)), indices, node.args[0])

    return _with_loads(stage, change)


def _with_axes(
    stage: Stage, old: Sequence[Var], new: Sequence[Var], values: Mapping[Var, Expr]
) -> Stage:
    """With these adjacent axes, of the stage or of a reduction, replaced by others."""

    def swapped(items: Sequence[Expr], axes: Sequence[Var], by: Sequence[Expr]) -> tuple[Expr, ...]:
        place = axes.index(old[0])
        return (*items[:place], *by, *items[place + len(old) :])

    def change(node: Expr) -> Expr:
        if node.op != "reduce" or old[0] not in node.value[0]:
            return node
        each = Reduction.of(node)
        each = each._replace(
            axes=swapped(each.axes, each.axes, new),  # type: ignore[arg-type]
            extents=swapped(each.extents, each.axes, [a.extent for a in new]),
        )
        parts = (tuple(substituted(part, values)) for part in (each.extents, each.updates))
        return each._replace(extents=next(parts), updates=next(parts)).results()[0].args[0]

    if old[0] not in stage.axes:
        return stage.changed(change)
    axes: tuple[Var, ...] = swapped(stage.axes, stage.axes, new)  # type: ignore[assignment]
    outputs = tuple(each._replace(shape=tuple(a.extent for a in axes)) for each in stage.outputs)
    return Stage(outputs, axes, tuple(substituted(stage.values, values)), stage.scan)


def _pairs(number: int, stage: Stage) -> Iterator[_Pair]:
    for nest in _free_axes(stage):
        for outer, inner in zip(nest[-2::-1], nest[:0:-1], strict=True):
            if outer is not None and inner is not None and inner.extent.op == "const":
                yield _Pair(number, outer, inner)


def _place_in(node: Expr, pair: _Pair) -> int | None:
    """The first of the two dimensions that the pair indexes, if a load uses it in no other way."""
    indices = node.args[1:]
    places = [n for n, each in enumerate(indices) if each.free & {pair.outer, pair.inner}]
    if len(places) != 2 or places[1] != places[0] + 1 or indices[places[1]] is not pair.inner:
        return None
    # Beside a short axis, a border's clamp or wrap goes in the stage's interior.
    row = indices[places[0]]
    is_shifted = pair.inner.extent.value <= _SHORT and pair.inner not in row.free
    unwrapped = row.args[0] if row.op == "floormod" else row
    is_shifted &= reach_of(unwrapped, {pair.outer: Reach(((0, 1),))}).slopes == ((0, 1),)
    fits = node.value.shape[places[1]] is pair.inner.extent
    return places[0] if fits and (row is pair.outer or is_shifted) else None


def _links(
    pair: _Pair,
    stages: Sequence[Stage],
    readers: Mapping[str, set[int]],
    writers: Mapping[str, int],
) -> list[_Pair] | None:
    stage, both, links = stages[pair.stage], {pair.outer, pair.inner}, []
    if pair not in _pairs(pair.stage, stage):
        return None
    outside = [*stage.values, *(each.args[0] for each in stage.loads)]
    tested = both.intersection(nodes(outside, lambda each: each.op != "load"))
    if tested - ({pair.outer} if pair.inner.extent.value <= _SHORT else set()):
        return None
    for node in stage.loads:
        if both.isdisjoint(nodes(node.args[1:], lambda each: each.op != "load")):
            continue
        if (place := _place_in(node, pair)) is None:
            return None
        if (writer := writers.get(node.value.name)) is not None:
            links.append(_Pair(writer, *stages[writer].axes[place : place + 2]))
    for output in stage.outputs if pair.outer in stage.axes else ():
        place = stage.axes.index(pair.outer)
        for reader in readers[output.name]:
            for node in (each for each in stages[reader].loads if each.value == output):
                theirs = (x for x in _pairs(reader, stages[reader]) if _place_in(node, x) == place)
                if (link := next(theirs, None)) is None:
                    return None
                links.append(link)
    return links


def _with_pair_merged(stage: Stage, pair: _Pair) -> Stage:
    size = pair.inner.extent
    whole = axis(pair.inner.value, pair.outer.extent * size)

    def change(node: Expr) -> Expr:
        if (place := _place_in(node, pair)) is None:
            return node
        shape, indices = list(node.value.shape), list(node.args[1:])
        shape[place : place + 2] = [shape[place] * size]
        indices[place : place + 2] = [indices[place] * size + indices[place + 1]]
        return load(node.value._replace(shape=tuple(shape)), indices, node.args[0])

    values = {pair.outer: whole // size, pair.inner: whole % size}
    return _with_axes(_with_loads(stage, change), pair[1:], [whole], values)
