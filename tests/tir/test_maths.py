import math

import numpy as np
import pytest
import tvm
from scipy import special
from tvm import s_tir, te, tirx

from harl.graph.ops.scalars import APPROXIMATE
from harl.kernels import wide_maths
from harl.tir.maths import with_vector_maths
from tests.helpers import this_machine

EXACT = {"exp": np.exp, "erf": special.erf, "tanh": np.tanh, "sigmoid": special.expit}
SPECIAL = [np.nan, np.inf, 0.0, 1e-45, 1e-38, 1e-20, 88.7, 88.8, 103, 104.1, 1e4, 1e19, 3.4e38]


def arguments():
    rng = np.random.default_rng(0)
    spread = [rng.uniform(0, most, 200_000) for most in (1, 4, 10, 105)]
    values = np.concatenate([SPECIAL, *spread, np.geomspace(1e-30, 1e30, 3995)])
    return np.concatenate([values, -values]).astype("float32")


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("cpu", ["this", "generic"])
def test_each_is_vector_code_that_is_right_to_a_few_units_in_the_last_place(name, cpu):
    values = arguments()
    x = te.placeholder(values.shape, name="x")
    y = te.compute(x.shape, lambda i: getattr(te, name)(x[i]), "y")
    schedule = s_tir.Schedule(te.create_prim_func([x, y]))
    schedule.vectorize(schedule.split(schedule.get_loops("y")[0], [None, 16])[1])
    target = this_machine() if cpu == "this" else "llvm"
    built = tvm.tirx.build(with_vector_maths(schedule.mod), target=target)
    assert not any(f"{call}f" in built.inspect_source("asm") for call in EXACT)

    tensors = [tvm.runtime.tensor(values) for _ in "xy"]
    built["main"](*tensors)
    actual = tensors[1].numpy()
    with np.errstate(all="ignore"):
        exact = EXACT[name](values.astype("float64"))
        rounded = exact.astype("float32")
        # 1 / (1 + exp(-x)) is zero where it should be denormal, with the library's exp too.
        unit = np.maximum(np.spacing(abs(rounded)), 3e-39 * (name == "sigmoid"))
        finite = np.isfinite(rounded)
        assert (abs(actual - exact) / unit)[finite].max() <= (2 if name == "exp" else 7)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    if name != "exp":
        assert abs(actual[finite]).max() == 1


WIDE = {name: APPROXIMATE[name] for name in [*wide_maths.FORMS, "log", "pow"]}
ENDS = [0.5, 1, 1 + 2**-23, 1 - 2**-24, 2, 3, math.pi, math.pi / 2, 2**24 + 2, 127, 128, 149]


@pytest.mark.parametrize("name", WIDE)
def test_each_rarer_function_is_vector_code_that_is_right_to_one_unit(name):
    ends = np.array([*SPECIAL, *ENDS, *np.negative(SPECIAL), *np.negative(ENDS)], "f")
    spread = arguments()[::97]
    values = [
        np.r_[np.repeat(ends, len(ends)), spread],
        np.r_[np.tile(ends, len(ends)), spread[::-1]],
    ]
    values = values[: 2 if name in ("pow", "atan2") else 1]
    given = [te.placeholder(each.shape) for each in values]
    y = te.compute(
        given[0].shape,
        lambda i: tirx.call_pure_extern("float32", f"{name}f", *(x[i] for x in given)),
        "y",
    )
    schedule = s_tir.Schedule(te.create_prim_func([*given, y]))
    schedule.vectorize(schedule.split(schedule.get_loops("y")[0], [None, 4])[1])
    built = tvm.tirx.build(with_vector_maths(schedule.mod), target=this_machine())
    assert f"@{name}f(" not in built.inspect_source("ll")
    tensors = [tvm.runtime.tensor(each) for each in (*values, values[0])]
    built["main"](*tensors)
    with np.errstate(all="ignore"):
        actual, exact = (
            tensors[-1].numpy(),
            WIDE[name](*(x.astype(float) for x in values)).astype("f"),
        )
    np.testing.assert_allclose(actual, exact, 2**-23, 2e-45)
    assert (np.signbit(actual) == np.signbit(exact))[~np.isnan(exact)].all()


def test_deeply_nested_functions_build():
    values = np.linspace(-3, 3, 16, dtype="float32")
    x = te.placeholder(values.shape)
    y = te.compute(x.shape, lambda i: te.log(te.exp(te.sin(te.exp(te.tanh(x[i]))))))
    built = tvm.tirx.build(
        with_vector_maths(tvm.IRModule({"main": te.create_prim_func([x, y])})), "llvm"
    )
    tensors = [tvm.runtime.tensor(values) for _ in "xy"]
    built["main"](*tensors)
    np.testing.assert_allclose(tensors[1].numpy(), np.sin(np.exp(np.tanh(values))), 1e-5)
