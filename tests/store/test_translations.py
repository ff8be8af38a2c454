"""Kernels and models that d2c478e stored, under the one generator."""

import json
import shutil

import numpy as np
import pytest
import tvm
import xgboost

import harl
from harl.core.trial import is_outdated
from harl.cost_models.features import STAGES_WIDTH, WIDTH
from harl.search_policies.sketches.plans.stored import plan_of
from harl.store import log, models
from harl.store.entries import TranslationEntry, WinnerEntry
from harl.store.translations import replay
from harl.tir.operator import operator_of
from harl.tir.traces import TraceError, to_json
from tests.helpers import FIXTURES, call, random_inputs, this_machine
from tests.search_policies.sketches.test_cpu import assert_right

STORED = json.loads((FIXTURES / "generated_v1.json").read_text())
TARGET = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell", "num-cores": 2}


@pytest.mark.parametrize(("workload", "trace"), STORED)
def test_a_kernel_of_version_1_becomes_a_right_plan(workload, trace):
    mod = operator_of(workload).mod
    schedule = replay(mod, trace, TARGET)
    assert is_outdated(trace)
    assert plan_of(to_json(schedule.trace))
    assert_right(mod, schedule.mod, this_machine())


def test_a_translation_keeps_the_register_tile_and_winograds_tile():
    (workload, trace), (convolution, winograd) = STORED[0], STORED[-1]
    knobs = plan_of(to_json(replay(operator_of(workload).mod, trace, TARGET).trace)).knobs
    assert [n for name, n in knobs.items() if name.endswith((":rows", ":vectors"))] == [1, 4]
    convolution = convolution.replace("9x11x19x13", "16x18x64x64")
    plan = plan_of(to_json(replay(operator_of(convolution).mod, winograd, TARGET).trace))
    assert plan.rewrites == ("winograd4x3",)


def test_a_damaged_one_is_refused():
    trace = json.loads(json.dumps(STORED[0][1]).replace('windows\\":0', 'windows\\":-9'))
    with pytest.raises(TraceError):
        replay(operator_of(STORED[0][0]).mod, trace, TARGET)


@pytest.mark.parametrize("writable", [True, False])
def test_a_stored_winner_is_translated_checked_and_timed_once(
    writable, shared_server, tmp_path, monkeypatch
):
    workload, trace = STORED[0]
    harl.tune(workload, max_trials=0, work_dir=tmp_path)
    lines = list(map(json.loads, (tmp_path / log.FILE_NAME).read_text().splitlines()))
    for line in (each for each in lines if each["kind"] in ("prediction", "winner")):
        line |= {"latency_s": 1e-9} | ({"trace": trace} if "trace" in line else {})
    lines = [each for each in lines if each["kind"] != "default"]
    (tmp_path / log.FILE_NAME).write_text("".join(json.dumps(each) + "\n" for each in lines))
    monkeypatch.setattr(log.Log, "writable", writable)

    result = harl.tune(workload, max_trials=0, work_dir=tmp_path)
    assert result.latency_s > 1e-8
    a, b = random_inputs(func := operator_of(workload).mod["main"])
    kernel = tvm.tirx.build(result.schedule.mod, target=this_machine())
    np.testing.assert_allclose(call(kernel, func, [a, b]), a @ b, 1e-4, 1e-4)
    entries = log.read(tmp_path)
    assert bool(entries.of(TranslationEntry)) == writable
    assert len(entries.of(WinnerEntry)) == 1 + writable
    harl.tune(workload, max_trials=0, work_dir=tmp_path)
    assert len(log.read(tmp_path)) == len(entries)


def test_a_model_of_version_2_says_of_traces_what_it_said_and_ignores_the_rest(tmp_path):
    shutil.copy(FIXTURES / "model_v2.npz", tmp_path / models.FILE_NAME)
    with np.load(FIXTURES / "model_v2.npz") as stored:
        old = xgboost.Booster(model_file=bytearray(stored["trees"].tobytes()))
    new = xgboost.Booster(model_file=bytearray(models.load(tmp_path, "llvm").trees))
    plans = np.random.default_rng(0).normal(size=(200, WIDTH)).astype("float32")
    traces = plans * (np.arange(WIDTH) < STAGES_WIDTH)
    np.testing.assert_array_equal(new.inplace_predict(plans), old.inplace_predict(traces))
