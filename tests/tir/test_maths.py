import numpy as np
import pytest
import tvm
from scipy import special
from tvm import s_tir, te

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
