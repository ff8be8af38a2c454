"""The most promising structures of a program, found by a local search on the cost model.

Each rewriting of the program starts from a few choices of vector axes. One stage's style is then
changed at a time, and each structure is judged by the best knobs that a descent finds for it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from harl.core.collector import collector_paused
from harl.core.hardware import Hardware
from harl.core.sketch import Floats
from harl.cost_models.settings import GPU
from harl.kernels.expr import Buffer, Var, nodes
from harl.kernels.machine import Machine
from harl.kernels.plan import Slot
from harl.kernels.program import Program, Stage
from harl.kernels.regions import reads_across
from harl.kernels.rewrites import Rewrite, winograd, winograd_of, winograd_sizes
from harl.kernels.structure import (
    MOST_MEMBERS,
    Group,
    Structure,
    Style,
    lane_axes,
    may_share_tiles,
    slide_count,
)
from harl.kernels.work import by_work, elements, steps, with_loops
from harl.search_policies.sketches.plans.descent import descended
from harl.search_policies.sketches.plans.devices import styles_of
from harl.search_policies.sketches.plans.gpu_styles import GpuStyles
from harl.search_policies.sketches.settings import STRUCTURES, THOROUGH, Effort

_REWRITINGS = "keep", "recompute", "factor", "split", "variance", "flatten", "im2col"
_ON_GPUS = (
    *(("online",), ("matrices",), (), ("recompute",), ("keep",)),
    *(("factor", "matrices"), ("split",)),
)
_DWARFS = 4
_FAR_AHEAD = 0.6
"""Where Winograd's form leaves no more of the work, other rewrites have little chance."""


@dataclasses.dataclass(frozen=True)
class Found:
    rewrites: tuple[Rewrite, ...]
    structure: Structure
    knobs: dict[Slot, int]
    cycles: float


