"""A plan as a log holds it, and the loop nest that it stands for. No TVM."""

from __future__ import annotations

import hashlib
from typing import Annotated, Literal

import msgspec

from harl.core.hardware import Hardware
from harl.core.trial import TraceJson, description
from harl.kernels import dots
from harl.kernels.builder import instructions_of
from harl.kernels.cpu.emitter import emitted
from harl.kernels.cpu.pipes import fills_adders
from harl.kernels.expr import Reduction, nodes
from harl.kernels.gpu import emitter as gpu_emitter
from harl.kernels.gpu.launches import Launches
from harl.kernels.machine import Machine
from harl.kernels.nest import Nest
from harl.kernels.plan import KnobSpace, Slot
from harl.kernels.program import Program
from harl.kernels.rewrites import Rewrite
from harl.kernels.structure import Structure, Style
from harl.search_policies.sketches.plans.structures import Found

_SERVED = {
    "adders": ("fills_adders",),
    "amx": dots.OPERATIONS,
    "avx512bf16": (dots.OF_HALVES,),
    "bf16": (dots.OF_HALVES,),
    "fp16fml": ("float16",),
    "i8mm": dots.OF_BYTES,
}
"""The operations, types or traits for which a plan names each extension."""


class StoredPlan(msgspec.Struct, forbid_unknown_fields=True, frozen=True, omit_defaults=True):
    """All that the kernel depends on beside its program, so it is the same on any machine."""

    version: Literal[2]
    vector_bytes: Literal[16, 32, 64]
    cores: Annotated[int, msgspec.Meta(ge=1, le=2**16)]
    rewrites: tuple[Rewrite, ...]
    styles: tuple[Style, ...]
    knobs: dict[str, int]
    dot_product: Literal["", "vnni", "pmaddwd", "sdot"] = ""
    capability: Annotated[int, msgspec.Meta(ge=0, le=999)] = 0
    """A GPU's, whose `cores` are its multiprocessors. 0 is a CPU."""
    extensions: tuple[Literal["adders", "amx", "avx512bf16", "bf16", "fp16fml", "i8mm"], ...] = ()

    @classmethod
    def of(cls, found: Found, hardware: Hardware) -> StoredPlan:
        stages, knobs = found.structure.program.stages, found.knobs.items()
        has = {word for each in stages for x in nodes(each.values) for word in (x.op, x.dtype)}
        reductions = (x for each in stages for x in nodes(each.values) if x.op == "reduce")
        has |= {"fills_adders" for x in reductions if fills_adders(Reduction.of(x))}
        extensions = tuple(x for x in hardware.extensions if not has.isdisjoint(_SERVED[x]))
        dot_product = "" if has.isdisjoint(dots.OF_BYTES) else hardware.dot_product
        cores, vector_bytes, capability = Machine.of(hardware)
        known = found.rewrites, found.structure.styles, {str(x): n for x, n in knobs}
        return cls(2, vector_bytes, cores, *known, dot_product, capability, extensions)  # type: ignore[arg-type]

    @property
    def machine(self) -> Machine:
        return Machine(self.cores, self.vector_bytes, self.capability)

    def structure(self, given: Program) -> Structure | None:
        """None unless its rewrites and styles fit this program."""
        program = self.machine.rewritten(given, self.rewrites)
        is_valid = all(map(self.machine.is_valid, program.stages, self.styles))
        if len(self.styles) != len(program.stages) or not is_valid:
            return None
        structure = Structure(program, self.styles, self.vector_bytes)
        return structure if self.machine.can_hold(structure) else None

    def values(self, knobs: KnobSpace) -> dict[Slot, int] | None:
        """None unless it has just these knobs, each within its limits."""
        if self.knobs.keys() != set(map(str, knobs.values)):
            return None
        values = {slot: self.knobs[str(slot)] for slot in knobs.values}
        fit = (own[0] <= values[slot] <= own[-1] for slot, own in knobs.values.items())
        return values if all(fit) else None

    def nest(
        self, program: Program, knobs: KnobSpace | None = None, *, backwards: bool = False
    ) -> Nest | Launches | None:
        """None unless it is a plan of this program. `knobs` are its own, if they are at hand."""
        if knobs is None and (structure := self.structure(program)):
            knobs = self.machine.knobs(structure)
        if knobs is None or (values := self.values(knobs)) is None:
            return None
        if self.capability:
            return gpu_emitter.emitted(knobs.structure, values, self.capability)
        return emitted(knobs.structure, values, self.cores, self.instructions, backwards=backwards)

    def suits(self, hardware: Hardware) -> bool:
        """Whether that device has its vectors and its instructions. Any count of cores will do."""
        if self.capability != hardware.capability:
            return False
        has_dots = self.dot_product in ("", hardware.dot_product)
        has_dots &= set(self.extensions) <= set(hardware.extensions)
        return self.vector_bytes == hardware.vector_bytes and has_dots

    @property
    def key(self) -> str:
        """Equal for equal kernels of one program."""
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:16]

    @property
    def instructions(self) -> set[str]:
        return instructions_of(self.vector_bytes, self.dot_product, self.extensions)


def plan_of(trace: TraceJson) -> StoredPlan | None:
    return description(trace, StoredPlan)
