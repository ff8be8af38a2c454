"""Traces and their timings, in the plain form in which logs and databases hold them."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from typing import Any

import tvm
from tvm import s_tir, tirx

TraceJson = list[Any]
"""`[instructions, decisions]`. An instruction is `[kind, inputs, attributes, outputs]`, and a
decision is `[the instruction's index, value]`."""
STOCK_FAILURE_S = 1e9
"""A database stores a failed trial as a run that took longer than this."""


def to_json(trace: s_tir.Trace) -> TraceJson:
    plain: TraceJson = _plain(trace.as_json())
    return plain


def replay(mod: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule:
    """The schedule that a stored trace makes, postprocessing included."""
    schedule = s_tir.Schedule(mod, seed=1)
    s_tir.Trace.apply_json_to_schedule(trace, schedule)
    return schedule


def recorded_latency_s(run_secs: Iterable[Any] | None) -> float | None:
    """None for a trial that failed."""
    runs = [float(run) for run in run_secs or []]
    return (
        statistics.median(runs) if runs and 0 < min(runs) <= max(runs) < STOCK_FAILURE_S else None
    )


def _plain(value: Any) -> Any:
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return value.value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value
