"""A structure's plans as a sketch, for either host. No TVM."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeAlias, TypeVar

import numpy as np
from msgspec.structs import replace

from harl.core.hardware import Hardware
from harl.core.sketch import Ints, Realised, Sketch
from harl.core.trial import TraceJson
from harl.kernels.machine import Machine
from harl.kernels.plan import KnobSpace, Slot
from harl.kernels.program import Program
from harl.search_policies.sketches.plans.descent import descended
from harl.search_policies.sketches.plans.edits import Edit, edited, edits_of, identity_of
from harl.search_policies.sketches.plans.limits import limits_of
from harl.search_policies.sketches.plans.roles import edit_choice, knob_choice
from harl.search_policies.sketches.plans.stored import StoredPlan, plan_of
from harl.search_policies.sketches.plans.structures import Found, structures_of
from harl.search_policies.sketches.settings import STRUCTURES, THOROUGH, Effort

Candidate = TypeVar("Candidate")
Write: TypeAlias = Callable[[StoredPlan, KnobSpace], Candidate | None]
"""It makes a host's candidate of a plan, and gets the plan's knobs too."""


class PlanSketch(Generic[Candidate]):
    """Implements `EditableSketch`."""

    def __init__(
        self,
        number: int,
        found: Found,
        hardware: Hardware,
        write: Write[Candidate],
        like: Mapping[Slot, int] | None = None,
    ) -> None:
        """It starts at the knobs that were `found`, and also at those `like` another plan's."""
        structure, self._start = found.structure, found.knobs
        self._number, self._hardware = number, hardware
        self._write, self._knobs = write, Machine.of(hardware).knobs(structure)
        self._stored = replace(StoredPlan.of(found, hardware), knobs={})
        self.identity = identity_of(found.rewrites, structure)
        searched = sorted(self._knobs.values, key=lambda slot: structure.ranks[slot.stage])
        values = {slot: [found.knobs[slot]] for slot in self._knobs.values}
        values |= {slot: self._knobs.values[slot] for slot in searched[: STRUCTURES.most_knobs]}
        choices = tuple(knob_choice(structure, n, *each) for n, each in enumerate(values.items()))
        starts = [tuple(found.knobs[slot] for slot in values)]
        starts += [tuple(self._knobs.nearest({**found.knobs, **like}).tolist())] if like else []
        self.description = Sketch(
            f"{number}:{_name(found)}",
            (),
            choices,
            (),
            limits_of(self._knobs, hardware),
            problem=self._knobs,
            starts=tuple(starts),
            clamped=self._knobs.canonical,
        )

    @cached_property
    def edits(self) -> Sketch:
        choices = (edit_choice(self._knobs.structure, *each) for each in enumerate(self._edits))
        return Sketch("edits", (), tuple(choices), ())

    def edited(
        self, edits: Ints, near: Ints, known: Container[Hashable]
    ) -> PlanSketch[Candidate] | None:
        """Only the groups that change get new knobs."""
        old, rewrites = self._knobs.structure, self._stored.rewrites
        machine = Machine.of(self._hardware)
        structure = edited(old, [self._edits[n] for n in np.flatnonzero(edits)], machine)
        if identity_of(rewrites, structure) in known or not machine.can_hold(structure):
            return None
        like = dict(zip(self._knobs.values, near.tolist(), strict=True))
        start = dict(like)
        for group in (each for each in structure.groups if each not in old.groups):
            knobs = machine.knobs(structure, [group])
            start |= descended(knobs, self._hardware, like, rounds=STRUCTURES.edit_rounds)[0]
        found = Found(rewrites, structure, start, math.nan)
        return PlanSketch(self._number, found, self._hardware, self._write, like)

    @cached_property
    def _edits(self) -> list[Edit]:
        return edits_of(self._knobs.structure, self._hardware)

    def realise(self, decisions: Ints) -> Realised[Candidate] | None:
        decisions = self._knobs.canonical(decisions)
        if any(x.terms[0](decisions) > x.most for x in self.description.limits):
            return None
        knobs = dict(zip(map(str, self._knobs.values), decisions.tolist(), strict=True))
        stored = replace(self._stored, knobs=knobs)
        candidate = self._write(stored, self._knobs)
        return None if candidate is None else Realised(candidate, decisions, stored.key)

    def recover(self, trace: TraceJson, parts: object = None) -> Ints | None:
        """The decision vector of a stored trace, or None if another sketch made it."""
        stored = self._of_this_sketch(trace)
        values = None if stored is None else stored.values(self._knobs)
        return None if values is None else np.array(list(values.values()), np.int64)

    def decisions_like(self, trace: TraceJson, annotation: object = None) -> Ints | None:
        """Those of a similar task's trace, or the nearest that this one has."""
        if (exact := self.recover(trace)) is not None:
            return exact
        if (stored := self._of_this_sketch(trace)) is None:
            return None
        return self._knobs.nearest({x: stored.knobs.get(str(x), n) for x, n in self._start.items()})

    def _of_this_sketch(self, trace: TraceJson) -> StoredPlan | None:
        stored = plan_of(trace)
        return stored if stored and replace(stored, knobs={}) == self._stored else None


