"""How kernels are timed on a machine whose speed wanders.

One kernel's time can double within seconds, so kernels are only ever compared with one that ran a
moment before. A `Timer` takes one sample of one kernel, and gives seconds per call.
"""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence

Timer = Callable[[], float]

SAMPLE_S = 0.002
"""A kernel that is quicker than this is called several times for one sample."""
DUEL_S = 0.4
LOSER_S = 0.1
"""No more than this is spent on a contender that is behind, once it has had two rounds."""
GIVE_UP = {2: 1.25, 4: 1.10, 8: 1.02}
"""After this many rounds, a contender that is this much slower than the best is dropped."""
MAX_ROUNDS = 14
CLEAR_WIN = 2.5
"""In standard errors."""


def duel(contender: Timer, best: Timer) -> tuple[list[float], list[float]]:
    """Time two kernels in turn, for as long as the contender might be the faster."""
    ours: list[float] = []
    theirs: list[float] = []
    began = time.monotonic()
    for done in range(1, MAX_ROUNDS + 1):
        for timer, samples in [(best, theirs), (contender, ours)][:: 1 if done % 2 else -1]:
            samples.append(timer())
        slowdown, spent_s = ratio(ours, theirs), time.monotonic() - began
        lost = slowdown > GIVE_UP.get(done, math.inf) or (slowdown > 1 and spent_s > LOSER_S)
        if (lost and done > 1) or spent_s > DUEL_S:
            break
    return ours, theirs


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median of paired ratios. Of two, the lower: a disturbance only ever adds time."""
    if len(ours) <= 2:
        return min(ours) / min(theirs)
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=False))


class Noise:
    """How far a device's paired ratios scatter, pooled over its recent duels."""

    def __init__(self) -> None:
        self._steps: deque[float] = deque(maxlen=128)

    def note(self, ours: Sequence[float], theirs: Sequence[float]) -> None:
        ratios = [math.log(a / b) for a, b in zip(ours, theirs, strict=False)]
        self._steps.extend(abs(a - b) for a, b in itertools.pairwise(ratios))

    def margin(self, rounds: int) -> float:
        """The factor by which a contender must win a duel of this length to be clearly ahead."""
        # A normal variable's median step is 0.95 deviations, and a median's error 1.25 of a mean's.
        deviation = statistics.median(self._steps or [0]) / 0.95
        return math.exp(CLEAR_WIN * 1.25 * deviation / math.sqrt(rounds))

    @property
    def deafening(self) -> bool:
        """Whether even the longest duel can't tell kernels apart that differ by a quarter."""
        return len(self._steps) >= 3 * MAX_ROUNDS and self.margin(MAX_ROUNDS) > GIVE_UP[2]


def play_off(timers: Sequence[Timer], seconds: float) -> list[list[float]]:
    """Each kernel's samples. They run in turn; after half of the time, only the faster half."""
    samples: list[list[float]] = [[] for _ in timers]
    field = list(range(len(timers)))
    for _ in range(2):
        began, rounds = time.monotonic(), 0
        while not rounds or (rounds < 200 and time.monotonic() - began < seconds / 2):
            turn = rounds % len(field)
            for index in field[turn:] + field[:turn]:
                samples[index].append(timers[index]())
            rounds += 1
        field = standings(samples)[: max((len(field) + 1) // 2, 2)]
    return samples


def standings(samples: Sequence[Sequence[float]]) -> list[int]:
    """The kernels of a play-off, fastest first. Those that were dropped come last."""
    pace = max(samples, key=len)
    return sorted(range(len(samples)), key=lambda i: (-len(samples[i]), ratio(samples[i], pace)))
