import contextlib
import math
import time
from dataclasses import replace

import pytest
import tvm
from tvm import s_tir

from harl.build.pool import BuildPool, Job
from harl.measure.device_runner import Measured
from harl.measure.measurer import Contest
from harl.measure.reference import arguments_of
from harl.targets.device import Site
from harl.tir.operator import operator_of
from tests.helpers import this_machine
from tests.measure import bad_kernels

GEMM = operator_of(bad_kernels.WORKLOAD).mod


@pytest.fixture
def contest(workers):
    with contextlib.closing(
        Contest(BuildPool(workers), GEMM, Site(this_machine()), arguments_of(GEMM), print)
    ) as opened:
        yield opened


def enter(contest, name, mod):
    contest.enter(name, mod)
    (outcome,) = contest.outcomes(lambda: math.inf, drain=True)
    return outcome.measured


def test_no_bad_kernel_wins_each_keeps_its_reason_and_the_contest_goes_on(contest):
    reasons = {
        "wrong": "wrong output",
        "crashing": "crashed (SIGABRT)",
        "one_term_short": "wrong output: 256 of the 256 elements of C",
        "hanging": "timed out",
        "unbuildable": "build: ",
    }
    for name, reason in reasons.items():
        measured = enter(contest, name, getattr(bad_kernels, name)())
        assert measured.latency_s is None
        assert reason in measured.error
    assert contest.play_off(0.05) is None
    assert enter(contest, "right", GEMM).latency_s > 0
    assert enter(contest, "crashing", bad_kernels.crashing()).latency_s is None
    assert contest.play_off(0.05).name == "right"


def test_a_kernel_that_leaves_its_accumulator_unset_is_wrong(contest):
    schedule = s_tir.Schedule(GEMM)
    block = schedule.get_sblock("C")
    schedule.decompose_reduction(block, schedule.get_loops(block)[0])
    root = schedule.mod["main"].body.block
    without_init = s_tir.SBlock([], [], [], "root", root.body.seq[1])
    func = GEMM["main"].with_body(s_tir.SBlockRealize([], True, without_init))
    func = schedule.mod["main"].with_body(func.body)
    assert enter(contest, "right", GEMM).error is None
    assert enter(contest, "unset", tvm.IRModule({"main": func})).wrong


def test_a_contender_is_timed_in_turn_with_the_best(contest):
    assert enter(contest, "first", GEMM).rival_samples_s == ()
    second = enter(contest, "second", GEMM)
    assert len(second.samples_s) == len(second.rival_samples_s) >= 1


def test_a_kernel_that_was_quick_plays_off_however_the_scale_has_slipped(contest, monkeypatch):
    def slipping(deadline, drain):
        for outcome in stock(deadline, drain=drain):
            number = int(outcome.name)
            misled = Measured(0.5**number, (1e-3 if number else 1e-4,))
            paths.append(outcome.built.path)
            yield replace(outcome, measured=misled)

    paths, fields, stock, play_off = [], [], contest.fleet.outcomes, contest.fleet.play_off
    monkeypatch.setattr(contest.fleet, "outcomes", slipping)
    monkeypatch.setattr(
        contest.fleet, "play_off", lambda *given: fields.append(given[0]) or play_off(*given)
    )
    for number in range(10):
        enter(contest, str(number), GEMM)
    assert contest.play_off(0.05).name in ("0", "9")
    assert fields == [[paths[9], paths[0]]]


def test_the_deadline_is_not_charged_to_the_kernel(contest):
    contest.enter("hanging", bad_kernels.hanging())
    contest.fleet.await_builds()
    deadline = time.monotonic() + 0.5
    assert list(contest.outcomes(lambda: deadline, drain=True)) == []


def test_a_build_that_takes_too_long_costs_only_itself(workers):
    slow = s_tir.Schedule(operator_of("gemm:64x64x64").mod)
    for loop in slow.get_loops(slow.get_sblock("C")):
        slow.unroll(loop)
    jobs = [Job(mod, this_machine(), workers.new_path(".so")) for mod in (slow.mod, GEMM)]
    late, built = BuildPool(workers, 1).build(jobs, timeout_s=2)
    assert "timed out" in late.error
    assert built.error is None
