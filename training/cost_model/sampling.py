"""Which schedules of a program are timed: some at random, and most near the best."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import tvm

from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints
from harl.cost_models.features import Featuriser
from harl.cost_models.settings import PLAN
from harl.kernels.plan import Knobs
from harl.kernels.program import Program
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.search import Point, Proposal
from harl.search_policies.engine.space import Space
from harl.search_policies.meta_schedule.search import TraceSearch
from harl.search_policies.meta_schedule.sketch import TraceSketch
from harl.search_policies.meta_schedule.spaces import (
    AnySketch,
    added_spaces,
    sketches_of,
    stock_contexts,
)
from harl.search_policies.sketches.generated import generated_sketches
from harl.search_policies.sketches.plans.descent import descended
from harl.search_policies.sketches.plans.schedules import Scheduled, read, space_of
from harl.search_policies.sketches.plans.stored import StoredPlan
from harl.search_policies.sketches.plans.structures import structures_of
from harl.search_policies.sketches.settings import THOROUGH
from training.cost_model.timings import Drawn

Candidate = Proposal[Scheduled]
FIRST, SECOND = 26, 14
"""The schedules that are timed before anything is known of a program, and after those."""
STARTS, RANDOM, PROPOSED, STOCK = 16, 7, 8, 3
STOCK_EVERY = 10
"""One in so many programs also has stock traces timed, to put the two priors on one scale."""
COST_DEVIATION = 0.8
"""Of the logarithm of an event's cost, where other costs are drawn."""
SLOWEST, LONGEST = 5.0, 3.0
"""A schedule is left out if it is estimated to be so much slower than the best start, or to have
so much more code than the longest. Either would take much time and teach little."""
_EFFORT = replace(THOROUGH, stages=120, most=5)


class Sampler:
    def __init__(
        self, mod: tvm.IRModule, target: tvm.target.Target, hardware: Hardware, seed: int
    ) -> None:
        self._hardware, learners = hardware, Learners(seed)
        self._rng, sketches = learners.rng, list[AnySketch]()
        if hardware.gpu is not None:
            sketches += generated_sketches(mod, hardware, 0)
        elif not isinstance(program := read(mod), str):
            sketches += space_of(mod, hardware).sketches_from(self._plans(program))
        if seed % STOCK_EVERY == 0 or not sketches:
            spaces, context = added_spaces(mod, target, hardware), stock_contexts(mod, target)[0]
            sketches += sketches_of(context, spaces, hardware, len(sketches))
        self._sketches, self._search = sketches, TraceSearch(sketches, hardware, learners)
        self._is_stock = np.array([isinstance(each, TraceSketch) for each in sketches])
        self._is_own = ~self._is_stock | self._is_stock.all()
        self._spaces = [Space(each.description) for each in sketches]
        self._describers = [Featuriser(each.description, hardware) for each in sketches]
        starts = [
            describe(np.array(each.description.starts))
            for describe, each in zip(self._describers, sketches, strict=True)
            if each.description.starts
        ]
        self._slowest = min((x.prior[0] for x in starts), default=np.inf) + np.log(SLOWEST)
        self._longest = max((x.code_size[0] for x in starts), default=np.inf) * LONGEST

    def first(self) -> Iterator[tuple[Drawn, Candidate]]:
        search, count = self._search, 0
        for drawn, found in (
            (Drawn.START, self._new(self._starts(), STARTS)),
            (Drawn.RANDOM, self._new(self._random(), RANDOM)),
        ):
            for each in found:
                count += 1
                yield drawn, each
        stock = search.propose(STOCK, among=~self._is_own)
        for each in (*search.propose(FIRST - count, among=self._is_own), *stock):
            yield Drawn.SEARCH, each

    def second(self, timed: Sequence[tuple[Candidate, float]]) -> Iterator[tuple[Drawn, Candidate]]:
        self._search.observe(timed)
        ranked = [each for each, _ in sorted(timed, key=lambda each: each[1])]
        fastest = [each for each in ranked if self._is_own[each.sketch]][:4]
        points = (x for each in fastest * 4 * SECOND for x in self._mutations(each))
        for each in self._new(filter(self._is_worth_timing, points), SECOND - PROPOSED):
            yield Drawn.NEAR, each
        for each in self._search.propose(PROPOSED, among=self._is_own):
            yield Drawn.SEARCH, each

    def _scales(self) -> Floats:
        return self._rng.lognormal(0, COST_DEVIATION, len(vars(PLAN)))

    def _plans(self, program: Program) -> list[StoredPlan]:
        """One of each structure that the search finds, with today's costs and with others."""
        found: dict[object, StoredPlan] = {}
        for scales in (1.0, self._scales()):
            for each in structures_of(program, self._hardware, _EFFORT, scales=scales):
                key = each.rewrites, each.structure.styles
                found.setdefault(key, StoredPlan.of(each, self._hardware))
        return list(found.values())

    def _starts(self) -> Iterator[Point]:
        """Each sketch's own, and then those that would be the best if the costs were others."""
        descriptions = [each.description for each in self._sketches]
        yield from (
            Point(n, np.array(x)) for n, each in enumerate(descriptions) for x in each.starts
        )
        for number in self._turns(2 * STARTS):
            if isinstance(knobs := descriptions[number].problem, Knobs):
                near = dict(zip(knobs.values, descriptions[number].starts[0], strict=True))
                best, _ = descended(knobs, self._hardware, near, self._scales())
                yield Point(number, np.array(list(best.values()), np.int64))

    def _random(self) -> Iterator[Point]:
        for number in self._turns(4 * RANDOM):
            rows = self._spaces[number].sample(32, self._rng)
            yield from (Point(number, row) for row in self._worth_timing(number, rows)[:1])

    def _turns(self, count: int) -> list[int]:
        """Sketches at random. The first, which are the most promising, are the likeliest."""
        numbers = np.flatnonzero(self._is_own)
        chances = 1 / (1 + np.arange(len(numbers)))
        return list(self._rng.choice(numbers, count, p=chances / chances.sum()))

    def _mutations(self, point: Point) -> list[Point]:
        """One, unless it is invalid."""
        space = self._spaces[point.sketch]
        rows = space.mixed(point.decisions[None], space.sample(1, self._rng), self._rng)
        return [Point(point.sketch, row) for row in rows]

    def _is_worth_timing(self, point: Point) -> bool:
        return len(self._worth_timing(point.sketch, point.decisions[None])) > 0

    def _worth_timing(self, sketch: int, rows: Ints) -> Ints:
        described = self._describers[sketch](rows)
        is_quick = (described.prior <= self._slowest) & (described.code_size <= self._longest)
        return np.compress(is_quick, rows, axis=0)

    def _new(self, points: Iterable[Point], most: int) -> Iterator[Candidate]:
        return itertools.islice(filter(None, map(self._search.propose_this, points)), most)
