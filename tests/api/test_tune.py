import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tvm
from tvm import te
from tvm.script import tirx as T

import harl
from harl.driver import budget
from harl.driver import driver as rounds
from harl.driver import task as tuner
from tests.helpers import (
    ENVIRONMENT,
    assert_same_output,
    call,
    log_entries,
    random_inputs,
    sabotage,
)
from tests.measure import bad_kernels

GEMM = bad_kernels.WORKLOAD
quickly = pytest.mark.usefixtures("shared_workers")


def tune(workload=GEMM, target=None, **options):
    return harl.tune(
        workload, target, **{"work_dir": "work", "seed": 0, "verbose": False, **options}
    )


def test_it_returns_a_right_kernel_says_how_to_use_it_and_leaves_no_process(capsys):
    before = psutil.Process().children(recursive=True)
    result = harl.tune("gemm:32x48x40", max_trials=8)
    assert set(psutil.Process().children(recursive=True)) <= set(before)
    func = result.schedule.mod["main"]
    a, b = random_inputs(func)
    result.build().export_library("kernel.so")
    np.testing.assert_allclose(
        call(tvm.runtime.load_module("kernel.so"), func, [a, b]), a @ b, atol=1e-4
    )
    assert [trial.device for trial in result.trials] == ["local"] * 8
    assert sorted(times := [trial.finished_at_s for trial in result.trials]) == times
    assert result.work_dir.parent == Path("harl-runs").absolute()

    printed = capsys.readouterr()
    assert "of 8 trials" in printed.err
    assert "GFLOPS" in printed.err
    (line,) = (line for line in printed.out.splitlines() if "harl.tune(" in line)
    assert eval(line.partition("= ")[2]).latency_s == result.latency_s


@quickly
def test_a_rerun_resumes_and_a_met_budget_searches_no_more():
    first, second = tune(max_trials=5), tune(max_trials=9)
    assert second.trials[:5] == first.trials
    assert len({entry["program"] for entry in log_entries("work", "trial")}) == 9
    before = Path("work/trials.jsonl").read_bytes()
    for trials in (9, 3, 0):
        again = tune(max_trials=trials)
        assert (again.latency_s, again.trials) == (second.latency_s, second.trials)
    assert Path("work/trials.jsonl").read_bytes() == before


@quickly
@pytest.mark.skipif(psutil.cpu_count(logical=False) < 2, reason="needs two thread counts")
def test_trials_belong_to_one_workload_target_and_thread_count():
    tune(max_trials=2)
    for other in [
        ("gemm:16x16x8", None),
        (GEMM, "llvm -mcpu=generic"),
        (GEMM, "llvm -num-cores 1"),
    ]:
        with pytest.raises(harl.HarlError, match="holds no kernel"):
            tune(*other, max_trials=0)
    result = tune(GEMM, "llvm -num-cores 1", max_trials=1)
    assert (result.threads, len(result.trials)) == (1, 1)
    with pytest.warns(UserWarning, match="tuned for 1 thread"):
        result.build()


@quickly
def test_wrong_crashing_and_hanging_kernels_cost_a_trial_each_and_none_wins(monkeypatch):
    sabotage(monkeypatch, [bad_kernels.wrong(), bad_kernels.crashing(), bad_kernels.hanging()])
    result = tune(max_trials=5)
    for trial, reason in zip(result.trials, ["wrong output", "crashed", "timed out"], strict=False):
        assert trial.latency_s is None
        assert reason in trial.error
    trials = log_entries("work", "trial")
    assert [trial["check"] for trial in trials] == ["wrong", None, None, "right", "right"]
    assert log_entries("work", "winner")[0]["source"] not in [trial["id"] for trial in trials[:3]]
    assert len(result.database) == 2 + ("harl.unscheduled" in result.schedule.mod.script())


@quickly
def test_if_every_trial_fails_the_run_says_why(monkeypatch):
    sabotage(monkeypatch, itertools.repeat(bad_kernels.crashing()))
    monkeypatch.setattr(tuner, "HOPELESS_TRIALS", 4)
    with pytest.raises(harl.HarlError, match=r"Every trial failed:\n.* x run: crashed \(SIGABRT\)"):
        tune(time_limit_s=600)


