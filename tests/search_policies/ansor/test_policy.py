import contextlib
import json
import platform
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import auto_scheduler, te, topi
from tvm.auto_scheduler.measure import ProgramMeasurer, PythonBasedMeasureCallback
from tvm.testing import auto_scheduler as stock
from tvm.topi.sparse.utils import random_bsr_matrix

import harl
from harl.search_policies.ansor.logs import same_device
from harl.search_policies.ansor.sketch import program_key
from harl.search_policies.ansor.steps import state_of, steps_of
from tests.helpers import ENVIRONMENT, ROOT
from tests.search_policies.ansor.support import (
    CPU,
    assert_right,
    assert_state_right,
    options,
    plan_lines,
    records,
    task_of,
    written,
)

GEMM = "gemm:32x48x16"


def programs(task, log="log.json"):
    return [program_key(state_of(task, steps_of(task, each.state))) for each, _ in records(log)]


STOCK_WORKLOADS = {
    "matmul": (32, 48, 16),
    "double_matmul": (24,),
    "parallel_matmul": (24,),
    "conv2d_nchw_bn_relu": (1, 8, 8, 4, 8, 3, 1, 1),
    "max_pool2d": (1, 8, 8, 16, 1),
    "min_nm": (8, 512),
    "softmax_nm": (8, 64),
    "softmax_abcd": (1, 3, 8, 32),
    "zero_rank_reduce": (64,),
    "zero_rank_compute": (8,),
    "conv2d_winograd_nhwc": (1, 8, 8, 8, 16, 3, 1, 1),
}


@pytest.mark.usefixtures("in_process")
@pytest.mark.slow
def test_each_of_ansors_test_workloads_tunes_under_one_scheduler_and_is_right():
    suffix = "_auto_scheduler_test"
    assert {n.removesuffix(suffix) for n in dir(stock) if n.endswith(suffix)} == set(
        STOCK_WORKLOADS
    )
    tasks = [
        auto_scheduler.SearchTask(getattr(stock, name + suffix), arguments, target=CPU)
        for name, arguments in STOCK_WORKLOADS.items()
    ]
    policies = harl.HarlPolicy.for_tasks(tasks, seed=1)
    assert len({id(policy._learners) for policy in policies}) == 1
    scheduler = auto_scheduler.TaskScheduler(tasks, callbacks=[])
    scheduler.tune(options(3 * len(tasks) - 1), search_policy=policies)
    assert [result.error_no for _, result in records() if result.error_no] == []
    for task in tasks:
        assert_right(task, *task.apply_best("log.json"))
    assert len(plan_lines()) >= len(tasks) - 1


def test_a_sketch_that_packs_its_inputs_is_searched_and_is_right():
    task = task_of(GEMM)
    search = harl.HarlPolicy(task, seed=1, verbose=0, plans=False)._started().search
    only = np.eye(len(search.sketches), dtype=bool)
    states = [each.candidate for among in only for each in search.propose(1, among=among)]
    packed = [s for s in states if any(step[0] == "CHR" for step in steps_of(task, s))]
    assert 0 < len(packed) < len(states)
    assert_state_right(task, state_of(task, steps_of(task, packed[0])))


def test_trial_count_callbacks_and_verbosity_are_the_users(timings, capfd):
    seen = []

    class Note(PythonBasedMeasureCallback):
        def callback(self, policy, inputs, results):
            seen.extend(each.task.workload_key for each in inputs)

    task = task_of(GEMM)
    task.tune(options(21, callbacks=[Note()], verbose=0), search_policy=harl.HarlPolicy(task))
    assert seen == [task.workload_key] * 21
    assert len(set(programs(task))) == 21
    assert capfd.readouterr().out == ""
    task.tune(options(2, num_measures_per_round=1), search_policy=harl.HarlPolicy(task))
    assert capfd.readouterr().out.count("HarlPolicy: ") == 2


