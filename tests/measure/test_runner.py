from pathlib import Path

import pytest
from tvm.s_tir import meta_schedule as ms

import harl
from harl.measure.settings import TIMEOUTS
from harl.tir.operator import operator_of
from tests.helpers import this_machine
from tests.measure import bad_kernels

GEMM = operator_of(bad_kernels.WORKLOAD).mod


def run(runner, builds):
    info = ms.arg_info.ArgInfo.from_prim_func(GEMM["main"])
    inputs = [ms.runner.RunnerInput(built.artifact_path, "cpu", info) for built in builds]
    return [future.result() for future in runner.run(inputs)]


@pytest.fixture
def builder(shared_server):
    return harl.HarlBuilder()


def build(builder, *mods):
    return builder.build([ms.builder.BuilderInput(mod, this_machine()) for mod in mods])


def test_a_crash_or_a_hang_costs_one_trial_and_keeps_its_reason(builder, override):
    override(TIMEOUTS, run_s=1.0)
    runner = harl.HarlRunner()
    builds = build(builder, GEMM, bad_kernels.crashing(), bad_kernels.hanging(), GEMM)
    first, crashed, hung, last = run(runner, builds)
    assert "SIGABRT" in crashed.error_msg
    assert "timed out" in hung.error_msg
    assert crashed.run_secs is None
    assert 0 < float(first.run_secs[0]) < 1
    assert 0 < float(last.run_secs[0]) < 1

    for built in builds:
        Path(built.artifact_path).unlink()
    missing, later = run(runner, [builds[0], *build(builder, GEMM)])
    assert "load: " in missing.error_msg
    assert later.error_msg is None


@pytest.mark.usefixtures("workers_without_torch")
def test_the_stock_runner_takes_our_artifacts(builder):
    failed, built = build(builder, bad_kernels.unbuildable(), GEMM)
    assert failed.artifact_path is None
    assert "build: " in failed.error_msg
    assert run(ms.runner.LocalRunner(timeout_sec=90), [built])[0].error_msg is None
