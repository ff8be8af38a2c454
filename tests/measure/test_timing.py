"""On a simulated machine whose speed drifts by a factor of two."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from harl.measure import timing
from harl.measure.device_runner import Bench, Lead


def timers(latencies, seed):
    rng, clock = np.random.default_rng(seed), iter(range(10**6))

    def timer(latency):
        return lambda: latency * (1.5 + 0.5 * np.sin(next(clock) / 40)) * rng.lognormal(0, 0.01)

    return [timer(latency) for latency in latencies]


@pytest.mark.parametrize(("latency", "rounds"), [(2.0, 2), (1.17, 4), (1.06, 8), (0.9, 14)])
def test_a_duel_measures_the_ratio_and_ends_sooner_the_clearer_the_loss(latency, rounds):
    ours, theirs = timing.duel(*timers([latency, 1.0], 0))
    assert len(ours) == rounds
    assert timing.ratio(ours, theirs) == pytest.approx(latency, rel=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_a_play_off_finds_the_fastest_of_close_kernels(seed):
    samples = timing.play_off(timers([1.04, 1.02, 1.0, 1.1, 1.03], seed), seconds=60)
    assert timing.standings(samples)[:3] == [2, 1, 4]
    assert len(samples[3]) < len(samples[2])


def test_lucky_ties_leave_the_scale_alone_and_a_true_gain_takes_the_lead():
    rng = np.random.default_rng(0)

    def timer(kernel):
        return lambda: (0.7 if kernel.name == "fast" else 1.0) * rng.lognormal(0, 0.05)

    class Simulated(Bench):
        def _call(self, method, *arguments, **_):
            if method == "duel":
                return timing.duel(*map(timer, arguments))
            return {"check": (1.0, None), "play_off": [[1.0]]}.get(method)

    bench = Simulated(None, SimpleNamespace(arguments=[]), Lead())
    ties = [bench.measure(Path(str(number))).latency_s for number in range(300)]
    assert np.median(ties[-50:]) > 0.8
    assert bench.measure(Path("fast")).latency_s == pytest.approx(0.7 * np.median(ties[-9:]), 0.1)
    assert bench.lead.holder[0] == Path("fast")
