"""The sketch of a program whose sizes vary and that is no product, and its trace in a log."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from harl.core.hardware import Hardware
from harl.core.sketch import Choice, Head, Ints, Realised, Sketch
from harl.core.stagewise import StageKnob, Stagewise, StageWork
from harl.core.trial import TraceJson
from harl.search_policies.sketches.code import Code
from harl.search_policies.sketches.cpu import stages
from harl.search_policies.sketches.inlining import begin
from harl.search_policies.sketches.program import axes_by_dimension, is_dataflow, structure_of
from harl.tir import traces
from harl.tir.blocks import Block, find

_VECTORS = (0, 1, 2, 4)


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    """All that the kernel depends on beside its program."""

    version: Literal[1]
    form: Literal["stages"]
    lanes: Literal[1, 2, 4, 8, 16]
    cores: Annotated[int, msgspec.Meta(ge=1, le=2**16)]
    parallel: Literal[0, 1]
    vectors: Literal[0, 1, 2, 4]


@dataclass(frozen=True)
class _Program:
    func: tirx.PrimFunc
    groups: list[stages.Group]

    def private(self, group: stages.Group) -> list[tirx.Buffer]:
        others = [b for each in self.groups if each is not group for b in each.blocks]
        outside = [*self.func.params, *(x.buffer for block in others for x in block.accesses)]
        written = [block.accesses[0].buffer for block in group.blocks]
        return [each for each in written if not any(map(each.same_as, outside))]

    def schedule(self, stored: _Stored) -> s_tir.Schedule:
        code, cores = Code(), stored.cores if stored.parallel else 1
        style = stages.Style(stored.lanes if stored.vectors else 1, stored.vectors or 1, cores)
        private = [self.private(group) for group in self.groups]
        for buffer in self.func.body.block.alloc_buffers:
            if not any(buffer.same_as(each) for buffers in private for each in buffers):
                code.allocate(buffer)
        for group, buffers in zip(self.groups, private, strict=True):
            stages.write_group(code, group, style, buffers)
        return traces.generated(code.module(self.func), stored)


class StagewiseSketch:
    """Implements `HostSketch`."""

    def __init__(self, number: int, program: _Program, hardware: Hardware) -> None:
        self._program, self._lanes, self._cores = program, hardware.lanes(4), hardware.cores
        blocks = [block for group in program.groups for block in group.blocks]
        usual = blocks[0].variables.typical
        size = sum(
            math.prod(blocks[0].variables.value(e, usual) for e in each.shape) * each.dtype.itemsize
            for each in program.func.params
        )
        problem = Stagewise(tuple(map(_work, blocks)), len(program.groups), self._lanes, size)
        choices = (
            Choice(StageKnob.PARALLEL, (0, 1)[: self._cores], Head.PARALLEL),
            Choice(StageKnob.VECTORS, _VECTORS, Head.UNROLL),
        )
        self.description = Sketch(f"{number}:stages", (), choices, (), problem=problem)

    def realise(self, decisions: Ints) -> Realised[s_tir.Schedule]:
        stored = _Stored(1, "stages", self._lanes, self._cores, *decisions.tolist())  # type: ignore[arg-type]
        schedule = self._program.schedule(stored)
        return Realised(schedule, decisions, traces.program_key(schedule.mod))

    def recover(self, trace: TraceJson, parts: object = None) -> Ints | None:
        """The decision vector of a stored trace, or None if another sketch made it."""
        stored = traces.description(trace, _Stored)
        if stored is None or stored.parallel >= self._cores:
            return None
        return np.array([stored.parallel, stored.vectors])

    def decisions_like(self, trace: TraceJson, annotation: object = None) -> Ints | None:
        return self.recover(trace)


def stagewise_sketches(mod: tvm.IRModule, hardware: Hardware, first: int) -> list[StagewiseSketch]:
    with traces.ignoring_schedule_errors():
        return [StagewiseSketch(first, program, hardware)] if (program := _program(mod)) else []
    return []


def stagewise_kernel(mod: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule | None:
    """None unless the trace describes one of this program's."""
    if (stored := traces.description(trace, _Stored)) and (program := _program(mod)):
        return program.schedule(stored)
    return None


def _program(mod: tvm.IRModule) -> _Program | None:
    given = structure_of(mod)
    if not given or not is_dataflow(mod["main"], given) or not all(map(_updates_in_place, given)):
        return None
    # What a sum reads several times is computed once.
    summed = [x.buffer for block in given if any(block.reductions) for x in block.accesses[1:]]
    kept = [block.name for block in given if any(map(block.accesses[0].buffer.same_as, summed))]
    inlined = begin(mod, keep=kept).mod
    return _Program(inlined["main"], stages.groups_of(structure_of(inlined)))


def _updates_in_place(block: Block) -> bool:
    store, start = block.node.body, block.node.init
    own = [x for x in find(store, tvm.ir.TensorLoad) if x.source.same_as(store.buffer)]
    return not own or (
        isinstance(start, tirx.BufferStore)
        and tvm_ffi.structural_equal(own[0].indices, store.indices)
    )


def _work(block: Block) -> StageWork:
    along, usual = stages.reduces_along(block), block.at(block.variables.typical)
    length = usual.domain[axes_by_dimension(block)[-1] if along is None else along][0]
    counts = block.operations()
    instructions = len(block.accesses) + counts["arithmetic"] + 20 * counts["call"]
    return StageWork(usual.iterations // max(length, 1), length, instructions, along is not None)
