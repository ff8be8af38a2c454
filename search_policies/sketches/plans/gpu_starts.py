"""Where a descent on a GPU's knobs starts, and how it changes several of them together."""

import numpy as np

from harl.core.gpu import VECTOR_BYTES, WARP
from harl.core.sketch import Ints
from harl.kernels.gpu.plan import BlockKnobs
from harl.kernels.gpu.traits import FRAGMENT_BYTES, GroupTraits, Traits
from harl.kernels.plan import Knob, KnobSpace, Slot
from harl.search_policies.sketches.settings import STRUCTURES

_OF_GROUPS = {Knob.WARPS: 4, Knob.STAGES: 3, Knob.ASYNC: 1, Knob.RESIDENT: 1, Knob.BAND: 4}
_COUPLED = Knob.TILE, Knob.STEP, Knob.ROWS, Knob.VECTORS, Knob.WARPS, Knob.TEAM, Knob.SPLIT


def usual_knobs(knobs: BlockKnobs) -> dict[Slot, int]:
    found = {slot: values[0] for slot, values in knobs.values.items()}
    for traits in knobs.traits:
        last, name = traits.last, traits.last.stage.name
        found |= {Slot(name, knob): value for knob, value in _OF_GROUPS.items()}
        is_product = last.row is not None and bool(last.member.reductions[0])
        for number, size in ((last.row, 64 if is_product else 8), (last.column, 64)):
            found |= {} if number is None else {Slot(name, Knob.TILE, number): size}
        if last.column is None and last.stage.axes:
            found[Slot(name, Knob.TILE, len(last.stage.axes) - 1)] = 4 if last.folds else 128
        depths = (2 * FRAGMENT_BYTES // each.item for each in last.products)
        found[Slot(name, Knob.STEP)] = next(depths, 16)
        for own in traits.members:
            found |= {Slot(own.stage.name, knob): n for knob, n in _of_member(traits, own).items()}
    return found


def _of_member(traits: GroupTraits, own: Traits) -> dict[Knob, int]:
    if own.is_fetch:
        return {Knob.VECTORS: VECTOR_BYTES // max(each.item for each in own.stores)}
    if own.products:
        return {Knob.ROWS: 2, Knob.VECTORS: 2}
    is_product = bool(own.member.reductions[0]) and own.column is not None
    team = WARP if own.member.style.along or own.scatter else 1
    unroll = 16 if own is traits.last and traits.group.blocked else 4
    is_scan = own.row is not None and own.stage.axes[own.row] is own.stage.scan
    return {
        Knob.ROWS: 16 if is_scan else 4 if is_product else 1,
        Knob.VECTORS: 1 if is_scan else 4,
        Knob.UNROLL: unroll,
        Knob.TEAM: team,
    }


def nudged(knobs: KnobSpace, start: Ints, rng: np.random.Generator) -> Ints:
    """A few of the sizes that must fit one another, each moved by a few of its values."""
    rows = np.tile(start, (2 * STRUCTURES.tilings, 1))
    coupled = [n for n, slot in enumerate(knobs.values) if slot.knob in _COUPLED]
    for number, values in enumerate(knobs.values.values()):
        chance = 3 / max(len(coupled), 5) if number in coupled else 0.1
        steps = rng.choice([-4, -2, -2, -1, 1, 2, 2, 4], len(rows)) * (
            rng.random(len(rows)) < chance
        )
        rows[:, number] = np.take(
            values, np.searchsorted(values, start[number]) + steps, mode="clip"
        )
    return rows
