import math

import numpy as np

from harl.search_policies.engine.sketch_bandit import SketchBandit


def chosen(trials, scores=(0.0, 0.0), available=None):
    bandit = SketchBandit()
    for trial in trials:
        bandit.observe(*trial)
    available = np.array(available or [True] * len(scores))
    return set(bandit.choose(4, available, np.array(scores), [False] * len(scores)))


def test_a_new_best_lowers_what_earlier_trials_have_earned():
    assert chosen([(0, 2.0)] * 9 + [(1, 1.0), (1, 1.2), (1, 1.2)] * 3) == {1}


def test_a_failure_earns_nothing_whatever_else_its_sketch_has_found():
    assert chosen([(0, 1.0), *[(0, math.inf)] * 5, *[(1, 1.05)] * 6]) == {1}


def test_the_models_score_decides_between_sketches_with_equal_trials():
    trials = [(0, 1.0), (1, 1.0)] * 4
    assert chosen(trials, (-0.3, 0.0)) == {1}
    assert chosen(trials, (0.0, -0.3)) == {0}


def test_a_sketch_that_is_not_available_sets_no_standard():
    assert chosen([], (9.0, 0.0, -0.5), [False, True, True]) == {1}


def test_a_sketch_that_only_fails_gives_way_to_one_that_seems_far_slower():
    bandit = SketchBandit()
    for _ in range(3):
        bandit.observe(0, np.inf)
    assert bandit.choose(1, np.ones(2, bool), np.array([0, -0.7]), [False] * 2) == [1]
