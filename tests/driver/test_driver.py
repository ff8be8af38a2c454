"""The loop, on a simulated device."""

import contextlib
import functools
import json
import os
from pathlib import Path

import pytest
import torch
import tvm
from tvm import te

import harl
from harl.build.pool import Built
from harl.core.settings import INPUT
from harl.core.trial import Failure
from harl.driver.events import Started, TrialEnded
from harl.driver.rooflines import Rooflines
from harl.driver.settings import DRIVER
from harl.driver.task_log import TaskLog
from harl.report.progress import Progress
from harl.tir.operator import operator_of
from tests.helpers import log_entries, tune

pytestmark = pytest.mark.usefixtures("simulated")


def test_a_rerun_resumes_and_a_met_budget_searches_no_more():
    first, second = tune(max_trials=5), tune(max_trials=9)
    assert second.trials[:5] == first.trials
    assert len({entry["program"] for entry in log_entries("work", "trial")}) == 9
    assert second.latency_s == pytest.approx(min(trial.latency_s for trial in second.trials))
    before = Path("work/trials.jsonl").read_bytes()
    for trials in (9, 3, 0):
        again = tune(max_trials=trials)
        assert (again.latency_s, again.trials) == (second.latency_s, second.trials)
    assert Path("work/trials.jsonl").read_bytes() == before


def test_the_seed_and_the_timings_settle_the_trials():
    for folder in "ab":
        tune(max_trials=9, seed=5, work_dir=folder)
    first, second = ([trial["program"] for trial in log_entries(f, "trial")] for f in "ab")
    assert first == second


def test_an_observer_is_told_of_the_start_and_of_each_trial(monkeypatch):
    events = []
    monkeypatch.setattr(Progress, "__call__", lambda _, event: events.append(event))
    result = tune(max_trials=3)
    assert list(map(type, events)) == [Started, *[TrialEnded] * 3]
    assert events[0].folder == result.work_dir
    assert (events[-1].trials, events[-1].best_s) == (3, pytest.approx(result.latency_s))


def test_the_log_is_synced_after_each_batch(monkeypatch):
    def note(descriptor):
        if os.path.samestat(os.fstat(descriptor), log.stat()):
            synced.append(len(log_entries("work", "trial")))

    log, synced = Path("work/trials.jsonl"), []
    monkeypatch.setattr(os, "fsync", note)
    tune(max_trials=DRIVER.first_batch + 2)
    assert {DRIVER.first_batch, DRIVER.first_batch + 2} == set(synced)


def test_a_time_limit_that_is_too_short_still_gives_one_kernel():
    assert len(tune(time_limit_s=1e-3, max_trials=None).trials) == 1


def test_with_no_limit_it_stops_when_converged_or_when_all_is_tried(override):
    override(DRIVER, patience=4, min_gain=1)
    assert len(tune(max_trials=None).trials) == DRIVER.first_batch
    x = te.placeholder((1,), name="x")
    assert len(tune([x, te.compute((1,), lambda i: x[i] + 1, "y")], max_trials=None).trials) == 2
    stops = [entry["stopped"] for entry in log_entries("work", "end")]
    assert stops == ["once it had converged", "every schedule has been tried"]


def test_a_run_stops_before_its_log_is_too_large(override):
    override(INPUT, log_bytes=30_000)
    assert len(tune(max_trials=99).trials) < 99
    assert "largest size" in log_entries("work", "end")[0]["stopped"]


def test_if_every_trial_fails_the_run_says_why(simulated, override):
    simulated.build_errors += ["build: no"] * 99
    override(DRIVER, hopeless_trials=4)
    with pytest.raises(harl.HarlError, match=r"Every trial failed:\n  6 x build: no"):
        tune(max_trials=None)


