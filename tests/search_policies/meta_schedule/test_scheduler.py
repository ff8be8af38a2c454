from collections import Counter

import pytest
import torch
import tvm
from torch import nn
from tvm import relax
from tvm.s_tir import meta_schedule as ms

import harl
from benchmarks.networks.exports import relax_of
from harl.runtime import arrays
from harl.tir.operator import operator_of
from tests import models
from tests.helpers import this_machine
from tests.search_policies.meta_schedule.test_strategy import Instant


@pytest.fixture
def quick(shared_server):
    return {"builder": harl.HarlBuilder(), "runner": harl.HarlRunner(), "cost_model": "random"}


def test_it_schedules_tune_relax_and_the_network_is_right(quick):
    model, inputs = nn.Sequential(nn.Linear(16, 8), nn.Softmax(-1)).eval(), (torch.randn(4, 16),)
    with (target := this_machine()):
        mod = relax.transform.DecomposeOpsForInference()(relax_of(model, inputs))
        mod = relax.get_pipeline("zero")(mod)
    ours = {"task_scheduler": harl.HarlTaskScheduler(), "strategy": harl.HarlSearch(), **quick}
    database = ms.relax_integration.tune_relax(
        mod, {}, target, "work", 2, num_trials_per_iter=1, **ours
    )
    assert len({str(record.workload.mod) for record in database.get_all_tuning_records()}) == 2
    built = ms.relax_integration.compile_relax(database, mod, target, None)
    outputs = relax.VirtualMachine(built, tvm.cpu())["main"](
        *(tvm.runtime.tensor(x.numpy()) for x in inputs)
    )
    models.assert_same([each.numpy() for each in arrays.flattened(outputs)], model, inputs)


def test_the_heavy_task_gets_most_batches_of_any_strategy_and_a_scheduler_serves_twice(
    quick, simulated
):
    scheduler = harl.HarlTaskScheduler()
    for weights in ([1e4, 1], [1, 1e4]):
        mods = [operator_of(name).workload for name in ("gemm:8x16x8", "gemm:16x8x8")]
        options = {"space_generator": "post-order-apply", "search_strategy": "replay-trace"}
        database = ms.tune_tasks(
            tasks=[
                ms.TuneContext(mod, target=this_machine(), num_threads=1, **options) for mod in mods
            ],
            task_weights=[float(weight) for weight in weights],
            work_dir="work",
            max_trials_global=6,
            num_trials_per_iter=1,
            database="memory",
            task_scheduler=scheduler,
            **quick | {"runner": Instant()},
        )
        rows = Counter(int(r.args_info[0].shape[0]) for r in database.get_all_tuning_records())
        assert [rows[8], rows[16]] == [5 if weight > 1 else 1 for weight in weights]
