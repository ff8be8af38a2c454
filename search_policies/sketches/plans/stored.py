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
from harl.kernels.expr import nodes
from harl.kernels.nest import Nest
from harl.kernels.plan import Knobs, Slot
from harl.kernels.program import Program
from harl.kernels.rewrites import Rewrite, rewritten
from harl.kernels.structure import Structure, Style, is_valid
from harl.search_policies.sketches.plans.structures import Found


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

    def structure(self, given: Program) -> Structure | None:
        """None unless its rewrites and styles fit this program."""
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

    def nest(
        self, program: Program, knobs: Knobs | None = None, *, backwards: bool = False
    ) -> Nest | None:
        """None unless it is a plan of this program. `knobs` are its own, if they are at hand."""
        if knobs is None and (structure := self.structure(program)):
            knobs = Knobs(structure, structure.groups, self.cores)
        if knobs is None or (values := self.values(knobs)) is None:
            return None
        return emitted(knobs.structure, values, self.cores, self.instructions, backwards=backwards)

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
        return instructions_of(self.vector_bytes, self.dot_product)


def plan_of(trace: TraceJson) -> StoredPlan | None:
    return description(trace, StoredPlan)
