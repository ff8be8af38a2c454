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
from tests.helpers import (
    ENVIRONMENT,
    assert_same_output,
    call,
    log_entries,
    random_inputs,
    sabotage,
    tune,
)
from tests.measure import bad_kernels

GEMM = bad_kernels.WORKLOAD
quickly = pytest.mark.usefixtures("shared_server")


@quickly
def test_it_returns_a_right_kernel_and_says_how_to_use_it(capsys):
    result = harl.tune("gemm:32x48x40", max_trials=3)
    func = result.schedule.mod["main"]
    a, b = random_inputs(func)
    result.build().export_library("kernel.so")
    np.testing.assert_allclose(
        call(tvm.runtime.load_module("kernel.so"), func, [a, b]), a @ b, atol=1e-4
    )
    assert [trial.device for trial in result.trials] == ["local"] * 3
    assert sorted(times := [trial.finished_at_s for trial in result.trials]) == times
    assert result.work_dir.parent == Path("harl-runs").absolute()

    printed = capsys.readouterr()
    assert "of 3 trials" in printed.err
    assert "GFLOPS" in printed.err
    (line,) = (line for line in printed.out.splitlines() if "harl.tune(" in line)
    assert eval(line.partition("= ")[2]).latency_s == result.latency_s


@quickly
@pytest.mark.usefixtures("stock_only")
def test_bad_kernels_cost_a_trial_each_and_none_wins(monkeypatch):
    sabotage(monkeypatch, [bad_kernels.wrong(), bad_kernels.crashing(), bad_kernels.unbuildable()])
    result = tune(max_trials=5)
    for trial, reason in zip(result.trials, ["wrong output", "crashed", "build: "], strict=False):
        assert trial.latency_s is None
        assert reason in trial.error
    trials = log_entries("work", "trial")
    assert [trial["check"] for trial in trials] == ["wrong", None, None, "right", "right"]
    assert log_entries("work", "winner")[0]["source"] not in [trial["id"] for trial in trials[:3]]
    assert len(result.database) == 2 + ("harl.unscheduled" in result.schedule.mod.script())


@quickly
@pytest.mark.skipif(psutil.cpu_count(logical=False) < 2, reason="needs two thread counts")
def test_building_a_kernel_for_another_thread_count_warns():
    result = tune(GEMM, "llvm -num-cores 1", max_trials=1)
    with pytest.warns(UserWarning, match="tuned for 1 thread"):
        result.build()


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
import sys
from harl.cli.backtraces import read_symbols_early
assert read_symbols_early()
sys.modules['torch'] = None
import pytest, tvm
assert not read_symbols_early()
with pytest.raises(ValueError, match="nonesuch"):
    tvm.target.Target({"kind": "nonesuch"})
"""
    subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, check=True)


def test_importing_harl_and_its_command_loads_neither_tvm_nor_torch():
    code = "import sys, harl.cli; sys.exit(bool({'tvm', 'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT).returncode == 0
