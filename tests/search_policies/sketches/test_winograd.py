"""Winograd's tiles on data that they can't take: each output is judged by its own terms."""

import numpy as np
import pytest
import tvm

from harl.tir.operator import operator_of
from tests.helpers import call, this_machine
from tests.search_policies.sketches.test_generated import NARROW, WIDE, first_of, sketch_of

NO_DATA = np.nan, np.inf, -np.inf, 1e30, -3.4e38, -9999, 65535


def hard_images(shape):
    """With the channels last."""
    rng = np.random.default_rng(0)
    yield np.maximum(rng.standard_normal(shape), 0)
    middle = tuple(size // 2 for size in shape)
    corner, half = (0,) + (-1,) * (len(shape) - 2), np.s_[:, : shape[1] // 2]
    for value in (*NO_DATA, 0):
        for where in (middle, corner, half, rng.random(shape) < 0.003):
            image = rng.standard_normal(shape)
            image[where] = value
            yield image


def hard_filters(shape):
    """The first tap and the last meet the border's zeros."""
    rng = np.random.default_rng(1)
    for value in NO_DATA:
        for where in (0, -1):
            filters = rng.standard_normal(shape)
            filters.flat[where] = value
            yield filters


def assert_within_own_terms(actual, exact, terms, epsilons=32):
    """`terms` is the sum of the magnitudes of each output's terms."""
    limits, finite = np.finfo(actual.dtype), np.isfinite(exact)
    np.testing.assert_array_equal(actual[~finite], exact[~finite])
    safe = terms < limits.max  # Any other sum may overflow, in one order or another.
    assert (abs(actual[safe] - exact[safe]) <= epsilons * limits.eps * terms[safe]).all()


@pytest.mark.parametrize(
    ("workload", "rewrite", "hardware"),
    [
        ("conv2d:13x10x35x19,batch=2,dtype=float32", "winograd4x4", WIDE),
        ("conv2d:7x6x19x12,dtype=float32", "winograd2x2", NARROW),
        ("conv1d:19x38x10,kernel=5,dtype=float64", "winograd2", NARROW),
        ("conv3d:3x5x4x32x8,dtype=float32", "winograd2x2x2", NARROW),
        ("conv2d_transpose:7x6x16x8,dtype=float32", "winograd3x3", NARROW),
    ],
)
@pytest.mark.slow(after=2)
def test_a_value_reaches_only_the_outputs_whose_terms_hold_it(workload, rewrite, hardware):
    mod = operator_of(workload).mod
    func, kernel = mod["main"], first_of(sketch_of(mod, (rewrite,), hardware)).mod
    wide = operator_of(workload.replace("float32", "float64")).mod
    ours, direct = (tvm.tirx.build(each, target=this_machine()) for each in (kernel, wide))

    def check(*inputs, epsilons=32):
        inputs = [each.astype(str(func.params[0].dtype)) for each in inputs]
        exact, terms = (
            call(direct, wide["main"], [change(each).astype("float64") for each in inputs])
            for change in (np.asarray, abs)
        )
        assert_within_own_terms(call(ours, func, inputs), exact, terms, epsilons)

    rng = np.random.default_rng(2)
    image, filters = (rng.standard_normal(tuple(map(int, x.shape))) for x in func.params[:2])
    centred = filters - filters.mean(tuple(range(filters.ndim - 2)), keepdims=True)
    check((20000 + 4 * image).round(), centred, epsilons=8)
    for each in hard_images(image.shape):
        check(each, filters)
    for each in hard_filters(filters.shape):
        check(image, each, epsilons=256)  # A tile's outputs may differ 64-fold.
    image[(0, *[1] * (image.ndim - 2))] = 1e30
    check(image, filters - filters.mean(-2, keepdims=True))  # Its channels cancel.
    check(image, filters * (rng.random(filters.shape) < 0.5))
