import logging.handlers
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import auto_scheduler, relay
from tvm.contrib import graph_executor

import harl
from tests.fixtures.bf4e84c import ansor_script
from tests.search_policies.ansor.support import CPU, options, records, task_of
from tests.search_policies.ansor.test_policy import in_process, programs, timings  # noqa: F401


def transformer(weight):
    x = relay.var("x", shape=(1, 8, 16))
    query = relay.reshape(relay.nn.dense(relay.reshape(x, (8, 16)), weight(16, 16)), (1, 8, 16))
    shares = relay.nn.softmax(relay.nn.batch_matmul(query, x))
    return x, relay.nn.batch_matmul(shares, x, transpose_b=False) + x


def cnn(weight):
    x = y = relay.var("x", shape=(1, 8, 8, 8))
    for size in (3, 1):
        layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
        y = relay.nn.relu(
            relay.nn.conv2d(y, weight(size, size, 8, 8), padding=size // 2, **layouts)
        )
    return x, y


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("make", [transformer, cnn])
def test_a_tiny_network_is_tuned_and_right(make):
    rng = np.random.default_rng(0)
    x, y = make(lambda *shape: relay.const(rng.standard_normal(shape).astype("f") / 4))
    mod = tvm.IRModule.from_expr(relay.Function([x], y))
    tasks, weights = auto_scheduler.extract_tasks(mod["main"], {}, CPU)
    # TVM 0.19 builds no product whose operand it has laid out anew, under any policy.
    disabled = ["AutoSchedulerLayoutRewrite"] if make is transformer else []
    if disabled:
        tasks = [
            auto_scheduler.SearchTask(
                workload_key=task.workload_key, target=CPU, layout_rewrite_option=0
            )
            for task in tasks
        ]
    scheduler = harl.HarlAnsorScheduler(tasks, weights, callbacks=[])
    scheduler.tune(options(len(tasks), verbose=0))
    assert len(records()) == len(tasks)
    assert max(scheduler.best_costs) < 1
    data, outputs = rng.standard_normal(x.type_annotation.concrete_shape).astype("f"), []
    for tuned in (True, False):
        config = {"relay.backend.use_auto_scheduler": tuned}
        with (
            auto_scheduler.ApplyHistoryBest("log.json"),
            tvm.transform.PassContext(3, disabled_pass=disabled, config=config),
        ):
            module = graph_executor.GraphModule(relay.build(mod, CPU)["default"](tvm.cpu()))
        module.run(x=data)
        outputs.append(module.get_output(0).numpy())
    np.testing.assert_allclose(*outputs, rtol=1e-3, atol=1e-4)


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


def test_the_model_is_saved_and_loaded_and_a_strangers_file_is_left_alone(timings):  # noqa: F811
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
