import numpy as np
import pytest

from harl.core.hardware import Hardware
from harl.cost_models.cpu.coefficients import MOST, factors
from harl.cost_models.cpu.plans import PlanFeatures
from harl.cost_models.settings import PLAN
from harl.search_policies.engine.space import Space
from harl.tir.operator import operator_of
from tests.search_policies.sketches.test_generated import sketch_of


@pytest.mark.parametrize("hardware", [Hardware(), Hardware(2, 32), Hardware(128, 64, 32)])
@pytest.mark.parametrize("workload", ["conv2d:9x9x24x40", "softmax:3x70000", "gemm:1x1x8"])
def test_each_cost_stays_near_that_set_by_hand_on_any_cpu(workload, hardware):
    sketch = sketch_of(operator_of(workload).mod, (), hardware).description
    rows = Space(sketch).sample(32, np.random.default_rng(0))
    found = factors(PlanFeatures(sketch.problem, hardware).stages(rows)[1])
    assert (abs(np.log(found)) <= MOST[:, None] + 1e-5).all()
    assert (found[:, :, list(vars(PLAN)).index("neighbours_line")] == 1).all()
    assert np.ptp(found[:, :, 0], axis=0).min() > 0
