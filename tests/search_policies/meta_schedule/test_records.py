"""Generated kernels inside MetaSchedule: their records, and the check of every kernel."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax, te, topi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.testing import te_workload

import harl
from harl.core.trial import carried_text, generated_text, recorded_latency_s
from harl.search_policies.sketches.plans.carried import fallback_of
from harl.tir.operator import operator_of
from harl.tir.printer import is_printed
from harl.tir.traces import to_json
from tests.helpers import FIXTURES, WITHOUT_TORCH, assert_same_output, this_machine

pytestmark = pytest.mark.usefixtures("shared_server")
GEMM = "gemm:19x37x23"
GENERIC = tvm.target.Target({"kind": "llvm", "num-cores": 2})


@derived_object
class LaterIsFaster(ms.runner.PyRunner):
    """A first batch ends with its plans, so one of those wins."""

    def __init__(self):
        self.trials = itertools.count(1)

    def run(self, runner_inputs):
        future = ms.runner.local_runner.LocalRunnerFuture
        return [future([1e-3 / next(self.trials)]) for _ in runner_inputs]


@derived_object
class Swapping(ms.builder.PyBuilder):
    """It builds `wrong` for the last candidate of each batch, and notes what it was asked for."""

    def __init__(self, wrong=None):
        self.builder, self.wrong, self.asked = harl.HarlBuilder(), wrong, []

    def build(self, build_inputs):
        inputs = list(build_inputs)
        self.asked += [each.mod["main"] for each in inputs]
        if self.wrong is not None:
            inputs[-1] = ms.builder.BuilderInput(self.wrong, inputs[-1].target)
        return self.builder.build(inputs)


@tvm.instrument.pass_instrument
class Expansions:
    def __init__(self):
        self.printed = []

    def run_after_pass(self, mod, info):
        if info.name == "harl.ExpandPlans":
            self.printed += map(is_printed, mod.functions.values())


def tune(mod, trials=4, target=None, **options):
    quick = {"builder": harl.HarlBuilder(), "runner": LaterIsFaster(), "cost_model": "random"}
    options = {"strategy": harl.HarlSearch(), **quick, **options}
    return ms.tune_tir(mod, target or this_machine(), "work", trials, seed=1, **options)


def best(mod, folder="work"):
    database = ms.database.JSONDatabase(work_dir=str(folder))
    return ms.tir_integration.compile_tir(database, mod, this_machine())


def uses_plans(build):
    with tvm.transform.PassContext(instruments=[seen := Expansions()]):
        build()
    return seen.printed


def sum_like(mod):
    """A fast and wrong kernel, with the arguments of a product."""
    a, b, c = ([int(size) for size in each.shape] for each in mod["main"].params)
    x, y = te.placeholder(a, name="x"), te.placeholder(b, name="y")
    return operator_of([x, y, te.compute(c, lambda i, j: x[i, 0] + y[0, j], "z")]).mod


WITH_OR_WITHOUT_HARL = """
import sys
if sys.argv[1] == "before":
    import harl
    assert "tvm" not in sys.modules
import numpy as np, tvm
from tvm.s_tir import meta_schedule as ms
if sys.argv[1] == "after":
    import harl
