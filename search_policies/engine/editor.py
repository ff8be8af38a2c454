"""The agent's walk among structures: where stages are computed, and how operands are stored."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from harl.core.hardware import Hardware
from harl.core.sketch import EditableSketch, Floats, HostSketch, Ints
from harl.cost_models.features import Described, Featuriser
from harl.search_policies.engine.adaptive_stopping import AdaptiveStopping
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.settings import EDITS
from harl.search_policies.engine.space import Space
from harl.search_policies.engine.walk import walk

Candidate = TypeVar("Candidate")
Rate = Callable[[Described], Floats]
_KNOWN = -1e3
"""The score of a structure that the search has met before."""


class EditScorer(Generic[Candidate]):
    """The `Scorer` of a walk among one schedule's edits. A structure has its best start's score.

    The identities of those that it makes are added to the `known` ones.
    """

    def __init__(
        self,
        sketch: EditableSketch[Candidate],
        decisions: Ints,
        hardware: Hardware,
        rate: Rate,
        known: set[Hashable],
    ) -> None:
        self._sketch, self._decisions, self._hardware = sketch, decisions, hardware
        self._rate, self._known = rate, known
        self._unedited = Featuriser(sketch.description, hardware)(decisions[None])
        self._least = float(rate(self._unedited)[0]) - EDITS.slack
        self._scored = {(0,) * sketch.edits.width: (self._unedited, self._least)}
        self.found: list[tuple[float, EditableSketch[Candidate]]] = []
        """The structures that lose less than the slack, with their scores."""

    def __call__(self, rows: Ints) -> tuple[Described, Floats]:
        described, scores = zip(*map(self._score, rows), strict=True)
        return Described.join(list(described)), np.array(scores)

    def _score(self, edits: Ints) -> tuple[Described, float]:
        if (key := tuple(edits.tolist())) not in self._scored:
            self._scored[key] = self._unedited, _KNOWN
            if sketch := self._sketch.edited(edits, self._decisions, self._known):
                self._known.add(sketch.identity)
                description = sketch.description
                described = Featuriser(description, self._hardware)(np.array(description.starts))
                best = int(np.argmax(scores := self._rate(described)))
                self._scored[key] = described[best : best + 1], float(scores[best])
                self.found += [(scores[best], sketch)] * int(scores[best] > self._least)
        return self._scored[key]


class Editor(Generic[Candidate]):
    """Of one task. It tries each edit of a sketch once."""

    def __init__(
        self,
        sketches: Sequence[HostSketch[Candidate]],
        hardware: Hardware,
        learners: Learners,
        rate: Rate,
    ) -> None:
        self._hardware, self._learners, self._rate = hardware, learners, rate
        self._known = {each.identity for each in sketches if isinstance(each, EditableSketch)}
        self._tried = defaultdict[Hashable, set[int]](set)

    def may_edit(self, sketch: EditableSketch[Candidate]) -> bool:
        return len(self._tried[sketch.identity]) < sketch.edits.width

    def edited(
        self, sketch: EditableSketch[Candidate], decisions: Ints
    ) -> list[EditableSketch[Candidate]]:
        """The most promising new structures that a short walk finds from this schedule."""
        tried, edits = self._tried[sketch.identity], sketch.edits
        choices = (replace(x, values=(0,)) if x.slot in tried else x for x in edits.choices)
        space = Space(replace(edits, choices=tuple(choices)))
        score = EditScorer(sketch, decisions, self._hardware, self._rate, self._known)
        starts = np.zeros((EDITS.tracks, edits.width), np.int64)
        stopping = AdaptiveStopping(window=EDITS.steps, max_steps=EDITS.steps)
        walked = walk(space, starts, score, self._learners.agent, stopping)
        alone = walked.visited[walked.visited.sum(axis=1) == 1]
        tried.update(alone.argmax(axis=1).tolist())
        self._learners.train_agent(space, walked.rollout)
        return [each for _, each in sorted(score.found, key=lambda each: -each[0])[: EDITS.kept]]
