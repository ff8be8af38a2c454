"""From a plan to CUDA kernels. Each group is one, and each tile of its last stage is a block:

the members that don't move with the steps, into shared memory
start the first steps' copies on their way there
steps: blocks of the last stage's reductions
  wait for this step's copies; barrier
  start a later step's, into the buffers that the step before has read
  the other members that move
  the last stage's accumulators
the last stage's values

Where several blocks share a tile's steps, a second kernel combines their results. In lockstep, each
step of a scan is a launch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from harl.core.dtypes import bits
from harl.core.gpu import VECTOR_BYTES, WARP
from harl.kernels.expr import INDEX, TRUE, Buffer, Expr, Var, axis, index, least, load, most
from harl.kernels.gpu import instructions
from harl.kernels.gpu.builder import ThreadBuilder
from harl.kernels.gpu.launches import Kernel, Launches
from harl.kernels.gpu.memory import Accesses, Storage
from harl.kernels.gpu.plan import BlockPlan, traits_of
from harl.kernels.gpu.stage import StageWriter
from harl.kernels.gpu.tile import EXCHANGE
from harl.kernels.nest import Memory, Value
from harl.kernels.plan import Decisions, Knob, Slot
from harl.kernels.program import Program, Stage, folded
from harl.kernels.rewrites.products import digits
from harl.kernels.structure import Layout, Structure, Style
from harl.kernels.tile import Span
from harl.kernels.work import outermost

_COMBINING_WARPS, _COMBINING_RUN = 4, 4


def emitted(structure: Structure, knobs: Mapping[Slot, int], capability: int) -> Launches:
    """Each of its groups must be `is_sized`."""
    program, kernels = structure.program, list[Kernel]()
    arguments = [Memory(each.name, each.dtype) for each in program.arguments]
    storages, scratch = {each.name: Storage(each) for each in arguments}, dict[Memory, Expr]()

    def allocate(buffer: Buffer, layout: Layout) -> None:
        pitches, size = [index(1)] * len(layout), index(1)
        for number in reversed(layout):
            pitches[number], size = size, size * buffer.shape[number]
        scratch[memory := Memory(buffer.name, buffer.dtype)] = most(size, 1)
        storages[buffer.name] = Storage(memory, pitches if layout != tuple(sorted(layout)) else ())

    for group in structure.groups:
        for buffer in (each for each in group.last.stage.outputs if each.name not in storages):
            allocate(buffer, structure.layout(buffer))
        plan = BlockPlan(traits_of(structure, group), _as_batch(knobs), 1)
        assert plan.traits.is_sized
        parts = _parts_of(plan)
        for each in parts:
            allocate(each, tuple(range(len(each.shape))))
        kernels.append(_BlockWriter(plan, storages, capability).kernel(parts))
        if parts:
            kernels.append(_BlockWriter(_combining(plan, parts), storages, capability).kernel())
    return Launches(arguments, scratch, kernels)


def _as_batch(knobs: Mapping[Slot, int]) -> Decisions:
    return {slot: np.array([value]) for slot, value in knobs.items()}


def _parts_of(plan: BlockPlan) -> list[Buffer]:
    """For each reduction's results, if several blocks share its steps."""
    stage, count = plan.traits.last.stage, plan.split.item()
    shape = index(count), *(each.extent for each in stage.axes)
    dtypes = [each.starts[0].dtype for each in outermost(stage.values)] if count > 1 else []
    return [Buffer(f"{stage.name}.parts{n}", dtype, shape) for n, dtype in enumerate(dtypes)]


def _combining(plan: BlockPlan, parts: Sequence[Buffer]) -> BlockPlan:
    """The last stage, with folds of those parts. Their order is fixed, so calls round alike."""
    stage, results = plan.traits.last.stage, {}
    reductions = zip(outermost(stage.values), plan.traits.split_operations, parts, strict=True)
    for reduction, op, buffer in reductions:
        part = axis("part", buffer.shape[0])
        term = load(buffer, [part, *stage.axes])
        results[reduction.results()[0]] = folded(op, [part], term, reduction.starts[0])
    stage = stage.changed(lambda x: results.get(x, x))
    return _usual_plan(replace(plan.traits.program, stages=(stage,)), stage, plan.split.item())