def test_early_stopping_counts_from_the_best_trial(timings):
    timings.extend([5.0, 4.0, 3.0, 2.0, 0.5])
    task = task_of(GEMM)
    tuning = options(500, num_measures_per_round=4, early_stopping=9)
    task.tune(tuning, search_policy=harl.HarlPolicy(task))
    assert len(records()) == 16


def test_the_seed_settles_the_states(timings):
    task = task_of(GEMM)
    for log, seed in [("a", 1), ("b", 1), ("c", 2)]:
        task.tune(options(20, log), search_policy=harl.HarlPolicy(task, seed=seed))
    assert programs(task, "a") == programs(task, "b") != programs(task, "c")


def test_params_shape_the_sketches(timings):
    task = task_of("gemm:64x64x64")
    params = {"cpu_multi_level_tiling_structure": "SSRS", "max_innermost_split_factor": 4}
    task.tune(options(8), search_policy=harl.HarlPolicy(task, params=params))
    splits = [s for each, _ in records() for s in steps_of(task, each.state) if s[0] == "SP"]
    assert {len(split[4]) for split in splits} <= {1, 2}
    assert max(split[4][-1] for split in splits) <= 4


def test_a_tiny_space_and_a_task_that_always_fails_leave_the_budget_to_the_others(timings):
    tiny = auto_scheduler.SearchTask(stock.zero_rank_compute_auto_scheduler_test, (8,), target=CPU)
    tasks = [task_of("gemm:8x8x8"), tiny, task_of(GEMM)]
    timings.extend([None] * 8)
    scheduler = auto_scheduler.TaskScheduler(tasks, strategy="round-robin", callbacks=[])
    scheduler.tune(options(60, num_measures_per_round=8), harl.HarlPolicy.for_tasks(tasks))
    keys = [each.task.workload_key for each, _ in records()]
    assert keys.count(tasks[0].workload_key) == 8
    assert keys.count(tiny.workload_key) <= 4
    assert keys.count(tasks[2].workload_key) >= 48


def test_a_run_in_which_nothing_works_stops_and_says_why(timings):
    timings.extend([None] * 1000)
    task = task_of(GEMM)
    with pytest.warns(UserWarning, match="all 64 trials failed.*broken"):
        task.tune(options(1000), search_policy=harl.HarlPolicy(task))


def test_a_state_that_fails_to_build_costs_one_candidate():
    def picky(path, objects, **_):
        with contextlib.suppress(FileExistsError):
            Path(marker).mkdir()
            raise RuntimeError("the first build fails")
        tvm.contrib.tar.tar(path, objects)

    marker, picky.output_format = str(Path("failed").absolute()), "tar"
    task, names = task_of(GEMM), auto_scheduler.measure.BuildFunc
    saved = names.name, names.build_func
    try:
        builder = auto_scheduler.LocalBuilder(timeout=60, build_func=picky)
        task.tune(options(4, builder=builder), search_policy=harl.HarlPolicy(task))
    finally:
        names.name, names.build_func = saved
    assert sorted(bool(result.error_no) for _, result in records()) == [False] * 3 + [True]


def test_stock_policies_behave_as_before_even_after_a_callback_has_raised(timings):
    class Broken(PythonBasedMeasureCallback):
        def callback(self, policy, inputs, results):
            raise KeyError("mine")

    task = task_of(GEMM)
    with pytest.raises(Exception, match="mine"):
        task.tune(options(4, "ours", [Broken()]), search_policy=harl.HarlPolicy(task))
    params = {"evolutionary_search_population": 32, "sample_init_min_population": 8}
    task.tune(options(6), search_policy=auto_scheduler.SketchPolicy(task, params=params, verbose=0))
    assert len(set(programs(task))) == 6


