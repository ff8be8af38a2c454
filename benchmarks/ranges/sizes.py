"""The sizes that a range is judged at, and timing several sides at all of them."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from benchmarks.turns import PAUSE_S, paired
from harl.report.compare import turn_s
from harl.sizes.ranges import Ranges, Sizes

COUNT = 24
Calls = Mapping[str, Callable[[], object]]
Times = dict[str, list[float]]


def drawn(ranges: Ranges, seed: int) -> list[Sizes]:
    """Both ends; then evenly and evenly on a logarithmic scale by turns. Every third is prime."""
    random = np.random.default_rng(seed)

    def size(number: int, low: int, high: int) -> int:
        value = random.uniform(low, high + 1)
        value = math.exp(random.uniform(math.log(low), math.log(high + 1))) if number % 2 else value
        primes = [n for n in range(max(low, 2), high + 1) if all(n % d for d in range(2, n))]
        return int(value) if number % 3 else min(primes, key=lambda n: abs(n - value))

    ends = [{name: each[side] for name, each in ranges.items()} for side in (0, 1)]
    rest = [{name: size(n, *each) for name, each in ranges.items()} for n in range(COUNT - 2)]
    return sorted([*ends, *rest], key=lambda sizes: math.prod(sizes.values()))


def timed(heats: Sequence[Calls], rounds: int, group: int = 4) -> list[Times]:
    """A side's turn takes a few sizes, so that the pause for the last side's threads is shared."""
    times: list[Times] = [{side: [] for side in calls} for calls in heats]
    for first in range(0, len(heats), group):
        for side in list(heats[0]) * rounds:
            time.sleep(PAUSE_S)
            turn_s(heats[first][side])
            for calls, samples in zip(heats[first : first + group], times[first:], strict=False):
                samples[side].append(turn_s(calls[side]))
    return times


def over_fastest(times: Times, ours: str, peers: Sequence[str]) -> float:
    return paired(times[min(peers, key=lambda side: statistics.median(times[side]))], times[ours])


def summed_up(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
