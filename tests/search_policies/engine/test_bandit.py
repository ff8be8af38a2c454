import numpy as np
import pytest

from harl.search_policies.engine.bandit import Bandit


def play(bandit, means, pulls, rng):
    chosen = []
    for _ in range(pulls):
        (arm,) = bandit.choose(1)
        bandit.reward(arm, float(np.clip(rng.normal(means[arm], 0.1), 0, 1)))
        chosen.append(arm)
    return np.array(chosen)


@pytest.mark.parametrize("seed", range(3))
def test_it_follows_a_best_arm_that_changes(seed):
    def share_after_the_change(window):
        rng, bandit = np.random.default_rng(seed), Bandit([0.5] * 3, window=window)
        assert (play(bandit, [0.7, 0.3, 0.3], 2000, rng)[-200:] == 0).mean() > 0.85
        return (play(bandit, [0.7, 0.3, 0.95], 600, rng)[-200:] == 2).mean()

    assert share_after_the_change(256) > 0.8
    assert share_after_the_change(10**6) < 0.2


def test_a_batch_mixes_arms_that_look_alike_and_skips_a_hopeless_one():
    assert set(Bandit([1.0, 0.95, 0.1]).choose(12)) == {0, 1}


def test_an_arm_that_is_used_up_is_not_chosen():
    assert Bandit([1.0, 0.1]).choose(3, np.array([False, True])) == [1, 1, 1]
