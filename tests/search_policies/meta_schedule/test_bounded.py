"""Neither a kernel nor the count of sketches grows exponentially with a program's stages."""

import numpy as np
import pytest
from tvm import te, topi

from harl.driver.settings import DRIVER
from harl.search_policies.engine.learners import Learners
from harl.search_policies.meta_schedule.search import TraceSearch
from harl.search_policies.meta_schedule.sketch import TraceSketch
from harl.search_policies.meta_schedule.spaces import sketches_for
from harl.targets.hardware import hardware_of
from harl.tir.blocks import size_of
from harl.tir.operator import operator_of
from tests.helpers import call, this_machine, tune


def stencils(count):
    first = last = te.placeholder((40, 60), name="image")
    for _ in range(count):
        shape = [int(size) - 2 for size in last.shape]
        last = cross(last, shape)
    return [first, last]


def cross(a, shape):
    return te.compute(
        shape, lambda y, x: a[y, x + 1] + a[y + 1, x] + a[y + 1, x + 2] - a[y + 2, x + 1]
    )


def squares(count):
    first = last = te.placeholder((8, 32))
    for _ in range(count):
        last = last * last + last
    return [first, last]


def reshapes(count):
    first = last = te.placeholder((24, 35, 11))
    for _ in range(count):
        last = topi.transpose(topi.reshape(last, (35, 11, 24)), (2, 0, 1)) + 1.0
    return [first, last]


def layers(count):
    inputs = [last := te.placeholder((8, 16))]
    for _ in range(count):
        inputs.append(te.placeholder((16, 16)))
        last = topi.matmul(last, inputs[-1])
    return [*inputs, last]


@pytest.mark.parametrize(
    "tensors", [stencils(7), squares(12), reshapes(8), layers(6)], ids=range(4)
)
@pytest.mark.slow(after=1)
def test_sketches_stay_few_and_their_kernels_small(tensors):
    mod, hardware = operator_of(tensors).mod, hardware_of(this_machine())
    sketches = sketches_for(mod, this_machine(), hardware)
    assert 0 < len(sketches) < 20
    search = TraceSearch(sketches, hardware, Learners(0, None))
    is_trace = np.array([isinstance(each, TraceSketch) for each in sketches])
    traced, unrolled = (
        max(size_of(each.candidate.mod["main"].body) for each in search.propose(count, among=among))
        for count, among in ((12, is_trace), (2, ~is_trace))
    )
    assert traced < 10 * size_of(mod["main"].body)
    assert unrolled < 100_000


@pytest.mark.usefixtures("shared_server")
def test_past_the_limit_the_default_schedule_serves_for_first_kernels_that_build_slowly(override):
    override(DRIVER, first_build_s=0.0, straggler_slowdown=0.0)
    tensors, x = stencils(1), np.arange(2400, dtype="float32").reshape(40, 60) ** 2 % 17
    result = tune(tensors, time_limit_s=1e-3, max_trials=None)
    assert not result.trials
    wanted = x[:-2, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - x[2:, 1:-1]
    np.testing.assert_array_equal(call(result.build(), result.schedule.mod["main"], [x]), wanted)