def test_a_subgraph_whose_trials_all_fail_starves_no_other(simulated, override, monkeypatch):
    def build(job):
        shapes = [each.shape for each in tvm.ir.load_json(job.module_json)["main"].params]
        fails = shapes[-1][-1] == 256 and "harl.unscheduled" not in job.module_json
        return Built(job.path, 0.01, Failure("build: no")) if fails else stock(job)

    stock = simulated.build
    monkeypatch.setattr(simulated, "build", build)
    override(DRIVER, batch=2, first_batch=2)
    layers = torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 16)
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(32, 64)
    net = harl.tune_network(model, x, max_trials=14, seed=0, verbose=False)
    assert sum(trial.error is not None for trial in net.trials) == 6
    torch.testing.assert_close(net(x), model(x), atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*holds no trial")
def test_the_way_that_is_faster_in_turn_is_taken_whatever_the_trials_said(simulated, monkeypatch):
    def winograd_is_used():
        harl.tune_network(model, x, max_trials=4, work_dir="work", verbose=False)
        return len(log_entries("work", "network")[-1]["subgraphs"]) > 3

    monkeypatch.setattr("harl.graph.kernels.winograd.tile_for", lambda *_: 2)
    monkeypatch.setattr("harl.driver.driver.Driver._batch_size", lambda *_: 1)
    model, x = torch.nn.Conv2d(16, 16, 3).eval(), torch.randn(1, 16, 6, 6)
    harl.tune_network(model, x, max_trials=8, work_dir="work", verbose=False)
    (choice,) = log_entries("work", "choice")
    assert choice["latencies_s"][0] < choice["latencies_s"][1]

    programs = {trial["id"]: trial["program"] for trial in log_entries("work", "trial")}
    simulated.latencies_s |= {programs[key]: 1.0 for key in choice["ways"][0]}
    assert not winograd_is_used()  # The stored timing holds for these kernels.
    log = Path("work/trials.jsonl")
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join(line for line in lines if json.loads(line)["kind"] != "choice"))
    assert winograd_is_used()


def test_a_network_whose_subgraphs_are_all_at_their_roofline_ends_early(simulated):
    def run(folder):
        model, x = torch.nn.Linear(64, 96).eval(), torch.ones(32, 64)
        net = harl.tune_network(model, x, max_trials=30, work_dir=folder, seed=1, verbose=False)
        return net.trials, log_entries(folder, "end")[0]["stopped"]

    trials, stopped = run("far")
    assert (len(trials), stopped) == (30, "at the trial limit")
    simulated.roofline_s = 0.95 * min(each.latency_s for each in trials[: DRIVER.first_batch])
    trials, stopped = run("near")
    assert len(trials) == DRIVER.first_batch
    assert stopped == "early: 1 of 1 subgraphs are at their roofline"


def test_a_slight_subgraph_does_not_keep_a_run_going_when_the_rest_is_at_its_roofline(monkeypatch):
    @functools.cache
    def is_light(history):
        return operator_of(history._mod).flops < 10**5

    def is_reached(_, task):
        return bool(task.new_trials) and not is_light(task.history)

    best_s = TaskLog.best_s.fget
    monkeypatch.setattr(TaskLog, "best_s", property(lambda h: best_s(h) / 100 ** is_light(h)))
    monkeypatch.setattr(Rooflines, "is_reached", is_reached)
    model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Linear(96, 4)).eval()
    net = harl.tune_network(model, torch.ones(32, 64), max_trials=60, work_dir=".", verbose=False)
    assert len(net.trials) <= 2 * DRIVER.first_batch
    assert log_entries(".", "end")[0]["stopped"].startswith("early: 1 of ")


def test_past_the_time_limit_only_a_cell_with_no_kernel_gets_trials(
    simulated, monkeypatch, override
):
    def failing(job, stock=simulated.build):
        is_last = (
            job.plan and tvm.ir.load_json(job.module_json)["main"].attrs["harl.cell"]["m"][1] == 8
        )
        return Built(job.path, 0.01, Failure.of("build failed")) if is_last else stock(job)

    monkeypatch.setattr(simulated, "build", failing)
    override(DRIVER, hopeless_trials=12)
    with contextlib.suppress(harl.HarlError):
        tune("gemm:1..8x16x16", max_trials=60, time_limit_s=0.01)
    assert 1 <= sum(not each["error"] for each in log_entries("work", "trial")) <= 3
