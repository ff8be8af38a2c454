"""How kernels are timed on a machine whose speed wanders.

One kernel's time can double within seconds, so kernels are only ever compared with one that ran a
moment before. A `Timer` takes one sample of one kernel, and gives seconds per call.
"""

import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence

from harl.measure.settings import TIMING

Timer = Callable[[], float]


def paired(candidate: Timer, incumbent: Timer) -> tuple[list[float], list[float]]:
    """Time two kernels in turn, for as long as the candidate might be the faster."""
    ours: list[float] = []
    theirs: list[float] = []
    began = time.monotonic()
    for done in range(1, TIMING.pair_rounds + 1):
        for timer, samples in [(incumbent, theirs), (candidate, ours)][:: 1 if done % 2 else -1]:
            samples.append(timer())
        slowdown, spent_s = ratio(ours, theirs), time.monotonic() - began
        most = 1 if spent_s > TIMING.behind_s else dict(TIMING.give_up).get(done, math.inf)
        if (slowdown > most and done > 1) or spent_s > TIMING.pair_s:
            break
    return ours, theirs


def in_turn(timers: Sequence[Timer], seconds: float) -> list[list[float]]:
    """Each kernel's samples. After half of the time, only the faster half go on."""
    samples: list[list[float]] = [[] for _ in timers]
    running = list(range(len(timers)))
    for _ in range(2):
        began, rounds = time.monotonic(), 0
        while not rounds or (rounds < 200 and time.monotonic() - began < seconds / 2):
            turn = rounds % len(running)
            for index in running[turn:] + running[:turn]:
                samples[index].append(timers[index]())
            rounds += 1
        running.sort(key=latencies(samples).__getitem__)
        running = running[: max((len(running) + 1) // 2, 2)]
    return samples


def latencies(samples: Sequence[Sequence[float]]) -> list[float]:
    """As `paired_latencies`, but a kernel that was dropped stays behind the rest."""
    found = list(zip(paired_latencies(samples), map(len, samples), strict=True))
    rounds = max(map(len, samples))
    behind_s = 1.001 * max(seconds for seconds, count in found if count == rounds)
    return [s if count == rounds else max(s, behind_s) for s, count in found]


def paired_latencies(samples: Sequence[Sequence[float]]) -> list[float]:
    """Of kernels that ran in turn, by their ratios to one that ran in every round."""
    pace = max(samples, key=len)
    return [statistics.median(pace) * ratio(each, pace) for each in samples]


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median of paired ratios. Of two, the lower: a disturbance only ever adds time."""
    if len(ours) <= 2:
        return min(ours) / min(theirs)
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=False))


class Noise:
    """How far a device's paired ratios scatter, pooled over its recent timings."""

    def __init__(self) -> None:
        self._steps: deque[float] = deque(maxlen=128)

    def note(self, ours: Sequence[float], theirs: Sequence[float]) -> None:
        ratios = [math.log(a / b) for a, b in zip(ours, theirs, strict=False)]
        self._steps.extend(abs(a - b) for a, b in itertools.pairwise(ratios))

    def margin(self, rounds: int) -> float:
        """The factor by which a candidate must win so many rounds to be clearly ahead."""
        # A normal variable's median step is 0.95 deviations, and a median's error 1.25 of a mean's.
        deviation = statistics.median(self._steps or [0]) / 0.95
        return math.exp(TIMING.clear_win * 1.25 * deviation / math.sqrt(rounds))

    @property
    def too_high(self) -> bool:
        """Whether even the longest timing can't tell kernels apart that differ by a quarter."""
        return len(self._steps) >= 3 * TIMING.pair_rounds and self.margin(TIMING.pair_rounds) > 1.25