def test_a_sparse_dense_with_task_inputs_and_a_custom_sketch():
    m, n, k, rows, columns = 16, 32, 32, 4, 1
    weight = random_bsr_matrix(n, k, rows, columns, 0.4, "float32")
    parts = {"data": weight.data, "indices": weight.indices, "indptr": weight.indptr}
    x = te.placeholder((m, k), name="X")
    placeholders = [te.placeholder(a.shape, str(a.dtype), name) for name, a in parts.items()]
    tensors = [x, *placeholders, topi.nn.sparse_dense(x, *placeholders)]
    key = auto_scheduler.workload_registry.register_workload_tensors('["sparse"]', tensors)
    prefix = f"sparse_dense_bsr_{n}_{k}_{rows}_{columns}_{len(weight.indices)}_{len(weight.indptr)}"
    inputs = {f"{prefix}_W_{name}": tvm.nd.array(array) for name, array in parts.items()}
    task = auto_scheduler.SearchTask(workload_key=key, target=CPU, task_inputs=inputs)

    def condition(policy, state, stage):
        tags = ("sparse_dense_sp_rhs_bsrmm", "sparse_dense_sp_rhs_bsrmm_block")
        rule = auto_scheduler.PreloadCustomSketchRule
        return rule.APPLY_AND_SKIP_REST if state.stages[stage].op.tag in tags else rule.PASS

    def apply(policy, state, stage):
        state = auto_scheduler.loop_state.State(state, policy.search_task.compute_dag)
        if state.stages[stage].op.tag.endswith("block"):
            return [[state.state_object, stage - 1]]
        block, output = state.stages[stage - 1].op, state.stages[stage].op
        i, row_block, j, offset, c = state[block].iters
        row, column = state[output].iters
        i0, i1, i2 = state.split(block, i, [None, None])
        m0, m1 = state.follow_split(output, row, len(state.transform_steps) - 1, 1)
        j0, j1 = state.split(block, row_block, [None])
        n0, n1 = state.follow_split(output, column, len(state.transform_steps) - 1, 1)
        state.reorder(block, [i0, j0, i1, j1, offset, i2, j, c])
        state.reorder(output, [m0, n0, m1, n1])
        state.compute_at(block, output, n0)
        return [[state.state_object, stage - 2]]

    rule = auto_scheduler.PreloadCustomSketchRule(condition, apply, "SparseDense")
    task.tune(options(4), search_policy=harl.HarlPolicy(task, init_search_callbacks=[rule]))
    assert [result.error_no for _, result in records()] == [0] * 4
    assert all(steps_of(task, each.state)[1][0] == "FSP" for each, _ in records())
    data = np.random.default_rng(0).standard_normal((m, k), np.float32)
    arrays = [tvm.nd.array(a) for a in (data, *parts.values(), np.zeros((m, n), "float32"))]
    assert len(plan_lines()) == 1
    for log in ("log.json", written(plan_lines())):
        tvm.build(*task.apply_best(log), CPU)(*arrays)
        np.testing.assert_allclose(arrays[-1].numpy(), data @ weight.toarray().T, atol=1e-4)


