import contextlib
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm.s_tir import meta_schedule as ms

import harl
from harl.core.goal import Goal
from harl.core.ranking import Ranking
from harl.core.trial import generated_text, without_carrier
from harl.report.summary import summary
from harl.search_policies.meta_schedule.search import TraceSearch
from harl.search_policies.meta_schedule.spaces import stock_contexts
from harl.store import database, stock_files
from harl.store.entries import Conditions, TaskEntry, WinnerEntry
from harl.store.history import History
from harl.store.log import Log
from harl.store.tasks import task_for
from harl.tir.operator import operator_of
from harl.tir.traces import replay, to_json
from tests.helpers import (
    FIXTURES,
    assert_same_output,
    call,
    log_entries,
    random_inputs,
    this_machine,
)

pytestmark = pytest.mark.usefixtures("simulated")
GEMM, OTHER = "gemm:16x24x8", "gemm:8x8x8"


def tune(trials, workload=GEMM):
    return harl.tune(workload, max_trials=trials, work_dir="work", seed=0, verbose=False)


def commit_stock(workload, seconds, target=None, count=2):
    Path("work").mkdir(exist_ok=True)
    stock, mod = ms.database.JSONDatabase(work_dir="work"), operator_of(workload).workload
    (context,) = stock_contexts(mod, this_machine())
    for schedule in context.generate_design_space()[:count]:
        schedule.enter_postproc()
        assert all(postproc.apply(schedule) for postproc in context.space_generator.postprocs)
        info = ms.arg_info.ArgInfo.from_prim_func(mod["main"])
        stock.commit_tuning_record(
            ms.database.TuningRecord(
                schedule.trace,
                stock.commit_workload(mod),
                [seconds],
                target or this_machine(),
                info,
            )
        )


def exported():
    """But for a default schedule, which may win on so small a workload."""
    records = ms.database.JSONDatabase(work_dir="work").get_all_tuning_records()
    return sum("harl.unscheduled" not in str(record.trace) for record in records)


def stock_winner(workload):
    stock = ms.database.JSONDatabase(work_dir="work")
    return ms.tir_integration.compile_tir(stock, operator_of(workload).workload, this_machine())


@pytest.mark.usefixtures("stock_only")
def test_stock_tvm_finds_each_workloads_winner():
    results = {name: tune(4, name) for name in (GEMM, OTHER)}
    for name, result in results.items():
        tvm.ir.assert_structural_equal(stock_winner(name).mod, result.schedule.mod)
        ours = result.database.query_schedule(operator_of(name).workload, result.target, "main")
        tvm.ir.assert_structural_equal(ours.mod, result.schedule.mod)
    assert exported() == 8


@pytest.mark.usefixtures("stock_only")
def test_stock_records_are_imported_once_kept_and_cannot_win_on_their_word():
    commit_stock(GEMM, 1e-12)
    commit_stock(OTHER, 1e-3)
    tune(2)
    result = tune(3)
    assert len(result.trials) == 3
    assert result.latency_s > 1e-9
    assert len(log_entries("work", "stock")) == 4
    assert exported() == 3 + 4
    tvm.ir.assert_structural_equal(stock_winner(GEMM).mod, result.schedule.mod)


@pytest.mark.usefixtures("stock_only")
def test_a_stock_folder_gives_a_checked_winner_without_a_trial():
    commit_stock(GEMM, 1e-3)
    result = tune(0)
    assert result.trials == []
    assert_same_output(result.schedule.mod, operator_of(GEMM).mod)


@pytest.mark.usefixtures("stock_only")
def test_another_targets_records_stay_in_the_log_and_are_not_applied():
    commit_stock(GEMM, 1e-12, tvm.target.Target("nvidia/geforce-rtx-3090"))
    tune(2)
    assert len(log_entries("work", "stock")) == 2
    assert exported() == 2


@pytest.mark.usefixtures("stock_only")
def test_a_damaged_stock_line_is_reported_and_kept():
    commit_stock(GEMM, 1e-3)
    with Path("work", stock_files.RECORDS).open("a") as file:
        file.write('\n[0,[[["GetS')
    with pytest.warns(UserWarning, match="line 4"):
        tune(1)
    assert [entry["text"] for entry in log_entries("work", "unreadable")] == ['[0,[[["GetS']
    assert exported() == 3


def test_a_log_of_version_1_opens_whole():
    Path("work").mkdir()
    shutil.copy(FIXTURES / "trials_v1.jsonl", "work/trials.jsonl")
    with Path("work/trials.jsonl").open("a") as file:
        file.write(json.dumps({"version": 1, "kind": "from_the_future"}) + "\n")
    with contextlib.closing(Log(Path("work"))) as log:
        (task,) = log.entries.of(TaskEntry)
        mod = operator_of(GEMM).workload
        assert task_for(log, GEMM, mod, task.target, Conditions()) == task
        history = History(log.entries, task, Goal())
        assert (len(history.trials), len(history.stock)) == (3, 1)
        assert history.ranking.latency_s == log.entries.of(WinnerEntry)[-1].latency_s
        assert_same_output(replay(mod, history.ranking.incumbent.trace).mod, mod)
        database.export(log, task.target, Goal())
    assert exported() == 4


def test_a_generated_winner_is_built_and_exported_and_the_best_stock_trace_carries_it(monkeypatch):
    """Only generated kernels may win here, whatever their speed."""
    cost = Ranking.cost
    monkeypatch.setattr(
        Ranking, "cost", lambda self, r: cost(self, r) * (1 if generated_text(r.trace) else 1e6)
    )
    monkeypatch.setattr(TraceSearch, "propose", _generated_unless_told(TraceSearch.propose))
    result = tune(3, "gemm:19x37x23")
    mod = operator_of("gemm:19x37x23").mod
    assert generated_text(to_json(result.schedule.trace))
    assert "needs `import harl` for the winner" in summary(result)
    stored = ms.database.JSONDatabase(work_dir="work")
    assert len(stored) == len(result.database) == 2
    for each in (stored, result.database):
        best = each.query_schedule(mod, result.target, "main")
        assert without_carrier(to_json(best.trace)) == to_json(result.schedule.trace)
    exported = runpy.run_path(str(result.export("kernel.py")))["build"]()
    stock = tvm.tirx.build(stored.query_ir_module(mod, result.target, "main"), result.target)
    again = tune(0, "gemm:19x37x23").build()
    assert not log_entries("work", "stock")  # The export is known as our own.
    a, b = random_inputs(mod["main"])
    for kernel in (result.build(), exported, stock, again):
        np.testing.assert_allclose(call(kernel, mod["main"], [a, b]), a @ b, atol=1e-4)


def _generated_unless_told(propose):
    def narrowed(self, count, progress=0.0, among=None):
        ours = np.array([each.description.problem is not None for each in self.sketches])
        return propose(self, count, progress, ours if among is None else among)

    return narrowed
