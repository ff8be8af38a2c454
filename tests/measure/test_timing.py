"""On a simulated machine whose speed drifts by a factor of two."""

from pathlib import Path

import numpy as np
import pytest

from harl.core.goal import Goal
from harl.core.ranking import Ranking, Record
from harl.measure import timing
from harl.measure.device_runner import DeviceRunner
from harl.measure.timing_worker import Kernel, Setup


def timers(latencies, seed):
    rng, clock = np.random.default_rng(seed), iter(range(10**6))

    def timer(latency):
        return lambda: latency * (1.5 + 0.5 * np.sin(next(clock) / 40)) * rng.lognormal(0, 0.01)

    return [timer(latency) for latency in latencies]


@pytest.mark.parametrize(("latency", "rounds"), [(2.0, 2), (1.17, 4), (1.06, 8), (0.9, 14)])
def test_a_paired_timing_measures_the_ratio_and_ends_sooner_the_clearer_the_loss(latency, rounds):
    ours, theirs = timing.paired(*timers([latency, 1.0], 0))
    assert len(ours) == rounds
    assert timing.ratio(ours, theirs) == pytest.approx(latency, rel=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_timing_in_turn_finds_the_fastest_of_close_kernels(seed):
    samples = timing.in_turn(timers([1.04, 1.02, 1.0, 1.1, 1.03], seed), seconds=60)
    assert np.argsort(timing.latencies(samples))[:3].tolist() == [2, 1, 4]
    assert len(samples[3]) < len(samples[2])


def test_lucky_ties_leave_the_scale_alone_and_a_true_gain_becomes_the_incumbent(server):
    rng = np.random.default_rng(0)

    def timer(kernel):
        return lambda: (0.7 if kernel.id == "fast" else 1.0) * rng.lognormal(0, 0.05)

    class Simulated(DeviceRunner):
        def _call(self, _, method, *arguments):
            if method.__name__ == "paired":
                return timing.paired(*map(timer, arguments))
            return 1.0

    def measure(name):
        best = Kernel(ranking.incumbent.id, Path(), ranking.incumbent.latency_s)
        timed = runner.measure(Kernel(name, Path()), best)
        ranking.add(Record(name, [], timed.latency_s, margin=timed.margin))
        return timed.latency_s

    runner, ranking = Simulated(server, Setup([], 1), object), Ranking(Goal())
    ranking.add(Record("first", [], 1.0))
    ties = [measure(str(number)) for number in range(300)]
    assert np.median(ties[-50:]) > 0.8
    assert measure("fast") == pytest.approx(0.7 * np.median(ties[-9:]), 0.1)
    assert ranking.incumbent.id == "fast"