def _usual_plan(program: Program, stage: Stage, unroll: int) -> BlockPlan:
    last = len(stage.axes) - 1
    structure = Structure(program, [Style(last if stage.axes else None)], VECTOR_BYTES)
    knobs = {Knob.WARPS: _COMBINING_WARPS, Knob.VECTORS: _COMBINING_RUN, Knob.UNROLL: unroll}
    values = {Slot(stage.name, knob): value for knob, value in knobs.items()}
    left = _COMBINING_WARPS * WARP * _COMBINING_RUN
    for number in range(last, -1, -1):
        values[Slot(stage.name, Knob.TILE, number)] = left
        left = max(left // max(program.typical(stage.axes[number].extent), 1), 1)
    return BlockPlan(traits_of(structure, structure.groups[0]), _as_batch(values), 1)


class _BlockWriter:
    def __init__(self, plan: BlockPlan, storages: Mapping[str, Storage], capability: int) -> None:
        self._plan, self._traits, self._group = plan, plan.traits, plan.traits.group
        self._builder = builder = ThreadBuilder()
        self._accesses = Accesses(builder, dict(storages))
        self._sizes: dict[Var, Value] = {each: Value(INDEX) for each in plan.traits.program.sizes}
        for size, value in self._sizes.items():
            builder.define(size, value)
        thread, self._thread = builder.given("thread", plan.threads.item())
        self._writers = [
            StageWriter(builder, self._accesses, plan, number, thread, capability)
            for number in range(len(plan.members))
        ]
        self._unread = set[str]()
        """The buffers that were written since the last barrier."""

    def kernel(self, parts: Sequence[Buffer] = ()) -> Kernel:
        builder, plan, group = self._builder, self._plan, self._group
        sides = zip(group.last.stage.axes, plan.tile, strict=False)
        tile = [
            index(n.item()) if k in group.cut_axes else a.extent for k, (a, n) in enumerate(sides)
        ]
        pairs = enumerate(zip(group.extents, tile, strict=False))
        counts = [
            (size + n - 1) // n if k in group.cut_axes else index(1) for k, (size, n) in pairs
        ]
        blocks = math.prod(counts, start=index(plan.split.item()))
        block, block_value = builder.given("block", min(blocks.high, 2**31))
        part, *places = self._digits(block, counts)
        spans = [Span(place * size, size) for place, size in zip(places, tile, strict=True)]
        steps, step_value = None, Value(INDEX)
        if group.in_lockstep and group.slide is not None:
            steps = group.extents[group.slide]
            step, step_value = builder.given("step", steps.high)
            spans[group.slide] = Span(step, index(1))
        if group.blocked:
            self._members([*spans, Span(index(0), index(1))], lambda slides: not slides)
            self._publish(len(group.members) - 1)
            elements = [load(each, [part, *group.last.stage.axes]) for each in parts]
            self._writers[-1].blocked(spans, self._steps(spans, part), elements)
        else:
            self._members(spans, lambda _: True)
            self._publish(len(group.members) - 1)
            self._writers[-1].write(spans)
        sizes = {**plan.buffer_bytes, EXCHANGE: plan.exchange_bytes}
        return Kernel(
            blocks,
            plan.threads.item(),
            plan.resident.item(),
            {name: each.item() for name, each in sizes.items()},
            steps,
            self._sizes,
            (block_value, self._thread, step_value),
            builder.body,
        )

    def _digits(self, block: Expr, counts: Sequence[Expr]) -> list[Expr]:
        """The part of the steps, and the tile along each axis. A band's rows follow one another."""
        row, band = self._traits.last.row, self._plan.band.item()
        sizes = [index(self._plan.split.item()), *counts, index(band)]
        if row is not None and band > 1:
            sizes[1 + row] //= band
        *found, inner = (
            index(0) if size is index(1) else self._builder.bounded(x, 0, size.high - 1)
            for x, size in zip(digits(block, sizes), sizes, strict=True)
        )
        if row is not None and band > 1:
            found[1 + row] = found[1 + row] * band + inner
        return found

    def _members(self, tile: Sequence[Span], chosen: Callable[[bool], bool]) -> None:
        """Those before the last that are `chosen` by whether they slide, unless they run ahead."""
        ends = []
        for number, own in enumerate(self._traits.members[:-1]):
            if not chosen(own.slides) or own in self._ahead:
                continue
            region = self._region(number, tile)
            if own.is_fetch:  # Their loads are all under way before the first is waited for.
                ends.append(self._writers[number].fetch(region))
            else:
                while ends:
                    ends.pop(0)()
                self._publish(number)
                self._writers[number].write(region)
            self._unread.update(each.name for each in own.stage.outputs)
        for end in ends:
            end()

    @property
    def _ahead(self) -> Sequence[object]:
        return self._traits.fetched_ahead if self._plan.buffers.item() > 1 else ()

    def _publish(self, number: int) -> None:
        """A barrier, if that member reads what was written since the last."""
        if any(x.value.name in self._unread for x in self._traits.members[number].stage.loads):
            self._barrier()

    def _barrier(self) -> None:
        if self._accesses.has_copies:
            self._builder.call(instructions.commit())
            self._builder.call(instructions.wait(0))
        self._builder.call(instructions.BARRIER)
        self._unread, self._accesses.has_copies = set(), False

    def _region(self, number: int, tile: Sequence[Span], turn: Expr | None = None) -> list[Span]:
        """From now on, its buffers hold that member. One that runs ahead has one for each turn."""
        own, plan = self._traits.members[number], self._plan.members[number]
        firsts, lasts = [x.start for x in tile], [x.start + x.extent - 1 for x in tile]
        starts = [index(reach.ends(firsts, lasts)[0] if reach else 0) for reach in own.region]
        pitches, held = ([each.item() for each in x] for x in (plan.pitches, plan.held))
        for buffer in own.stage.outputs:
            count = self._plan.buffers.item()
            size = self._plan.buffer_bytes[buffer.name].item() * 8 // bits(buffer.dtype) // count
            self._accesses.storages[buffer.name] = Storage(
                Memory(buffer.name, buffer.dtype),
                list(map(index, pitches)),
                is_shared=True,
                origins=starts,
                extents=held,
                base=0 if turn is None else turn % count * size,
                ring=own.ring,
            )
        return [Span(x, index(n.item())) for x, n in zip(starts, plan.extents, strict=True)]

    def _steps(self, tile: Sequence[Span], part: Expr) -> Iterator[Span]:
        """The one barrier at the start of a turn also ends the turn before."""
        builder, plan, ahead = self._builder, self._plan, self._plan.buffers.item() - 1
        size, extent, split = plan.tile[-1].item(), self._group.extents[-1], plan.split.item()
        steps = (extent + size - 1) // size
        most_turns = (steps + split - 1) // split
        turns = least(most_turns, steps - part * most_turns)
        numbers = [n for n, own in enumerate(self._traits.members) if own in self._ahead]
        is_async = plan.is_async.item()

        def span_of(turn: Expr) -> Span:
            step = part * most_turns + turn
            step = step if step.high < steps.low else builder.bounded(step, 0, steps.high - 1)
            return Span(step * size, index(size))

        def fetch(turn: Expr) -> list[Callable[[], None]]:
            own, wanted = [*tile, span_of(turn)], turn < turns
            ends = [self._writers[n].fetch(self._region(n, own, turn), wanted) for n in numbers]
            if is_async:
                builder.call(instructions.commit())
                self._accesses.has_copies = False  # A later turn waits for them.
            return ends

        for turn in map(index, range(ahead)):
            for end in fetch(turn):
                end()
        if self._accesses.has_copies and turns is not index(1):
            self._barrier()
        for turn in builder.loop(turns):
            if ahead and is_async:
                builder.call(instructions.wait(ahead - 1))
            if ahead or turns is not index(1):
                self._barrier()
            ends = fetch(turn + ahead) if ahead else []
            span = span_of(turn)
            for number in numbers:
                self._region(number, [*tile, span], turn)
            self._members([*tile, span], lambda slides: slides)
            self._publish(len(self._writers) - 1)
            is_whole = TRUE if self._traits.padded else span.start + size <= extent
            for _ in builder.only_if(is_whole):
                yield span
            for _ in builder.only_if(~is_whole):
                rest = extent % size if extent.op == "const" else least(extent - span.start, size)
                yield Span(span.start, rest)
            for end in ends:
                end()
