"""Plans as schedules of TVM 0.27's modules."""

import functools
from dataclasses import dataclass
from typing import TypeAlias

import tvm
from tvm import s_tir, tirx
from tvm_ffi.serialization import from_json_graph_str

from harl.core.collector import collector_paused
from harl.core.hardware import Hardware
from harl.core.trial import GENERATED_KEY, TraceJson, decoded
from harl.kernels.nest import Nest
from harl.kernels.plan import KnobSpace
from harl.kernels.program import Program, UnsupportedError
from harl.search_policies.sketches.plans.sketch import PlanSpace
from harl.search_policies.sketches.plans.stored import StoredPlan, plan_of
from harl.search_policies.sketches.settings import Effort
from harl.tir import traces
from harl.tir.entry_checks import has_late_checks
from harl.tir.launches import launching
from harl.tir.printer import printed
from harl.tir.reader.functions import program_of


def read(mod: tvm.IRModule) -> Program | str:
    """Its program, or why the generator has no kernel for it, in a user's terms."""
    return _read(mod["main"])


@functools.lru_cache(maxsize=16)
def _read(func: tirx.PrimFunc) -> Program | str:
    try:
        program = program_of(func)
    except UnsupportedError as error:
        return str(error)
    if not program.stages:
        return "it computes nothing"
    # Those checks are put into a kernel's own statements, which must then be scalar.
    if has_late_checks(tvm.IRModule({"main": func})):
        return "an index or a divisor can only be checked while it runs"
    return program


def why_not_planned(mod: tvm.IRModule) -> str | None:
    return why if isinstance(why := read(mod), str) else None


@collector_paused()
def kernel_of(
    mod: tvm.IRModule, plan: StoredPlan, knobs: KnobSpace | None = None, *, backwards: bool = False
) -> s_tir.Schedule | None:
    """None unless it is a plan of this program. `knobs` are its own, if they are at hand."""
    program = read(mod)
    nest = None if isinstance(program, str) else plan.nest(program, knobs, backwards=backwards)
    if nest is None:
        return None
    kernel = printed(nest, mod["main"]) if isinstance(nest, Nest) else launching(nest, mod["main"])
    return traces.generated(kernel, plan)


@dataclass(frozen=True, eq=False)
class PlanKernel:
    """It stands in for a plan's schedule until that is needed.

    Writing a kernel takes a third as long as compiling it, so a trial leaves it to a build worker.
    """

    source: tvm.IRModule
    plan: StoredPlan
    knobs: KnobSpace | None = None

    @functools.cached_property
    def schedule(self) -> s_tir.Schedule:
        schedule = kernel_of(self.source, self.plan, self.knobs)
        assert schedule is not None
        return schedule

    @property
    def mod(self) -> tvm.IRModule:
        return self.schedule.mod

    @property
    def trace(self) -> s_tir.Trace:
        """It holds only the plan, so any kernel will do to make it."""
        root = s_tir.SBlock([], [], [], "root", tirx.Evaluate(0))
        empty = tirx.PrimFunc([], s_tir.SBlockRealize([], True, root))
        return traces.generated(tvm.IRModule({"main": empty}), self.plan).trace


Scheduled: TypeAlias = s_tir.Schedule | PlanKernel
"""A search's candidate. Either has a `mod` and a `trace`."""
Buildable: TypeAlias = tvm.IRModule | PlanKernel


def schedule_of(candidate: Scheduled) -> s_tir.Schedule:
    return candidate.schedule if isinstance(candidate, PlanKernel) else candidate


def buildable(candidate: Scheduled) -> Buildable:
    return candidate if isinstance(candidate, PlanKernel) else candidate.mod


def space_of(mod: tvm.IRModule, hardware: Hardware) -> PlanSpace[PlanKernel]:
    """The module is only read once a plan is asked for."""
    return PlanSpace(functools.partial(read, mod), hardware, functools.partial(PlanKernel, mod))


class Planner:
    """What a worker does. It gets a module as JSON."""

    def plans(self, text: str, hardware: Hardware, effort: Effort) -> list[StoredPlan]:
        return space_of(from_json_graph_str(text), hardware).plans(effort)


def first_choice(mod: tvm.IRModule, hardware: Hardware, effort: Effort) -> s_tir.Schedule:
    """The prior's best kernel, of a program that the generator can read."""
    return PlanKernel(mod, space_of(mod, hardware).plans(effort)[0]).schedule


def plan_kernel(mod: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule | None:
    """None unless the trace describes one of this program's."""
    return kernel_of(mod, stored) if (stored := plan_of(trace)) else None


def plan_in(scheduled: tvm.IRModule) -> StoredPlan | None:
    """None if the kernel is not a generated one."""
    root = getattr(scheduled["main"].body, "block", None)
    return decoded(str(root.annotations.get(GENERATED_KEY, "")), StoredPlan) if root else None


def mirrored(func: tirx.PrimFunc, scheduled: tvm.IRModule) -> tvm.IRModule:
    """The same kernel, with each thread's work from last to first. Any other stays as it is."""
    stored = plan_in(scheduled)
    schedule = stored and kernel_of(tvm.IRModule({"main": func}), stored, backwards=True)
    return schedule.mod if schedule else scheduled
