"""A plan that a MetaSchedule record carries, beside a stock schedule.

The record's trace ends in two annotations of the root block, which stock TVM ignores. One is the
plan. The other holds the unscheduled program, since the plan is written for that, and lowering sees
only the scheduled function.
"""

import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm_ffi.serialization import from_json_graph_str

from harl.core import PLAN_KEY
from harl.core.settings import INPUT
from harl.core.trial import TraceJson, carried_text, decoded
from harl.search_policies.sketches.plans.schedules import kernel_of
from harl.search_policies.sketches.plans.stored import StoredPlan
from harl.targets.hardware import hardware_of
from harl.tir import traces
from harl.tir.blocks import changed

PROGRAM_KEY = "harl.program"
_STEPS = 3
"""Those that `carry` adds to a trace: it gets the root block, and annotates it twice."""


@dataclass(frozen=True)
class Fallback:
    """A stock schedule that has been built, checked and timed."""

    trace: TraceJson
    latency_s: float


class _Program(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    function: bytes
    """TVM's JSON of the unscheduled function, compressed by zlib."""
    fallback: str
    """The `_digest` of the scheduled one."""
    fallback_s: float


def carry(
    schedule: s_tir.Schedule, fallback: Fallback, plan: StoredPlan, program: tirx.PrimFunc
) -> None:
    """Make a new schedule of a workload the `fallback`, with a plan of the same `program`."""
    traces.replay_into(schedule, fallback.trace)
    function = zlib.compress(tvm.ir.save_json(program).encode())
    (scheduled,) = schedule.mod.functions.values()
    held = _Program(1, function, _digest(scheduled), fallback.latency_s)
    root = traces.root_of(schedule)
    schedule.annotate(root, PROGRAM_KEY, msgspec.json.encode(held).decode())
    schedule.annotate(root, PLAN_KEY, msgspec.json.encode(plan).decode())


def fallback_of(trace: TraceJson) -> Fallback | None:
    """None unless the trace carries a plan."""
    match trace:
        case [[*_, ["Annotate", [_, str(text)], _, _], _], decisions] if carried_text(trace):
            if held := decoded(text[1:-1], _Program):
                return Fallback([trace[0][:-_STEPS], decisions], held.fallback_s)
    return None


def expanded(mod: tvm.IRModule, names: Sequence[tvm.ir.GlobalVar]) -> tvm.IRModule:
    """With the kernels of these functions' plans. Each is bound to its target."""
    mod, reasons = mod.clone(), dict[str, str]()
    for name in names:
        if isinstance(kernel := _kernel(mod[name]), str):
            reasons[name.name_hint] = kernel
        else:
            func = tirx.PrimFunc(kernel.params, kernel.body, kernel.ret_type, mod[name].attrs)
            mod[name] = func.with_attr("tirx.noalias", True)
    if reasons:
        warnings.warn(
            f"HARL's plan is not used for {', '.join(sorted(reasons))}, since "
            f"{min(reasons.values())}. The record's stock schedule is built, which is slower.",
            stacklevel=2,
        )
    return mod


def _kernel(func: tirx.PrimFunc) -> tirx.PrimFunc | str:
    """Or why its plan can't be used."""
    annotations, target = func.body.block.annotations, func.attrs["target"]
    plan = decoded(str(annotations[PLAN_KEY]), StoredPlan)
    held = decoded(str(annotations.get(PROGRAM_KEY, "")), _Program)
    if plan is None or held is None:
        return "it is damaged, or was written by a later HARL"
    if target.kind.name != ("cuda" if plan.capability else "llvm") or not plan.suits(
        hardware_of(target)
    ):
        return "it was tuned for another target"
    # TVM also applies a trace to other functions that have the same anchor block.
    if _digest(func) != held.fallback:
        return "the function is not the one that was tuned"
    try:
        text = zlib.decompressobj().decompress(held.function, INPUT.line_characters).decode()
        program = from_json_graph_str(text)
    except (zlib.error, *traces.SCHEDULE_ERRORS):
        return "this TVM can't read its program"
    schedule = isinstance(program, tirx.PrimFunc) and kernel_of(
        tvm.IRModule({"main": program}), plan
    )
    return schedule.mod["main"] if schedule else "it doesn't fit its program"


def _digest(func: tirx.PrimFunc) -> str:
    """Annotations don't count: they change no result, and a database changes their types."""

    def bare(x: tirx.For) -> tirx.For:
        return tirx.For(x.loop_var, x.min, x.extent, x.kind, x.body, x.thread_binding, step=x.step)

    body = tvm_ffi.structural_map(func.body, (tirx.For, bare))
    body = tvm_ffi.structural_map(body, (s_tir.SBlock, lambda x: changed(x, annotations={})))
    return traces.program_key(tvm.IRModule({"main": tirx.PrimFunc(func.params, body)}))
