"""The changes to a structure from which the agent chooses."""

import enum
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import asdict, replace

from harl.core.hardware import Hardware
from harl.kernels.machine import Machine
from harl.kernels.rewrites import Rewrite
from harl.kernels.structure import Structure, Style
from harl.kernels.work import by_work
from harl.search_policies.sketches.plans.devices import styles_of
from harl.search_policies.sketches.plans.styles import Styles
from harl.search_policies.sketches.settings import STRUCTURES


class Change(enum.IntEnum):
    """What an edit does to a stage. The shipped agent depends on these numbers."""

    FUSE = 0
    """It is computed for each tile of its readers."""
    UNFUSE = 1
    SLIDE = 2
    """Its group's tile is computed in steps, with ring buffers."""
    BLOCK = 3
    """Its reductions are taken in blocks."""
    UNSLIDE = 4
    PACK = 5
    """An operand is copied for each tile."""
    PACK_ONCE = 6
    UNPACK = 7
    VECTOR = 8
    """Its lanes run along another axis."""
    ROW = 9


class Edit(NamedTuple):
    stage: int
    change: Change
    style: Style
    """That stage's, after this edit alone."""


def edits_of(structure: Structure, hardware: Hardware) -> list[Edit]:
    program = structure.program
    styles = styles_of(program, hardware)
    return [
        Edit(number, change, style)
        for number in by_work(program)[: STRUCTURES.edited_stages]
        for change, style in _of_stage(structure, number, styles[number])
        if style != structure.styles[number]
    ]


def edited(structure: Structure, edits: Sequence[Edit], machine: Machine) -> Structure:
    """An edit that doesn't go with an earlier one of its stage is left out."""
    styles = list(structure.styles)
    for number, _, style in edits:
        old = asdict(structure.styles[number])
        new = replace(styles[number], **{k: x for k, x in asdict(style).items() if x != old[k]})
        if machine.is_valid(structure.program.stages[number], new):
            styles[number] = new
    return Structure(structure.program, styles, structure.vector_bytes)


def identity_of(rewrites: tuple[Rewrite, ...], structure: Structure) -> Hashable:
    """It leaves out a fusion or a slide that is asked for, but has no effect."""
    return rewrites, *(
        (
            group.slide,
            *(
                (
                    x.stage.name,
                    replace(x.style, fused=False, slide=None, packs=(), kept=x in group.kept),
                )
                for x in group.members
            ),
        )
        for group in structure.groups
    )


def _of_stage(structure: Structure, number: int, own: Styles) -> Iterator[tuple[Change, Style]]:
    stage, old = structure.program.stages[number], structure.styles[number]
    is_last = any(group.last.stage.name == stage.name for group in structure.groups)
    if not is_last or not (old.fused or set(stage.outputs) & set(structure.program.arguments)):
        change = Change.FUSE if is_last else Change.UNFUSE
        yield from ((change, style) for style in own.other_fusion(old))
    for style in own.other_slides(old) if is_last else ():
        slides = {None: Change.UNSLIDE, len(stage.axes): Change.BLOCK}
        yield slides.get(style.slide, Change.SLIDE), style
    for style in own.other_packs(old):
        added = [
            Change.PACK_ONCE if once else Change.PACK for _, once in {*style.packs} - {*old.packs}
        ]
        yield next(iter(added), Change.UNPACK), style
    yield from ((Change.VECTOR, style) for style in own.other_vectors(old))
    yield from ((Change.ROW, style) for style in own.other_rows(old))
