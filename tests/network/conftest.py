import pytest

import harl
from tests.measure.rpc.conftest import rack  # noqa: F401


@pytest.fixture
def tune(shared_workers):
    def quickly(model, inputs=None, target=None, **options):
        defaults = {"max_trials": 0, "seed": 0, "verbose": False}
        return harl.tune_network(model, inputs, target, **defaults | options)

    return quickly
