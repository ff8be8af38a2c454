"""Traces as plain JSON, the form in which logs and databases hold them."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import s_tir, tirx

TraceJson = list[Any]
"""`[instructions, decisions]`. An instruction is `[kind, inputs, attributes, outputs]`, and a
decision is `[the instruction's index, value]`."""


def to_json(trace: s_tir.Trace) -> TraceJson:
    plain: TraceJson = _plain(trace.as_json())
    return plain


def replay(mod: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule:
    """The schedule that a stored trace makes, postprocessing included."""
    schedule = s_tir.Schedule(mod, seed=1)
    s_tir.Trace.apply_json_to_schedule(trace, schedule)
    return schedule


def _plain(value: Any) -> Any:
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return value.value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value
