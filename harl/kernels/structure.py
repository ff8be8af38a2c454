"""A sketch's structure: the groups of its stages, their packed operands, and their vector axes.

A group is one nest of tiles over its last stage. Each earlier stage is computed for each tile, into
a scratch buffer. A packed operand is such a stage too: a copy, laid out as its reader wants it.
An earlier stage may instead be kept: each tile then writes its share of the stage's whole buffer.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec

from harl.core.dtypes import bits
from harl.kernels.borders import Interior
from harl.kernels.expr import INDEX, Buffer, Expr, Reduction, Var, axis, load, nodes, substituted
from harl.kernels.program import Fold, Program, Stage, loads_in
from harl.kernels.regions import Region, reach_of, reads_across, regions, whole_axes
from harl.kernels.work import (
    by_work,
    outermost,
    panel_of,
    panels_of,
    scatter_of,
    table_axes,
    with_loops,
)

MOST_MEMBERS = 16
"""Of a group. It keeps the time to plan a program linear in its stages."""
_LARGE_TABLE, _LONG_ROW_BYTES = 8, 1024
Layout = tuple[int, ...]
"""A buffer's dimensions in the order of memory, outermost first."""


class Style(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How one stage is computed. Axes are given by their numbers. Logs hold these fields."""

    vector: int | None = None
    """The axis across a vector's lanes. It is innermost in the stage's own buffer."""
    along: bool = False
    """Whether the lanes are steps of its reductions instead."""
    row: int | None = None
    """The register tile's other axis."""
    fused: bool = False
    """Whether it joins its readers' group, if they are all in one."""
    slide: int | None = None
    """Of a group's last stage, the axis along which a tile is computed in steps. The number after
    its last axis stands for the first axis of its reductions, which are then taken in blocks. Along
    the axis of a scan that reads across its tiles, all the tiles take each step in lockstep."""
    packs: tuple[tuple[str, bool], ...] = ()
    """The operands that are copied first, each with whether one copy serves all tiles."""
    tensor: bool = False
    """On a GPU, whether tensor cores compute its sums of products."""
    kept: bool = False
    """On a CPU, whether it joins the group that runs next, and is stored whole all the same. So it
    may be an output, or be read by later groups."""


@dataclass(frozen=True, eq=False)
class Member:
    """A stage in its group."""

    stage: Stage
    style: Style
    interior: Interior
    lanes: int
    layout: Layout
    is_pack: bool
    gathers: Sequence[Expr]
    """The vector loads of its reductions whose place each step looks up in an argument."""

    @cached_property
    def reductions(self) -> list[list[Reduction]]:
        """The outermost ones, and those directly inside them."""
        found = [(x, len(loops)) for x, loops in with_loops(self.stage.values) if x.op == "reduce"]
        return [[Reduction.of(x) for x, own in found if own == depth] for depth in (0, 1)]

    @cached_property
    def is_aligned(self) -> bool:
        """Whether its vectors must start at multiples of their length, to lie in one panel."""
        vector = self.style.vector
        return vector is not None and self.stage.axes[vector] in panels_of(self.stage)

    @cached_property
    def shared_loads(self) -> list[Expr]:
        """The vector loads of its reductions that several rows share, such as weights."""
        if self.style.vector is None or not self.reductions[0]:
            return []
        axes, first = self.stage.axes, self.reductions[0][0]
        if not first.axes or first.extents[0].op == "select":
            return []
        row = None if self.style.row is None else axes[self.style.row]
        loads = (x for x, loops in with_loops(self.interior.values) if len(loops) == 1)
        return [
            x
            for x in loads
            if x.op == "load"
            and {axes[self.style.vector], *first.axes} <= x.free <= {*axes, *first.axes} - {row}
            and (row is not None or panel_of(x))
            and not loads_in(x.args)
        ]

    @cached_property
    def strided(self) -> set[str]:
        return strided_operands(self.stage, self.style) if self.shared_loads else set()

    @cached_property
    def batch(self) -> list[int]:
        """The axes, beside the vector's, along which the shared loads change."""
        free = frozenset[Var]().union(*(each.free for each in self.shared_loads))
        return [n for n, a in enumerate(self.stage.axes) if a in free and n != self.style.vector]

    def loop_order(self, *, vector_outside: bool) -> list[int]:
        """Its axes, outermost first. With the vector axis outside, a panel stays in the cache."""
        stage, vector, row = self.stage, self.style.vector, self.style.row
        crossed = reads_across(stage)

        def rank(number: int) -> int:
            if crossed and stage.axes[number] is stage.scan:
                return -3
            if number in self.batch:
                return -2
            if number == vector:
                return -1 if vector_outside else 1
            return int(vector_outside and number == row)

        return sorted(range(len(stage.axes)), key=rank)


class Stream(NamedTuple):
    """Loads from outside a group, which a member's reductions can prefetch."""

    loads: tuple[Expr, ...]
    """At the member's axes and steps. Their indices differ by constants."""
    copier: str | None
    """The stage that makes them, if the member reads only what that has computed from them."""


@dataclass(frozen=True)
class Group:
    members: tuple[Member, ...]

    @property
    def last(self) -> Member:
        return self.members[-1]

    @cached_property
    def kept(self) -> list[Member]:
        """Those whose buffers are stored whole."""
        return [each for each in self.members if each.style.kept or each is self.last]

    @cached_property
    def scratch(self) -> set[str]:
        """The names of the buffers that only this group uses."""
        return {x.name for m in self.members if m not in self.kept for x in m.stage.outputs}

    @cached_property
    def streams(self) -> list[list[Stream]]:
        """Of each member."""
        writers = {x.name: each.stage for each in self.members[:-1] for x in each.stage.outputs}

        def stream(node: Expr) -> Stream | None:
            if (writer := writers.get(node.value.name)) is None:
                return Stream((node,), None)
            sources = [load(x.value, x.args[1:]) for x in writer.loads]
            if not sources or sources[0].value.name in writers or outermost(writer.values):
                return None
            pairs = (zip(x.args[1:], sources[0].args[1:], strict=False) for x in sources)
            is_window = all((a - b).op == "const" for each in pairs for a, b in each)
            if not is_window or len({x.value for x in sources}) > 1 or loads_in(sources[0].args):
                return None
            places = dict(zip(writer.axes, node.args[1:], strict=True))
            return Stream(tuple(substituted(sources, places)), writer.name)

        return [list(filter(None, map(stream, each.shared_loads))) for each in self.members]

    @cached_property
    def regions(self) -> list[Region]:
        stages, kept = ([each.stage for each in part] for part in (self.members, self.kept))
        return regions(stages, kept, self.blocked, self.last.style.slide, lockstep=self.in_lockstep)

    @cached_property
    def revisited(self) -> list[set[str]]:
        """For each member of a group with several results, the buffers whose same rows an earlier
        member has used."""
        if len(self.kept) == 1:
            return [set() for _ in self.members]
        found, used = [], set[tuple[str, object]]()
        for member, region in zip(self.members, self.regions, strict=True):
            stage = member.stage
            known = {a: reach for a, reach in zip(stage.axes, region, strict=True) if reach}
            own: set[tuple[str, object]] = {
                (x.value.name, tuple(n for i in x.args[1:2] for n, _ in reach_of(i, known).slopes))
                for x in (*stage.loads, *map(stage.element, stage.outputs))
            }
            found.append({name for name, _ in own & used})
            used |= own
        return found

    @cached_property
    def in_lockstep(self) -> bool:
        """Whether each step of its scan is cut into tiles, which the threads share."""
        stage = self.last.stage
        return reads_across(stage) and self.last.style.slide == stage.axes.index(stage.scan)

    @cached_property
    def blocked(self) -> list[Var]:
        """The axes of the last stage's reductions that are taken in blocks."""
        is_blocked = self.last.style.slide == len(self.last.stage.axes)
        return [each.axes[0] for each in self.last.reductions[0] if is_blocked]

    @cached_property
    def extents(self) -> list[Expr]:
        """Of the last stage's axes, and of the blocked one."""
        return [each.extent for each in (*self.last.stage.axes, *self.blocked[:1])]

    @cached_property
    def slide(self) -> int | None:
        if (number := self.last.style.slide) is None or self.blocked or self.in_lockstep:
            return number
        usable = self.regions[-1][number] and len(self.members) > 1
        return number if usable and not scatter_of(self.last.stage) else None

    @cached_property
    def cut_axes(self) -> list[int]:
        """Those of the last stage along which it may have several tiles."""
        pairs = zip((each.stage for each in self.members[:-1]), self.regions, strict=False)
        paces = any(own[x.axes.index(x.scan)] for x, own in pairs if x.scan is not None)
        along = self.last.style.slide if self.in_lockstep or paces else None
        return [n for n, reach in enumerate(self.regions[-1]) if reach and n != along]

    @cached_property
    def slides(self) -> list[bool]:
        """For each member, whether it is computed at each step, and not once for the tile."""
        moving = [any(x and x.slope(self.slide) for x in part) for part in self.regions[:-1]]
        return [*(each or self.in_lockstep for each in moving), self.slide is not None]

    @cached_property
    def rings(self) -> list[int | None]:
        """For each member, the dimension along which it keeps its halo from step to step."""
        found = []
        for member, region in zip(self.members, self.regions, strict=True):
            moving = [(n, each) for n, each in enumerate(region) if each and each.slope(self.slide)]
            number, reach = moving[0] if len(moving) == 1 else (None, None)
            keeps = reach and reach.high > reach.low and all(slope > 0 for _, slope in reach.slopes)
            keeps = keeps and not self.in_lockstep and not member.style.kept
            found.append(number if keeps and number != member.layout[-1] else None)
        return found


class Structure:
    """`styles` has one for each stage."""

    def __init__(self, program: Program, styles: Sequence[Style], vector_bytes: int) -> None:
        self.program, self.styles, self.vector_bytes = program, tuple(styles), vector_bytes
        self.layouts: dict[str, Layout] = {}
        """Of the buffers whose layout is free."""
        placed = (x for each in program.stages if each.places is not None for x in each.outputs)
        arguments, members = {each.name for each in (*program.arguments, *placed)}, list[Member]()
        for stage, style in zip(program.stages, styles, strict=True):
            read = tuple(self.layouts.get(name) for name, _ in style.packs)
            is_argument = any(each.name in arguments for each in stage.outputs)
            for member in _members(program, stage, style, read, is_argument, vector_bytes):
                members.append(member)
                self.layouts |= {each.name: member.layout for each in member.stage.outputs}
        self.layouts = {name: each for name, each in self.layouts.items() if name not in arguments}
        self.groups = _groups(members, arguments)

    def layout(self, buffer: Buffer) -> Layout:
        return self.layouts.get(buffer.name) or tuple(range(len(buffer.shape)))

    @cached_property
    def ranks(self) -> dict[str, int]:
        """By its name, each member's rank among the stages by work. A pack has its reader's."""
        found: dict[str, int] = {}
        for rank, number in enumerate(by_work(self.program)):
            stage, packs = self.program.stages[number], self.styles[number].packs
            found |= dict.fromkeys([stage.name, *(_copy_name(stage, x) for x, _ in packs)], rank)
        return found


def is_valid(stage: Stage, style: Style) -> bool:
    """Whether a stored style makes a right kernel of this stage."""
    if style.slide is not None and not 0 <= style.slide < slide_count(stage):
        return False
    if style.vector is not None and (style.along or style.vector not in vector_axes(stage)):
        return False
    if style.row is not None and (style.row == style.vector or style.row not in row_axes(stage)):
        return False
    if style.kept and not may_share_tiles(stage):
        return False
    names = [name for name, _ in style.packs]
    packable = len(set(names)) == len(names) and all(packed_buffer(stage, n) for n in names)
    return packable and (not style.along or folds_along(stage))


def may_share_tiles(stage: Stage) -> bool:
    """Whether each element is stored once and at its own place, so that tiles may overlap."""
    return stage.scan is None and stage.places is None and not scatter_of(stage)


def slide_count(stage: Stage) -> int:
    """One more than its axes, if its outermost reductions can be taken in the same blocks."""
    found = outermost(stage.values)
    firsts = {(each.extents[0], each.axes[0].extent) if each.axes else None for each in found}
    if len(firsts) != 1 or (first := firsts.pop()) is None:
        return len(stage.axes)
    totals = [total for each in found for total in each.accumulators]
    inner = outermost([x for each in found for x in (*each.extents, *each.starts, *each.updates)])
    is_plain = first[0] is first[1] and first[0].low > 0 and not loads_in(first)
    is_plain &= first[0].free.isdisjoint(stage.axes)
    is_plain &= len(set(totals)) == len(totals) and not set(found) & set(inner)
    return len(stage.axes) + (is_plain and stage.scan is None and not scatter_of(stage))


def vector_axes(stage: Stage) -> list[int]:
    scatter = scatter_of(stage)
    fixed = {stage.scan, *_in_inner_extents(stage), *table_axes(stage)}
    if scatter:  # Each step must go to the same place in every lane.
        parts = *scatter.places.values(), *scatter.reduction.extents
        fixed = {*scatter.places, *(each for part in parts for each in part.free)}
    return [number for number, each in enumerate(stage.axes) if each not in fixed]


def is_unrolled(stage: Stage) -> bool:
    """Whether its table is a whole register tile already."""
    return math.prod(each.extent.value for each in table_axes(stage)) >= _LARGE_TABLE


def row_axes(stage: Stage) -> list[int]:
    """The rows of a scan's tile take their values from one another, not from memory."""
    scatter, fixed = scatter_of(stage), set(stage.axes if is_unrolled(stage) else table_axes(stage))
    if scatter:
        fixed = {*scatter.places, *(x for part in scatter.reduction.extents for x in part.free)}
    elif stage.scan is not None:
        own = (
            x.args[1 + stage.axes.index(stage.scan)]
            for x in stage.loads
            if x.value in stage.outputs
        )
        is_plain = len(whole_axes(stage)) == 1 and all((i - stage.scan).op == "const" for i in own)
        fixed = set() if is_plain else {stage.scan}
    return [number for number, each in enumerate(stage.axes) if each not in fixed]


def folds_along(stage: Stage) -> bool:
    """Whether it has reductions whose steps can be spread over lanes."""
    across = lane_axes(stage, Style(along=True))
    return not scatter_of(stage) and bool(across) and across.isdisjoint(_in_inner_extents(stage))


def _in_inner_extents(stage: Stage) -> set[Var]:
    """Only a reduction's first extent may differ from lane to lane."""
    reductions = (Reduction.of(node) for node in nodes(stage.values) if node.op == "reduce")
    return {x for each in reductions for extent in each.extents[1:] for x in extent.free}


def packed_buffer(stage: Stage, name: str) -> Buffer | None:
    """The operand of this name, if it can be packed."""
    views = {each.value for each in stage.loads if each.value.name == name}
    found = views.pop() if len(views) == 1 else None
    in_panels = any(panel_of(each) for each in stage.loads if each.value == found)
    return found if found and found.shape and found not in stage.outputs and not in_panels else None


def strided_operands(stage: Stage, style: Style) -> set[str]:
    """Those that are broadcast from another long row at each step, as a transposed matrix is."""
    if style.vector is None or style.row is None:
        return set()
    return {
        x.value.name
        for x, loops in with_loops(stage.values)
        if x.op == "load" and len(loops) == 1 and x.args[2:] and x.value.shape[-1].op == "const"
        if x.args[-1] is stage.axes[style.row] and stage.axes[style.vector] not in x.free
        if x.value.shape[-1].value * bits(x.dtype) >= 8 * _LONG_ROW_BYTES
    }


def lane_axes(stage: Stage, style: Style) -> frozenset[Var]:
    """The axes that vary across a vector's lanes."""
    if style.vector is not None:
        return frozenset([stage.axes[style.vector]])
    folds = (each for each in outermost(stage.values) if Fold.of(each)) if style.along else ()
    return frozenset(each.axes[-1] for each in folds if each.axes)


def _copy_name(reader: Stage, operand: str) -> str:
    return f"{reader.name}.{operand}"


@functools.lru_cache(maxsize=4096)
def _members(
    program: Program,
    stage: Stage,
    style: Style,
    read: tuple[Layout | None, ...],
    is_argument: bool,
    vector_bytes: int,
) -> list[Member]:
    """The stage's packs, then itself. `read` has the layouts of the operands that it packs."""

    def member(stage: Stage, style: Style, *, is_pack: bool) -> Member:
        order = range(len(stage.axes))
        layout = sorted(order, key=lambda n: n == style.vector and (is_pack or not is_argument))
        lanes = _lanes(program, stage, style, vector_bytes)
        interior, gathers = _interior(program, stage), _gathers(program, stage, style.vector)
        return Member(stage, style, interior, lanes, tuple(layout), is_pack, gathers)

    found, copies, across = [], dict[Buffer, Buffer](), lane_axes(stage, style)
    for (name, shared), layout in zip(style.packs, read, strict=True):
        source = packed_buffer(stage, name)
        assert source is not None
        copies[source] = source._replace(name=_copy_name(stage, name))
        axes = tuple(axis("i", size) for size in source.shape)
        indices = next(each.args[1:] for each in stage.loads if each.value == source)
        innermost = layout[-1] if layout else len(axes) - 1
        vector = max((n for n, i in enumerate(indices) if i.free & across), default=innermost)
        copy = Stage((copies[source],), axes, (load(source, axes),))
        own = Style(vector, row=None if vector == innermost else innermost, fused=not shared)
        found.append(member(copy, own, is_pack=True))

    def packed(node: Expr) -> Expr:
        is_packed = node.op == "load" and node.value in copies
        return load(copies[node.value], node.args[1:], node.args[0]) if is_packed else node

    if copies:
        stage = stage.changed(packed)
    return [*found, member(stage, style, is_pack=False)]


@functools.lru_cache(maxsize=4096)
def _interior(program: Program, stage: Stage) -> Interior:
    is_long = scatter_of(stage) or table_axes(stage) or stage.places
    return Interior(stage.values, ()) if is_long else Interior.of(program, stage)


def _gathers(program: Program, stage: Stage, vector: int | None) -> list[Expr]:
    """With their guards, since a tile on the border prefetches too."""
    if vector is None or not (reductions := outermost(stage.values)) or scatter_of(stage):
        return []
    column, steps = stage.axes[vector], reductions[0].axes
    known = {*stage.axes, *steps, *program.sizes}
    given = {each.name for each in program.arguments if all(n.low > 0 for n in each.shape)}

    def is_gather(node: Expr) -> bool:
        lookups = loads_in(node.args[1:])
        is_plain = all(x.value.name in given and column not in x.free for x in lookups)
        moves = any(not each.free.isdisjoint(steps) for each in lookups)
        return moves and is_plain and column in node.args[-1].free and node.free <= known

    loads = (x for x, loops in with_loops(stage.values) if x.op == "load" and len(loops) == 1)
    return list(filter(is_gather, loads))


def _lanes(program: Program, stage: Stage, style: Style, vector_bytes: int) -> int:
    """A 64-bit integer is mostly an index beside narrower data, and then takes two registers."""
    if not (across := lane_axes(stage, style)):
        return 1
    dtypes = {each.dtype for each in nodes(stage.values) if each.op != "const"} - {"tuple", INDEX}
    widest = max((bits(each) // 8 for each in dtypes), default=4)
    widest = 4 if widest == 8 and "float64" not in dtypes and "float32" in dtypes else widest
    # A size that varies is typical in the middle of its cell.
    longest = max(program.typical(x.extent) * (1 + (x.extent.op != "const")) for x in across)
    panels = (width for each, width in panels_of(stage).items() if each in across)
    return max(min(vector_bytes // widest, 1 << (longest - 1).bit_length(), *panels), 1)


def _groups(members: Sequence[Member], arguments: set[str]) -> list[Group]:
    groups: list[list[Member]] = []
    readers: Mapping[str, set[int]] = defaultdict(set)
    for member in reversed(members):
        names = {each.name for each in member.stage.outputs}
        users = {number for name in names for number in readers[name]}
        number = users.pop() if len(users) == 1 else None
        may_join = member.style.fused and not names & arguments
        if member.style.kept and groups:
            number, may_join = len(groups) - 1, may_share_tiles(groups[-1][0].stage)
        if number is None or not may_join or len(groups[number]) >= MOST_MEMBERS:
            number = len(groups)
            groups.append([])
        groups[number].append(member)
        for each in member.stage.loads:
            readers[each.value.name].add(number)
    return [Group(tuple(reversed(each))) for each in reversed(groups)]
