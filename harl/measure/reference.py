"""The unscheduled program, as the judge of a kernel's output."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx

from harl.core.dtypes import numpy_dtype
from harl.core.errors import HarlError
from harl.measure.check import Argument, Precision, Role
from harl.tir.blocks import Block, blocks_of, find, identity
from harl.tir.traces import mark_unscheduled

AFFORDABLE_ITERATIONS = 2**24
ENOUGH_JOBS = 8


def reference_module(mod: tvm.IRModule) -> tvm.IRModule:
    has_root = isinstance(mod["main"].body, s_tir.SBlockRealize)
    return reference_schedule(mod)[0].mod if has_root else mod


def reference_schedule(mod: tvm.IRModule) -> tuple[s_tir.Schedule, bool]:
    """The program as it is, but for the loop order of any long reduction; and whether it has one.

    Unscheduled, a large GEMM strides through memory for minutes. Moving a spatial loop inwards and
    sharing an outer one among threads leaves each element the same operations in the same order.
    No loop is split or fused, so no index changes: TVM miscompiles some indices of fused loops.
    """
    schedule = s_tir.Schedule(mod, seed=1, error_render_level="none")
    for block in blocks_of(mod):
        if block.iterations > AFFORDABLE_ITERATIONS and any(block.reductions):
            attempt = schedule.copy()
            with contextlib.suppress(s_tir.ScheduleError):
                _hasten(attempt, block)
                schedule = attempt
    reordered = bool(schedule.trace.insts)
    return mark_unscheduled(schedule), reordered


def _hasten(schedule: s_tir.Schedule, block: Block) -> None:
    loops = list(schedule.get_loops(schedule.get_sblock(block.name)))
    spatial = len(list(itertools.takewhile(lambda reduces: not reduces, block.reductions)))
    if spatial > 1:
        last = spatial - 1
        slopes = block.loop_slopes(last, block.extents[last])
        if all(not any(each[:-1]) and abs(sum(each[-1:])) <= 1 for each in slopes):
            schedule.reorder(*loops[spatial:], loops[last])
            spatial = last
    if spatial:
        sizes = [min(extent, ENOUGH_JOBS) for extent in block.extents[:spatial]]
        schedule.parallel(loops[sizes.index(max(sizes))])


def precision_of(mod: tvm.IRModule) -> Precision:
    stored = {str(store.buffer.dtype) for store in find(mod["main"].body, tirx.BufferStore)}
    floats = [Precision(dtype) for dtype in stored if "float" in dtype] or [Precision()]
    lengths = [math.prod(e for e, reduces in b.domain if reduces) for b in blocks_of(mod)]
    return Precision(max(floats, key=lambda p: p.epsilon).dtype, max(lengths, default=1))


def arguments_of(mod: tvm.IRModule, inputs: Sequence[Any] | None = None) -> list[Argument]:
    """What each parameter is to the program. `inputs` are samples for those that it reads."""
    outputs: set[int] = set()
    read: set[int] = set()
    for block in blocks_of(mod):
        loads = {identity(load.source) for load in find(block.node.body, tvm.ir.TensorLoad)}
        stores = {identity(touch.buffer) for touch in block.touches if touch.write}
        read |= loads - stores if block.node.init is not None else loads
        outputs |= stores - read

    arguments, bounds = [], _index_bounds(mod)
    for buffer in mod["main"].params:
        key, dtype = identity(buffer), str(buffer.dtype)
        indexes = key in bounds and "int" in dtype
        role = Role.OUTPUT if key in outputs else Role.INDEX if indexes else Role.INPUT
        shape = tuple(int(size) for size in buffer.shape)
        arguments.append(Argument(str(buffer.name), shape, dtype, role, bounds.get(key, 1)))
    return arguments if inputs is None else _with_samples(arguments, inputs)


def _index_bounds(mod: tvm.IRModule) -> dict[int, int]:
    """For each buffer whose values end up in an index, what they must be less than."""
    bounds: dict[int, int] = {}

    def bind(index: Any, size: int) -> None:
        bare = index
        while isinstance(bare, tirx.Cast | tirx.Min | tirx.Max):
            sides = [bare.value] if isinstance(bare, tirx.Cast) else [bare.a, bare.b]
            bare = next((side for side in sides if not isinstance(side, tirx.IntImm)), None)
        # Arithmetic may move an index anywhere. Zero is the likeliest to stay in range.
        size = size if isinstance(bare, tvm.ir.TensorLoad) else 1
        for load in find(index, tvm.ir.TensorLoad):
            key = identity(load.source)
            bounds[key] = min(size, bounds.get(key, size))

    for block in reversed(blocks_of(mod)):
        for touch in block.touches:
            for index, size in zip(touch.indices, touch.shape, strict=True):
                bind(index, size)
        for store in find(block.node.body, tirx.BufferStore):
            if identity(store.buffer) in bounds:
                bind(store.value, bounds[identity(store.buffer)])
    return bounds


def _with_samples(arguments: list[Argument], inputs: Sequence[Any]) -> list[Argument]:
    wanted = [i for i, argument in enumerate(arguments) if argument.role is not Role.OUTPUT]
    if not isinstance(inputs, list | tuple) or len(inputs) not in (len(wanted), len(arguments)):
        names = ", ".join(arguments[i].name for i in wanted)
        raise HarlError(f"inputs must be a list of {len(wanted)} arrays, for {names}.")
    if len(inputs) > len(wanted):
        inputs = [inputs[i] for i in wanted]
    for index, given in zip(wanted, inputs, strict=True):
        argument = arguments[index]
        given = given.detach().cpu() if hasattr(given, "detach") else given
        sample = np.asarray(given.numpy() if hasattr(given, "numpy") else given)
        if (sample.shape, sample.dtype) != (argument.shape, numpy_dtype(argument.dtype)):
            raise HarlError(
                f"The input for {argument.name} is {sample.dtype} of shape {sample.shape}. "
                f"Give {argument.dtype} of shape {argument.shape}."
            )
        arguments[index] = replace(argument, sample=sample)
    return arguments
