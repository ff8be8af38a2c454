"""The most promising structures of a program, found by a local search on the cost model.

Each rewriting of the program starts from a few choices of vector axes. One stage's style is then
changed at a time, and each structure is judged by the best knobs that a quick descent finds for it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from harl.core.hardware import Hardware
from harl.cost_models.cpu.plans import PlanFeatures
from harl.kernels.expr import Expr, Var, nodes, terms_of
from harl.kernels.plan import Knob, Knobs, Slot, Threads
from harl.kernels.program import Program, Stage
from harl.kernels.rewrites import Rewrite, rewritten
from harl.kernels.structure import (
    Group,
    Structure,
    Style,
    folds_along,
    lane_axes,
    packed_buffer,
    row_axes,
    slide_count,
    vector_axes,
)
from harl.kernels.work import elements, steps, with_loops, work
from harl.search_policies.sketches.settings import STRUCTURES

_REWRITINGS: tuple[tuple[Rewrite, ...], ...] = (
    (),
    ("keep",),
    ("recompute",),
    ("factor",),
    ("split",),
)
Styles = tuple[Style, ...]


@dataclass(frozen=True)
class Found:
    rewrites: tuple[Rewrite, ...]
    structure: Structure
    knobs: dict[Slot, int]
    cycles: float


def structures_of(program: Program, hardware: Hardware, effort: int) -> list[Found]:
    """Best first. `effort` is how many stages may be judged, over all the structures."""
    searches: dict[object, _Search] = {}
    for rewrites in _REWRITINGS:
        new = rewritten(program, rewrites, hardware.cores)
        sizes = tuple((each.name, len(list(nodes(each.values)))) for each in new.stages)
        searches.setdefault(sizes, _Search(new, rewrites, hardware))
    starts = sorted(
        ((search.judged(seed), search) for search in searches.values() for seed in search.seeds()),
        key=lambda each: each[0].cycles,
    )
    best = []
    for start, search in starts:
        left = effort - sum(each.spent for each in searches.values())
        if start.cycles < STRUCTURES.start_within * starts[0][0].cycles:
            best.append(search.improved(start, search.spent + left // 2))
    others = sorted(
        (x for each in searches.values() for x in each.found.values()), key=lambda x: x.cycles
    )
    return _varied(sorted(best, key=lambda each: each.cycles), others)


def _varied(best: Sequence[Found], others: Sequence[Found]) -> list[Found]:
    """The searches' ends, and then the best of those that differ from them in what weighs most."""
    chosen: dict[object, Found] = {}
    for each in (*best, *others):
        program, styles = each.structure.program, each.structure.styles
        main = styles[_by_weight(program)[0]]
        groups = tuple((len(x.members), x.slide) for x in each.structure.groups)
        if each.cycles < STRUCTURES.within * best[0].cycles:
            chosen.setdefault((each.rewrites, main.vector, main.row, main.packs, groups), each)
    return sorted(list(chosen.values())[: STRUCTURES.most], key=lambda each: each.cycles)


def _by_weight(program: Program) -> list[int]:
    weights = [work(program, each) * elements(program, each) for each in program.stages]
    return sorted(range(len(weights)), key=lambda number: -weights[number])


