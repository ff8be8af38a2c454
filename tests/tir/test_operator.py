from pathlib import Path

import pytest
import tvm
from tvm import te

from harl import HarlError
from harl.tir.operator import operator_of
from harl.workloads.names import parse

TENSORS = parse("gemm:4x6x8").tensors()
FUNC = te.create_prim_func(TENSORS)


def doubled(size):
    x = te.placeholder((size,), name="x")
    return [x, te.compute((size,), lambda i: x[i] * 2, "y")]


@pytest.mark.parametrize("form", [TENSORS, tuple(TENSORS), FUNC, tvm.IRModule({"other": FUNC})])
def test_each_form_is_the_same_operator(form):
    operator = operator_of(form)
    tvm.ir.assert_structural_equal(operator.workload, operator_of("gemm:4x6x8").workload)
    assert operator.flops == 2 * 4 * 6 * 8


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("gemm:1000000x1000000x8", "too large for memory.*smaller sizes"),
        (doubled(te.var("n")), "has the symbolic extent n"),
        (doubled(0), "must be at least 1"),
        (
            tvm.IRModule({"f": FUNC, "g": FUNC.with_attr("global_symbol", "g")}),
            r"2 functions \(f, g\).*mod\['f'\]",
        ),
        (TENSORS[1:], "List every input"),
        ([1, 2], "TE tensors"),
        (None, "NoneType can't be tuned"),
        ("missing.py:op", "no file missing.py"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_operator_is_named(workload, message):
    with pytest.raises(HarlError, match=message):
        operator_of(workload)


@pytest.fixture
def user_file():
    Path("my ops").mkdir()
    Path("my ops/my_sizes.py").write_text("N = 12\n")
    Path("my ops/ops.py").write_text(
        "from tvm import te\n"
        "from my_sizes import N\n"
        "def twice(n=N):\n"
        "    x = te.placeholder((n,), name='x')\n"
        "    return [x, te.compute((n,), lambda i: x[i] * 2, 'y')]\n"
        "def sized(n): return twice(n)\n"
        "def broken(): return 1 / 0\n"
        "ready = te.create_prim_func(twice())\n"
    )
    return "my ops/ops.py"


@pytest.mark.parametrize("name", ["twice", "ready"])
def test_the_users_file_may_import_its_neighbours(user_file, name):
    loaded = operator_of(f"{user_file}:{name}")
    tvm.ir.assert_structural_equal(loaded.workload, operator_of(doubled(12)).workload)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("", "Name the function"),
        (":twise", "Did you mean 'twice'"),
        (":sized", "no arguments"),
        (":broken", "line 7 raised ZeroDivisionError"),
    ],
)
def test_a_fault_in_the_users_file_is_named(user_file, suffix, message):
    with pytest.raises(HarlError, match=message):
        operator_of(user_file + suffix)
