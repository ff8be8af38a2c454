"""What a run finds around it, and leaves as it was."""

import itertools
import math
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import tvm

import harl
from harl.build.pool import BuildPool, Job
from harl.core import hardware
from harl.measure import timing
from harl.measure.reference import arguments_of, precision_of
from harl.measure.timing_worker import Rig, Setup
from harl.tir.operator import operator_of
from tests.helpers import ENVIRONMENT, log_entries, this_machine

GEMM = "gemm:16x16x16"
quickly = pytest.mark.usefixtures("shared_workers")


def tune(workload=GEMM, **options):
    return harl.tune(workload, **{"max_trials": 2, "verbose": False, **options})


def test_it_tunes_twice_and_from_a_thread_and_leaves_the_process_as_it_was():
    def state():
        handlers = [
            signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)
        ]
        chances = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        children = {child.pid for child in psutil.Process().children(recursive=True)}
        return handlers, chances, children, torch.get_num_threads(), dict(os.environ)

    before = state()
    with ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(tune, max_trials=8).result().trials) == 8
    assert len(tune().trials) == 2
    assert state() == before


NOTEBOOK = """
import asyncio, io, sys
import {}
sys.stderr = sys.stdout = io.StringIO()  # No descriptor, terminal or script; a running loop.
async def cell():
    assert len(harl.tune("gemm:8x16x8", max_trials=8).trials) == 8
asyncio.run(cell())
"""


@pytest.mark.parametrize("order", ["xgboost, harl, tvm, torch", "harl, torch, tvm, xgboost"])
def test_it_tunes_from_a_pipe_or_a_notebook_whatever_was_imported_first(order):
    subprocess.run(
        [sys.executable], input=NOTEBOOK.format(order), text=True, env=ENVIRONMENT, check=True
    )


@pytest.mark.parametrize(
    "files",
    [{"cpu.max": "150000 100000"}, {"cpu.cfs_quota_us": "50000", "cpu.cfs_period_us": "100000"}],
)
def test_a_containers_quota_sets_the_threads(files, monkeypatch):
    monkeypatch.setattr(hardware, "_read", lambda path: files.get(path.name, ""))
    assert hardware.usable_cores() == 1


def test_an_affinity_mask_sets_the_threads():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    code += "from harl.core.hardware import usable_cores; assert usable_cores() == 1"
    subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, check=True)


def test_the_workers_fit_a_containers_memory_and_can_be_set(workers, monkeypatch):
    files = {"memory.max": str(3 * 2**30), "memory.stat": f"anon {2 * 2**30}\nfile 9"}
    monkeypatch.setattr(hardware, "_read", lambda path: files.get(path.name, ""))
    assert (BuildPool(workers).size, BuildPool(workers, 3).size) == (1, 3)
    with pytest.raises(harl.HarlError, match="1 or more"):
        tune(max_workers=0)


def test_a_worker_that_has_grown_is_replaced(workers, monkeypatch):
    pool, pids = BuildPool(workers, 1), []
    for growth in (2**40, 2**40, -1, 2**40):
        monkeypatch.setattr("harl.build.workers.MAX_GROWTH_BYTES", growth)
        job = Job(operator_of(GEMM).mod, this_machine(), workers.new_path(".so"))
        assert pool.build([job], 60)[0].error is None
        pids.append(pool._workers[0]._pid)
    assert pids[0] == pids[1] == pids[2] != pids[3]


@quickly
def test_a_missing_linker_is_found_before_any_search(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(harl.HarlError, match="No C compiler"):
        tune()
    assert list(Path().iterdir()) == []


def test_workers_build_with_the_callers_pass_context(workers):
    schedule, built = tvm.s_tir.Schedule(operator_of("softmax:64x64").mod), []
    for config in (
        {},
        {"tirx.disable_storage_rewrite": True, "tirx.UnrollLoop": {"auto_max_step": 64}},
    ):
        with tvm.transform.PassContext(config=config):
            job = Job(schedule.mod, this_machine(), workers.new_path(".so"))
            built.append(BuildPool(workers, 1).build([job], 60)[0].path.stat().st_size)
    assert built[0] < built[1]


@quickly
def test_a_pass_context_that_cannot_reach_the_workers_is_refused_by_name():
    timer = tvm.ir.instrument.PassTimingInstrument()
    with (
        tvm.transform.PassContext(instruments=[timer]),
        pytest.raises(harl.HarlError, match="instruments"),
    ):
        tune()


@pytest.mark.parametrize("reading", [0.0, -1.0, math.inf, math.nan])
def test_an_impossible_time_is_taken_again_and_never_counts(reading, monkeypatch):
    mod = operator_of(GEMM).mod
    rig = Rig(
        Setup(
            arguments_of(mod), precision_of(mod), Path("none"), int(os.environ["TVM_NUM_THREADS"])
        )
    )
    readings = itertools.chain([reading, reading, 1e-3], itertools.repeat(reading))
    monkeypatch.setattr(rig, "_warm", lambda _: next(readings))
    assert rig._sample(Path("kernel")) == 1e-3
    with pytest.raises(RuntimeError, match="clock gave"):
        rig._sample(Path("kernel"))


@quickly
def test_a_machine_that_is_too_noisy_gets_one_warning(monkeypatch):
    rng = np.random.default_rng(0)
    for spread, deafening in ((0.03, False), (0.5, True)):
        noise = timing.Noise()
        noise.note(*rng.lognormal(0, spread, (2, 99)))
        assert noise.deafening == deafening
    monkeypatch.setattr(timing.Noise, "deafening", True)
    with pytest.warns(UserWarning, match="too noisy") as caught:
        tune(max_trials=4)
    assert len(caught) == 1


@quickly
def test_an_operator_that_outlasts_the_least_timeout_has_no_false_one(monkeypatch):
    for module in ("bench", "contest"):
        monkeypatch.setattr(f"harl.measure.{module}.TIMEOUT_S", 0.15)
    x, k = tvm.te.placeholder((2,), name="x"), tvm.te.reduce_axis((0, 2**24), "k")
    y = tvm.te.compute(
        (2,), lambda i: tvm.te.max(tvm.te.sin(x[i] + k.astype("float32")), axis=k), "y"
    )
    assert not any(trial.error for trial in tune([x, y]).trials)


@quickly
def test_the_seed_settles_the_first_batch():
    for folder in "ab":
        tune("gemm:32x48x16", max_trials=4, seed=5, work_dir=folder)
    first, second = ([trial["program"] for trial in log_entries(f, "trial")] for f in "ab")
    assert first == second
