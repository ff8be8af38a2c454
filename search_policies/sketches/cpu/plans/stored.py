"""A plan as a log holds it, and the kernel that it stands for."""

from __future__ import annotations

import functools
import hashlib
from typing import Annotated, Literal

import msgspec
import tvm
from tvm import s_tir, tirx
from tvm_ffi.serialization import from_json_graph_str

from harl.core.collector import collector_paused
from harl.core.hardware import Hardware
from harl.core.trial import GENERATED_KEY, TraceJson
from harl.kernels import dots
from harl.kernels.cpu.emitter import emitted
from harl.kernels.expr import nodes
from harl.kernels.plan import Knobs, Slot
from harl.kernels.program import Program, UnsupportedError
from harl.kernels.rewrites import Rewrite, rewritten
from harl.kernels.structure import Structure, Style, is_valid
from harl.search_policies.sketches.cpu.plans.structures import Found, structures_of
from harl.search_policies.sketches.settings import Effort
from harl.tir import traces
from harl.tir.entry_checks import has_late_checks
from harl.tir.printer import printed
from harl.tir.reader.functions import program_of


class StoredPlan(msgspec.Struct, forbid_unknown_fields=True, frozen=True, omit_defaults=True):
    """All that the kernel depends on beside its program, so it is the same on any machine."""

    version: Literal[2]
    vector_bytes: Literal[16, 32, 64]
    cores: Annotated[int, msgspec.Meta(ge=1, le=2**16)]
    rewrites: tuple[Rewrite, ...]
    styles: tuple[Style, ...]
    knobs: dict[str, int]
    dot_product: Literal["", "vnni", "pmaddwd", "sdot"] = ""

    @classmethod
    def of(cls, found: Found, hardware: Hardware) -> StoredPlan:
        stages, knobs = found.structure.program.stages, found.knobs.items()
        has_dots = any(x.op in dots.OPERATIONS for each in stages for x in nodes(each.values))
        known = hardware.vector_bytes, hardware.cores, found.rewrites, found.structure.styles
        return cls(2, *known, {str(x): n for x, n in knobs}, hardware.dot_product * has_dots)  # type: ignore[arg-type]

    def structure(self, mod: tvm.IRModule) -> Structure | None:
        """None unless its rewrites and styles fit this program."""
        if isinstance(given := read(mod), str):
            return None
        program = rewritten(given, self.rewrites, self.cores, self.vector_bytes)
        pairs = zip(program.stages, self.styles, strict=False)
        fits = len(self.styles) == len(program.stages) and all(is_valid(*each) for each in pairs)
        return Structure(program, self.styles, self.vector_bytes) if fits else None

    def values(self, knobs: Knobs) -> dict[Slot, int] | None:
        """None unless it has just these knobs, each within its limits."""
        if self.knobs.keys() != set(map(str, knobs.values)):
            return None
        values = {slot: self.knobs[str(slot)] for slot in knobs.values}
        fit = (own[0] <= values[slot] <= own[-1] for slot, own in knobs.values.items())
        return values if all(fit) else None

    @collector_paused()
    def kernel(
        self, mod: tvm.IRModule, knobs: Knobs | None = None, *, backwards: bool = False
    ) -> s_tir.Schedule | None:
        """None unless it is a plan of this program. `knobs` are its own, if they are at hand."""
        if knobs is None and (structure := self.structure(mod)):
            knobs = Knobs(structure, structure.groups, self.cores)
        if knobs is None or (values := self.values(knobs)) is None:
            return None
        nest = emitted(knobs.structure, values, self.cores, self.instructions, backwards=backwards)
        return traces.generated(printed(nest, mod["main"]), self)

    def suits(self, hardware: Hardware) -> bool:
        """Whether that CPU has its vectors and its instructions. Any count of cores will do."""
        has_dots = self.dot_product in ("", hardware.dot_product)
        return self.vector_bytes == hardware.vector_bytes and has_dots

    @property
    def key(self) -> str:
        """Equal for equal kernels of one program."""
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:16]

    @property
    def instructions(self) -> set[str]:
        return {self.dot_product, "ldexp" * (self.vector_bytes == 64)} - {""}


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


def plan_of(trace: TraceJson) -> StoredPlan | None:
    return traces.description(trace, StoredPlan)


def plans_of(mod: tvm.IRModule, hardware: Hardware, effort: Effort) -> list[StoredPlan]:
    """The prior's best of each promising structure, best first."""
    program = read(mod)
    found = [] if isinstance(program, str) else structures_of(program, hardware, effort)
    return [StoredPlan.of(each, hardware) for each in found]


class Planner:
    """What a worker does. It gets a module as JSON."""

    def plans(self, text: str, hardware: Hardware, effort: Effort) -> list[StoredPlan]:
        return plans_of(from_json_graph_str(text), hardware, effort)


def first_choice(mod: tvm.IRModule, hardware: Hardware, effort: Effort) -> s_tir.Schedule:
    """The prior's best kernel, of a program that the generator can read."""
    schedule = plans_of(mod, hardware, effort)[0].kernel(mod)
    assert schedule is not None
    return schedule


def plan_kernel(mod: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule | None:
    """None unless the trace describes one of this program's."""
    return stored.kernel(mod) if (stored := plan_of(trace)) else None


def mirrored(func: tirx.PrimFunc, scheduled: tvm.IRModule) -> tvm.IRModule:
    """The same kernel, with each thread's work from last to first. Any other stays as it is."""
    text = str(scheduled["main"].body.block.annotations.get(GENERATED_KEY, ""))
    stored = traces.decoded(text, StoredPlan)
    schedule = stored and stored.kernel(tvm.IRModule({"main": func}), backwards=True)
    return schedule.mod if schedule else scheduled