class _Search:
    def __init__(self, program: Program, rewrites: tuple[Rewrite, ...], hardware: Hardware) -> None:
        self._program, self._rewrites, self._hardware = program, rewrites, hardware
        self._order = _by_weight(program)
        self._writers = {x.name: n for n, each in enumerate(program.stages) for x in each.outputs}
        self._groups: dict[object, tuple[dict[Slot, int], float]] = {}
        self.found: dict[Styles, Found] = {}
        self.spent = 0

    def seeds(self) -> Iterator[Styles]:
        """For each vector axis of the heaviest stage, with all stages fused that follow a tile."""
        stages, heaviest = self._program.stages, self._order[0]
        for vector in self._vectors(stages[heaviest]):
            vectors = self._followed(heaviest, vector)
            styles = tuple(self._style(each, vectors[n]) for n, each in enumerate(stages))
            yield self._with_whole_stages_apart(styles)

    def judged(self, styles: Styles, near: Found | None = None) -> Found:
        if styles not in self.found:
            structure = Structure(self._program, styles, self._hardware.vector_bytes)
            parts = [
                self._tuned(structure, each, near.knobs if near else {})
                for each in structure.groups
            ]
            knobs = {slot: value for own, _ in parts for slot, value in own.items()}
            self.found[styles] = Found(self._rewrites, structure, knobs, sum(x for _, x in parts))
            self.spent += len(styles) // 16
        return self.found[styles]

    def improved(self, best: Found, limit: int) -> Found:
        for _ in range(2):
            start = best
            for number in self._order:
                for change in self._changes(number):
                    old = best.structure.styles
                    is_last = any(
                        x.last.stage.name == self._program.stages[number].name
                        for x in best.structure.groups
                    )
                    is_moot = change.__name__ == "slides" and not is_last
                    for style in change(old[number]) if self.spent < limit and not is_moot else ():
                        other = self.judged((*old[:number], style, *old[number + 1 :]), best)
                        best = other if other.cycles < best.cycles * 0.995 else best
            if best is start:
                break
        return best

    def _changes(self, number: int) -> list[Callable[[Style], Iterator[Style]]]:
        stage = self._program.stages[number]

        def vectors(old: Style) -> Iterator[Style]:
            for each in self._vectors(stage):
                if (new := self._style(stage, each)).vector != old.vector:
                    yield replace(new, fused=old.fused, slide=old.slide)

        def rows(old: Style) -> Iterator[Style]:
            return (replace(old, row=each) for each in self._rows(stage, old)[:3])

        def fusion(old: Style) -> Iterator[Style]:
            yield replace(old, fused=not old.fused)

        def slides(old: Style) -> Iterator[Style]:
            axes = [n for n in range(len(stage.axes)) if n != old.vector][:3]
            blocked = range(len(stage.axes), slide_count(stage))
            return (replace(old, slide=each) for each in (None, *axes, *blocked))

        def packs(old: Style) -> Iterator[Style]:
            for name in self._reused(stage, old):
                others = [each for each in old.packs if each[0] != name]
                for own in ([], [(name, False)], [(name, True)]):
                    yield replace(old, packs=tuple(sorted([*others, *own])))

        return [fusion, packs, slides, vectors, rows, packs]

    def _vectors(self, stage: Stage) -> list[int | None]:
        """The usual choice first. None stands for its reductions' steps, or for no vectors."""
        sizes = [self._program.typical(each.extent) for each in stage.axes]
        usable = [n for n in vector_axes(stage) if sizes[n] > 1]
        ends = [each.args[-1].free for each in stage.loads if each.args[1:]]

        def merit(number: int) -> float:
            adjacent = (number == len(sizes) - 1) + sum(stage.axes[number] in x for x in ends) / (
                len(ends) or 1
            )
            return min(sizes[number] / self._hardware.lanes(4), 1) * (1 + adjacent)

        found: list[int | None] = [
            *sorted(usable, key=lambda n: (-merit(n), -n))[: STRUCTURES.vector_axes]
        ]
        across = lane_axes(stage, Style(along=True)) if folds_along(stage) else frozenset()
        if (adjacent := sum(bool(each & across) for each in ends)) or not found:
            reads_across = found and any(stage.axes[found[0] or 0] in each for each in ends)
            found.insert(len(found) if reads_across or not adjacent else 0, None)
        return found

    def _followed(self, first: int, vector: int | None) -> list[int | None]:
        """Each stage's vector axis: if it can be, the one that its neighbours' lanes run along."""
        stages, chosen = self._program.stages, {first: vector}
        edges: list[list[tuple[int, dict[Var, Var]]]] = [[] for _ in stages]
        for number, stage in enumerate(stages):
            for node in stage.loads:
                if (writer := self._writers.get(node.value.name, number)) != number:
                    pairs = [
                        (a, x)
                        for a, i in zip(stages[writer].axes, node.args[1:], strict=True)
                        for x in i.free
                    ]
                    edges[writer].append((number, dict(pairs)))
                    edges[number].append((writer, {x: a for a, x in pairs}))
        left = [first]
        while left:
            number = left.pop()
            across = lane_axes(stages[number], self._lanes(stages[number], chosen[number]))
            for other, same in (each for each in edges[number] if each[0] not in chosen):
                options, axes = self._vectors(stages[other]), stages[other].axes
                linked = (n for n in options if n is not None and axes[n] in map(same.get, across))
                is_product = any(
                    self._reused(stages[other], self._lanes(stages[other], n)) for n in options
                )
                chosen[other] = (
                    options[0] if is_product and other > number else next(linked, options[0])
                )
                left.append(other)
        return [
            chosen[n] if n in chosen else self._vectors(each)[0] for n, each in enumerate(stages)
        ]

    def _lanes(self, stage: Stage, vector: int | None) -> Style:
        return Style(vector, along=vector is None and folds_along(stage), fused=True)

    def _style(self, stage: Stage, vector: int | None) -> Style:
        """Arguments that it uses many times are packed, if their lanes are not adjacent."""
        style = self._lanes(stage, vector)
        across, reused = lane_axes(stage, style), self._reused(stage, style)
        apart = {
            node.value.name
            for node in stage.loads
            if any(not index.free.isdisjoint(across) for index in node.args[1:-1])
        }
        packs = tuple(
            (name, False) for name in reused if name in apart and name not in self._writers
        )
        return replace(style, row=next(iter(self._rows(stage, style))), packs=packs)

    def _reused(self, stage: Stage, style: Style) -> list[str]:
        """The operands that are loaded as vectors, each element several times."""
        program, across, uses = self._program, lane_axes(stage, style), dict[str, float]()
        for node, loops in with_loops(stage.values):
            if (
                node.op == "load"
                and loops
                and node.free & across
                and packed_buffer(stage, node.value.name)
            ):
                size = np.prod([program.typical(each) for each in node.value.shape])
                count = elements(program, stage) * steps(program, loops) / size
                uses[node.value.name] = uses.get(node.value.name, 0) + count
        return sorted(name for name, count in uses.items() if count >= STRUCTURES.pack_from)

    def _rows(self, stage: Stage, style: Style) -> list[int | None]:
        """The axes along which rows share the most loads, or can be transposed, come first."""
        program, across = self._program, lane_axes(stage, style)
        loads = [
            (x, steps(program, loops)) for x, loops in with_loops(stage.values) if x.op == "load"
        ]

        def merit(number: int) -> tuple[float, int]:
            axis, shared = stage.axes[number], 0.0
            for node, count in loads:
                shifted = any(
                    axis in i.free and len(terms_of(i)[0]) + bool(terms_of(i)[1]) > 1
                    for i in node.args[1:]
                )
                turned = axis in _last(node).free and _last(node).free.isdisjoint(across)
                is_vector = not node.free.isdisjoint(across)
                shared += (
                    count * is_vector * max(axis not in node.free, 0.5 * shifted, 0.7 * turned)
                )
            shared += number == len(stage.axes) - 1 and style.vector is not None
            return (shared + 0.01) * (1 - 1 / min(program.typical(axis.extent), 12)), number

        return [
            *sorted((n for n in row_axes(stage) if n != style.vector), key=merit, reverse=True)
        ] or [None]

    def _with_whole_stages_apart(self, styles: Styles) -> Styles:
        """A stage that every tile needs whole would be computed again by each."""
        structure = Structure(self._program, styles, self._hardware.vector_bytes)
        whole = {
            member.stage.name
            for group in structure.groups
            for member, region in zip(group.members, group.regions, strict=True)
            if not any(each and each.slopes for each in region)
        }
        pairs = zip(styles, self._program.stages, strict=True)
        return tuple(replace(style, fused=stage.name not in whole) for style, stage in pairs)

    def _tuned(
        self, structure: Structure, group: Group, near: dict[Slot, int]
    ) -> tuple[dict[Slot, int], float]:
        """A descent, whose every round tries all changes of one knob, and some of several."""
        read = (x.value.name for each in group.members for x in each.stage.loads)
        key = group, tuple(map(structure.layouts.get, read))
        if key in self._groups:
            return self._groups[key]
        self.spent += len(group.members)
        knobs = Knobs(structure, [group], self._hardware.cores)
        cycles_of, values = PlanFeatures(knobs, self._hardware).cycles, list(knobs.values.values())
        wanted = (near.get(slot, _usual(slot, own)) for slot, own in knobs.values.items())
        best = np.array(
            [min(own, key=lambda x: abs(x - n)) for own, n in zip(values, wanted, strict=True)],
            np.int64,
        )
        moves, rng, rows = _moves(knobs), np.random.default_rng(0), best[None]
        for turn in range(STRUCTURES.rounds):
            # Small tiles would cut the register tiles short, so those are chosen first.
            tilings = _tilings(knobs, rows[-1], rng) if turn or near else rows
            rows = np.vstack([best, rows, tilings, np.where(moves >= 0, moves, best)])
            cycles = cycles_of(rows)
            order = np.argsort(cycles, kind="stable")
            start, best, lowest = best, rows[order[0]], float(cycles[order[0]])
            if lowest > 0.995 * cycles[0] and (turn or near):
                break
            # Gains in different knobs mostly add up, so the next round tries them together.
            together, rows = [best], rows[order[: np.searchsorted(cycles[order], cycles[0])]]
            for row in rows[1:64]:
                if not ((row != start) & (together[-1] != start)).any():
                    together.append(np.where(row != start, row, together[-1]))
            rows = np.array(together)
        self._groups[key] = dict(zip(knobs.values, best.tolist(), strict=True)), lowest
        return self._groups[key]


