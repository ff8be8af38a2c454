"""Variants with random knobs, joined by their dispatch, on both sides of each boundary."""

import itertools

import numpy as np
import pytest
import tvm
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from harl.kernels.plan import Knob
from harl.measure.arguments import arguments_of
from harl.search_policies.engine.space import Space
from harl.search_policies.sketches.generated import generated_sketches
from harl.sizes.settings import RANGES
from harl.targets.hardware import hardware_of
from harl.tir.dispatch import dispatching
from harl.tir.operator import operator_of
from tests.helpers import this_machine


@pytest.mark.parametrize(
    "workload",
    [
        "gemm:1..30x40x24",
        "gemm:1..9x1..40x1..35",
        "conv2d:2..12x3..9x16x16",
        "layer_norm:1..5x1..70",
    ],
)
@settings(max_examples=1, phases=[Phase.generate])
@given(seed=st.integers(0, 2**16))
@pytest.mark.slow(after=1)
def test_each_variant_is_right_on_both_sides_of_each_boundary(workload, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(RANGES), "operator_cells", 3)
        operator, target = operator_of(workload), this_machine()
        variants, random, funcs = operator.variants(), np.random.default_rng(seed), []
    for variant in variants:
        sketches = generated_sketches(variant.mod, hardware_of(target), 0)
        sketch = sketches[random.integers(len(sketches))]
        knobs = Space(sketch.description).sample(8, random)[0]
        funcs.append(sketch.realise(knobs).candidate.mod["main"])
    assert len(funcs) > 1
    ours, plain = (
        tvm.tirx.build(each, target=target)["main"]
        for each in (dispatching(funcs, operator.ranges), operator.mod)
    )
    ends = [{end for each in variants for end in each.ranges[name]} for name in operator.ranges]
    for point in itertools.product(*ends):
        arguments = arguments_of(operator.mod, sizes=dict(zip(operator.ranges, point, strict=True)))
        data = [random.standard_normal(each.shape, np.float32) for each in arguments]
        actual, expected = ([tvm.runtime.tensor(each) for each in data] for _ in range(2))
        ours(*actual), plain(*expected)
        np.testing.assert_allclose(actual[-1].numpy(), expected[-1].numpy(), 1e-3, 1e-3)


@pytest.mark.parametrize("vectors", [3, 1, 6])
@pytest.mark.slow(after=1)
def test_the_last_vectors_are_right_at_each_count_of_columns(vectors):
    operator, target = operator_of("gemm:5x1..120x4"), this_machine()
    sketches = generated_sketches(operator.mod, hardware_of(target), 0)
    sketch = next(x for x in sketches if x.description.problem.structure.styles[-1].vector == 1)
    wanted = {x: vectors if x.knob is Knob.VECTORS else n for x, n in sketch._start.items()}
    mod = sketch.realise(sketch.description.problem.nearest(wanted)).candidate.mod
    kernel, random = tvm.tirx.build(mod, target=target)["main"], np.random.default_rng(0)
    for columns in range(1, 121):
        a, b, c = (
            random.standard_normal(x, np.float32) for x in [(5, 4), (4, columns), (5, columns)]
        )
        kernel(*(tensors := list(map(tvm.runtime.tensor, (a, b, c)))))
        np.testing.assert_allclose(tensors[-1].numpy(), a @ b, 1e-4, 1e-5)
