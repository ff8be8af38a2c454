"""The forms that only generated kernels use. `tests/tir/test_maths.py` compiles the others."""

import numpy as np
import pytest

from harl.kernels.expr import Var, apply, const, nodes
from harl.kernels.maths import FORMS, NEGLIGIBLE, exp_up_to_one, expanded
from harl.kernels.numpy_ops import computed

SIZES = [
    0,
    1e-45,
    1,
    88.7,
    88.8,
    103,
    104.1,
    1e19,
    3.4e38,
    np.inf,
    np.nan,
    *np.linspace(0, 110, 999),
]
ARGUMENTS = np.float32([*SIZES, *np.negative(SIZES)])
X = Var("x", "float32")


def value_of(root, given=ARGUMENTS):
    known = {}
    with np.errstate(all="ignore"):
        for x in nodes([root]):
            args = [known[each] for each in x.args]
            known[x] = given.astype(x.dtype) if x.op == "var" else computed(x, args)
    return known[root]


def assert_expands(node, units, **options):
    form, limits = expanded(node, **options), np.finfo(node.dtype)
    assert not {each.op for each in nodes([form])} & FORMS.keys()
    tolerances = units * limits.eps, float(limits.smallest_subnormal)
    np.testing.assert_allclose(value_of(form), value_of(node), *tolerances)


def test_exp_is_as_accurate_with_ldexp():
    assert_expands(apply("exp", X), 1, ldexp=True)


@pytest.mark.parametrize("exponent", [1, 2, 3, 4, -1, 0.5, -0.5, 1.5])
def test_a_constant_power_keeps_the_special_cases_of_pow(exponent):
    assert_expands(apply("pow", X, exponent), 2)


@pytest.mark.parametrize("name", ["exp", "tanh", "log", "sin", "rsqrt"])
def test_float16_is_computed_as_float32(name):
    assert_expands(apply(name, Var("x", "float16")), 1)


def test_other_nodes_are_unchanged():
    for node in (X, X + 1, apply("exp", Var("x", "float64")), apply("erfc", X), const(1, "int8")):
        assert expanded(node) is node


@pytest.mark.parametrize("ldexp", [False, True])
def test_the_exp_of_a_softmax_is_zero_for_masked_scores(ldexp):
    given = -abs(ARGUMENTS)
    expected = np.where(given < NEGLIGIBLE, 0, np.exp(given.astype(float)))
    np.testing.assert_allclose(value_of(exp_up_to_one(X, ldexp=ldexp), given), expected, 2**-22)