def _last(node: Expr) -> Expr:
    return node.args[-1]


def _usual(slot: Slot, values: Sequence[int]) -> int:
    usual = {
        Knob.ROWS: 4,
        Knob.VECTORS: 2,
        Knob.UNROLL: 1,
        Knob.THREADS: Threads.RUNS,
        Knob.STEP: 8,
    }
    return (
        values[max(len(values) - 3, 0) if values[-1] > 64 else -1]
        if slot.knob is Knob.TILE
        else usual.get(slot.knob, 0)
    )


def _moves(knobs: Knobs) -> np.ndarray:
    """Each sets one knob, or a register tile's two. The others are -1."""
    slots = {slot: number for number, slot in enumerate(knobs.values)}
    moves = []
    for slot, values in knobs.values.items():
        other = slot._replace(knob=Knob.VECTORS)
        pairs = [{slot: value} for value in values]
        if slot.knob is Knob.ROWS and other in slots:
            tiles = itertools.product(values, knobs.values[other])
            pairs += [{slot: a, other: b} for a, b in tiles if 12 <= a * b < 30]
        for pair in pairs:
            moves.append(np.full(len(slots), -1))
            moves[-1][[slots[each] for each in pair]] = list(pair.values())
    return np.array(moves, np.int64).reshape(len(moves), len(slots))


def _tilings(knobs: Knobs, start: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random tiles, since a descent can't trade one axis for another."""
    rows = np.tile(start, (STRUCTURES.tilings, 1))
    for number, (slot, values) in enumerate(knobs.values.items()):
        if slot.knob in (Knob.TILE, Knob.STEP, Knob.COLUMNS_FIRST, Knob.THREADS):
            kinds = [start[number], values[-1], values[0], rng.choice(values, len(rows))]
            shares = [0.7, 0.1, 0, 0.2] if slot.knob is Knob.THREADS else [0.25, 0.25, 0.15, 0.35]
            rows[:, number] = np.choose(
                rng.choice(len(kinds), len(rows), p=shares), np.broadcast_arrays(*kinds)
            )
    return rows