@quickly
def test_a_time_limit_that_is_too_short_still_gives_one_kernel():
    assert len(tune(time_limit_s=1e-3).trials) == 1


@quickly
def test_with_no_limit_it_stops_when_converged_or_when_all_is_tried(monkeypatch):
    monkeypatch.setattr(rounds, "PATIENCE", 4)
    monkeypatch.setattr(rounds, "MIN_GAIN", 1)
    assert len(tune().trials) == budget.FIRST_BATCH
    x = te.placeholder((1,), name="x")
    assert len(tune([x, te.compute((1,), lambda i: x[i] + 1, "y")]).trials) == 1
    stops = [entry["stopped"] for entry in log_entries("work", "end")]
    assert stops == ["once it had converged", "every schedule has been tried"]


@T.prim_func(s_tir=True)
def scale_in_place(X: T.Buffer((8, 32), "float32"), Y: T.Buffer((8, 32), "float32")):
    for i, j in T.grid(8, 32):
        with T.sblock("Y"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = Y[vi, vj] * X[vi, vj]


@quickly
def test_a_named_function_that_updates_in_place_is_called_as_main():
    result = tune(scale_in_place, max_trials=2)
    (x,) = random_inputs(scale_in_place)
    np.testing.assert_allclose(call(result.build(), scale_in_place, [x]), 77 * x)
    assert tvm.s_tir.meta_schedule.tir_integration.compile_tir(
        result.database, scale_in_place, result.target
    )


@quickly
def test_weights_marked_layout_free_are_still_taken_as_they_are():
    x, w = te.placeholder((16, 32), name="x"), te.placeholder((24, 32), name="w")
    result = tune([x, w, tvm.topi.nn.dense(x, w)], max_trials=3)
    assert "preproc" not in result.schedule.mod.script()
    assert_same_output(result.schedule.mod, result._operator.mod)


@quickly
def test_sample_inputs_are_what_kernels_run_on():
    a, b = (te.placeholder((64,), "int32", name) for name in "ab")
    tensors = [a, b, te.compute((64,), lambda i: te.truncdiv(a[i], b[i] - 1), "c")]
    if "x86" in tvm.target.codegen.llvm_get_system_triple():  # Elsewhere, x / 0 doesn't trap.
        with pytest.raises(harl.HarlError, match=r"SIGFPE.*inputs="):
            tune(tensors, max_trials=1)
    samples = [np.arange(64, dtype="int32"), np.full(64, 5, "int32")]
    assert tune(tensors, max_trials=1, inputs=samples).trials[0].error is None


@quickly
@pytest.mark.parametrize("folder", ["file", "file/below", "/proc/harl"])
def test_a_folder_that_cannot_be_written_is_named(folder):
    Path("file").write_text("mine")
    with pytest.raises(harl.HarlError, match=f"Can't write to {folder}.*work_dir"):
        tune(work_dir=folder)


@quickly
def test_bad_input_leaves_no_folder():
    for arguments in [("gemm:8x8",), (GEMM, "llvm -mcpu=nonesuch"), ("gemm:900000x900000x9",)]:
        with pytest.raises(harl.HarlError):
            harl.tune(*arguments)
    assert list(Path().iterdir()) == []


def test_ansors_names_say_which_tvm_was_found_and_what_to_use():
    with pytest.raises(harl.HarlError, match=r"TVM 0\.27\S* was found.*use harl\.HarlSearch"):
        harl.HarlPolicy(None)


def test_the_ffi_that_segfaults_is_refused_with_the_command_that_mends_it(monkeypatch):
    versions = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.16"}
    monkeypatch.setattr("importlib.metadata.version", versions.get)
    with pytest.raises(harl.HarlError, match=r"pip install .*<0\.1\.15"):
        harl.tune(GEMM)


def test_tvms_errors_keep_their_text_when_the_command_has_read_the_symbols_early():
    code = """
from harl.cli.backtraces import read_symbols_early
assert read_symbols_early()
import pytest, tvm
assert not read_symbols_early()
with pytest.raises(ValueError, match="nonesuch"):
    tvm.target.Target({"kind": "nonesuch"})
"""
    subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, check=True)


def test_importing_harl_and_its_command_loads_neither_tvm_nor_torch():
    code = "import sys, harl.cli; sys.exit(bool({'tvm', 'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT).returncode == 0
