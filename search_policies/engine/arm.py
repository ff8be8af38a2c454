"""One sketch under search: what was tried, and the best of what wasn't."""

import math
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints, Sketch
from harl.core.trial import Origin
from harl.cost_models.features import REGISTER_TILE, Described, Featuriser
from harl.search_policies.engine.settings import SEARCH
from harl.search_policies.engine.space import Space


class Arm:
    """Keeps a shortlist of untried schedules, best first."""

    def __init__(
        self, sketch: Sketch, hardware: Hardware, rate: Callable[[Described], Floats]
    ) -> None:
        self.space = Space(sketch)
        self.describe = Featuriser(sketch, hardware)
        self._rate = rate
        self._whole = self.space.everything() if self.space.size() <= SEARCH.small_space else None
        self._tried: set[bytes] = set()
        self._elites: list[tuple[float, tuple[int, ...]]] = []
        self.shortlist = np.zeros((0, sketch.width), np.int64)
        self.starts = np.array(sketch.starts, np.int64).reshape(len(sketch.starts), sketch.width)
        self.described = self.describe(sketch.outermost()[None])[:0]
        self.scores: Floats = np.zeros(0)
        self.origins: list[Origin] = []
        self.refusals = 0
        """The schedules in a row that the host has refused, or that were proposed before."""

    @property
    def listed_whole(self) -> bool:
        return self._whole is not None

    @property
    def best_s(self) -> float:
        return self._elites[0][0] if self._elites else math.inf

    def score(self, rows: Ints) -> tuple[Described, Floats]:
        described = self.describe(self.space.canonical(rows))
        return described, self._rate(described)

    def fresh(self, rng: np.random.Generator) -> Ints:
        """Schedules that owe nothing to the search so far."""
        return self.space.sample(SEARCH.samples, rng) if self._whole is None else self._whole

    @property
    def fresh_origin(self) -> Origin:
        return Origin.LISTED if self.listed_whole else Origin.RANDOM

    def elites(self) -> Ints:
        """The fastest schedules that were measured."""
        rows = [row for _, row in self._elites]
        return np.array(rows, np.int64).reshape(len(rows), self.space.sketch.width)

    def around(self, rows: Ints) -> Ints:
        after, legal = self.space.neighbours(rows)
        return after[legal]

    def mutations(self, rng: np.random.Generator) -> Ints:
        """Of its fastest schedules, with random values and with those of the others."""
        if not len(elites := self.elites()):
            return elites
        ranks = np.minimum(rng.geometric(0.5, (2, SEARCH.mutations)), len(elites)) - 1
        donors = self.space.sample(SEARCH.mutations, rng), elites
        pairs = zip(elites[ranks], donors, strict=True)
        return np.concatenate([self.space.mixed(rows, own, rng) for rows, own in pairs])

    def consider(self, batches: Mapping[Origin, Ints]) -> None:
        """Rank these and the shortlist under today's model, and keep the best."""
        rows = np.concatenate([self.shortlist, *batches.values()])
        origins = self.origins + [key for key, batch in batches.items() for _ in range(len(batch))]
        untried: dict[bytes, int] = {}
        for index, row in enumerate(applied := self.space.canonical(rows)):
            if (key := row.tobytes()) not in self._tried:
                untried.setdefault(key, index)
        self.shortlist = rows[list(untried.values())]
        self.origins = [origins[index] for index in untried.values()]
        if not untried:
            self.described, self.scores = self.described[:0], self.scores[:0]
            return
        self.described = self.describe(applied[list(untried.values())])
        self.scores = self._rate(self.described)
        self._keep(_varied_order(self.described.features, self.scores)[: SEARCH.shortlist])

    def narrow_to(self, rows: Ints) -> None:
        """Make the untried ones among these the whole shortlist."""
        self._keep(np.arange(0))
        self.consider({Origin.NEIGHBOUR: rows})

    def take(self, index: int) -> Ints:
        """Remove a schedule from the shortlist, for good."""
        row: Ints = self.space.canonical(self.shortlist[[index]])[0]
        self.mark_tried(row)
        self._keep(np.delete(np.arange(len(self.shortlist)), index))
        return row

    def mark_tried(self, row: Ints) -> None:
        self._tried.add(row.tobytes())

    def note(self, rows: Ints, latencies_s: Floats) -> None:
        measured = [
            (float(latency), tuple(row))
            for latency, row in zip(latencies_s, rows.tolist(), strict=True)
            if np.isfinite(latency)
        ]
        self._elites = sorted(self._elites + measured)[: SEARCH.elites]

    def _keep(self, indices: Ints) -> None:
        self.shortlist, self.origins = self.shortlist[indices], [self.origins[i] for i in indices]
        self.described, self.scores = self.described[indices], self.scores[indices]


def _varied_order(features: Floats, scores: Floats) -> Ints:
    """Best first, but so that no register tile crowds out the others.

    Many decision vectors are one program but for loops of one iteration. Such twins go last.
    """
    merit = scores.copy()
    seen: set[bytes] = set()
    tiles: Counter[bytes] = Counter()
    for index in np.argsort(-scores, kind="stable").tolist():
        if (whole := features[index].tobytes()) in seen:
            merit[index] -= 100
            continue
        seen.add(whole)
        tiles[tile := features[index, REGISTER_TILE].tobytes()] += 1
        merit[index] -= SEARCH.same_tile_cost * math.log2(tiles[tile])
    return np.argsort(-merit, kind="stable")
