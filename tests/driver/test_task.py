"""What is stored of a failure, and which results a task may use. On a simulated device."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
from tvm.s_tir import meta_schedule as ms

import harl
from harl.build.workers import WorkerError, WorkerTimeoutError
from harl.core.trial import Origin
from harl.measure.settings import TIMING
from harl.report.reading import read_run
from harl.report.summary import summary
from harl.search_policies.engine.search import Search
from harl.store.entries import Conditions
from harl.store.log import Log
from harl.store.tasks import task_for
from harl.tir.operator import operator_of
from tests.helpers import GEMM, log_entries, tune
from tests.simulated import key_of

pytestmark = [pytest.mark.usefixtures("simulated"), pytest.mark.filterwarnings("ignore:A schedule")]
CRASH, SAMPLES = WorkerError("crashed (SIGSEGV)"), [np.ones((16, 16), "f")] * 2


def program(result):
    return key_of(result.schedule.mod)


def rewrite(change):
    log = Path("work/trials.jsonl")
    entries = map(change, map(json.loads, log.read_text().splitlines()))
    log.write_text("".join(json.dumps(entry) + "\n" for entry in entries if entry))


@pytest.fixture
def taught(monkeypatch):
    labels, stock = [], Search.observe

    def observe(self, results):
        labels.extend(label for _, label in results)
        stock(self, results)

    monkeypatch.setattr(Search, "observe", observe)
    return labels


@pytest.mark.parametrize("fault", [{"check": "wrong output"}, {"in_turn": CRASH}])
@pytest.mark.usefixtures("stock_only")
def test_a_kernel_that_fails_its_final_check_ships_nowhere(simulated, fault):
    bad = program(tune(max_trials=4))
    rewrite(lambda entry: None if entry["kind"] == "winner" else entry)
    simulated.faults[bad] = fault
    tune(max_trials=4)
    simulated.faults.clear()
    rewrite(lambda entry: None if entry["kind"] == "winner" else entry)

    result = tune(max_trials=0)
    assert program(result) != bad
    (failed,) = [trial for trial in result.trials if trial.error]
    assert failed.latency_s is None
    assert failed not in result.pareto
    for database in (result.database, ms.database.JSONDatabase(work_dir="work")):
        mods = [r.as_measure_candidate().sch.mod for r in database.get_all_tuning_records()]
        assert len(mods) == 3
        assert bad not in map(key_of, mods)
    assert read_run("work").failures().total() == 1


@pytest.mark.parametrize("fault", [{"pace": "wrong output"}, {"pace": CRASH}, {"paired": CRASH}])
def test_an_incumbent_that_starts_to_fail_is_demoted_and_no_challenger_is_charged(simulated, fault):
    simulated.faults[bad := program(tune(max_trials=3))] = fault
    result = tune(max_trials=6)
    assert [trial.error for trial in result.trials[3:]] == [None] * 3
    assert len(log_entries("work", "rejection")) == 1
    assert program(result) != bad


def test_an_incumbent_that_times_out_is_set_aside_for_this_run_only(simulated):
    simulated.faults[bad := program(tune(max_trials=3))] = {"paired": WorkerTimeoutError("late")}
    result = tune(max_trials=4)
    assert program(result) != bad
    assert (log_entries("work", "rejection"), [t for t in result.trials if t.error]) == ([], [])


def test_a_device_on_which_every_stored_kernel_fails_does_not_spoil_them_all(simulated, override):
    tune(max_trials=6)
    override(TIMING, max_rejections=2)
    for trial in log_entries("work", "trial"):
        simulated.faults[trial["program"]] = {"check": CRASH}
    with pytest.raises(harl.HarlError, match=r"all fail now.*SIGSEGV"):
        tune(max_trials=0, inputs=SAMPLES)
    assert len(log_entries("work", "rejection")) == 2


@pytest.mark.parametrize("as_bf4e84c_wrote_it", [False, True])
def test_a_passing_failure_is_neither_taught_nor_excluded(
    simulated, taught, monkeypatch, as_bf4e84c_wrote_it
):
    simulated.build_errors += ["build: timed out after 1.0 s", "build: MemoryError", "build: no"]
    tune(max_trials=4, max_workers=1)
    assert sorted(label is None for label in taught) == [False, True]
    if as_bf4e84c_wrote_it:
        rewrite(lambda entry: {key: entry[key] for key in entry if key != "transient"})
    taught.clear()
    monkeypatch.setattr(Search, "exclude", lambda _, programs: excluded.extend(programs))
    excluded, programs = [], [trial["program"] for trial in log_entries("work", "trial")]
    tune(max_trials=5)
    assert taught.count(None) == 1
    assert excluded == programs[2:]


def test_results_and_reports_agree_on_a_winner_that_a_killed_run_has_not_beaten(simulated):
    tune(max_trials=3)
    a, b, c = (trial["id"] for trial in log_entries("work", "trial"))
    latencies_s, later = {a: 1.0, b: 1.1, c: 1.05}, []

    def change(entry):
        entry |= {"source": b, "latency_s": 7.0} if entry["kind"] == "winner" else {}
        entry |= {"latency_s": latencies_s[entry["id"]]} if entry["kind"] == "trial" else {}
        return later.append(entry) if entry.get("id") == c else entry

    rewrite(change)
    with Path("work/trials.jsonl").open("a") as log:
        log.write(json.dumps(later[0]) + "\n")
    (task,) = read_run("work").tasks
    assert (task.history.ranking.incumbent.id, task.latency_s) == (b, 7.0)


def test_new_inputs_have_the_winner_checked_on_them_once(simulated):
    first = program(tune(max_trials=3))
    simulated.faults[first] = {"check": "wrong output on these"}
    assert program(tune(max_trials=3)) == first
    assert (second := program(tune(max_trials=3, inputs=SAMPLES))) != first
    assert second in simulated.checked
    simulated.checked.clear()
    for inputs in (SAMPLES, None):
        assert program(tune(max_trials=0, inputs=inputs)) == second
    assert simulated.checked == []


def test_trials_belong_to_a_pass_context_and_its_winner_is_offered_to_another(simulated):
    with tvm.transform.PassContext(config={"tirx.disable_storage_rewrite": True}):
        first = tune(max_trials=2)
    simulated.checked.clear()
    outside = tune(max_trials=0)
    assert (outside.trials, program(outside)) == ([], program(first))
    assert program(first) in simulated.checked
    assert len(tune(max_trials=1).trials) == 1


def test_trials_belong_to_a_workload_a_target_and_a_thread_count(capsys):
    tune(max_trials=2, target="llvm -num-cores 1")
    others = [("gemm:16x16x8", "llvm -num-cores 1"), (GEMM, "llvm -mcpu=generic -num-cores 1")]
    for other in others + [(GEMM, None)] * (tvm.runtime.num_threads() > 1):
        assert tune(*other, max_trials=0, verbose=True).trials == []
        assert "holds no kernel" in capsys.readouterr().err


def test_cold_weights_and_the_gpus_model_set_tasks_apart_and_an_absent_gpu_is_any():
    harl.tune_network(torch.nn.Linear(8, 16).eval(), torch.ones(4, 8), max_trials=0, work_dir=".")
    assert log_entries(".", "task")[0]["conditions"]["cold_weights"] == [1, 2]
    log, mod = Log(Path()), operator_of(GEMM).workload
    conditions = [Conditions(gpu="T4"), Conditions((1,), gpu="T4"), Conditions(gpu="T1000")]
    *ids, absent = (task_for(log, "", mod, {}, each).id for each in [*conditions, Conditions()])
    log.close()
    assert (len(set(ids)), absent) == (3, ids[-1])


def test_the_weights_are_what_the_search_learns_from(taught):
    trials = tune(max_trials=3, objectives={"latency": 1, "traffic": 1}).trials
    costs = [np.sqrt(trial.latency_s * (1 + trial.traffic_bytes / 4096)) for trial in trials]
    np.testing.assert_allclose(taught, costs)


def test_the_default_schedule_wins_where_every_trial_is_slower(simulated):
    from harl.tir.unscheduled import reference_module

    simulated.latencies_s[key_of(reference_module(operator_of(GEMM).mod))] = 1e-4
    result = tune(max_trials=1)
    assert log_entries("work", "winner")[0]["source"] == log_entries("work", "default")[0]["id"]
    assert "harl.unscheduled" in result.schedule.mod.script()
    assert tune(max_trials=0).latency_s == result.latency_s


def test_with_no_trial_the_cost_models_first_choice_is_checked_stored_and_reported(simulated):
    simulated.build_errors += ["build: no"]
    result = tune(max_trials=0)
    assert (result.trials, len(log_entries("work", "prediction"))) == ([], 1)
    assert program(result) in simulated.checked
    assert "winner   the cost model's first choice" in summary(result)
    assert program(tune(max_trials=0)) == program(result)
    assert read_run("work").tasks[0].latency_s == result.latency_s
    assert len(tune(max_trials=2).trials) == 2


def test_a_first_choice_that_is_wrong_is_never_returned(simulated):
    first = program(tune(max_trials=0, work_dir="other"))
    simulated.faults[first] = {"check": "wrong output"}
    assert program(tune(max_trials=0)) != first


def test_the_summary_says_which_trial_won_and_what_found_it():
    result = tune(max_trials=8)
    trials = log_entries("work", "trial")
    number, best = min(enumerate(trials, 1), key=lambda each: each[1]["latency_s"])
    found_by = Origin[best["origin"].upper()].value
    assert f"trial {number}, from {found_by}, in sketch {best['sketch']}" in summary(result)