class TestResuming:
    @pytest.fixture
    def task(self, timings):
        """With a log of 12 of Ansor's own states, amid what real logs hold."""
        task = task_of("conv2d:8x8x4x16")
        params = {"evolutionary_search_population": 32, "sample_init_min_population": 16}
        policy = auto_scheduler.SketchPolicy(task, params=params, verbose=0)
        timings.extend(np.linspace(1e-3, 2e-3, 12).tolist())
        task.tune(options(12, "old.json", verbose=0), search_policy=policy)
        lines = [json.loads(line) for line in Path("old.json").read_text().splitlines()]
        lines[0]["i"][0], lines[0]["v"] = lines[0]["i"][0][:3], "v0.3"
        foreign = [json.loads(json.dumps(lines[1])) for _ in range(2)]
        foreign[0]["i"][0][0], foreign[1]["i"][0][1] = '["other"]', "llvm -mcpu=cortex-a72"
        text = "\n".join(map(json.dumps, lines + foreign))
        Path("old.json").write_text(f"# A comment\n{text}\n")
        return task

    def assert_resumed(self, policy, task):
        search = policy._started().search
        assert len(search._programs) == 12
        assert sum(len(rows.prior) for rows in policy._learners.model._tasks[search].rows) == 12
        measurer = ProgramMeasurer(
            auto_scheduler.LocalBuilder(), auto_scheduler.LocalRunner(), [], 0
        )
        inputs, _ = policy.continue_search_one_round(8, measurer)
        assert len(search._programs) == 12 + len(inputs) == 20

    def test_from_the_argument(self, task, capsys):
        self.assert_resumed(harl.HarlPolicy(task, load_log_file="old.json"), task)
        assert "loaded 12 record(s) from old.json, and skipped 2" in capsys.readouterr().out
        self.assert_resumed(harl.HarlPolicy.for_tasks([task], Path("old.json"))[0], task)

    def test_from_the_callback_despite_a_torn_line(self, task):
        with Path("old.json").open("a") as log:
            log.write('{"i": [["[')
        make = harl.HarlPolicy
        with pytest.warns(UserWarning, match="old.json, line 16"):
            policy = make(
                task, init_search_callbacks=[auto_scheduler.PreloadMeasuredStates("old.json")]
            )
        self.assert_resumed(policy, task)

    def test_from_a_callback_made_before_our_import_or_else_an_error(self, task):
        callback = auto_scheduler.PreloadMeasuredStates("old.json")
        vars(callback).clear()
        self.assert_resumed(harl.HarlPolicy(task, init_search_callbacks=[callback]), task)
        Path("old.json").write_text("{torn")
        with pytest.raises(harl.HarlError, match="load_log_file="):
            harl.HarlPolicy(task, init_search_callbacks=[callback])

    def test_an_empty_log_is_ordinary_and_a_missing_one_is_mentioned(self, task):
        Path("empty.json").touch()
        assert not harl.HarlPolicy(task, load_log_file="empty.json")._started().search._programs
        with pytest.warns(UserWarning, match="no log missing.json"):
            harl.HarlPolicy(task, load_log_file="missing.json")


@pytest.mark.parametrize(
    ("recorded", "target", "same"),
    [
        ("llvm -keys=cpu -link-params=0 -mcpu=core-avx2", "llvm -mcpu=core-avx2", True),
        (f"llvm -mtriple={platform.machine()}-pc-linux-gnu", "llvm", True),
        ("llvm -mtriple=riscv64-linux-gnu", "llvm", False),
        ("llvm -keys=cpu", "llvm -mcpu=core-avx2", False),
        ("cuda -keys=cuda,gpu -max_num_threads=1024", "cuda -arch=sm_80", True),
        ("cuda -arch=sm_75", "cuda -arch=sm_80", False),
    ],
)
def test_targets_match_however_their_tvm_printed_them(recorded, target, same):
    assert same_device(recorded, tvm.target.Target(target)) == same


def test_the_new_tvms_names_say_which_tvm_was_found_and_what_to_use():
    names = "HarlAnsorScheduler HarlBuilder HarlError HarlPolicy HarlRunner ansor_tasks load"
    assert sorted(harl.__all__) == names.split()
    for name in ("tune", "HarlSearch"):
        with pytest.raises(harl.HarlError, match=r"TVM 0\.\d+\S* was found.*use harl\.HarlPolicy"):
            getattr(harl, name)
    command = [sys.executable, "-m", "harl", "tune", GEMM]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)


def test_berts_subgraphs_hold_its_arithmetic():
    tasks, weights = harl.ansor_tasks("bert", CPU)
    flops = sum(w * task.compute_dag.flop_ct for task, w in zip(tasks, weights, strict=True))
    a_layer = 2 * 128 * (12 * 768**2 + 2 * 128 * 768)
    assert flops == pytest.approx(12 * a_layer, rel=0.01)


def test_the_gemm_tutorial_runs():
    command = [sys.executable, ROOT / "tutorials" / "ansor_gemm.py", "4"]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].startswith("Right")


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("name", "trials", "ending"), [("bert", 8, "The subgraphs add up"), ("relay", 4, "Right")]
)
@pytest.mark.slow(after=1)
def test_the_tutorial_of_a_network_runs(name, trials, ending, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, str(trials)])
    runpy.run_path(ROOT / "tutorials" / f"ansor_{name}.py")
    assert capsys.readouterr().out.splitlines()[-1].startswith(ending)
