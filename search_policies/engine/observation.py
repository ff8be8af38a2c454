"""What the agent sees. Slots are described by their role, so one agent serves every sketch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from harl.core.sketch import Floats, Head, Ints, Kind, Mask, Sketch
from harl.cost_models.cpu.plans import PROFILE
from harl.cost_models.features import Described
from harl.search_policies.engine.space import Space

_ROLES = len(Head) + 10
_STATE = slice(_ROLES, _ROLES + 3)
_GPU_KNOBS = slice(_STATE.stop, _STATE.stop + 18)
_KINDS = slice(_GPU_KNOBS.stop, _GPU_KNOBS.stop + 24)
_TRAITS = slice(_KINDS.stop, _KINDS.stop + 12)
SLOT_WIDTH = _TRAITS.stop + PROFILE[1]
"""A slot's place in the loops, and its state. Then, for a plan, its `Role`, and where its stage's
time goes. Saved models depend on this order."""


@dataclass(frozen=True)
class Observation:
    """The states of a batch of tracks."""

    features: Floats
    """[track, feature]: the cost model's."""
    slots: Floats
    """[track, slot, feature]"""
    legal: Mask
    """[track, move]"""

    def __getitem__(self, rows: Ints) -> Observation:
        return Observation(self.features[rows], self.slots[rows], self.legal[rows])

    @staticmethod
    def join(parts: list[Observation]) -> Observation:
        return Observation(
            np.concatenate([part.features for part in parts]),
            np.concatenate([part.slots for part in parts]),
            np.concatenate([part.legal for part in parts]),
        )


class Observer:
    """Makes the observations of one space."""

    def __init__(self, space: Space) -> None:
        self._space, sketch = space, space.sketch
        self._fixed = np.zeros((sketch.width, SLOT_WIDTH), np.float32)
        self._fixed[:, :_ROLES] = _roles(sketch)
        self._stages = np.zeros(sketch.width, np.int64)
        for choice in sketch.choices:
            own = self._fixed[choice.slot]
            if role := choice.role:
                own[_KINDS.start + role.kind], own[_TRAITS][: len(role.traits)] = 1, role.traits
                self._stages[choice.slot] = min(role.stage, PROFILE[0] - 1)

    def __call__(self, rows: Ints, described: Described, legal: Mask) -> Observation:
        slots = np.tile(self._fixed, (len(rows), 1, 1))
        slots[..., _TRAITS.stop :] = 2 * described.profile[:, self._stages]
        state = slots[..., _STATE]
        state[..., 0] = np.log2(np.maximum(rows, 1)) / 4
        state[..., 1] = np.log2(self._space.smallest_primes(rows)) / 2
        state[..., 2] = rows > 1
        for choice in self._space.sketch.choices:
            place = np.searchsorted(choice.values, rows[:, choice.slot])
            state[:, choice.slot, 1] = place / len(choice.values)
            state[:, choice.slot, 2] = place == 0
        return Observation(described.features, slots, legal)


def _roles(sketch: Sketch) -> Floats:
    """For each slot: its head, its level, and what its loop does in the heaviest stage."""
    roles = np.zeros((sketch.width, _ROLES), np.float32)
    for choice in sketch.choices:
        roles[choice.slot, choice.head] = 1
    for tiling in sketch.tilings:
        for level, slot in enumerate(tiling.slots):
            inside = len(tiling.slots) - 1 - level
            roles[slot, Head.TILING] = 1
            roles[slot, len(Head) : len(Head) + 3] = level == 0, inside == 0, inside == 1
    for stage in sorted(sketch.stages, key=sketch.work):
        for position, loop in enumerate(stage.loops):
            slopes = [access.slopes[loop.axis] for access in stage.accesses]
            contiguous = np.mean([bool(s) and s[-1] == 1 for s in slopes])
            moved = np.mean([any(s) for s in slopes])
            for slot in loop.extent.slots:
                roles[slot, -7:] = (
                    position / len(stage.loops),
                    loop.reduction,
                    loop.kind is Kind.VECTOR,
                    loop.kind in (Kind.PARALLEL, Kind.GPU_BLOCK),
                    loop.kind is Kind.GPU_THREAD,
                    contiguous,
                    moved,
                )
    return roles
