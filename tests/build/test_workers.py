import math
import os
import signal
from dataclasses import replace

import pytest
import tvm
from tvm import s_tir

from harl.build.compiler import BuildJob, Compiler
from harl.build.fork_server import WorkerBugError
from harl.build.pool import BuildPool
from harl.build.settings import WORKERS
from harl.build.workers import Worker, WorkerError
from harl.core.trial import Failure
from harl.measure.settings import TIMING
from harl.targets.device import DeviceSpec
from harl.tir.operator import operator_of
from tests.helpers import log_entries, this_machine, tune

DEVICE, GEMM = DeviceSpec(this_machine()), operator_of("gemm:16x16x16").mod


def test_a_workers_lack_of_memory_is_a_passing_failure(server):
    worker = Worker(server, bytes)
    with pytest.raises(WorkerError) as caught:
        worker.call(60, bytes.zfill, 2**60)
    worker.stop()
    assert Failure.of(str(caught.value)).transient


@pytest.mark.usefixtures("shared_server")
def test_a_bug_in_a_worker_surfaces_with_its_traceback_and_is_no_trial(monkeypatch):
    def broken(mod, device, path):
        job = stock(mod, device, path)
        return job if "harl.unscheduled" in job.module_json else replace(job, passes=None)

    stock = BuildJob.of
    monkeypatch.setattr(BuildJob, "of", broken)
    with pytest.raises(WorkerBugError, match=r"(?s)compiler\.py.*AttributeError"):
        tune()
    assert log_entries("work", "trial") == []


def signalling(monkeypatch, steps):
    """Before a call of each of these methods, in order, the worker gets the signal beside it."""

    def send(worker, message, stock=Worker._send):
        if steps and steps[0][0] == message[0]:
            if not worker.running:
                stock(worker, ("__sizeof__", ())).recv()
                worker._busy = False
            os.kill(worker._pid, steps.pop(0)[1])
        return stock(worker, message)

    monkeypatch.setattr(Worker, "_send", send)


@pytest.mark.usefixtures("shared_server", "no_default")
def test_a_signal_from_outside_costs_no_kernel(monkeypatch, override):
    steps = [
        ("build", signal.SIGTERM),
        ("build", signal.SIGINT),
        ("write_answers", signal.SIGHUP),
        ("check", signal.SIGINT),
        ("paired", signal.SIGTERM),
        ("check", signal.SIGKILL),
        ("in_turn", signal.SIGUSR1),
        ("check", signal.SIGRTMIN + 1),
    ]
    signalling(monkeypatch, steps)
    override(TIMING, hopeless_slowdown=math.inf)  # So that the second is timed beside the first.
    result = tune("gemm:12x20x28", max_trials=2, max_workers=1)
    assert (steps, [trial.error for trial in result.trials]) == ([], [None, None])

    # Nor do so many that the run gives the kernel up.
    steps += [("check", signal.SIGTERM)] * 12
    with pytest.warns(UserWarning, match="passed over.*SIGTERM"):
        tune("gemm:12x20x28", max_trials=3)
    assert log_entries("work", "rejection") == []
    assert all(trial["transient"] for trial in log_entries("work", "trial") if trial["error"])


def test_a_worker_that_was_stopped_has_not_timed_out(server, monkeypatch):
    def stopped(worker, message, stock=Worker._send):
        os.kill(worker._pid, signal.SIGSTOP)
        while not worker._is_stopped():
            os.sched_yield()
        return stock(worker, message)

    (worker := Worker(server, Compiler)).call(60, Compiler.__sizeof__)
    monkeypatch.setattr(Worker, "_send", stopped)
    with pytest.raises(WorkerError, match="SIGSTOP") as caught:
        worker.call(0, Compiler.__sizeof__)
    assert Failure.of(str(caught.value)).transient


@pytest.mark.parametrize(
    ("reason", "transient"),
    [
        ("build: nvcc error : 'ptxas' died due to signal 15", True),
        ("build: nvcc error : 'ptxas' died due to signal 11 (Invalid memory reference)", False),
        ("build: gcc: fatal error: Terminated signal terminated program cc1plus", True),
        ("build: linking failed: ", True),
        ("run: crashed (SIGSEGV)", False),
        ("run: crashed (SIGFPE)", False),
        ("run: crashed (exit 1)", False),
    ],
)
def test_only_a_fault_of_its_own_counts_against_a_kernel(reason, transient):
    assert Failure.of(reason).transient == transient


def test_a_build_that_takes_too_long_costs_only_itself(server):
    slow, pool = s_tir.Schedule(operator_of("gemm:64x64x64").mod), BuildPool(server, 1)
    for loop in slow.get_loops(slow.get_sblock("C")):
        slow.unroll(loop)
    late, built = pool.gather([pool.submit(slow.mod, DEVICE, 0.1), pool.submit(GEMM, DEVICE, 60)])
    assert "timed out" in late.failure.reason
    assert (late.failure.transient, built.failure) == (True, None)


def test_a_worker_that_has_grown_is_replaced(server, override):
    worker, pids = Worker(server, Compiler), []
    for growth in (2**40, 2**40, -1, 2**40):
        override(WORKERS, growth_bytes=growth)
        worker.call(60, Compiler.__sizeof__)
        pids.append(worker._pid)
        worker.renew_if_grown()
    worker.stop()
    assert pids[0] == pids[1] == pids[2] != pids[3]


def test_workers_build_with_the_callers_pass_context(server):
    mod, sizes = operator_of("softmax:64x64").mod, []
    for config in ({}, {"tirx.UnrollLoop": {"auto_max_step": 64}}):
        with tvm.transform.PassContext(config=config):
            sizes.append(BuildPool(server, 1).build([mod], DEVICE, 60)[0].path.stat().st_size)
    assert sizes[0] < sizes[1]
