"""Tuning on a real tracker's real servers, which come and go."""

import os
import runpy
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from tvm import te

import harl
from harl.measure.measurer import Measurer
from harl.measure.rpc.dispatch import Dispatch
from harl.measure.rpc.tracker import boards_by_key
from harl.measure.settings import BOARDS, TIMEOUTS
from harl.report.progress import Progress
from harl.store.entries import TrialEntry
from harl.store.log import Log
from tests.helpers import ROOT, WITHOUT_TORCH, assert_same_output, log_entries, sabotage
from tests.measure import bad_kernels
from tests.rack import HOST, KEY, Simulation, free_port

GEMM = bad_kernels.WORKLOAD
SLOW = Simulation(0.03)


@pytest.fixture(autouse=True)
def _impatient(override):
    override(BOARDS, waiting_s=0.5, shun_s=0.1, retry_s=0.1)


@pytest.fixture
def after_trial(monkeypatch):
    """Has the run itself call a function with its trial of that number, so that none outruns it."""

    def arrange(number, action):
        def append(log, entry, stock=Log.append):
            stored = stock(log, entry)
            if isinstance(entry, TrialEntry) and len(log.entries.of(TrialEntry)) == number:
                action(entry)
            return stored

        monkeypatch.setattr(Log, "append", append)

    return arrange


def tune(rack, workload=GEMM, target=None, **options):
    defaults = {"work_dir": "work", "seed": 0, "rpc": rack.rpc}
    return harl.tune(workload, target, **defaults | options)


def tune_while(rack, chaos, **options):
    with ThreadPoolExecutor(1) as pool:
        meddling = pool.submit(chaos)
        result = tune(rack, **options)
        meddling.result()
    return result


def until(condition):
    patience = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < patience
        time.sleep(0.02)


def assert_sound(result, trials, on):
    """No trial is lost, doubled, failed or given to a board that doesn't exist."""
    stored = log_entries(result.work_dir, "trial")
    assert len({entry["program"] for entry in stored}) == len(result.trials) == trials
    assert [trial.error for trial in result.trials] == [None] * trials
    assert {trial.device for trial in result.trials} <= {board.name for board in on}
    assert_same_output(result.schedule.mod, result._operator.mod)


def test_a_board_is_detected_used_and_left_clean_and_the_winner_needs_none(rack, capsys):
    board = rack.add(threads=1)
    result = tune(rack, max_trials=3)
    assert_sound(result, 3, [board])
    assert (result.threads, log_entries("work", "winner")[0]["device"]) == (1, board.name)
    until(lambda: not list(board.folder.iterdir()))
    assert len(tune(rack, max_trials=4).trials) == 4

    rack.close()
    (line,) = [x for x in capsys.readouterr().out.splitlines() if "harl.tune(" in x][-1:]
    stored = eval(line.partition("= ")[2])
    assert stored.latency_s == log_entries("work", "winner")[-1]["latency_s"]


def test_a_board_that_is_lost_costs_no_trial(rack, after_trial):
    fleet = {board.name: board for board in (rack.add(SLOW), rack.add(SLOW))}
    after_trial(1, lambda trial: fleet[trial.device].kill())
    assert_sound(tune(rack, max_trials=10), 10, fleet.values())


@pytest.mark.slow
def test_with_no_board_left_it_names_the_frozen_one_and_goes_on_with_one_that_joins(
    rack, capsys, after_trial, override
):
    def chaos():
        said, news = [], [f"Waiting for a board with the key {KEY}", f"{fleet[0].name} has stopped"]
        until(lambda: said.append(capsys.readouterr().err) or all(n in "".join(said) for n in news))
        fleet.append(rack.add())

    override(BOARDS, reply_s=1.0)
    override(TIMEOUTS, run_s=1.0)
    fleet = [rack.add(SLOW)]
    after_trial(1, lambda _: fleet[0].freeze())
    result = tune_while(rack, chaos, max_trials=10)
    assert_sound(result, 10, fleet)
    assert result.trials[-1].device == fleet[1].name


def test_with_no_board_left_it_keeps_its_time_limit_and_its_best_kernel(
    rack, monkeypatch, after_trial
):
    board, limit_s = rack.add(SLOW), [1e6]
    monkeypatch.setattr("harl.api.tuning.Request.ends_at", property(lambda r: r.began + limit_s[0]))

    def lose(_):
        board.kill()
        limit_s[0] = 0

    after_trial(2, lose)
    with pytest.warns(UserWarning, match="No board was free for the final|Waiting"):
        result = tune(rack, time_limit_s=1e6, verbose=False)
    assert_sound(result, len(result.trials), [board])
    assert log_entries("work", "end")[0]["stopped"] == "at the time limit"


@pytest.mark.slow
def test_a_tracker_that_restarts_costs_no_trial(rack, override, after_trial):
    override(BOARDS, session_s=0.5)
    fleet = [rack.add(SLOW)]
    after_trial(1, lambda _: (rack.tracker.stop(), rack.start_tracker()))
    assert_sound(tune(rack, max_trials=10), 10, fleet)