@dataclass(frozen=True)
class PlanSpace(Generic[Candidate]):
    """One program's plans. `read` gives the program, or why the generator can't take it."""

    read: Callable[[], Program | str]
    hardware: Hardware
    write: Write[Candidate]

    def plans(self, effort: Effort = THOROUGH) -> list[StoredPlan]:
        """The prior's best of each promising structure, best first."""
        if self.hardware.gpu and not self.hardware.capability:  # It isn't NVIDIA's.
            return []
        program = self.read()
        found = [] if isinstance(program, str) else structures_of(program, self.hardware, effort)
        return [StoredPlan.of(each, self.hardware) for each in found]

    def sketches(self, first: int = 0, effort: Effort = THOROUGH) -> list[PlanSketch[Candidate]]:
        """Numbered from `first`."""
        return self.sketches_from(self.plans(effort), first)

    def sketches_from(
        self, plans: Sequence[StoredPlan], first: int = 0
    ) -> list[PlanSketch[Candidate]]:
        """Of those that fit the program. Each starts at its plan, if this device has its knobs."""
        found, hardware = list[PlanSketch[Candidate]](), self.hardware
        for stored in plans:
            program = self.read()
            if isinstance(program, str) or stored.capability != hardware.capability:
                continue
            if structure := stored.structure(program):
                knobs = Machine.of(hardware).knobs(structure)
                start = stored.values(knobs) or descended(knobs, hardware, {})[0]
                own = Found(stored.rewrites, structure, start, math.nan)
                found.append(PlanSketch(first + len(found), own, hardware, self.write))
        return found

    def missing(
        self, others: Sequence[object], traces: Sequence[TraceJson]
    ) -> list[PlanSketch[Candidate]]:
        """Of those stored plans that fit the program, and whose structure no other sketch has."""
        every = [each for each in others if isinstance(each, PlanSketch)]
        found = list[PlanSketch[Candidate]]()
        for trace in traces:
            stored = plan_of(trace)
            is_known = any(each.decisions_like(trace) is not None for each in (*every, *found))
            if stored and not is_known:
                new = self.sketches_from([stored], len(others) + len(found))
                found += [each for each in new if each.decisions_like(trace) is not None]
        return found


def _name(found: Found) -> str:
    """Such as `plan(pack @1, @1/0)`: each group's vector axes, and the axis on which it slides."""
    groups = []
    for group in found.structure.groups:
        axes = (
            "pack" * x.is_pack
            or "mma" * x.style.tensor
            or "along" * x.style.along
            or f"@{x.style.vector}"
            for x in group.members
        )
        groups.append(
            " ".join(axes).replace("@None", "scalar")
            + ("" if group.slide is None else f"/{group.slide}")
        )
    return "+".join([f"plan({', '.join(groups)[:60]})", *found.rewrites])
