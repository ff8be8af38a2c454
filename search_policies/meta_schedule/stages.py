"""A trace's stages, found by experiment.

The trace is replayed with nothing tiled, and once more for each tile level, with the whole extent
moved there. The loops that change are that level's. So no schedule primitive has to be understood,
and a user's own schedule rules are described like TVM's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from harl.core.sketch import Access, Attach, Kind, Loop, Stage, Term, Tiling
from harl.search_policies.meta_schedule.blocks import Block

Slopes = list[tuple[float, ...]]
Probe = Callable[[Tiling, int], "list[Block] | None"]
"""The blocks when a tiling's whole extent is in one slot; None if TVM refuses that."""

_GPU_AXES = {
    "blockIdx": Kind.GPU_BLOCK,
    "vthread": Kind.GPU_VIRTUAL_THREAD,
    "threadIdx": Kind.GPU_THREAD,
}


def find_stages(
    untiled: list[Block], tilings: Sequence[Tiling], probe: Probe, located: Mapping[str, int]
) -> list[Stage]:
    """`located` has the slot of each block whose place is a decision; in `untiled` it is the root."""
    tilings = [tiling for tiling in tilings if tiling.extent > 1]
    probes = {}
    for tiling in tilings:
        for slot in tiling.slots[1:]:
            blocks = probe(tiling, slot)
            if blocks is not None and _outline(blocks) == _outline(untiled):
                probes[slot] = blocks

    hosts = _hosts(untiled)
    stages = []
    for index, block in enumerate(untiled):
        if index in hosts:
            host, depth = hosts[index]
            attach = Attach(host, _exchanged(block, untiled[host]), depth=depth)
            stages.append(replace(_plain_stage(block), attach=attach))
            continue
        stage = _tiled_stage(block, tilings, {slot: b[index] for slot, b in probes.items()})
        # With several consumers, the loops that they share are the last one's.
        consumers = [i for i in range(index + 1, len(untiled)) if _exchanged(block, untiled[i])]
        if block.name in located and consumers:
            buffer = _exchanged(block, untiled[consumers[-1]])
            stage = replace(stage, attach=Attach(consumers[-1], buffer, slot=located[block.name]))
        stages.append(stage)
    return stages


def _outline(blocks: list[Block]) -> list[tuple[str, int]]:
    return [(block.name, len(block.loops)) for block in blocks]


def _hosts(blocks: list[Block]) -> dict[int, tuple[int, int]]:
    """Each block that sits in a heavier block's loops: that block, and the last shared depth."""

    def shared(a: Block, b: Block) -> int:
        return sum(x.same_as(y) for x, y in zip(a.loops, b.loops, strict=False))

    hosts = {}
    for index, block in enumerate(blocks):
        family = [i for i, other in enumerate(blocks) if i == index or shared(block, other)]
        host = max(family, key=lambda i: (blocks[i].iterations, any(blocks[i].reductions)))
        if host != index:
            hosts[index] = host, shared(block, blocks[host]) - 1
    return hosts


def _exchanged(a: Block, b: Block) -> str | None:
    """A buffer that one block writes and the other reads."""
    for ours in a.touches:
        for theirs in b.touches:
            if ours.write != theirs.write and ours.buffer.same_as(theirs.buffer):
                return str(ours.buffer.name)
    return None


def _plain_stage(block: Block) -> Stage:
    """One loop for each of the block's variables."""
    axes = [axis for axis in block.axes if axis[1] > 1]
    loops = [Loop(i, i, Term(extent), reduction=r) for i, (_, extent, r) in enumerate(axes)]
    return _stage(block, loops, [block.slopes(var, extent) for var, extent, _ in axes], [block])


def _tiled_stage(block: Block, tilings: Sequence[Tiling], probes: Mapping[int, Block]) -> Stage:
    axes: list[Slopes] = []
    loops: list[Loop] = []
    untiled = list(block.extents)
    for tiling in tilings:
        levels = _levels(block, tiling, probes)
        if not levels:
            continue
        for i, (slot, depth) in enumerate(levels):
            step = Term(slots=tuple(inner for inner, _ in levels[i + 1 :]))
            loops.append(_loop(block, depth, len(axes), Term(slots=(slot,)), step))
            if slot == tiling.slots[0]:
                untiled[depth] //= tiling.extent
        axes.append(_axis_slopes(block, tiling, levels, probes))
    for depth, extent in enumerate(untiled):
        if extent > 1:
            loops.append(_loop(block, depth, len(axes), Term(extent), Term()))
            axes.append(block.slopes(block.loops[depth].loop_var, extent))
    loops.sort(key=lambda loop: loop.depth)
    return _stage(block, loops, axes, [block, *probes.values()])


def _levels(block: Block, tiling: Tiling, probes: Mapping[int, Block]) -> list[tuple[int, int]]:
    """The slots of a tiling that a block's loops depend on, each with its loop's depth."""
    depths = {}
    for slot in tiling.slots[1:]:
        pairs = zip(block.extents, probes[slot].extents, strict=True) if slot in probes else []
        for depth, (before, after) in enumerate(pairs):
            if after == before * tiling.extent:
                depths[slot] = depth
            elif before == after * tiling.extent:
                depths[tiling.slots[0]] = depth
    return sorted(depths.items())


def _axis_slopes(
    block: Block, tiling: Tiling, levels: list[tuple[int, int]], probes: Mapping[int, Block]
) -> Slopes:
    """Read off the innermost level. After an rfactor, a store moves only with a spatial level."""

    def along(slot: int, depth: int) -> Slopes:
        whole = probes.get(slot, block)
        return whole.slopes(whole.loops[depth].loop_var, tiling.extent)

    spatial = [level for level in levels if not block.reductions[level[1]]] or levels
    loads = along(*levels[-1])
    stores = loads if spatial[-1] == levels[-1] else along(*spatial[-1])
    return [(stores if touch.write else loads)[t] for t, touch in enumerate(block.touches)]


def _loop(block: Block, depth: int, axis: int, extent: Term, step: Term) -> Loop:
    binding: Any = block.loops[depth].thread_binding
    if binding is not None:
        kind = _GPU_AXES.get(binding.thread_tag.partition(".")[0], Kind.SERIAL)
    elif block.reductions[depth]:
        kind = Kind.SERIAL
    elif depth == len(block.loops) - 1 and depth:
        kind = Kind.VECTOR
    else:
        kind = Kind.SERIAL if any(block.reductions[:depth]) else Kind.PARALLEL
    return Loop(depth, axis, extent, step, block.reductions[depth], kind)


def _stage(block: Block, loops: list[Loop], axes: list[Slopes], variants: list[Block]) -> Stage:
    """A buffer whose shape depends on the decisions gets the largest that `variants` show."""
    accesses = []
    for t, touch in enumerate(block.touches):
        shapes = [touch.shape]
        if touch.write:
            shapes = [variant.touches[t].shape for variant in variants]
        dtype = touch.buffer.dtype
        accesses.append(
            Access(
                buffer=str(touch.buffer.name),
                shape=tuple(map(max, zip(*shapes, strict=True))),
                item_bytes=max(dtype.itemsize, 1),
                slopes=tuple(axis[t] for axis in axes),
                write=touch.write,
                scope=str(touch.buffer.scope()),
            )
        )
    operations, calls, branches = block.count_operations()
    return Stage(
        block.name, tuple(loops), tuple(dict.fromkeys(accesses)), operations, calls, branches
    )