@pytest.mark.slow
def test_two_runs_take_turns_on_one_board(rack, override, monkeypatch):
    def start_together(measurer, *arguments, stock=Measurer._start):
        if measurer not in started:  # Else one might end before the other has built a kernel.
            started.add(measurer)
            both.wait(120)
        return stock(measurer, *arguments)

    started, both = set(), threading.Barrier(2)
    monkeypatch.setattr(Measurer, "_start", start_together)
    override(BOARDS, session_s=0.3)
    board = rack.add(SLOW)
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(tune, rack, work_dir=name, max_trials=10) for name in "ab"]
    spans = []
    for name, run in zip("ab", runs, strict=True):
        assert_sound(run.result(), 10, [board])
        began_at = log_entries(name, "run")[0]["began_at"]
        spans.append([began_at + trial.finished_at_s for trial in run.result().trials])
    assert max(span[0] for span in spans) < min(span[-1] for span in spans)


def test_bad_kernels_fail_by_name_and_the_board_outlives_them(rack, monkeypatch, override):
    board = rack.add()
    bad = [bad_kernels.wrong(), bad_kernels.crashing(), bad_kernels.hanging()]
    sabotage(monkeypatch, [None, *bad])
    override(BOARDS, reply_s=1.0)
    override(TIMEOUTS, board_slowdown=1, run_s=0.9)
    result = tune(rack, max_trials=6)
    crashed, hung, wrong = sorted(trial.error for trial in result.trials if trial.error)
    assert crashed == "run: crashed, and ended two boards' sessions"
    assert hung.startswith("run: timed out")
    assert wrong.startswith("wrong output")
    assert_same_output(result.schedule.mod, result._operator.mod)
    until(lambda: not list(board.folder.iterdir()))
    assert boards_by_key(rack.rpc) == {KEY: 1}


def test_outputs_that_round_differently_pass_and_are_not_fetched(rack):
    board = rack.add()
    x, k = te.placeholder((4, 512), name="x"), te.reduce_axis((0, 512), "k")
    y = te.compute((4,), lambda i: te.sum(te.exp(x[i, k] * 0.37), axis=k), "y")
    assert_sound(tune(rack, [x, y], max_trials=2), 2, [board])


def test_boards_of_unequal_speed_and_two_keys_give_one_scale(rack, after_trial):
    fleet = [rack.add(Simulation(0.03), "fast"), rack.add(Simulation(0.01, slowdown=9), "slow")]
    rpc = harl.Rpc(HOST, rack.rpc.port, ["fast", "slow"])
    # One board leaves, so that the other has trials too, however late its session began.
    after_trial(5, lambda trial: {board.name: board for board in fleet}[trial.device].kill())
    result = tune(rack, rpc=rpc, max_trials=12)
    fast, slow = (
        statistics.median(trial.latency_s for trial in result.trials if trial.device == board.name)
        for board in fleet
    )
    assert fast == pytest.approx(slow)


@pytest.mark.skipif(int(os.environ["TVM_NUM_THREADS"]) < 2, reason="needs two thread counts")
def test_a_board_that_cannot_run_the_target_is_named_and_not_used(rack, after_trial, monkeypatch):
    able, unable, said = [rack.add(SLOW, threads=2)], [], []

    def swap(_):
        able[0].kill()
        unable.append(rack.add(threads=1))

    def say(_, notice):
        """No able board comes until the other has been tried."""
        said.append(notice)
        if "isn't used" in notice and len(able) == 1:
            able.append(rack.add(SLOW, threads=2))

    after_trial(1, swap)
    monkeypatch.setattr(Progress, "say", say)
    assert_sound(tune(rack, max_trials=6), 6, able)
    assert f"{unable[0].name} isn't used: its server runs 1 thread" in " ".join(said)


def test_dispatch_learns_to_prefer_boards_that_are_fast_quiet_and_steady():
    dispatch, chosen = Dispatch(), Counter()
    pace = {"slow": 3.0, "noisy": 1.0, "failing": 1.0, "good": 1.0}
    for _ in range(100):
        chosen[board := dispatch.choose(list(pace), explore=True)] += 1
        if board == "failing":
            dispatch.failed(board)
        else:
            dispatch.measured(board, pace[board], [1.0, 1.5 if board == "noisy" else 1.0])
    assert chosen["good"] > 70
    assert dispatch.choose(list(pace), explore=False) == "good"
    assert dispatch.choose(["failing", "slow"], explore=False) == "slow"


@pytest.mark.slow
def test_the_tutorial_runs_against_tvms_own_command(rack, monkeypatch, capsys):
    address = ["--host", HOST, "--port", str(free_port()), "--port-end", "65535"]
    command = [sys.executable, "-m", "tvm.exec.rpc_server", "--tracker", str(rack.rpc), *address]
    command += ["--key", KEY, "--silent"]
    server = subprocess.Popen(command, env=WITHOUT_TORCH, start_new_session=True)
    try:
        until(lambda: boards_by_key(rack.rpc))
        monkeypatch.setattr(sys, "argv", ["", HOST, str(rack.rpc.port), KEY, "llvm", "2"])
        runpy.run_path(str(ROOT / "tutorials" / "remote_board.py"), run_name="__main__")
        assert "Right, on the board" in capsys.readouterr().out
    finally:
        os.killpg(server.pid, 9)
        server.wait()
