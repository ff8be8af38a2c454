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
from harl.build.pool import BuildPool
from harl.build.workers import WorkerError
from harl.core import hardware
from harl.measure import timing
from harl.measure.arguments import arguments_of
from harl.measure.device_runner import DeviceRunner
from harl.measure.local_worker import LocalWorker
from harl.measure.settings import TIMEOUTS
from harl.measure.timing_worker import Kernel, Setup
from harl.tir.operator import operator_of
from tests.helpers import ENVIRONMENT

GEMM = "gemm:16x16x16"
quickly = pytest.mark.usefixtures("shared_server")


def tune(workload=GEMM, **options):
    return harl.tune(workload, **{"max_trials": 2, "verbose": False, **options})


def test_it_tunes_from_a_thread_and_leaves_the_process_as_it_was():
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
        assert len(pool.submit(tune, max_trials=7).result().trials) == 7
    assert state() == before


NOTEBOOK = """
import asyncio, io, sys
import xgboost, harl, tvm, torch
sys.stderr = sys.stdout = io.StringIO()  # No descriptor, terminal or script; a running loop.
async def cell():
    assert len(harl.tune("gemm:8x16x8", max_trials=7).trials) == 7
asyncio.run(cell())
"""


@pytest.mark.slow
def test_it_tunes_from_a_pipe_or_a_notebook_that_has_imported_xgboost_first():
    subprocess.run([sys.executable], input=NOTEBOOK, text=True, env=ENVIRONMENT, check=True)


def test_an_affinity_mask_sets_the_threads():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    code += "from harl.core.hardware import usable_cores; assert usable_cores() == 1"
    subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, check=True)


def test_the_workers_fit_a_containers_memory_and_can_be_set(server, monkeypatch):
    files = {
        "memory.max": str(3 * 2**30),
        "memory.stat": f"anon {2 * 2**30}\nfile 9",
        "cgroup": "0::/",
    }
    monkeypatch.setattr(hardware, "_read", lambda path: files.get(path.name, ""))
    assert (BuildPool(server).size, BuildPool(server, 3).size) == (1, 3)
    with pytest.raises(harl.HarlError, match="1 or more"):
        tune(max_workers=0)


@quickly
def test_a_missing_linker_is_found_before_any_search(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(harl.HarlError, match="No C compiler"):
        tune()
    assert list(Path().iterdir()) == []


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
    worker = LocalWorker(Setup(arguments_of(mod), int(os.environ["TVM_NUM_THREADS"])), Path("m"))
    readings = itertools.chain([reading, reading, 1e-3], itertools.repeat(reading))
    monkeypatch.setattr(worker, "_warm", lambda _: next(readings))
    assert worker._sample(Kernel("id", Path("kernel"))) == 1e-3
    with pytest.raises(WorkerError, match="clock gave"):
        worker._sample(Kernel("id", Path("kernel")))


@pytest.mark.usefixtures("simulated")
def test_a_machine_that_is_too_noisy_gets_one_warning(monkeypatch):
    rng = np.random.default_rng(0)
    for spread, too_high in ((0.03, False), (0.5, True)):
        noise = timing.Noise()
        noise.note(*rng.lognormal(0, spread, (2, 99)))
        assert noise.too_high == too_high
    monkeypatch.setattr(timing.Noise, "too_high", True)
    with pytest.warns(UserWarning, match="too noisy") as caught:
        tune(max_trials=4)
    assert len(caught) == 1


@quickly
def test_an_operator_that_outlasts_the_least_timeout_has_no_false_one(override, monkeypatch):
    def run(runner, timeout_s, method, *arguments, stock=DeviceRunner._run):
        runs_no_kernel = method.__name__ in ("ready", "load")
        return stock(runner, 60 if runs_no_kernel else timeout_s, method, *arguments)

    monkeypatch.setattr(DeviceRunner, "_run", run)
    override(TIMEOUTS, run_s=0.025)
    x, k = tvm.te.placeholder((2,), name="x"), tvm.te.reduce_axis((0, 2**22), "k")
    y = tvm.te.compute(
        (2,), lambda i: tvm.te.max(tvm.te.sin(x[i] + k.astype("float32")), axis=k), "y"
    )
    assert not any(trial.error for trial in tune([x, y], max_trials=1).trials)
