"""A structure's plans as a sketch, and the trace that stands for one in a log."""

import hashlib
from typing import Annotated, Literal

import msgspec
import numpy as np
import tvm
from tvm import s_tir

from harl.core.hardware import Hardware
from harl.core.sketch import Choice, Head, Ints, Realised, Sketch
from harl.core.trial import TraceJson
from harl.kernels import dots
from harl.kernels.cpu.emitter import emitted
from harl.kernels.expr import nodes
from harl.kernels.plan import Knob, Knobs
from harl.kernels.program import UnsupportedError
from harl.kernels.rewrites import Rewrite, rewritten
from harl.kernels.structure import Structure, Style, is_valid
from harl.kernels.work import by_work
from harl.search_policies.sketches.cpu.plans.structures import Found, structures_of
from harl.search_policies.sketches.settings import STRUCTURES
from harl.tir import traces
from harl.tir.entry_checks import has_late_checks
from harl.tir.printer import printed
from harl.tir.reader.functions import program_of

REGION_KEY = "harl.region"
"""The attribute of a network's function that is for the generator alone."""
_HEADS = {
    **dict.fromkeys((Knob.ROWS, Knob.VECTORS, Knob.UNROLL, Knob.OVERLAP), Head.UNROLL),
    **dict.fromkeys((Knob.TILE, Knob.THREADS, Knob.COLUMNS_FIRST), Head.PARALLEL),
    **dict.fromkeys((Knob.STEP, Knob.VECTOR_OUTSIDE), Head.COMPUTE_AT),
}


class _Stored(msgspec.Struct, forbid_unknown_fields=True, frozen=True, omit_defaults=True):
    """All that the kernel depends on beside its program, so it is the same on any machine."""

    version: Literal[2]
    vector_bytes: int
    cores: Annotated[int, msgspec.Meta(ge=1, le=2**16)]
    rewrites: tuple[Rewrite, ...]
    styles: tuple[Style, ...]
    knobs: dict[str, int]
    dot_product: Literal["", "vnni", "pmaddwd", "sdot"] = ""


class PlanSketch:
    """Implements `HostSketch`."""

    def __init__(self, number: int, mod: tvm.IRModule, found: Found, hardware: Hardware) -> None:
        structure, cores = found.structure, hardware.cores
        self._mod, self._knobs = mod, Knobs(structure, structure.groups, cores)
        self._stored = _Stored(
            2, hardware.vector_bytes, cores, found.rewrites, structure.styles, {}
        )
        program, self._start = structure.program, found.knobs
        if any(x.op in dots.OPERATIONS for each in program.stages for x in nodes(each.values)):
            self._stored = msgspec.structs.replace(self._stored, dot_product=hardware.dot_product)
        ranks = {program.stages[n].name: rank for rank, n in enumerate(by_work(program))}
        searched = sorted(self._knobs.values, key=lambda slot: ranks.get(slot.stage, len(ranks)))
        values = {slot: [found.knobs[slot]] for slot in self._knobs.values}
        values |= {slot: self._knobs.values[slot] for slot in searched[: STRUCTURES.most_knobs]}
        choices = tuple(
            Choice(number, tuple(own), _HEADS.get(slot.knob, Head.OTHER))
            for number, (slot, own) in enumerate(values.items())
        )
        start = tuple(found.knobs[slot] for slot in values)
        name = f"{number}:{_name(found)}"
        self.description = Sketch(name, (), choices, (), problem=self._knobs, starts=(start,))

    def realise(self, decisions: Ints) -> Realised[s_tir.Schedule]:
        decisions = self._knobs.canonical(decisions)
        knobs = dict(zip(map(str, self._knobs.values), decisions.tolist(), strict=True))
        stored = msgspec.structs.replace(self._stored, knobs=knobs)
        key = hashlib.sha256(msgspec.json.encode(stored)).hexdigest()[:16]
        return Realised(_schedule(self._mod, self._knobs, stored), decisions, key)

    def recover(self, trace: TraceJson, parts: object = None) -> Ints | None:
        """The decision vector of a stored trace, or None if another sketch made it."""
        stored = self._of_this_sketch(trace)
        is_allowed = stored and _allows(self._knobs, stored)
        return np.array(list(stored.knobs.values()), np.int64) if stored and is_allowed else None

    def decisions_like(self, trace: TraceJson, annotation: object = None) -> Ints | None:
        """Those of a similar task's trace, or the nearest that this one has."""
        if (stored := self._of_this_sketch(trace)) is None:
            return None
        return self._knobs.nearest({x: stored.knobs.get(str(x), n) for x, n in self._start.items()})

    def _of_this_sketch(self, trace: TraceJson) -> _Stored | None:
        stored = traces.description(trace, _Stored)
        return (
            stored if stored and msgspec.structs.replace(stored, knobs={}) == self._stored else None
        )


def why_not_planned(mod: tvm.IRModule) -> str | None:
    """Why the generator has no kernel for a program, in a user's terms. None if it has."""
    try:
        program_of(mod["main"])
    except UnsupportedError as error:
        return str(error)
    # Those checks are put into a kernel's own statements, which must then be scalar.
    return (
        "an index or a divisor can only be checked while it runs" if has_late_checks(mod) else None
    )


def plan_sketches(mod: tvm.IRModule, hardware: Hardware, first: int) -> list[PlanSketch]:
    if why_not_planned(mod) is not None:
        return []
    found = structures_of(program_of(mod["main"]), hardware)
    return [PlanSketch(n, mod, each, hardware) for n, each in enumerate(found, first)]


def plan_kernel(mod: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule | None:
    """None unless the trace describes one of this program's."""
    stored = traces.description(trace, _Stored)
    if stored is None or stored.vector_bytes not in (16, 32, 64):
        return None
    try:
        program = rewritten(program_of(mod["main"]), stored.rewrites, stored.cores, stored.vector_bytes)
    except UnsupportedError:
        return None
    if len(stored.styles) != len(program.stages) or not all(
        map(is_valid, program.stages, stored.styles)
    ):
        return None
    structure = Structure(program, stored.styles, stored.vector_bytes)
    knobs = Knobs(structure, structure.groups, stored.cores)
    return _schedule(mod, knobs, stored) if _allows(knobs, stored) else None


def _allows(knobs: Knobs, stored: _Stored) -> bool:
    if list(stored.knobs) != list(map(str, knobs.values)):
        return False
    return all(
        own[0] <= n <= own[-1]
        for own, n in zip(knobs.values.values(), stored.knobs.values(), strict=True)
    )


def _schedule(mod: tvm.IRModule, knobs: Knobs, stored: _Stored) -> s_tir.Schedule:
    values = dict(zip(knobs.values, stored.knobs.values(), strict=True))
    instructions = {stored.dot_product, "ldexp" * (stored.vector_bytes == 64)} - {""}
    nest = emitted(knobs.structure, values, stored.cores, instructions)
    return traces.generated(printed(nest, mod["main"]), stored)


def _name(found: Found) -> str:
    """Such as `plan(pack @1, @1/0)`: each group's vector axes, and the axis on which it slides."""
    groups = []
    for group in found.structure.groups:
        axes = (
            "pack" if x.is_pack else "along" if x.style.along else f"@{x.style.vector}"
            for x in group.members
        )
        groups.append(
            " ".join(axes).replace("@None", "scalar")
            + ("" if group.slide is None else f"/{group.slide}")
        )
    return "+".join([f"plan({', '.join(groups)[:60]})", *found.rewrites])
