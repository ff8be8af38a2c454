"""Real kernels, right and wrong."""

import contextlib
import math
import time
from pathlib import Path

import pytest
import tvm
from tvm import s_tir

from benchmarks.measuring import Measuring
from harl.build.pool import BuildPool
from harl.measure.arguments import arguments_of
from harl.measure.device_runner import DeviceRunner
from harl.measure.measurer import MeasureCandidate
from harl.measure.settings import TIMEOUTS, TIMING
from harl.measure.ways import time_ways
from harl.targets.device import DeviceSpec
from harl.tir.operator import operator_of
from tests.helpers import this_machine
from tests.measure import bad_kernels

GEMM, DEVICE = operator_of(bad_kernels.WORKLOAD).mod, DeviceSpec(this_machine())


@pytest.fixture
def measuring(server, override):
    override(TIMING, hopeless_slowdown=math.inf)  # A disturbed first run would end a timing.
    with contextlib.closing(Measuring(BuildPool(server), DEVICE, GEMM)) as opened:
        yield opened


def test_no_bad_kernel_wins_each_keeps_its_reason_and_measuring_goes_on(measuring, override):
    reasons = {
        "wrong": "wrong output",
        "crashing": "crashed (SIGABRT)",
        "one_term_short": "wrong output: 256 of the 256 elements of C",
        "hanging": "timed out",
        "unbuildable": "build: ",
    }
    override(TIMEOUTS, run_s=1.0)
    failures = measuring.measure({name: getattr(bad_kernels, name)() for name in reasons})
    for name, reason in reasons.items():
        assert reason in failures[name].reason
        assert not failures[name].transient
    assert measuring.remeasure(0.05, 0) is None
    right, crashed = measuring.measure({"right": GEMM, "again": bad_kernels.crashing()}).values()
    assert (right.latency_s > 0, "SIGABRT" in crashed.reason) == (True, True)
    assert (measuring.remeasure(0.05, 0).id, measuring.rejected) == ("right", {})


def test_a_kernel_that_leaves_its_accumulator_unset_is_wrong(measuring):
    schedule = s_tir.Schedule(GEMM)
    block = schedule.get_sblock("C")
    schedule.decompose_reduction(block, schedule.get_loops(block)[0])
    root = schedule.mod["main"].body.block
    without_init = s_tir.SBlock([], [], [], "root", root.body.seq[1])
    func = schedule.mod["main"].with_body(s_tir.SBlockRealize([], True, without_init))
    outcomes = measuring.measure({"right": GEMM, "unset": tvm.IRModule({"main": func})})
    assert outcomes["unset"].wrong_output


def test_a_candidate_is_timed_in_turn_with_the_incumbent(measuring):
    first, second = measuring.measure({"first": bad_kernels.slow(), "second": GEMM}).values()
    assert first.incumbent_samples_s == ()
    assert len(second.samples_s) == len(second.incumbent_samples_s) >= 1


def test_a_first_run_that_faults_its_workspace_in_is_not_taken_for_the_kernels_time(
    measuring, override, monkeypatch
):
    override(TIMING, hopeless_slowdown=3.0)
    measuring.measure({"first": GEMM})
    checked = DeviceRunner._checked
    monkeypatch.setattr(DeviceRunner, "_checked", lambda *given: checked(*given) and 0.01)
    assert measuring.measure({"second": GEMM})["second"].incumbent_samples_s


def test_an_incumbent_that_crashes_beside_a_candidate_is_the_one_to_go(measuring):
    flaky = bad_kernels.crashing_once_there_is(Path("file").absolute())
    measuring.measure({"flaky": flaky})
    Path("file").touch()
    assert measuring.measure({"right": GEMM})["right"].latency_s > 0
    assert "SIGABRT" in measuring.rejected["flaky"].reason
    assert measuring.ranking.incumbent.id == "right"


def test_the_deadline_is_not_charged_to_the_kernel(measuring):
    measuring.submit([MeasureCandidate("hanging", bad_kernels.hanging())])
    deadline = time.monotonic() + 0.3
    assert list(measuring.results(lambda: deadline, drain=True)) == []


@pytest.mark.parametrize("remote", [False, True])
def test_ways_of_several_kernels_with_their_own_arguments_are_timed_in_turn(server, rack, remote):
    from harl.measure.devices import device_for

    device = DEVICE
    if remote:
        rack.add()
        device = device_for({"kind": "llvm"}, rack.rpc, server, print)
    slow, other = bad_kernels.slow(), operator_of("softmax:4x8").mod
    ways = [[(mod, arguments_of(mod)) for mod in way] for way in ([other, slow], [slow, other] * 2)]
    once_s, twice_s = time_ways(ways, BuildPool(server), device, print)
    assert min(once_s, twice_s / 2) > 0.9 * bad_kernels.SLEEP_S
