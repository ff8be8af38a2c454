"""The round: choose sketches, walk, rank; then learn from what the hardware said."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from harl.core.hardware import Hardware
from harl.core.sketch import Floats, HostSketch, Ints, Mask, Realised
from harl.core.trial import Origin
from harl.cost_models.features import Described
from harl.search_policies.engine.adaptive_stopping import AdaptiveStopping
from harl.search_policies.engine.agent import Update
from harl.search_policies.engine.arm import Arm
from harl.search_policies.engine.bandit import Bandit
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.novelty import Novelty
from harl.search_policies.engine.settings import BANDIT, SEARCH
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
        self.sketches, self._learners, self._admits = sketches, learners, admits
        self._arms = [Arm(sketch.description, hardware, self._rate) for sketch in sketches]
        self._programs: set[Hashable] = set()
        self._novelty = Novelty()
        self._refusals = np.zeros(len(sketches), np.int64)
        self._best_s = np.inf
        self._update: Update | None = None
        with learners.alone():
            for arm in self._arms:
                arm.consider({Origin.CLIMB: arm.starts, arm.fresh_origin: arm.fresh(learners.rng)})
                self._climb(arm)
        promise = np.array([arm.scores.max(initial=-1e9) for arm in self._arms])
        shares = np.exp(promise - promise.max(initial=-1e9))
        spreads = np.array([BANDIT.listed_spread if a.listed_whole else 1 for a in self._arms])
        self._bandit = Bandit((shares**BANDIT.sharpness).tolist(), spreads=spreads)
        self.promise_s = float(
            np.exp(min((a.described.prior.min(initial=0) for a in self._arms), default=0))
        )
        """The prior's estimate for the best schedule."""

    def propose(
        self, count: int, progress: float = 0.0, among: Mask | bool = True
    ) -> list[Proposal[Candidate]]:
        """Up to `count` programs that were never proposed before. None left: an empty list.

        `progress` is the share of the run that is over, where the caller knows it. `among` says
        which sketches may serve.
        """
        batch: list[Proposal[Candidate]] = []
        walked = False
        with self._learners.alone():
            if progress >= SEARCH.descent_from and self._best_s < np.inf:
                self._descend(batch, count)
            while (
                len(batch) < count
                and (open_arms := (self._refusals < SEARCH.max_refusals) & among).any()
            ):
                pulls = Counter(self._bandit.choose(count - len(batch), open_arms))
                for index, wanted in pulls.most_common():
                    self._refresh(self._arms[index], with_walk=not walked)
                    walked = True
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
            share = self._best_s / fastest if (fastest := latencies_s.min()) < np.inf else 0.0
            for row in rows:
                arm.mark_tried(row)
                self._bandit.reward(index, share**BANDIT.sharpness)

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

    def _refresh(self, arm: Arm, *, with_walk: bool) -> None:
        """Renew an arm's shortlist. A walk is dear, so a round has one, for its favourite arm."""
        fresh = arm.fresh(self._learners.rng)
        if arm.listed_whole:
            arm.consider({Origin.LISTED: fresh})
            return
        arm.consider({Origin.RANDOM: fresh, Origin.NEIGHBOUR: arm.around(arm.elites()[:3])})
        if with_walk and len(arm.shortlist):
            known = np.concatenate([arm.elites(), arm.shortlist[::2]])[: SEARCH.tracks // 2]
            visited, scores = self._walk(arm, np.concatenate([known, fresh])[: SEARCH.tracks])
            best = np.argsort(-scores, kind="stable")[: 2 * SEARCH.shortlist]
            arm.consider({Origin.AGENT: visited[best]})
        self._climb(arm)

    def _walk(self, arm: Arm, starts: Ints) -> tuple[Ints, Floats]:
        result = walk(arm.space, starts, arm.score, self._learners.agent, AdaptiveStopping())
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
            self._refusals[index] = SEARCH.max_refusals
        while (
            len(batch) < size and len(arm.shortlist) and self._refusals[index] < SEARCH.max_refusals
        ):
            merit = arm.scores - self._novelty.cost(arm.described.features, len(batch))
            origin = arm.origins[pick := int(np.argmax(merit))]
            realised = self.sketches[index].realise(arm.take(pick))
            if realised is None or realised.program in self._programs:
                self._refusals[index] += not arm.listed_whole
                if (
                    realised is None
                    and self._refusals[index] % SEARCH.refusals_per_pull
                    == SEARCH.refusals_per_pull - 1
                ):
                    self._bandit.reward(index, 0.0)
                    return
                continue
            self._programs.add(realised.program)
            if not self._admits(realised.candidate):
                self._refusals[index] += SEARCH.max_refusals // SEARCH.max_turned_away
                self.observe([(Point(index, realised.decisions), None)])
                return
            self._refusals[index] = 0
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
