"""A plan's knobs and edits as the agent sees them, in terms that mean the same in any program."""

import math
from collections.abc import Sequence

from harl.core.sketch import Choice, Head, Role
from harl.kernels.plan import Knob, Slot
from harl.kernels.structure import Group, Member, Structure
from harl.search_policies.sketches.plans.edits import Change, Edit

_HEADS = {
    **dict.fromkeys((Knob.ROWS, Knob.VECTORS, Knob.UNROLL, Knob.OVERLAP), Head.UNROLL),
    **dict.fromkeys((Knob.TILE, Knob.THREADS, Knob.COLUMNS_FIRST), Head.PARALLEL),
    **dict.fromkeys((Knob.WARPS, Knob.SPLIT, Knob.TEAM), Head.PARALLEL),
    **dict.fromkeys((Knob.STEP, Knob.VECTOR_OUTSIDE, Knob.STAGES), Head.COMPUTE_AT),
}
_ON_GPUS = list(Knob)[(_FIRST_EDIT := list(Knob).index(Knob.WARPS)) :]
_KINDS = {knob: n for n, knob in enumerate(Knob)} | {x: ~n for n, x in enumerate(_ON_GPUS)}
"""The shipped agent depends on these numbers."""
_OF_GROUPS = Knob.TILE, Knob.STEP, Knob.THREADS, Knob.COLUMNS_FIRST, Knob.CLIP, *_ON_GPUS[:-2]


def knob_choice(structure: Structure, number: int, slot: Slot, values: Sequence[int]) -> Choice:
    """A group's knob counts as one of the member with the most work."""
    group, member = _place_of(structure, slot.stage)
    members = group.members if slot.knob in _OF_GROUPS else [member]
    rank = min(structure.ranks[each.stage.name] for each in members)
    axis = {Knob.TILE: slot.number, Knob.STEP: group.slide, Knob.ROWS: member.style.row}
    axis[Knob.VECTORS] = member.style.vector
    role = Role(_KINDS[slot.knob], rank, _traits(structure, group, member, axis.get(slot.knob)))
    return Choice(number, tuple(values), _HEADS.get(slot.knob, Head.OTHER), role=role)


def edit_choice(structure: Structure, number: int, edit: Edit) -> Choice:
    """All are moved by one head, so that a step makes one edit."""
    name, style = structure.program.stages[edit.stage].name, edit.style
    axis = {Change.SLIDE: style.slide, Change.VECTOR: style.vector, Change.ROW: style.row}
    traits = _traits(structure, *_place_of(structure, name), axis.get(edit.change))
    role = Role(_FIRST_EDIT + edit.change, structure.ranks[name], traits)
    return Choice(number, (0, 1), Head.COMPUTE_AT, role=role)


def _place_of(structure: Structure, name: str) -> tuple[Group, Member]:
    return next((g, x) for g in structure.groups for x in g.members if x.stage.name == name)


def _traits(
    structure: Structure, group: Group, member: Member, axis: int | None
) -> tuple[float, ...]:
    axes, style = member.stage.axes, member.style
    traits: list[float] = [member.is_pack, member is group.last, bool(member.reductions[0])]
    traits += [style.along, group.slide is not None, math.log2(len(group.members)) / 2]
    if axis is not None and axis < len(axes):
        traits += [axis == style.vector, axis == style.row, axis == group.slide]
        traits += [axis == 0, axis == len(axes) - 1]
        traits.append(math.log2(max(structure.program.typical(axes[axis].extent), 1)) / 8)
    return tuple(map(float, traits))
