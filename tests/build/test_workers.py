import pytest
import tvm
from tvm import s_tir

from harl.build.compiler import BuildJob, Compiler
from harl.build.fork_server import WorkerBugError
from harl.build.pool import BuildPool
from harl.build.settings import WORKERS
from harl.build.workers import Worker, WorkerError
from harl.core.trial import Failure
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
        return (
            job
            if "harl.unscheduled" in job.module_json
            else BuildJob(*[*vars(job).values()][:4], None, path)
        )

    stock = BuildJob.of
    monkeypatch.setattr(BuildJob, "of", broken)
    with pytest.raises(WorkerBugError, match=r"(?s)compiler\.py.*AttributeError"):
        tune()
    assert log_entries("work", "trial") == []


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
