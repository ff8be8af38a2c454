"""Evolutionary search as Ansor and MetaSchedule have it, in HARL's space and with HARL's model."""

from typing import Any

import numpy as np

from harl.core.sketch import Ints, Mask
from harl.core.trial import Origin
from harl.search_policies.engine.arm import Arm
from harl.search_policies.engine.search import Point, Proposal, Search

POPULATION, GENERATIONS = 512, 4
"""Of each sketch that is evolved."""
SKETCHES = 4
"""The most promising ones are evolved in a round."""
EPSILON = 0.05
"""The share of trials that are drawn at random."""


def propose(
    self: Search[Any], count: int, progress: float = 0.0, among: Mask | bool = True
) -> list[Proposal[Any]]:
    """In the place of `Search.propose`: the schedules with the best predicted speed."""
    batch, rng = list[Proposal[Any]](), self._learners.rng

    def ranked() -> list[int]:
        order = np.argsort(-self._best_scores(), kind="stable")
        is_open = self._open_arms(among) & [len(each.shortlist) > 0 for each in self._arms]
        return [int(each) for each in order if is_open[each]]

    with self._learners.alone():
        self._edit(among)
        for number, index in enumerate(ranked()):
            if number < SKETCHES:
                _evolve(self._arms[index], rng)
            else:
                self._arms[index].consider({})
        while len(batch) < count and (indices := ranked()):
            if rng.random() >= EPSILON:
                self._fill(batch, indices[0], len(batch) + 1)
                continue
            index = int(rng.choice(indices))
            points = (Point(index, x) for x in self._arms[index].space.sample(1, rng))
            batch += filter(None, (self.propose_this(x, Origin.RANDOM) for x in points))
    return batch


def _evolve(arm: Arm, rng: np.random.Generator) -> None:
    """It starts from the fastest trials, the last round's survivors, and random schedules."""
    arm.consider({Origin.RANDOM: arm.fresh(rng)})
    for _ in range(0 if arm.listed_whole else GENERATIONS):
        fittest = np.concatenate([arm.elites(), arm.shortlist])
        chances = 1 / (4 + np.arange(len(fittest)))
        parents = rng.choice(fittest, POPULATION, p=chances / chances.sum())
        arm.consider({Origin.MUTATION: _children(arm, parents, fittest, rng)})


def _children(arm: Arm, parents: Ints, mates: Ints, rng: np.random.Generator) -> Ints:
    """A third each: by one move, with random values for a few knobs, and by crossover."""
    space, (moved, drawn, crossed) = arm.space, np.array_split(parents, 3)
    after, legal = space.neighbours(moved)
    moves = (rng.random(legal.shape) * legal).argmax(axis=1)
    stepped = after[np.arange(len(moved)), moves][legal.any(axis=1)]
    mutated = space.mixed(drawn, space.sample(len(drawn), rng), rng)
    return np.concatenate([stepped, mutated, space.mixed(crossed, mates, rng)])
