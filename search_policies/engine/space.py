"""The schedules of one sketch, and the moves between them."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from harl.core.sketch import Choice, Head, Ints, Mask, Sketch, Tiling

NO_MOVE = -1


class Space:
    """All methods take and return batches of decision vectors, one in each row.

    Move `m` takes the smallest prime factor of slot `source[m]` to slot `sink[m]`. Where one of the
    two is `NO_MOVE`, the other is a choice: it steps down as the source, and up as the sink.
    """

    def __init__(self, sketch: Sketch) -> None:
        self.sketch = sketch
        moves = [
            (Head.TILING, source, sink)
            for tiling in sketch.tilings
            if tiling.extent > 1
            for source, sink in itertools.permutations(tiling.slots, 2)
        ]
        for choice in sketch.choices:
            if len(choice.values) > 1:
                moves += [(choice.head, choice.slot, NO_MOVE), (choice.head, NO_MOVE, choice.slot)]
        self.head, self.source, self.sink = np.array(sorted(moves), np.int64).reshape(-1, 3).T
        self.heads = [np.flatnonzero(self.head == head) for head in np.unique(self.head)]
        """The moves of each head that has any."""

        self._factors = {tiling: _prime_factors(tiling.extent) for tiling in sketch.tilings}
        self._primes = sorted({p for factors in self._factors.values() for p in factors})
        self._caps = np.full(sketch.width, np.iinfo(np.int64).max)
        for tiling in sketch.tilings:
            self._caps[tiling.slots[-1]] = tiling.max_innermost
        self._choices = {each.slot: each for each in sketch.choices if len(each.values) > 1}
        knobs = [x.slots for x in sketch.tilings if x.extent > 1] + [(x,) for x in self._choices]
        self._knobs = np.zeros((max(len(knobs), 1), sketch.width), bool)
        """[knob, slot]: those that it owns."""
        for number, slots in enumerate(knobs):
            self._knobs[number, slots] = True

    def size(self) -> int:
        """An upper bound on the number of schedules."""
        tilings = math.prod(
            math.comb(power + len(tiling.slots) - 1, power)
            for tiling, factors in self._factors.items()
            for power in factors.values()
        )
        return tilings * math.prod(len(choice.values) for choice in self.sketch.choices)

    def everything(self) -> Ints:
        """Each valid schedule. Ask `size` first."""
        options: list[list[tuple[int, ...]]] = []
        slots: list[int] = []
        for tiling in self.sketch.tilings:
            options.append(list(_factorings(tiling.extent, len(tiling.slots))))
            slots += tiling.slots
        for choice in self.sketch.choices:
            options.append([(value,) for value in choice.values])
            slots.append(choice.slot)
        rows = np.array([sum(row, ()) for row in itertools.product(*options)], np.int64)
        rows = rows[:, np.argsort(slots).astype(np.int64)]
        return rows[self.valid(rows)]

    def sample(self, count: int, rng: np.random.Generator) -> Ints:
        """Valid schedules, drawn evenly; fewer than `count` where the device's limits are tight."""
        draws = count * (16 if self.sketch.limits else 1)
        rows = np.ones((draws, self.sketch.width), np.int64)
        for tiling in self.sketch.tilings:
            self._sample_tiling(tiling, rows, rng)
        for choice in self.sketch.choices:
            rows[:, choice.slot] = rng.choice(choice.values, draws)
        return rows[self.valid(rows)][:count]

    def mixed(self, rows: Ints, donors: Ints, rng: np.random.Generator) -> Ints:
        """Each row with one to three knobs of a random donor. Invalid ones are left out."""
        picks = rng.integers(len(self._knobs), size=(len(rows), 3))
        picks = np.where(rng.random(picks.shape) < 0.4, picks, picks[:, :1])
        taken = self._knobs[picks].any(axis=1)
        rows = np.where(taken, rng.choice(donors, len(rows)), rows) if len(donors) else rows
        return rows[self.valid(rows)]

    def valid(self, rows: Ints) -> Mask:
        valid = np.asarray((rows <= self._caps).all(axis=-1))
        for limit in self.sketch.limits:
            valid &= sum(term(rows) for term in limit.terms) <= limit.most
        return valid

    def canonical(self, rows: Ints) -> Ints:
        """The same schedules, with each choice at the value that takes effect."""
        rows = self.sketch.clamped(rows) if self.sketch.clamped and len(rows) else rows.copy()
        for choice in self.sketch.choices:
            if choice.needs:
                rows[:, choice.slot] = _steps(choice, rows)[1]
        return rows

    def smallest_primes(self, rows: Ints) -> Ints:
        smallest = np.ones_like(rows)
        for prime in reversed(self._primes):
            smallest[rows % prime == 0] = prime
        return smallest

    def neighbours(self, rows: Ints) -> tuple[Ints, Mask]:
        """Where each move leads, indexed [row, move, slot], and which moves are legal."""
        after = np.repeat(rows[:, None], len(self.head), axis=1)
        moves = np.flatnonzero(self.head == Head.TILING)
        source, sink = self.source[moves], self.sink[moves]
        primes = self.smallest_primes(rows)[:, source]
        after[:, moves, source] //= primes
        after[:, moves, sink] *= primes
        legal = np.zeros(after.shape[:2], bool)
        legal[:, moves] = (primes > 1) & (after[:, moves, sink] <= self._caps[sink])
        for choice in self._choices.values():
            lower, now, higher = _steps(choice, rows)
            for ends, value in ((self.source, lower), (self.sink, higher)):
                move = np.argmax(ends == choice.slot)
                after[:, move, choice.slot], legal[:, move] = value, value != now
        if self.sketch.clamped:
            legal &= self._past_clamps(rows, after, legal)
        return after, legal & self.valid(after) if self.sketch.limits else legal

    def step(self, rows: Ints, after: Ints, moves: Ints) -> Ints:
        """Make one move of each head, indexed [row, head]. `after` comes from `neighbours`."""
        chosen = after[np.arange(len(rows))[:, None], moves]
        changes = (chosen - rows[:, None]) * (moves != NO_MOVE)[..., None]
        moved = rows + changes.sum(axis=1)
        # Moves that are each legal can break a limit together.
        return np.where(self.valid(moved)[:, None], moved, rows)

    def _past_clamps(self, rows: Ints, after: Ints, legal: Mask) -> Mask:
        """Lengthen each move in `after` that changes nothing. Gives those that then do."""
        before, is_idle = self.canonical(rows), legal.copy()
        for stride in (2, 4, 16, 0):
            tracks, moves = np.nonzero(is_idle)
            is_idle[tracks, moves] = (self.canonical(after[tracks, moves]) == before[tracks]).all(1)
            for move in np.flatnonzero(is_idle.any(axis=0)) if stride else ():
                choice, idle = (
                    self._choices[max(self.source[move], self.sink[move])],
                    is_idle[:, move],
                )
                places = np.searchsorted(choice.values, rows[idle, choice.slot])
                places += stride if self.source[move] == NO_MOVE else -stride
                after[idle, move, choice.slot] = np.take(choice.values, places, mode="clip")
        return ~is_idle

    def _sample_tiling(self, tiling: Tiling, rows: Ints, rng: np.random.Generator) -> None:
        for prime, power in self._factors[tiling].items():
            shares = rng.dirichlet(np.ones(len(tiling.slots)), len(rows))
            rows[:, tiling.slots] *= prime ** rng.multinomial(power, shares)
        innermost = tiling.slots[-1]
        while len(over := np.flatnonzero(rows[:, innermost] > tiling.max_innermost)):
            primes = self.smallest_primes(rows[over, innermost])
            rows[over, innermost] //= primes
            rows[over, rng.choice(tiling.slots[:-1], len(over))] *= primes


