import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from harl.core.hardware import Hardware
from harl.core.sketch import Choice, Sketch
from harl.cost_models.features import Featuriser
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.search import Search
from harl.search_policies.engine.space import Space
from tests.search_policies.engine.landscapes import Host, gemm

CPU = Hardware(2, 32)


def latency_s(proposal):
    """At best 1 ms, with a 2 x 32 tile of the second sketch, which the prior doesn't know."""
    distance = abs(np.log2(proposal.decisions[[2, 5]] / [2, 32])).sum()
    return 1e-3 * (1 + distance / 2) * (2 - proposal.sketch)


def run(seed, rounds):
    hosts = [Host(gemm()), Host(replace(gemm(), name="better"))]
    search, history = Search(hosts, CPU, Learners(seed)), []
    for _ in range(rounds):
        history += (batch := search.propose(8))
        search.observe((proposal, latency_s(proposal)) for proposal in batch)
    return history


def test_it_finds_the_optimum_and_favours_the_better_sketch():
    """About one seed in six stays at 3 x 32, which is two moves away."""
    histories = [run(seed, 10) for seed in range(3)]
    assert sum(min(map(latency_s, history)) == 1e-3 for history in histories) >= 2
    for history in histories:
        assert min(map(latency_s, history)) < 1.3e-3
        assert np.mean([proposal.sketch for proposal in history[-32:]]) > 0.8
        assert len({proposal.program for proposal in history}) == 80


def test_the_same_seed_and_timings_give_the_same_candidates():
    first, again, other = ([p.program for p in run(seed, 3)] for seed in (1, 1, 2))
    assert first == again != other


def test_results_may_come_late_out_of_order_fail_or_never_come():
    search = Search([Host(gemm())], CPU, Learners(0))
    early, lost, late = (search.propose(5) for _ in range(3))
    search.observe(zip(late[::-1], [None, 1e-3, 0.0, float("nan"), 2e-3], strict=True))
    search.observe((proposal, None) for proposal in early)
    proposals = early + lost + late + search.propose(5)
    assert len({proposal.program for proposal in proposals}) == 20
    assert all(0 < proposal.predicted_s < np.inf for proposal in proposals)


def test_a_run_ends_with_the_winners_neighbours():
    host = Host(gemm())
    search = Search([host], CPU, Learners(0))
    first = search.propose(6)
    search.observe(zip(first, [3e-3, 3e-3, 3e-3, 1e-3, 3e-3, 3e-3], strict=True))
    space = Space(host.description)
    after, legal = space.neighbours(first[3].decisions[None])
    neighbours = space.canonical(after[legal]).tolist()
    assert all(each.decisions.tolist() in neighbours for each in search.propose(5, progress=0.9))
    assert len(search.propose(len(neighbours) + 5, progress=0.9)) == len(neighbours) + 5


def test_a_small_space_is_tried_whole_and_then_ends():
    sketch = Sketch("blind", (), (Choice(0, tuple(range(30))), Choice(1, tuple(range(10)))), ())
    search = Search([Host(sketch, refuses=lambda row: row[1] == 3)], CPU, Learners(0))
    search.exclude([("blind", 0, 0)])
    tried = []
    while batch := search.propose(64):
        tried += [proposal.program for proposal in batch]
    assert len(set(tried)) == len(tried) == 30 * 9 - 1


def test_a_large_space_in_which_nothing_is_valid_ends():
    assert Search([Host(gemm(), refuses=lambda row: True)], CPU, Learners(0)).propose(4) == []


def test_the_engine_imports_no_tvm():
    from tests.helpers import ENVIRONMENT

    code = "import sys, harl.search_policies.engine.search; sys.exit('tvm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT).returncode == 0


@pytest.mark.parametrize("seed", range(3))
def test_it_expects_less_gain_once_timings_have_borne_out_the_prior(seed):
    search, gains = Search([Host(gemm())], CPU, Learners(seed)), []
    assert search.expected_gain(8) is None
    describe = Featuriser(gemm(), CPU)
    for _ in range(6):
        batch = search.propose(6)
        priors = describe(np.array([each.decisions for each in batch])).prior
        search.observe(zip(batch, np.exp(priors), strict=True))
        gains.append(search.expected_gain(8))
    assert 0 <= 2 * gains[-1] < gains[0] < 1
