import time

import torch
from torch import nn

from harl.driver.proposer import Proposer
from tests.models import assert_same


def test_a_network_is_right_with_the_plans_that_a_worker_has_found(tune, monkeypatch):
    widths = range(24, 48, 2)
    model = nn.Sequential(*(nn.Linear(n, n + 2) for n in widths)).eval()
    adopted, adopt, start = [], Proposer.adopt, Proposer.start.func

    def noted(self, plans):
        adopted.append(plans)
        adopt(self, plans)
        assert start(self) is not None

    def slowly(self):
        time.sleep(0 if adopted else 0.5)
        return start(self)

    monkeypatch.setattr(Proposer, "adopt", noted)
    monkeypatch.setattr(Proposer, "start", property(slowly))
    net = tune(model, x := torch.randn(40, 24), max_workers=2)
    assert min(map(len, adopted)) > 0
    assert_same(net(x), model, [x])