@collector_paused()
def structures_of(
    program: Program,
    hardware: Hardware,
    effort: Effort = THOROUGH,
    rewritings: Sequence[tuple[Rewrite, ...]] = (),
    scales: Floats | float = 1.0,
) -> list[Found]:
    """Best first. If `rewritings` are given, no others are tried. `scales` multiply the costs."""
    searches: dict[object, _Search] = {}
    starts = list[tuple[Found, _Search]]()

    def effort_left() -> int:
        return effort.stages - sum(each.spent for each in searches.values())

    machine = Machine.of(hardware)
    for rewrites in rewritings or _rewritings(program, hardware, effort):
        new = machine.rewritten(program, rewrites)
        sizes = tuple((each.name, len(list(nodes(each.values)))) for each in new.stages)
        is_same = rewrites == ("online",) and new is machine.rewritten(program, ())
        if sizes not in searches and not (is_same and not rewritings):
            search = searches[sizes] = _Search(new, rewrites, hardware, scales)
            starts += [(search.judged(x, {}), search) for x in search.seeds() if effort_left() > 0]
        if effort_left() <= 0:
            break
    starts.sort(key=lambda each: each[0].cycles)
    # A kernel of a few microseconds is not worth a long search.
    effort = dataclasses.replace(
        effort, stages=min(effort.stages, int(starts[0][0].cycles / effort.cycles))
    )
    ends = []
    for start, search in starts:
        if start.cycles <= effort.start_within * starts[0][0].cycles:
            ends.append(search.improved(start, search.spent + effort_left() // 2))
    others = [each for search in searches.values() for each in search.found.values()]
    return _varied(ends, others, effort.most)


def _rewritings(
    program: Program, hardware: Hardware, effort: Effort
) -> Sequence[tuple[Rewrite, ...]]:
    if (machine := Machine.of(hardware)).capability:
        return _ON_GPUS
    tiles = winograd.promising(machine.rewritten(program, ()), machine.vector_bytes)
    names = [winograd_of(sizes) for sizes, _ in tiles[: effort.winograds]]
    names += _REWRITINGS[: None if not names or tiles[0][1] > _FAR_AHEAD else 1]
    names = ["rows"] * program.has_several_results + names
    has_pairs = hardware.multiplies_bfloat16 and any(
        x.dtype == "bfloat16" for x in program.arguments
    )
    pairs = [("pairs",), ("pairs", "keep"), ("pairs", "flatten"), ("pairs", "im2col")] * has_pairs
    return [("online",), (), *pairs, *((each,) for each in names)]


def first_structure(program: Program, rewrites: tuple[Rewrite, ...], hardware: Hardware) -> Found:
    """Where a search would start, for a program that has been rewritten so."""
    search = _Search(program, rewrites, hardware)
    return search.judged(next(search.seeds()), {})


def seed_structures(program: Program, hardware: Hardware) -> Iterator[Found]:
    """Where a GPU's searches start, however slow those may be."""
    for rewrites in _ON_GPUS:
        search = _Search(Machine.of(hardware).rewritten(program, rewrites), rewrites, hardware)
        yield from (search.judged(each, {}) for each in search.seeds())


def _surcharge(structure: Structure, hardware: Hardware) -> float:
    """For more memory between its groups than its arguments have, and for a GPU's launches."""
    program = structure.program

    def size(buffers: Iterable[Buffer]) -> int:
        return sum(math.prod(map(program.typical, each.shape)) for each in buffers)

    held = size(x for each in structure.groups[:-1] for m in each.kept for x in m.stage.outputs)
    memory = STRUCTURES.memory_cost * math.log2(max(held / max(size(program.arguments), 1), 1))
    return (1 + memory) * (1 + GPU.launch_surcharge * bool(hardware.gpu and structure.groups[1:]))


def _varied(ends: Sequence[Found], others: Sequence[Found], most: int) -> list[Found]:
    """The searches' ends, and then the best that differ from them in what matters most."""
    ranked = [x for part in (ends, others) for x in sorted(part, key=lambda each: each.cycles)]
    chosen: dict[object, Found] = {}
    for each in (x for x in ranked if x.cycles <= STRUCTURES.within * ranked[0].cycles):
        main = each.structure.styles[by_work(each.structure.program)[0]]
        groups = tuple((len(group.members), group.slide) for group in each.structure.groups)
        chosen.setdefault(
            (each.rewrites, main.vector, main.row, main.packs, main.tensor, groups), each
        )
    found = list(chosen.values())[:most]
    # Winograd's form rounds more, and may fail the check whatever its knobs.
    if all(winograd_sizes(each.rewrites) for each in found):
        found += [each for each in ranked if not winograd_sizes(each.rewrites)][:1]
    return sorted(found, key=lambda each: each.cycles)


def _iterations(program: Program, stage: Stage) -> float:
    """Of its innermost loop."""
    most = max(steps(program, loops) for _, loops in with_loops(stage.values))
    return elements(program, stage) * most


class _Search:
    """Among the structures of one rewriting."""

    def __init__(
        self,
        program: Program,
        rewrites: tuple[Rewrite, ...],
        hardware: Hardware,
        scales: Floats | float = 1.0,
    ) -> None:
        self._scales, self._machine = scales, Machine.of(hardware)
        self._program, self._rewrites, self._hardware = program, rewrites, hardware
        self._writers = {x.name: n for n, each in enumerate(program.stages) for x in each.outputs}
        self._styles = styles_of(program, hardware)
        self._is_winograd = bool(winograd_sizes(rewrites))
        self._groups: dict[object, tuple[dict[Slot, int], float]] = {}
        self.found: dict[tuple[Style, ...], Found] = {}
        self.spent = 0
        """The stages that it has judged."""

    def seeds(self) -> Iterator[tuple[Style, ...]]:
        """For each vector axis of the heaviest stage, all stages fused but for those that each
        tile of its rows would compute again. Then the same with its sums in blocks, or with
        its scan in lockstep."""
        stages, heaviest = self._program.stages, by_work(self._program)[0]
        is_online = "online" in self._rewrites
        if self._hardware.gpu:
            yield from self._gpu_seeds(heaviest)
            return
        for first in self._styles[heaviest].usual[: 1 if self._is_winograd else None]:
            styles = self._following(heaviest, first)
            if not is_online:
                yield (apart := self._apart(styles, heaviest, first.row))
                if self._program.has_several_results:
                    yield self._together(apart)
            if reads_across(scan := stages[heaviest]):
                packs = tuple((name, True) for name, _ in first.packs)
                styles = [replace(each, fused=False) for each in styles]
                along = scan.axes.index(scan.scan)
                styles[heaviest] = replace(styles[heaviest], slide=along, packs=packs)
                yield tuple(styles)
            last = len(stages) - 1 if is_online else heaviest
            is_inner = is_online or last < len(stages) - 1
            if is_inner and len(stages[last].axes) < slide_count(stages[last]):
                styles[last] = replace(styles[last], fused=False, slide=len(stages[last].axes))
                yield self._apart(styles, heaviest, None)

    def _gpu_seeds(self, heaviest: int) -> Iterator[tuple[Style, ...]]:
        """One kernel for all the stages; one for each product; and one for each stage, which fits
        any GPU."""
        stages = self._program.stages
        for number, first in enumerate(self._styles[heaviest].usual[:2]):
            styles = [first if n == heaviest else x.usual[0] for n, x in enumerate(self._styles)]
            if "online" in self._rewrites and slide_count(stages[-1]) > len(stages[-1].axes):
                styles[-1] = replace(styles[-1], slide=len(stages[-1].axes))
            if reads_across(scan := stages[heaviest]):
                lockstep = replace(first, fused=False, slide=scan.axes.index(scan.scan))
                yield (*styles[:heaviest], lockstep, *styles[heaviest + 1 :])
            yield tuple(styles)
            if number == 0:
                yield self._packing(styles, stencil=heaviest)
                yield self._packing([replace(x, fused=x.slide is None) for x in styles])
                apart = self._packing([replace(x, fused=False) for x in styles])
                yield from (apart, tuple(replace(x, packs=(), slide=None) for x in apart))

    def _packing(self, styles: Sequence[Style], stencil: int | None = None) -> tuple[Style, ...]:
        """A product that is taken in blocks also copies what other kernels have computed. So does
        the stage of that number."""
        found = []
        for number, (own, style) in enumerate(zip(self._styles, styles, strict=True)):
            assert isinstance(own, GpuStyles)
            names = own.reused(style) if style.slide is not None or number == stencil else []
            apart = (
                x for x in names if x not in self._writers or not styles[self._writers[x]].fused
            )
            found.append(
                replace(style, packs=tuple((each, False) for each in apart)) if names else style
            )
        return tuple(found)

    def _apart(self, styles: Sequence[Style], main: int, row: int | None) -> tuple[Style, ...]:
        """A stage gets a group of its own unless its region moves with its group's tile: along
        that axis of the `main` stage, if they are in one group."""
        name, still = self._program.stages[main].name, set[str]()
        for stage in self._program.stages if self._is_winograd else ():
            # A tile would compute all of an axis along which its index wraps around.
            for node in (x for x in stage.loads if x.value.name in self._writers):
                if any(each.op == "floormod" for each in nodes(node.args[1:])):
                    still |= {node.value.name, stage.name}
        for group in Structure(self._program, styles, self._hardware.vector_bytes).groups:
            regions = {
                x.stage.name: own for x, own in zip(group.members, group.regions, strict=True)
            }
            reach = regions[name][row] if name in regions and row is not None else None
            axes = [n for n, _ in reach.slopes] if reach else range(len(group.extents))
            moves = (any(x and x.slope(n) for x in own for n in axes) for own in regions.values())
            still |= {each for each, is_moving in zip(regions, moves, strict=True) if not is_moving}
        pairs = zip(styles, self._program.stages, strict=True)
        return tuple(replace(x, fused=x.fused and stage.name not in still) for x, stage in pairs)

    def _together(self, styles: Sequence[Style]) -> tuple[Style, ...]:
        """From the last stage back, each is fused or else kept, where it then moves with its
        group's rows and doesn't dwarf that group's last stage."""
        program, found = self._program, list(styles)

        def suits(stage: Stage) -> bool:
            for group in Structure(program, found, self._hardware.vector_bytes).groups:
                for member, region in zip(group.members[:-1], group.regions, strict=False):
                    if member.stage.name == stage.name:
                        own, theirs = (_iterations(program, x.stage) for x in (member, group.last))
                        return own <= _DWARFS * theirs and any(x and x.slope(0) for x in region)
            return False

        for number, stage in reversed(list(enumerate(program.stages[:-1]))):
            if not suits(stage) and may_share_tiles(stage):
                found[number] = replace(styles[number], kept=True)
                if not suits(stage):
                    found[number] = replace(styles[number], fused=False)
        return tuple(found)

    def judged(self, styles: tuple[Style, ...], near: Mapping[Slot, int]) -> Found:
        if styles not in self.found:
            structure = Structure(self._program, styles, self._hardware.vector_bytes)
            parts = [self._tuned(structure, each, near) for each in structure.groups]
            knobs = {slot: value for own, _ in parts for slot, value in own.items()}
            cycles = sum(x for _, x in parts) * _surcharge(structure, self._hardware)
            self.found[styles] = Found(self._rewrites, structure, knobs, cycles)
            self.spent += len(styles) // MOST_MEMBERS
        return self.found[styles]

    def improved(self, best: Found, limit: int) -> Found:
        """By passes over the stages, the heaviest first, until `spent` reaches the limit. The first
        pass only changes what is fused."""
        for turn, number in itertools.product(range(3), by_work(self._program)):
            if self.spent >= limit:
                break
            own, name = self._styles[number], self._program.stages[number].name
            changes = own.other_fusion, own.other_packs, own.other_slides, own.other_vectors
            for change in (*changes, own.other_rows, own.other_packs) if turn else changes[:1]:
                old, groups = best.structure.styles, best.structure.groups
                if change == own.other_slides and all(x.last.stage.name != name for x in groups):
                    continue
                for style in change(old[number]) if self.spent < limit else ():
                    if not self._machine.is_valid(self._program.stages[number], style):
                        continue
                    other = self.judged((*old[:number], style, *old[number + 1 :]), best.knobs)
                    best = (
                        other if other.cycles < best.cycles * (1 - STRUCTURES.least_gain) else best
                    )
        return best

    def _tuned(
        self, structure: Structure, group: Group, near: Mapping[Slot, int]
    ) -> tuple[dict[Slot, int], float]:
        read = (x.value.name for each in group.members for x in each.stage.loads)
        if (key := (group, *map(structure.layouts.get, read))) not in self._groups:
            knobs = self._machine.knobs(structure, [group])
            self._groups[key] = descended(knobs, self._hardware, near, self._scales)
            self.spent += len(group.members)
        return self._groups[key]

    def _following(self, first: int, style: Style) -> list[Style]:
        """Each other stage's lanes run along the same data as a neighbour's, if they can.

        A later product is exempt, since it can broadcast what it reads.
        """
        stages, chosen, left = self._program.stages, {first: style}, [first]
        neighbours: list[list[tuple[int, dict[Var, Var]]]] = [[] for _ in stages]
        for number, stage in enumerate(stages):
            for node in stage.loads:
                if (writer := self._writers.get(node.value.name, number)) != number:
                    if stages[writer].places is not None:
                        continue
                    indices = zip(stages[writer].axes, node.args[1:], strict=True)
                    pairs = [
                        (a, x) for a, i in indices for x in sorted(i.free, key=lambda v: v.order)
                    ]
                    neighbours[writer].append((number, dict(pairs)))
                    neighbours[number].append((writer, {x: a for a, x in pairs}))
        while left:
            number = left.pop()
            for other, same in (each for each in neighbours[number] if each[0] not in chosen):
                own, axes = self._styles[other], stages[other].axes
                across = set(map(same.get, lane_axes(stages[number], chosen[number])))
                linked = (x for x in own.usual if x.vector is not None and axes[x.vector] in across)
                is_exempt = own.is_settled or (other > number and any(map(own.reused, own.usual)))
                chosen[other] = own.usual[0] if is_exempt else next(linked, own.usual[0])
                left.append(other)
        return [chosen.get(number, own.usual[0]) for number, own in enumerate(self._styles)]
