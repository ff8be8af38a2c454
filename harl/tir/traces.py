"""Traces as plain JSON, the form in which logs and databases hold them."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import s_tir, tirx

from harl.tir.blocks import find

REFUSALS = (s_tir.ScheduleError, tvm.error.InternalError, ValueError, RuntimeError)
"""What TVM raises when a schedule can't be made."""

_IMPORTS_CODE = "pragma_import_"

TraceJson = list[Any]
"""`[instructions, decisions]`. An instruction is `[kind, inputs, attributes, outputs]`, and a
decision is `[the instruction's index, value]`."""


def to_json(trace: s_tir.Trace) -> TraceJson:
    plain: TraceJson = _plain(trace.as_json())
    return plain


def replay(mod: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule:
    """The schedule that a stored trace makes, postprocessing included."""
    schedule, _pins = s_tir.Schedule(mod, seed=1), pins(mod)
    try:
        if any(_IMPORTS_CODE in str(instruction[2]) for instruction in trace[0]):
            raise ValueError("the trace would link code of its own into the kernel")
        s_tir.Trace.apply_json_to_schedule(trace, schedule)
    except (TypeError, LookupError, AttributeError) as error:
        raise ValueError(f"the trace is malformed: {error}") from None
    return schedule


def mark_unscheduled(schedule: s_tir.Schedule) -> s_tir.Schedule:
    """A database ignores an empty trace."""
    schedule.annotate(schedule.get_sblock("root"), "harl.unscheduled", 1)
    return schedule


def pins(mod: tvm.IRModule) -> list[Any]:
    """Hold these while a module is scheduled, or it may itself be changed.

    TVM edits a loop in place if only one node refers to it. Once the root block is annotated, that
    node can be a sequence which the schedule still shares with the original.
    """
    return [loop for func in mod.functions.values() for loop in find(func.body, tirx.For)]


def _plain(value: Any) -> Any:
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return value.value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value
