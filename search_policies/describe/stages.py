"""A sketch's stages, found by experiment.

The sketch is applied with nothing tiled, and once more for each tile level, with the whole extent
moved there. The loops that change are that level's. So no schedule primitive has to be understood,
and a user's own sketches are described like TVM's.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from harl.core.sketch import (
    INLINE,
    ROOT,
    Access,
    Attach,
    Choice,
    Head,
    Kind,
    Loop,
    Stage,
    Term,
    Tiling,
)
from harl.search_policies.describe.statement import Slopes, Statement

Probe = Callable[[Tiling, int], "Sequence[Statement] | None"]
"""The statements when a tiling's whole extent is in one slot; None if TVM refuses that."""

_GPU_AXES = {
    "blockIdx": Kind.GPU_BLOCK,
    "vthread": Kind.GPU_VIRTUAL_THREAD,
    "threadIdx": Kind.GPU_THREAD,
}


def find_stages(
    untiled: Sequence[Statement],
    tilings: Sequence[Tiling],
    probe: Probe,
    located: Mapping[str, int],
) -> list[Stage]:
    """`located` has the slot of each statement whose place is a decision. Here it is the root."""
    tilings = [tiling for tiling in tilings if tiling.extent > 1]
    probes = {}
    for tiling in tilings:
        for slot in tiling.slots[1:]:
            probed = probe(tiling, slot)
            if probed is not None and _outline(probed) == _outline(untiled):
                probes[slot] = probed

    hosts = _hosts(untiled)
    stages = []
    for index, statement in enumerate(untiled):
        if index in hosts:
            host, depth = hosts[index]
            attach = Attach(host, _exchanged(statement, untiled[host]), depth=depth)
            stages.append(replace(_plain_stage(statement), attach=attach))
            continue
        stage = _tiled_stage(statement, tilings, {slot: p[index] for slot, p in probes.items()})
        # With several consumers, the loops that they share are the last one's.
        for later in range(index + 1, len(untiled)) if statement.name in located else ():
            if buffer := _exchanged(statement, untiled[later]):
                stage = replace(stage, attach=Attach(later, buffer, slot=located[statement.name]))
        stages.append(stage)
    return stages


def location_choice(slot: int, stages: Sequence[Stage], *, inlines: bool) -> Choice:
    """Where a stage may go: its consumer's outer spatial loops, and the reductions after them."""
    values = (INLINE, ROOT) if inlines else (ROOT,)
    attach = next((s.attach for s in stages if s.attach and s.attach.slot == slot), None)
    if attach is None or stages[attach.host].fixed_guest:
        return Choice(slot, values, Head.COMPUTE_AT)
    host = stages[attach.host]
    runs = [(r, list(loops)) for r, loops in itertools.groupby(host.loops, lambda x: x.reduction)]
    if runs and runs[-1][0]:
        runs.pop()
    offered = runs[: 1 if runs and runs[0][0] else 2]
    depths = sorted({loop.depth for _, loops in offered for loop in loops})
    needs = (*[None] * len(values), *map(host.loop_extent, depths))
    return Choice(slot, (*values, *depths), Head.COMPUTE_AT, needs)


def _outline(statements: Sequence[Statement]) -> list[tuple[str, int, int]]:
    return [(each.name, len(each.extents), len(each.operands)) for each in statements]


def _hosts(statements: Sequence[Statement]) -> dict[int, tuple[int, int]]:
    """Each statement that sits in a heavier one's loops: that one, and the last shared depth."""

    def shared(a: Statement, b: Statement) -> int:
        return sum(x == y for x, y in zip(a.loop_keys, b.loop_keys, strict=False))

    def weight(index: int) -> tuple[int, bool]:
        domain = statements[index].domain
        return math.prod(extent for extent, _ in domain), any(reduces for _, reduces in domain)

    hosts = {}
    for index, ours in enumerate(statements):
        family = [i for i, other in enumerate(statements) if i == index or shared(ours, other)]
        if (host := max(family, key=weight)) != index:
            hosts[index] = host, shared(ours, statements[host]) - 1
    return hosts


def _exchanged(a: Statement, b: Statement) -> str | None:
    """A buffer that one writes and the other reads."""
    for ours, theirs in itertools.product(a.operands, b.operands):
        if ours.write != theirs.write and ours.buffer == theirs.buffer:
            return ours.buffer
    return None


