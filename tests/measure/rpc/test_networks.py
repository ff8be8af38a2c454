"""A network's run whose only board freezes or dies. The time limit passes at a chosen check."""

import pytest
import torch
from torch import nn

import harl
from harl.build.workers import Worker
from harl.driver.network_build import NetworkBuilder
from harl.measure.rpc.settings import VISITS
from harl.measure.settings import BOARDS


@pytest.fixture
def board(rack):
    return rack.add()


@pytest.fixture
def run(tune, rack, board, monkeypatch, override):
    def tuned(check, then):
        def ran(builder, *arguments):
            if next(checks) == check:
                vars(builder.run.request)["began"] -= 3600
                then()
            return really_ran(builder, *arguments)

        checks, really_ran = iter(range(2)), NetworkBuilder._ran
        monkeypatch.setattr(NetworkBuilder, "_ran", ran)
        override(VISITS, overtime_s=0)
        model, x = nn.Linear(16, 32).eval(), torch.arange(128.0).view(8, 16) / 128
        net = tune(model, x, max_trials=1, time_limit_s=3600, rpc=rack.rpc)
        torch.testing.assert_close(net(x), model(x))
        return net

    return tuned


@pytest.fixture
def impatient(override):
    return lambda: override(BOARDS, waiting_s=0.1, shun_s=0, reply_s=0, connect_s=0.5)


@pytest.fixture
def foreign(monkeypatch):
    monkeypatch.setattr("harl.driver.network_build._runs_here", lambda _: False)


@pytest.mark.slow
def test_a_network_that_the_board_froze_under_is_checked_here(run, board, impatient, monkeypatch):
    def call(worker, timeout_s, method, *arguments):
        result = really_call(worker, timeout_s, method, *arguments)
        if method.__name__ == "prepare":
            board.freeze()
            impatient()
        return result

    really_call = Worker.call
    with pytest.warns(UserWarning, match="stopped answering|instead|for a trial|Waiting") as said:
        net = run(0, lambda: monkeypatch.setattr(Worker, "call", call))
    assert any("checked on this machine instead" in str(each.message) for each in said)
    assert (net.latency_s, net.trials) == (None, [])


@pytest.mark.filterwarnings("ignore:Waiting|The board")
@pytest.mark.parametrize("fault", ["freeze", "kill"])
def test_with_no_second_check_it_is_the_network_of_the_first(fault, run, board, impatient, foreign):
    with pytest.warns(UserWarning, match="the network that was checked before the trials"):
        net = run(1, lambda: (getattr(board, fault)(), impatient()))
    assert net.latency_s > 0
    assert len(net.trials) == 1


@pytest.mark.filterwarnings("ignore:Waiting")
def test_a_network_that_nothing_could_check_is_not_returned(run, board, impatient, foreign):
    with pytest.raises(harl.HarlError, match="was left to check the network on"):
        run(0, lambda: (board.kill(), impatient()))


def test_a_boards_trials_run_on_the_pool_that_its_export_brings(tune, rack, board):
    """Such a kernel names a function of that pool, and crashes a session that lacks it."""
    model, x = nn.Linear(256, 512).eval(), torch.randn(24, 256)
    net = tune(model, x, "llvm -num-cores=2", max_trials=2, rpc=rack.rpc)
    assert net._spec.own_pool
    assert [each.error for each in net.trials] == [None] * 2
    torch.testing.assert_close(net(x), model(x))
