"""Stock sketches of a transposed convolution, which reads its input by phase."""

import numpy as np
import pytest
import tvm

from harl.search_policies.engine.space import Space
from harl.search_policies.meta_schedule.spaces import sketches_for
from harl.targets.hardware import hardware_of
from harl.tir.operator import operator_of
from tests.helpers import assert_same_output


@pytest.mark.slow
def test_no_candidate_computes_the_border_of_the_wrong_phase():
    """TVM factors the sum only where the threads outnumber the outputs so far."""
    target = tvm.target.Target({"kind": "llvm", "num-cores": 16})
    mod = operator_of("conv2d_transpose:2x17x67x1").mod
    sketch = sketches_for(mod, target, hardware_of(target))[1]
    assert "rfactor" in sketch.description.name
    rows = Space(sketch.description).sample(6, np.random.default_rng(0))
    made = list(filter(None, map(sketch.realise, rows)))
    assert made
    for each in made:
        assert_same_output(each.candidate.mod, mod)