def _plain_stage(statement: Statement) -> Stage:
    """One loop for each axis."""
    axes = [(axis, *each) for axis, each in enumerate(statement.domain) if each[0] > 1]
    loops = [Loop(i, i, Term(extent), reduction=r) for i, (_, extent, r) in enumerate(axes)]
    return _stage(statement, loops, [statement.axis_slopes(axis) for axis, *_ in axes], [])


def _tiled_stage(
    statement: Statement, tilings: Sequence[Tiling], probes: Mapping[int, Statement]
) -> Stage:
    axes: list[Slopes] = []
    loops: list[Loop] = []
    constants = list(statement.extents)
    for tiling in tilings:
        levels = _levels(statement, tiling, probes)
        if not levels:
            continue
        for i, (slot, depth) in enumerate(levels):
            step = Term(slots=tuple(inner for inner, _ in levels[i + 1 :]))
            loops.append(_loop(statement, depth, len(axes), Term(slots=(slot,)), step))
            if slot == tiling.slots[0]:
                constants[depth] //= tiling.extent
        axes.append(_axis_slopes(statement, tiling, levels, probes))
    for depth, extent in enumerate(constants):
        if extent > 1:
            loops.append(_loop(statement, depth, len(axes), Term(extent), Term()))
            axes.append(statement.loop_slopes(depth, extent))
    loops.sort(key=lambda loop: loop.depth)
    return _stage(statement, loops, axes, list(probes.values()))


def _levels(
    statement: Statement, tiling: Tiling, probes: Mapping[int, Statement]
) -> list[tuple[int, int]]:
    """The slots of a tiling that a statement's loops depend on, each with its loop's depth."""
    depths = {}
    for slot in tiling.slots[1:]:
        pairs = zip(statement.extents, probes[slot].extents, strict=True) if slot in probes else []
        for depth, (before, after) in enumerate(pairs):
            if after == before * tiling.extent:
                depths[slot] = depth
            elif before == after * tiling.extent:
                depths[tiling.slots[0]] = depth
    return sorted(depths.items())


def _axis_slopes(
    statement: Statement,
    tiling: Tiling,
    levels: list[tuple[int, int]],
    probes: Mapping[int, Statement],
) -> Slopes:
    """Read off the innermost level. After an rfactor, a store moves only with a spatial level."""

    def along(slot: int, depth: int) -> Slopes:
        return probes.get(slot, statement).loop_slopes(depth, tiling.extent)

    spatial = [level for level in levels if not statement.reductions[level[1]]] or levels
    loads = along(*levels[-1])
    stores = loads if spatial[-1] == levels[-1] else along(*spatial[-1])
    return [(stores if each.write else loads)[i] for i, each in enumerate(statement.operands)]


def _loop(statement: Statement, depth: int, axis: int, extent: Term, step: Term) -> Loop:
    reductions = statement.reductions
    if thread_axis := statement.thread_axes[depth]:
        kind = _GPU_AXES.get(thread_axis.partition(".")[0], Kind.SERIAL)
    elif reductions[depth]:
        kind = Kind.SERIAL
    elif 0 < depth == len(reductions) - 1:
        kind = Kind.VECTOR
    else:
        kind = Kind.SERIAL if any(reductions[:depth]) else Kind.PARALLEL
    return Loop(depth, axis, extent, step, reductions[depth], kind)


def _stage(
    statement: Statement, loops: list[Loop], axes: list[Slopes], variants: list[Statement]
) -> Stage:
    """A buffer whose shape depends on the decisions gets the largest that `variants` show."""
    accesses = []
    for i, operand in enumerate(statement.operands):
        shapes = [each.operands[i].shape for each in (statement, *variants)]
        accesses.append(
            Access(
                buffer=operand.buffer,
                shape=tuple(map(max, zip(*shapes, strict=True))),
                item_bytes=operand.item_bytes,
                slopes=tuple(axis[i] for axis in axes),
                write=operand.write,
                scope=operand.scope,
                packed=operand.packed,
            )
        )
    counts = statement.operations()
    unique = tuple(dict.fromkeys(accesses))
    return Stage(
        statement.name, tuple(loops), unique, counts["arithmetic"], counts["call"], counts["branch"]
    )
