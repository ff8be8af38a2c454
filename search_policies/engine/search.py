"""The round: choose sketches, walk, rank; then learn from what the hardware said."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from harl.core.hardware import Hardware
from harl.core.sketch import EditableSketch, Floats, HostSketch, Ints, Mask, Realised
from harl.core.trial import Origin
from harl.cost_models.features import Described
from harl.search_policies.engine.adaptive_stopping import AdaptiveStopping
from harl.search_policies.engine.agent import Update
from harl.search_policies.engine.arm import Arm
from harl.search_policies.engine.editor import Editor
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.novelty import Novelty
from harl.search_policies.engine.settings import BANDIT, EDITS, SEARCH
from harl.search_policies.engine.sketch_bandit import SketchBandit
from harl.search_policies.engine.walk import walk

Candidate = TypeVar("Candidate")


@dataclass(frozen=True)
class Point:
    """One schedule of one sketch."""

    sketch: int
    decisions: Ints


@dataclass(frozen=True)
class Proposal(Point, Generic[Candidate]):
    candidate: Candidate
    program: Hashable
    predicted_s: float
    traffic_bytes: int
    origin: Origin


class Search(Generic[Candidate]):
    """The search for one task, by ask and tell. Results may come late, out of order, or never.

    The same seed and the same results give the same proposals.
    """

    def __init__(
        self,
        sketches: Sequence[HostSketch[Candidate]],
        hardware: Hardware,
        learners: Learners,
        admits: Callable[[Candidate], bool] = lambda _: True,
    ) -> None:
        """A candidate that isn't admitted is never proposed, and counts as a failed trial."""
        self.sketches = list(sketches)
        """Those that were given, and then those that the agent has made of them."""
        self._hardware, self._learners, self._admits = hardware, learners, admits
        self._ancestors = list(range(len(sketches)))
        self._editor = Editor[Candidate](sketches, hardware, learners, self._rate)
        self._arms = [Arm(sketch.description, hardware, self._rate) for sketch in sketches]
        self._programs: set[Hashable] = set()
        self._novelty, self._bandit = Novelty(), SketchBandit()
        self._best_s = np.inf
        self._update: Update | None = None
        with learners.alone():
            for arm in self._arms:
                arm.consider({Origin.CLIMB: arm.starts, arm.fresh_origin: arm.fresh(learners.rng)})
                self._climb(arm)
        self.promise_s = float(
            np.exp(min((a.described.prior.min(initial=0) for a in self._arms), default=0))
        )
        """The prior's estimate for the best schedule."""

    def propose(
        self, count: int, progress: float = 0.0, among: Mask | bool = True
    ) -> list[Proposal[Candidate]]:
        """Up to `count` programs that were never proposed before. None left: an empty list.

        `progress` is the share of the run that is over, where the caller knows it. `among` says
        which of the given sketches may serve, with those that were made of them.
        """
        batch: list[Proposal[Candidate]] = []
        options = self._learners.options
        may_walk = options.walks
        with self._learners.alone():
            if progress >= SEARCH.descent_from and self._best_s < np.inf:
                self._descend(batch, count)
            elif count >= EDITS.least_batch and options.edits:
                self._edit(among)
            while len(batch) < count and (open_arms := self._open_arms(among)).any():
                scores, listed = self._best_scores(), [x.listed_whole for x in self._arms]
                pulls = Counter(self._bandit.choose(count - len(batch), open_arms, scores, listed))
                for index, wanted in pulls.most_common():
                    self._refresh(self._arms[index], with_walk=may_walk)
                    may_walk = False
                    self._fill(batch, index, len(batch) + wanted)
        return batch

    def propose_start(self) -> list[Proposal[Candidate]]:
        """The first start that a sketch names, unless it has been proposed or is not admitted."""
        points = (Point(n, arm.starts[0]) for n, arm in enumerate(self._arms) if len(arm.starts))
        proposal = next((self.propose_this(each, Origin.CLIMB) for each in points), None)
        return [proposal] if proposal and self._admits(proposal.candidate) else []

    def propose_this(
        self, point: Point, origin: Origin = Origin.INHERITED
    ) -> Proposal[Candidate] | None:
        """None if the host refuses it, or if it has been proposed before."""
        realised = self.sketches[point.sketch].realise(point.decisions)
        if realised is None or realised.program in self._programs:
            return None
        self._programs.add(realised.program)
        with self._learners.alone():
            return self._proposal(point.sketch, realised, origin)

    def observe(self, results: Iterable[tuple[Point, float | None]]) -> None:
        """Learn from latencies in seconds; None is a failed trial. Stored ones count too."""
        by_sketch: dict[int, list[tuple[Ints, float]]] = {}
        for point, latency_s in results:
            # No kernel takes no time. Such a reading says nothing about the schedule.
            if latency_s is None or 0 < latency_s < np.inf:
                by_sketch.setdefault(point.sketch, []).append(
                    (point.decisions, latency_s or np.inf)
                )
                self._best_s = min(self._best_s, latency_s or np.inf)
        for index, pairs in by_sketch.items():
            arm = self._arms[index]
            rows = arm.space.canonical(np.array([row for row, _ in pairs]))
            latencies_s = np.array([latency for _, latency in pairs])
            self._learners.model.add(self, arm.describe(rows), latencies_s)
            arm.note(rows, latencies_s)
            for row, latency_s in zip(rows, latencies_s, strict=True):
                arm.mark_tried(row)
                self._bandit.observe(index, latency_s)

    def expected_gain(self, count: int) -> float | None:
        """The share of the best latency that so many more trials are expected to save.

        None before the first timing.
        """
        leaders = Described.join([arm.described[: BANDIT.leaders] for arm in self._arms])
        if self._best_s == np.inf or not len(leaders.prior):
            return None
        with self._learners.alone():
            return self._learners.model.expected_gain(self, leaders, count)

    def exclude(self, programs: Iterable[Hashable]) -> None:
        """Never propose these programs: an earlier run has."""
        self._programs.update(programs)

    def take_update(self) -> Update | None:
        """How the agent's training went, if there was any since the last call."""
        update, self._update = self._update, None
        return update

    def _rate(self, schedules: Described) -> Floats:
        build = SEARCH.build_cost * np.log2(1 + schedules.code_size / SEARCH.cheap_code_size)
        scores: Floats = -self._learners.model.predict(self, schedules, SEARCH.optimism) - build
        return scores

    def _open_arms(self, among: Mask | bool) -> Mask:
        allowed = among if isinstance(among, bool) else among[self._ancestors]
        found: Mask = allowed & np.array(
            [x.refusals < SEARCH.max_refusals for x in self._arms], bool
        )
        return found

    def _best_scores(self) -> Floats:
        """Of each arm's untried schedules, under today's model."""
        parts = [arm.described[: BANDIT.leaders] for arm in self._arms]
        ends, every = np.cumsum([len(each.prior) for each in parts]), Described.join(parts)
        scores = self._rate(every) if ends[-1] else np.zeros(0)
        return np.array([each.max(initial=-1e9) for each in np.split(scores, ends[:-1])])

    def _edit(self, among: Mask | bool) -> None:
        """Let the agent change the fastest schedule's structure, and add the best as sketches."""
        is_open = self._open_arms(among)
        for index in np.argsort([arm.best_s for arm in self._arms], kind="stable").tolist():
            arm, sketch = self._arms[index], self.sketches[index]
            if arm.best_s > self._best_s * EDITS.within or not len(arm.elites()):
                return
            if (
                is_open[index]
                and isinstance(sketch, EditableSketch)
                and self._editor.may_edit(sketch)
            ):
                for each in self._editor.edited(sketch, arm.elites()[0]):
                    self.sketches.append(each)
                    self._ancestors.append(self._ancestors[index])
                    self._arms.append(new := Arm(each.description, self._hardware, self._rate))
                    new.consider(
                        {Origin.EDIT: np.concatenate([new.starts, new.around(new.starts)])}
                    )
                return

    def _refresh(self, arm: Arm, *, with_walk: bool) -> None:
        """Renew an arm's shortlist. A walk is dear, so a round has one, for its favourite arm."""
        fresh = arm.fresh(self._learners.rng)
        if arm.listed_whole:
            arm.consider({Origin.LISTED: fresh})
            return
        near, mutations = arm.around(arm.elites()[:3]), arm.mutations(self._learners.rng)
        arm.consider({Origin.NEIGHBOUR: near, Origin.MUTATION: mutations, Origin.RANDOM: fresh})
        if with_walk and len(arm.shortlist):
            known = np.concatenate([arm.elites(), arm.shortlist[::2]])[: SEARCH.tracks // 2]
            visited, scores = self._walk(arm, np.concatenate([known, fresh])[: SEARCH.tracks])
            best = np.argsort(-scores, kind="stable")[: 2 * SEARCH.shortlist]
            arm.consider({Origin.AGENT: visited[best]})
        self._climb(arm)

    def _walk(self, arm: Arm, starts: Ints) -> tuple[Ints, Floats]:
        stopping = AdaptiveStopping(by_advantage=self._learners.options.stop_by_advantage)
        result = walk(arm.space, starts, arm.score, self._learners.agent, stopping)
        self._update = self._learners.train_agent(arm.space, result.rollout)
        return result.visited, result.scores

    def _descend(self, batch: list[Proposal[Candidate]], size: int) -> None:
        """Add the fastest schedule's neighbours, whatever the model makes of them."""
        index = int(np.argmin([arm.best_s for arm in self._arms]))
        arm = self._arms[index]
        arm.narrow_to(arm.around(arm.elites()[:1]))
        if len(arm.shortlist):
            self._fill(batch, index, size)

    def _climb(self, arm: Arm) -> None:
        """A walk passes near the model's peaks; a few greedy steps reach them."""
        for _ in range(0 if arm.listed_whole else 2):
            arm.consider({Origin.CLIMB: arm.around(arm.shortlist[: SEARCH.climbers])})

    def _fill(self, batch: list[Proposal[Candidate]], index: int, size: int) -> None:
        """Add an arm's best schedules to the batch, until it has `size` or the shortlist ends."""
        arm = self._arms[index]
        if not len(arm.shortlist):
            arm.refusals = SEARCH.max_refusals
        while len(batch) < size and len(arm.shortlist) and arm.refusals < SEARCH.max_refusals:
            merit = arm.scores - self._novelty.cost(arm.described.features, len(batch))
            origin = arm.origins[pick := int(np.argmax(merit))]
            realised = self.sketches[index].realise(arm.take(pick))
            if realised is None or realised.program in self._programs:
                arm.refusals += not arm.listed_whole
                if realised is None and (arm.refusals + 1) % SEARCH.refusals_per_pull == 0:
                    self._bandit.observe(index, np.inf)
                    return
                continue
            self._programs.add(realised.program)
            if not self._admits(realised.candidate):
                arm.refusals += SEARCH.max_refusals // SEARCH.max_turned_away
                self.observe([(Point(index, realised.decisions), None)])
                return
            arm.refusals = 0
            batch.append(self._proposal(index, realised, origin))

    def _proposal(
        self, index: int, realised: Realised[Candidate], origin: Origin
    ) -> Proposal[Candidate]:
        arm = self._arms[index]
        applied = arm.space.canonical(realised.decisions[None])
        arm.mark_tried(applied[0])
        described = arm.describe(applied)
        self._novelty.note(described.features[0])
        predicted_s = float(np.exp(self._learners.model.predict(self, described)[0]))
        known = realised.candidate, realised.program, predicted_s, int(described.traffic[0])
        return Proposal(index, applied[0], *known, origin)
