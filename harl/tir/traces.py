"""Traces as plain JSON, the form in which logs and databases hold them."""

import contextlib
from collections.abc import Iterator

import msgspec
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from harl.core.errors import HarlError, brief, raised_by_tvm
from harl.core.json_lines import Json
from harl.core.trial import GENERATED_KEY, TraceJson
from harl.tir.blocks import find

SCHEDULE_ERRORS = (RuntimeError, ValueError, LookupError, TypeError, AttributeError)
"""The kinds that TVM raises for a bad schedule. A bug raises them too, so ask `raised_by_tvm`."""


class TraceError(HarlError):
    """A stored trace makes no schedule."""


@contextlib.contextmanager
def ignoring_schedule_errors() -> Iterator[None]:
    try:
        yield
    except SCHEDULE_ERRORS as error:
        if not raised_by_tvm(error):
            raise


@contextlib.contextmanager
def reporting_schedule_errors(text: str, kind: type[HarlError] = HarlError) -> Iterator[None]:
    try:
        yield
    except SCHEDULE_ERRORS as error:
        if not raised_by_tvm(error):
            raise
        raise kind(f"{text}: {brief(error)}") from error


def is_well_formed(trace: TraceJson) -> bool:
    steps, decisions = trace
    return all(
        isinstance(step, list) and list(map(type, step)) == [str, list, list, list]
        for step in steps
    ) and all(isinstance(each, list) and len(each) == 2 for each in decisions)


def to_json(trace: s_tir.Trace) -> TraceJson:
    plain: TraceJson = _plain(trace.as_json())
    return plain


def replay(mod: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule:
    """The schedule that a stored trace makes, postprocessing included."""
    replay_into(schedule := s_tir.Schedule(mod, seed=1), trace)
    return schedule


def replay_into(schedule: s_tir.Schedule, trace: TraceJson) -> None:
    if not is_well_formed(trace) or any("pragma_import_" in str(step[2]) for step in trace[0]):
        raise TraceError("Its trace is malformed, or would link code of its own into the kernel.")
    _pins = pins(schedule.mod)
    with reporting_schedule_errors("This TVM can't replay it", TraceError):
        s_tir.Trace.apply_json_to_schedule(trace, schedule)


def root_of(schedule: s_tir.Schedule) -> s_tir.schedule.SBlockRV:
    """Its outermost block, which has another name than `root` in a function of one `te.extern`."""
    (func,) = schedule.mod.functions.values()
    return schedule.get_sblock(func.body.block.name_hint)


def program_key(mod: tvm.IRModule) -> str:
    return f"{tvm_ffi.structural_hash(mod) % 2**64:016x}"


def mark_unscheduled(schedule: s_tir.Schedule) -> s_tir.Schedule:
    """A database ignores an empty trace."""
    schedule.annotate(schedule.get_sblock("root"), "harl.unscheduled", 1)
    return schedule


def generated(kernel: tvm.IRModule, stored: msgspec.Struct) -> s_tir.Schedule:
    """A kernel that HARL has written, as a schedule whose trace holds what it was written from."""
    schedule, text = s_tir.Schedule(kernel), msgspec.json.encode(stored).decode()
    schedule.annotate(schedule.get_sblock("root"), GENERATED_KEY, text)
    return schedule


def pins(mod: tvm.IRModule) -> list[tirx.For]:
    """Hold these while a module is scheduled, or it may itself be changed.

    TVM edits a loop in place if only one node refers to it. Once the root block is annotated, that
    node can be a sequence which the schedule still shares with the original.
    """
    return [loop for func in mod.functions.values() for loop in find(func.body, tirx.For)]


def _plain(value: Json) -> Json:
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return value.value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value
