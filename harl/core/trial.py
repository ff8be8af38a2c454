"""One candidate that was sent to be built and timed."""

from __future__ import annotations

import enum
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import SupportsFloat, TypeVar

import msgspec

from harl.core import PLAN_KEY
from harl.core.json_lines import Json

Description = TypeVar("Description", bound=msgspec.Struct)
STOCK_FAILURE_S = 1e9
"""TVM stores a failed trial as a run that took longer than this."""
_TRANSIENT = (
    r"MemoryError|bad_alloc|(?i:out.of.memory)|SIGKILL|\[Errno|No space|build: timed|clock"
    r"|linking failed"
)
_VERSION_1 = r'\{"version":1,"form":"(blocked|im2col|dot|attention|stages|simt|mma|tf32|rows)"'
_KILLED = (
    r"crashed \((exit -|SIG(?!SEGV|BUS|ILL|FPE|ABRT|TRAP|SYS))"
    r"|(?:due to|with) signal (?!(?:[4-8]|11|31)\b)\d|(?:Killed|Terminated|Interrupt|Hangup) signal"
)
"""A worker, or a compiler that it has started, got a signal that no fault of its own raises."""
TraceJson = list[Json]
"""`[instructions, decisions]`. An instruction is `[kind, inputs, attributes, outputs]`, and a
decision is `[the instruction's index, value]`."""
LOCAL_DEVICE = "local"
"""What a trial calls the machine that tunes. Any other device is reached over RPC."""
GENERATED_KEY = "harl.generated"
"""The annotation that is the whole trace of a kernel which HARL writes itself."""


class Origin(enum.Enum):
    """The part of the search that first came upon a schedule. The log has its name."""

    LISTED = "the list of a small sketch's schedules"
    RANDOM = "random schedules that the cost model ranked"
    AGENT = "the agent's walk"
    CLIMB = "greedy steps on the cost model"
    NEIGHBOUR = "one step from a fast trial"
    MUTATION = "a fast trial with a few knobs changed"
    EDIT = "a fast trial in another structure"
    INHERITED = "a like task's winner"


@dataclass(frozen=True)
class Trial:
    """What became of one candidate."""

    latency_s: float | None
    """Seconds for one call, or None if the trial failed."""
    error: str | None
    """Why it failed."""
    device: str
    """Where it ran."""
    finished_at_s: float
    """Seconds since its run began."""
    workspace_bytes: int | None = None
    """The scratch memory that it asks for, on all its threads. None if it wasn't built."""
    traffic_bytes: int | None = None
    """An estimate of what it moves to and from memory."""


@dataclass(frozen=True)
class Failure:
    reason: str
    transient: bool = False
    """The machine's state or the run's limits were the cause, so it says nothing of the program."""
    wrong_output: bool = False

    @classmethod
    def of(cls, reason: str) -> Failure:
        return cls(reason, bool(re.search(_TRANSIENT, reason)) or was_killed(reason))


def was_killed(reason: str) -> bool:
    """Whether a failure came of a signal from outside."""
    return bool(re.search(_KILLED, reason))


def recorded_latency_s(run_secs: Iterable[SupportsFloat] | None) -> float | None:
    """The latency of timings that TVM has recorded; None for a trial that failed."""
    runs = [float(run) for run in run_secs or []]
    ran = runs and 0 < min(runs) <= max(runs) < STOCK_FAILURE_S
    return statistics.median(runs) if ran else None


def generated_text(trace: TraceJson) -> str | None:
    """What describes a generated kernel. None for a trace that stock TVM can replay."""
    match trace:
        case [[_, ["Annotate", [_, str(text)], [key], _]], _] if key == GENERATED_KEY:
            return text[1:-1]
    return None


def generated_trace(text: str) -> TraceJson:
    """The trace that has this `generated_text`."""
    root = ["GetSBlock", [], ["root", "main"], ["b0"]]
    return [[root, ["Annotate", ["b0", f'"{text}"'], [GENERATED_KEY], []]], []]


def describing(stored: msgspec.Struct) -> TraceJson:
    """The trace of the generated kernel that this describes."""
    return generated_trace(msgspec.json.encode(stored).decode())


def description(trace: TraceJson, kind: type[Description]) -> Description | None:
    """What a generated kernel's trace describes. None if it holds no description of that kind."""
    return decoded(generated_text(trace) or "", kind)


def decoded(text: str, kind: type[Description]) -> Description | None:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        return None


def carried_text(trace: TraceJson) -> str | None:
    """The plan that a stock trace carries."""
    for step in trace[0]:
        match step:
            case ["Annotate", [_, str(text)], [key], _] if key == PLAN_KEY:
                return text[1:-1]
    return None


def without_carrier(trace: TraceJson) -> TraceJson:
    """The trace of the kernel that was timed: that of its plan, if it carries one."""
    return trace if (text := carried_text(trace)) is None else generated_trace(text)


def is_outdated(trace: TraceJson) -> bool:
    """Whether it is version 1 of a generated kernel, which `store.translations` reads."""
    return bool(re.match(_VERSION_1, generated_text(trace) or ""))
