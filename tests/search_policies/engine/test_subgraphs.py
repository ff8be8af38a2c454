import math

import numpy as np

from harl.search_policies.engine.subgraphs import SubgraphBandit


def rounds_of(latency_s, weights, rounds=60, flops=None, kinds=None):
    """`latency_s(subgraph, its rounds so far)`. Gives the order in which they were chosen."""
    count = len(weights)
    bandit = SubgraphBandit(flops or [1.0] * count, kinds or range(count))
    order = []
    for _ in range(rounds):
        order.append(chosen := bandit.choose(weights, [True] * count))
        bandit.observe(chosen, latency_s(chosen, order.count(chosen)))
    return order


def test_each_has_a_first_round_and_then_the_heavy_have_more():
    order = rounds_of(lambda *_: 1.0, [1, 12, 4])
    assert order[:3] == [1, 2, 0]
    light, heavy, middle = np.bincount(order)
    assert heavy > middle > light > 1


def test_rounds_go_to_the_subgraph_that_still_gains():
    order = rounds_of(lambda subgraph, n: 0.5 + 0.9**n if subgraph else 1.0, [1, 1], rounds=16)
    assert order.count(1) > 1.5 * order.count(0)


def test_rounds_go_to_the_subgraph_that_lags_behind_its_like():
    order = rounds_of(lambda *_: 1.0, [1, 1, 1], 15, flops=[8, 1, 1], kinds="aab")
    assert order.count(1) > order.count(2)


def test_a_subgraph_with_no_kernel_starves_no_other_and_none_left_is_none():
    assert rounds_of(lambda subgraph, _: 1.0 if subgraph else math.inf, [99, 1]).count(0) == 3
    assert SubgraphBandit([1], [0]).choose([1], [False]) is None


def test_a_light_subgraph_with_an_estimate_waits_while_a_heavy_one_has_rounds():
    bandit, order = SubgraphBandit([1.0] * 2, range(2)), []
    for _ in range(4):
        order.append(chosen := bandit.choose([1, 1], [True] * 2, [0.01, 1.0]))
        bandit.observe(chosen, [0.01, 1.0][chosen])
    assert order == [1] * 4


def test_the_next_round_goes_where_the_model_expects_the_larger_gain():
    for gains, wanted in (((0.01, 0.08), 1), ((0.08, 0.01), 0)):
        bandit = SubgraphBandit([1.0] * 2, range(2))
        for subgraph, gain in enumerate(gains):
            bandit.observe(subgraph, 1.0, gain)
        assert bandit.choose([1, 1], [True] * 2) == wanted
