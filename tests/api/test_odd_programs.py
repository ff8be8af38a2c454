"""Each tunes without sample inputs and is right, or is refused by name."""

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te, topi
from tvm.script import tirx as T

import harl
from harl.core.dtypes import numpy_dtype
from harl.tir.operator import operator_of
from tests.helpers import log_entries, sabotage, this_machine

pytestmark = pytest.mark.usefixtures("shared_server")


def tune(workload, **options):
    return harl.tune(workload, **{"max_trials": 3, "seed": 0, "verbose": False, **options})


def assert_tuned_and_right(workload, trials=1):
    result, mod = tune(workload, max_trials=trials), operator_of(workload).mod
    assert [trial.error for trial in result.trials if trial.error] == []
    rng, ends = np.random.default_rng(1), []
    start = [
        rng.integers(1, 4, [int(size) for size in p.shape]).astype(numpy_dtype(str(p.dtype)))
        for p in mod["main"].params
    ]
    for built in (result.build(), tvm.tirx.build(mod, this_machine())):
        tensors = [tvm.runtime.tensor(np.asarray(each)) for each in start]
        built["main"](*tensors)
        ends.append([tensor.numpy().astype("float64") for tensor in tensors])
    for actual, expected in zip(*ends, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def of(function, *dtypes, shape=(12, 40)):
    inputs = [
        te.placeholder(shape, dtype, f"x{i}") for i, dtype in enumerate(dtypes or ["float32"])
    ]
    outputs = function(*inputs)
    return [*inputs, *(outputs if isinstance(outputs, list) else [outputs])]


def each(function):
    return lambda *xs: te.compute(xs[0].shape, lambda *i: function(*(x(*i) for x in xs)), "y")


PROGRAMS = {
    "extents of 1": lambda: "gemm:1x1x1",
    "primes": lambda: "conv1d:13x7x11",
    "a scalar": lambda: of(each(lambda x: x + 1), shape=()),
    "several outputs": lambda: of(lambda x: [topi.exp(x), topi.sum(x, 1)]),
    "max": lambda: of(lambda x: topi.max(x, 1)),
    "a sum of everything": lambda: of(topi.sum),
    "argmax, with ties": lambda: of(lambda x: topi.argmax(x, 1)),
    "int8": lambda: "gemm:8x16x32,dtype=int8",
    "float16": lambda: "gemm:8x16x32,dtype=float16",
    "bfloat16": lambda: "gemm:8x16x8,dtype=bfloat16",
    "float64": lambda: "gemm:8x16x32,dtype=float64",
    "booleans": lambda: of(each(lambda x, y: te.all(x, y > 0)), "bool", "float32"),
    "indices": lambda: of(
        lambda x, i: topi.take(x, topi.cast(i, "int32"), 1, mode="clip"), "float32", "int64"
    ),
    "divisors": lambda: of(each(lambda a, b: a // b + a % b), "int32", "int32"),
    "log and sqrt": lambda: of(lambda x: topi.sum(topi.log(x) + topi.sqrt(x), 1)),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow(after=8)
def test_it_tunes_and_is_right(name):
    assert_tuned_and_right(PROGRAMS[name]())


def test_a_long_float16_sum_fails_no_right_kernel():
    assert not any(
        trial.error for trial in tune("gemm:4x16x8192,dtype=float16", max_trials=2).trials
    )


def test_a_wrong_kernel_does_not_hide_behind_the_nan_of_signed_inputs(monkeypatch):
    right, wrong = (of(lambda x, f=f: topi.sum(f(x), 1)) for f in (topi.log, topi.log2))
    sabotage(monkeypatch, [operator_of(wrong).mod])
    assert "wrong output" in tune(right, max_trials=2).trials[0].error


def test_a_space_of_a_few_schedules_ends_by_itself():
    result = tune(of(each(lambda x: x * 2), shape=(3,)), max_trials=None, work_dir="work")
    assert len(result.trials) < 8
    assert log_entries("work", "end")[0]["stopped"] == "every schedule has been tried"


@T.prim_func(s_tir=True)
def with_a_scalar(X: T.Buffer((8,), "float32"), factor: T.float32):
    for i in range(8):
        with T.sblock("X"):
            vi = T.axis.spatial(8, i)
            X[vi] = X[vi] * factor


def test_a_scalar_argument_and_too_many_loops_are_refused_by_name():
    with pytest.raises(harl.HarlError, match="factor is not a buffer"):
        tune(with_a_scalar)
    with pytest.raises(harl.HarlError, match="limits are 256 and 32"):
        tune(of(each(lambda x: x + 1), shape=(1,) * 33))


STEPS = {
    "add": lambda x, y: topi.add(x, y),
    "relu": lambda x, _: topi.nn.relu(x - 2),
    "turn": lambda x, _: topi.transpose(x),
    "flip": lambda x, _: topi.flip(x, 1),
    "pad": lambda x, _: topi.nn.pad(x, [1, 0], [0, 2]),
    "sum": lambda x, _: topi.sum(x, 1, keepdims=True),
    "max": lambda x, _: topi.max(x, 0, keepdims=True),
    "product": lambda x, y: topi.matmul(x, y),
    "every other": lambda x, _: topi.strided_slice(x, [0], [int(x.shape[0])], [2]),
}


@settings(max_examples=4)
@given(
    shape=st.tuples(st.integers(1, 20), st.sampled_from([1, 5, 16, 48])),
    steps=st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4),
    columns=st.sampled_from([1, 7, 32]),
)
def test_random_small_programs_match_their_reference(shape, steps, columns):
    inputs = [value := te.placeholder(shape, name="x")]
    for step in steps:
        if step in ("add", "product"):
            shape = value.shape[1:] if step == "add" else (value.shape[1], columns)
            inputs.append(te.placeholder(shape, name=f"y{len(inputs)}"))
        value = STEPS[step](value, inputs[-1])
    assert_tuned_and_right([*inputs, value])
