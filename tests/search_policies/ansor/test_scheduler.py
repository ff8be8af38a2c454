import logging.handlers
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from tvm import auto_scheduler

import harl
from tests.fixtures.bf4e84c import ansor_script
from tests.search_policies.ansor.support import options, records, task_of
from tests.search_policies.ansor.test_policy import programs


@pytest.mark.usefixtures("timings")
def test_the_heavy_task_gets_most_of_an_exact_budget_and_a_log_resumes_it():
    tasks = [task_of("gemm:32x48x16"), task_of("gemm:48x32x16")]
    for total, log in ((21, None), (29, "log.json")):
        scheduler = harl.HarlAnsorScheduler(tasks, [1, 1e4], load_log_file=log, callbacks=[])
        scheduler.tune(options(21 if log is None else 8, num_measures_per_round=2, verbose=0))
        counts = Counter(each.task.workload_key for each, _ in records())
        assert [counts[task.workload_key] for task in tasks] == [2, total - 2]
    assert len({id(policy._learners) for policy in scheduler.search_policies}) == 1


@pytest.mark.usefixtures("timings")
def test_it_takes_the_stock_arguments_and_goes_round_the_tasks_if_told():
    tasks = [task_of("gemm:32x48x16"), task_of("gemm:48x32x16")]
    scheduler = harl.HarlAnsorScheduler(
        tasks, [1, 1e4], None, "round-robin", None, None, 0, 1, 1, 2, []
    )
    scheduler.tune(options(6, num_measures_per_round=1, verbose=0))
    keys = [each.task.workload_key for each, _ in records()]
    assert keys == [task.workload_key for task in tasks] * 3
    with pytest.raises(harl.HarlError, match="'gradient' or 'round-robin', not 'random'"):
        harl.HarlAnsorScheduler(tasks, strategy="random")


@pytest.mark.usefixtures("timings")
def test_a_stock_schedulers_log_resumes_our_policies_once_and_without_a_warning(
    monkeypatch, capsys
):
    logged = logging.handlers.BufferingHandler(1000)
    monkeypatch.setattr(logging.getLogger("auto_scheduler"), "handlers", [logged])
    tasks = [task_of("gemm:32x48x16")]
    for own, schedulers in ((None, None), (None, "log.json"), ("./log.json", "log.json")):
        scheduler = auto_scheduler.TaskScheduler(tasks, load_log_file=schedulers, callbacks=[])
        scheduler.tune(options(4, verbose=0), harl.HarlPolicy.for_tasks(tasks, own, seed=1))
    assert len(set(programs(tasks[0]))) == 12
    assert capsys.readouterr().out.count("HarlPolicy: loaded") == 2
    assert not any("old format" in each.getMessage() for each in logged.buffer)


def test_the_model_is_saved_and_loaded_and_a_strangers_file_is_left_alone(timings):
    tasks = [task_of("gemm:32x48x16")]
    timings.extend(np.linspace(1e-3, 1e-1, 32).tolist())

    def tuned(file, trials):
        scheduler = harl.HarlAnsorScheduler(tasks, load_model_file=file, callbacks=[])
        scheduler.tune(options(trials, verbose=0))
        return scheduler.search_policies[0]._learners.saved()

    trained, fresh = tuned("model", 32), harl.HarlPolicy(tasks[0])._learners.saved()
    loaded = harl.HarlPolicy(tasks[0], model_file="model")._learners.saved()
    np.testing.assert_equal(loaded.agent, trained.agent)
    assert loaded.trees != fresh.trees
    Path("ansors").write_bytes(b"binf")
    with pytest.warns(UserWarning, match="ansors is not a model of HARL's"):
        tuned("ansors", 1)
    assert Path("ansors").read_bytes() == b"binf"


def test_weights_must_match_the_tasks():
    with pytest.raises(harl.HarlError, match="a weight for each"):
        harl.HarlAnsorScheduler([task_of("gemm:8x8x8")], [1, 2])


@pytest.mark.usefixtures("timings")
def test_a_program_of_bf4e84c_runs():
    ansor_script.main()