record = ms.database.JSONDatabase(work_dir="work").get_all_tuning_records()[0]
built = tvm.compile(record.as_measure_candidate().sch.mod, record.target).mod
a, b = np.random.rand(19, 23).astype("f"), np.random.rand(23, 37).astype("f")
tensors = [tvm.runtime.tensor(x) for x in (a, b, np.zeros((19, 37), "f"))]
built["main"](*tensors)
np.testing.assert_allclose(tensors[2].numpy(), a @ b, rtol=1e-4)
print("harl.kernels.cpu.emitter" in sys.modules)
"""


def test_a_record_gives_its_plan_back_with_harl_and_its_best_stock_schedule_without():
    mod, builder = operator_of(GEMM).workload, Swapping()
    threads = os.environ.get("TVM_NUM_THREADS")
    database = tune(mod, builder=builder, cost_model="xgb")
    assert os.environ.get("TVM_NUM_THREADS") == threads
    assert "build" not in vars(builder._inst)
    assert list(map(is_printed, builder.asked)) == [False, False, False, True]
    first, second, *_ = database.get_all_tuning_records()
    assert fallback_of(to_json(first.trace)).trace == to_json(second.trace)

    schedule = best(mod)
    assert uses_plans(lambda: assert_same_output(schedule.mod, mod)) == [True, False]
    printed = [
        subprocess.check_output(
            [sys.executable, "-c", WITH_OR_WITHOUT_HARL, when], env=WITHOUT_TORCH, text=True
        ).strip()
        for when in ("never", "before", "after")
    ]
    assert printed == ["False", "True", "True"]


def test_a_plan_for_layout_free_weights_falls_back_on_a_schedule_that_takes_them_as_they_are():
    func = te.create_prim_func(te_workload.matmul(16, 32, 8)).with_attr("layout_free_buffers", [1])
    func = func.with_attr("global_symbol", "product")
    database = tune(func, 8, num_trials_per_iter=4)
    assert all(recorded_latency_s(each.run_secs) for each in database.get_all_tuning_records())
    planned = [x for x in database.get_all_tuning_records() if carried_text(to_json(x.trace))]
    mod = planned[0].as_measure_candidate().sch.mod
    assert "layout_rewrite_preproc" not in mod.script()
    assert uses_plans(lambda: tvm.compile(mod, this_machine())) == [True]


def test_a_function_with_no_block_named_root_carries_its_plan():
    x = te.placeholder((16, 32), name="x")
    func = te.create_prim_func([x, topi.cumsum(x, 0)])
    tune(func)
    mod = best(func).mod
    assert uses_plans(lambda: assert_same_output(mod, tvm.IRModule({"main": func}))) == [
        True,
        False,
    ]


def test_a_network_gets_its_plans_through_compile_relax():
    x, w = (np.random.default_rng(n).normal(size=(16, 16)).astype("f") for n in range(2))
    blocks, given = relax.BlockBuilder(), relax.Var("x", relax.TensorType((16, 16), "float32"))
    with blocks.function("main", [given]):
        with blocks.dataflow():
            output = blocks.emit_output(relax.op.nn.relu(relax.op.matmul(given, relax.const(w))))
        blocks.emit_func_output(output)
    with (target := this_machine()):
        mod = relax.transform.AnnotateTIROpPattern()(relax.get_pipeline("zero")(blocks.get()))
    ours = {"builder": harl.HarlBuilder(), "runner": LaterIsFaster(), "cost_model": "random"}
    database = ms.relax_integration.tune_relax(
        mod, {}, target, "work", 2, max_trials_per_task=2, strategy=harl.HarlSearch(), **ours
    )
    with target, database:
        applied = relax.transform.MetaScheduleApplyDatabase()(mod)
    assert uses_plans(lambda: tvm.compile(applied, target)) == [True]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "HARL's plan")
        built = ms.relax_integration.compile_relax(database, mod, target, None)
    y = relax.VirtualMachine(built, tvm.cpu())["main"](tvm.runtime.tensor(x))
    np.testing.assert_allclose(y.numpy(), np.maximum(x @ w, 0), atol=1e-4)


@pytest.mark.parametrize("plans", [True, False])
def test_a_fast_and_wrong_kernel_is_a_failed_record_with_its_reason(plans):
    mod = operator_of(GEMM).workload
    strategy = harl.HarlSearch(plans=plans)
    database = tune(mod, builder=Swapping(sum_like(mod)), strategy=strategy)
    *right, wrong = database.get_all_tuning_records()
    assert [recorded_latency_s(x.run_secs) is None for x in [*right, wrong]] == [0, 0, 0, 1]
    assert "wrong output" in str(wrong.trace)
    assert "harl.failure" not in str(best(mod).trace)


@pytest.mark.usefixtures("workers_without_torch")
def test_a_kernel_that_cannot_run_here_is_checked_on_the_runners_boards(rack, monkeypatch):
    def refusing(*_):
        raise harl.HarlError("This machine can't run that target.")

    monkeypatch.setattr("harl.measure.host_check.local_target", refusing)
    rack.add(threads=2)
    config = ms.runner.RPCConfig(rack.rpc.host, rack.rpc.port, rack.rpc.keys[0], 1, 60)
    runner = ms.runner.RPCRunner(config, ms.runner.EvaluatorConfig(1, 1, 0), max_workers=1)
    mod = operator_of(GEMM).workload
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "HarlSearch can't check")
        database = tune(mod, 2, builder=Swapping(sum_like(mod)), runner=runner)
    right, wrong = database.get_all_tuning_records()
    assert recorded_latency_s(right.run_secs)
    assert "wrong output" in str(wrong.trace)


def test_a_task_that_cannot_be_checked_says_why_and_gets_no_plan():
    arm = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mattr": ["+neon"], "num-cores": 2}
    with pytest.warns(UserWarning, match="can't check the outputs.*can't run code for aarch64"):
        database = tune(operator_of(GEMM).workload, 2, tvm.target.Target(arm))
    assert [carried_text(to_json(x.trace)) for x in database.get_all_tuning_records()] == [None] * 2


def test_a_second_call_repeats_no_plan_and_harl_tune_takes_the_winner_over():
    mod = operator_of(GEMM).workload
    tune(mod)
    records = tune(mod).get_all_tuning_records()
    plans = [text for each in records if (text := carried_text(to_json(each.trace)))]
    assert len(set(plans)) == len(plans) > 0
    lines = Path("work/database_tuning_record.json").read_text().splitlines()
    kept = next(each for each in lines if "harl.plan" in each)
    Path("work/database_tuning_record.json").write_text(kept + "\n")
    result = harl.tune(GEMM, max_trials=0, work_dir="work", verbose=False)
    plan = carried_text(json.loads(kept)[1][0])
    if "harl.unscheduled" not in str(result.schedule.trace):  # So small a default may win.
        assert generated_text(to_json(result.schedule.trace)) == plan
    assert any(
        carried_text(to_json(x.trace)) == plan for x in result.database.get_all_tuning_records()
    )


def stored(tmp_path, old="", new=""):
    """The schedule of a record of version 1, which was tuned for `GENERIC`."""
    shutil.copytree(FIXTURES / "carried_plan_v1", folder := tmp_path / "stored")
    records = folder / "database_tuning_record.json"
    assert old in records.read_text()
    records.write_text(records.read_text().replace(old, new))
    return best(operator_of(GEMM).workload, folder)


def test_a_record_of_version_1_gives_its_plan(tmp_path):
    assert uses_plans(lambda: tvm.compile(stored(tmp_path).mod, GENERIC)) == [True]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (r"\"version\":2", r"\"version\":3", "a later HARL"),
        (r"\"version\":1", r"\"version\":2", "a later HARL"),
        (r"\"vector_bytes\":16", r"\"vector_bytes\":64", "another target"),
        (r"\"function\":\"", r"\"function\":\"AAAA", "can't read its program"),
        (r"\"knobs\":{", r"\"knobs\":{\"__import__('os')\":1,", "doesn't fit"),
    ],
)
def test_a_plan_that_cannot_be_used_leaves_the_stock_schedule_with_one_warning(
    tmp_path, old, new, reason
):
    mod = stored(tmp_path, old, new).mod
    with pytest.warns(UserWarning, match=reason) as caught:
        assert uses_plans(lambda: tvm.compile(mod, GENERIC)) == [False]
    assert len(caught) == 1


def test_a_plan_is_not_used_for_a_function_that_computes_something_else(tmp_path):
    def doubled(store):
        return tvm.tirx.BufferStore(store.buffer, store.value * 2, store.indices)

    func = stored(tmp_path).mod["main"]
    other = func.with_body(tvm_ffi.structural_map(func.body, (tvm.tirx.BufferStore, doubled)))
    with pytest.warns(UserWarning, match="not the one that was tuned"):
        assert uses_plans(lambda: tvm.compile(other, GENERIC)) == [False]
