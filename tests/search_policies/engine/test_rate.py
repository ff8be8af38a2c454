import pytest

from harl.search_policies.engine.agent import Update
from harl.search_policies.engine.learners import pretrained
from harl.search_policies.engine.rate import RateController
from harl.search_policies.engine.settings import AGENT
from training.agent.rates import FIXED, KL_RULE


def rate_after(weights, kl, updates):
    controller, rate = RateController(weights), AGENT.rate
    for _ in range(updates):
        rate = controller.next_rate(rate, Update(kl, 0.1, 1.0, 0.5, 0.01, 0.05))
    return rate


def test_its_weights_decide_whether_the_rate_falls_stays_or_rises():
    low, usual, high = (rate_after(KL_RULE, AGENT.usual_kl * times, 1) for times in (0.3, 1, 3))
    assert high < usual == AGENT.rate < low
    assert rate_after(FIXED, 1.0, 9) == AGENT.rate


@pytest.mark.parametrize("kl", [0.0, 50.0])
@pytest.mark.parametrize("weights", [KL_RULE, pretrained()["rate"]])
def test_the_rate_stays_within_bounds_however_long_the_run(weights, kl):
    assert AGENT.lowest_rate <= rate_after(weights, kl, 1000) <= AGENT.highest_rate
