"""Plans in Ansor's records, and the check of each kernel's output."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import tvm
from tvm import auto_scheduler, te, tir, topi
from tvm.auto_scheduler.measure import MeasureErrorNo, PythonBasedMeasureCallback
from tvm.testing import auto_scheduler as stock

import harl
from harl.search_policies.ansor.carrier import without_text
from harl.search_policies.ansor.expansion import carried_by
from harl.search_policies.ansor.logs import read_log
from tests.helpers import ENVIRONMENT, FIXTURES
from tests.search_policies.ansor.support import (
    CPU,
    assert_right,
    is_generated,
    options,
    plan_lines,
    records,
    task_of,
    written,
)

GEMM = "gemm:32x48x16"
STORED = FIXTURES / "ansor_plan_v1.json"
APPLYING = """
import sys
{before}
import numpy as np, tvm
from tvm.testing.auto_scheduler import matmul_auto_scheduler_test as matmul
{after}
task = tvm.auto_scheduler.SearchTask(matmul, (32, 48, 16), target={target!r})
a, b, c = (np.random.rand(*shape).astype("f") for shape in [(32, 16), (16, 48), (32, 48)])
arrays = [tvm.nd.array(each) for each in (a, b, c)]
schedule, arguments = task.apply_best("other.json")
tvm.build(schedule, arguments, task.target)(*arrays)
np.testing.assert_allclose(arrays[2].numpy(), a @ b, rtol=1e-5)
print(any(isinstance(each.op, tvm.te.ExternOp) for each in schedule.stages), "harl" in sys.modules)
"""


class Results(PythonBasedMeasureCallback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def callback(self, policy, inputs, results):
        self.seen += results


def matmul_task(target=CPU, sizes=(32, 48, 16)):
    return auto_scheduler.SearchTask(stock.matmul_auto_scheduler_test, sizes, target=target)


def test_a_record_gives_its_plan_after_import_harl_and_else_a_state_that_was_timed():
    def building(path, objects, **_):
        with Path(notes).open("a") as file:
            print("harl.search_policies.ansor.expansion" in sys.modules, file=file)
        tvm.contrib.tar.tar(path, objects)

    notes, building.output_format, task = str(Path("notes").absolute()), "tar", matmul_task()
    policy = harl.HarlPolicy(task, auto_scheduler.XGBModel(), {"eps_greedy": 0.1}, 3, 0)
    try:
        builder = auto_scheduler.LocalBuilder(60, 1, building)
        task.tune(options(4, builder=builder), search_policy=policy)
    finally:
        auto_scheduler.LocalBuilder()
    assert Path(notes).read_text().split() == ["False"] * 3 + ["True"]  # In a stock worker.
    *states, plan = read_log("log.json")
    best = min(states, key=lambda each: each.latency_s)
    assert without_text(plan.steps)[0] == best.steps
    assert carried_by(plan.steps).fallback_s == pytest.approx(best.latency_s, rel=1e-4)

    written(plan_lines())
    for before, after in [("", ""), ("import harl", ""), ("", "import harl")]:
        script = APPLYING.format(before=before, after=after, target=CPU)
        printed = subprocess.check_output(
            [sys.executable, "-c", script], env=ENVIRONMENT, text=True
        )
        assert printed.split() == [str(bool(before or after))] * 2


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("remote", [False, True])
def test_a_kernel_that_is_fast_and_wrong_or_that_crashes_never_wins(remote, request, monkeypatch):
    build, calls = tvm.build, []

    def broken(schedule, arguments, target):
        """The second kernel leaves out most of its sum, and the third writes far away.

        That would end a stock server of TVM 0.19, so it is only tried here.
        """
        calls.append(None)
        if len(calls) not in ((2,) if remote else (2, 3)):
            return build(schedule, arguments, target)
        a, b, c = arguments
        if len(calls) == 2:
            c = te.compute(c.shape, lambda i, j: a[i, 0] * b[0, j])
        else:
            c = te.extern(
                c.shape, [a, b], lambda _, out: out[0].vstore([-(2**24), 0], 1.0), dtype=c.dtype
            )
        return build(te.create_schedule(c.op), [a, b, c], target)

    monkeypatch.setattr(auto_scheduler.measure.build_module, "build", broken)
    task, noted = task_of(GEMM), Results()
    runner = {"runner": request.getfixturevalue("rpc_runner")} if remote else {}
    task.tune(options(6, callbacks=[noted], **runner), search_policy=harl.HarlPolicy(task))
    failures = [
        0,
        MeasureErrorNo.WRONG_ANSWER,
        MeasureErrorNo.RUNTIME_DEVICE * (not remote),
        0,
        0,
        0,
    ]
    assert [result.error_no for _, result in records()] == failures
    assert "elements of C differ" in noted.seen[1].error_msg
    assert_right(task, *task.apply_best("log.json"))


@pytest.mark.usefixtures("in_process")
def test_a_plan_with_no_state_to_fall_back_on_is_never_applied(monkeypatch):
    build = tvm.build
    monkeypatch.setattr(
        auto_scheduler.measure.build_module,
        "build",
        lambda schedule, *rest, **named: build(
            schedule if is_generated(schedule) else None, *rest, **named
        ),
    )
    task = task_of(GEMM)
    task.tune(options(2), search_policy=harl.HarlPolicy(task))
    failures = [MeasureErrorNo.COMPILE_HOST, MeasureErrorNo.INSTANTIATION_ERROR]
    assert [result.error_no for _, result in records()] == failures


@pytest.mark.usefixtures("in_process")
def test_a_plan_computes_several_outputs_of_the_users_own_tensors():
    a = te.placeholder((6, 37), name="a")
    powers = topi.exp(a)
    tensors = [topi.argmax(a, 1), a, powers, topi.sum(powers, 0)]
    task = task_of(tensors)
    task.tune(options(2), search_policy=harl.HarlPolicy(task))
    schedule, _ = task.apply_best(written(plan_lines()))
    assert is_generated(schedule)
    assert_right(task, schedule, tensors)


@pytest.mark.usefixtures("in_process")
def test_a_program_that_the_generator_cannot_read_is_still_checked():
    a = te.placeholder((4, 8), name="a")
    b = te.compute(a.shape, lambda *i: tir.call_pure_extern("float32", "j0f", a(*i)), "b")
    policy = harl.HarlPolicy(task := task_of([a, b]))
    task.tune(options(2), search_policy=policy)
    assert policy._started()._check is not None
    assert not plan_lines()
    assert not any(result.error_no for _, result in records())


def test_the_stored_record_of_version_1_still_gives_its_plan():
    schedule, tensors = (task := matmul_task("llvm")).apply_best(str(STORED))
    assert is_generated(schedule)
    assert_right(task, schedule, tensors)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('{\\"version\\":1', '{\\"version\\":2', "written by a later HARL"),
        ('\\"vector_bytes\\":16', '\\"vector_bytes\\":64', "tuned for another target"),
        ('\\"task\\":\\"', '\\"task\\":__import__(1),\\"', "damaged"),
        (":rows", ":rose", "doesn't fit its task"),
        ('["AN"', '["PR", 2, 0, "auto_unroll_max_step$16"], ["AN"', None),
    ],
)
def test_a_plan_that_is_unusable_falls_back_with_one_warning(old, new, reason):
    task, text = matmul_task("llvm"), STORED.read_text().strip()
    assert old in text
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        schedule, tensors = task.apply_best(written([text.replace(old, new, 1)]))
    said = [str(each.message) for each in caught if "HARL" in str(each.message)]
    assert [reason in each for each in said] == [True] * bool(reason)
    assert not is_generated(schedule)
    assert_right(task, schedule, tensors)


@pytest.mark.usefixtures("in_process")
def test_a_log_of_ansors_records_and_ours_resumes_under_either_policy_and_applies():
    task, params = (
        matmul_task(),
        {"evolutionary_search_population": 32, "sample_init_min_population": 8},
    )
    task.tune(options(2), auto_scheduler.SketchPolicy(task, params=params, verbose=0))
    for _ in range(2):
        policy = harl.HarlPolicy(task, seed=1, load_log_file="log.json")
        had_fallback = policy._started()._fallback is not None
        task.tune(options(4), policy)
    assert had_fallback
    assert len({json.dumps(each.steps) for each in read_log("log.json")}) == 10
    preload = [auto_scheduler.PreloadMeasuredStates("log.json")]
    task.tune(
        options(2),
        auto_scheduler.SketchPolicy(task, params=params, verbose=0, init_search_callbacks=preload),
    )
    assert [result.error_no for _, result in records()] == [0] * 12
    assert_right(task, *task.apply_best("log.json"))


@pytest.mark.parametrize("ours", [True, False])
def test_the_warm_builder_and_runner_serve_either_policy(ours):
    task, params = (
        matmul_task(),
        {"evolutionary_search_population": 32, "sample_init_min_population": 8},
    )
    policy = (harl.HarlPolicy if ours else auto_scheduler.SketchPolicy)(
        task, params=params, verbose=0
    )
    task.tune(options(10, builder=harl.HarlBuilder(60), runner=harl.HarlRunner()), policy)
    assert [result.error_no for _, result in records()] == [0] * 10
    assert all(0 < result.costs[0].value < 1 for _, result in records())
    assert bool(plan_lines()) == ours
    assert_right(task, *task.apply_best("log.json"))