def _steps(choice: Choice, rows: Ints) -> tuple[Ints, Ints, Ints]:
    """A choice's next value down, its value, and its next value up, among those that exist."""
    values = np.array(choice.values)
    exists = np.ones((len(rows), len(values)), bool)
    for i, extent in enumerate(choice.needs):
        if extent is not None:
            exists[:, i] = extent(rows) > 1
    now = np.where(exists & (values <= rows[:, [choice.slot]]), values, values[0]).max(axis=1)
    lower = np.where(exists & (values < now[:, None]), values, values[0]).max(axis=1)
    above = exists & (values > now[:, None])
    return lower, now, np.where(above.any(axis=1), values[above.argmax(axis=1)], now)


def _prime_factors(number: int) -> Counter[int]:
    factors: Counter[int] = Counter()
    prime = 2
    while prime * prime <= number:
        if number % prime:
            prime += 1
        else:
            factors[prime] += 1
            number //= prime
    if number > 1:
        factors[number] += 1
    return factors


def _factorings(extent: int, levels: int) -> Iterator[tuple[int, ...]]:
    if levels == 1:
        yield (extent,)
        return
    powers = [[p**k for k in range(most + 1)] for p, most in _prime_factors(extent).items()]
    for first in map(math.prod, itertools.product(*powers)):
        for rest in _factorings(extent // first, levels - 1):
            yield (first, *rest)
