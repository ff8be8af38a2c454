import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harl.core.trial import generated_text
from harl.workloads.catalogue import FAMILIES
from tests.helpers import ENVIRONMENT, log_entries, tune

HARL = [sys.executable, "-m", "harl", "tune"]
GEMM = ["gemm:32x32x32", "--work-dir", "my wörk"]


def harl(*arguments):
    return subprocess.run([*HARL, *arguments], env=ENVIRONMENT, capture_output=True, text=True)


def start_and_wait_for_trials():
    process = subprocess.Popen(
        [*HARL, *GEMM, "--time", "10m", "--json"],
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts a background job, such as a test run, with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    log = Path("my wörk/trials.jsonl")
    while not (log.exists() and log.read_text().count('"kind":"trial"') >= 3):
        assert process.poll() is None
        time.sleep(0.05)
    return process


def test_json_is_all_that_standard_output_gets_and_a_pipe_gets_plain_lines():
    done = harl(*GEMM, "--time", "1s", "--target", "--mcpu=native", "--seed", "3", "--json")
    printed = json.loads(done.stdout)
    assert printed["trials"] == len(log_entries("my wörk", "trial")) >= 1
    assert printed["latency_s"] > 0
    assert printed["work_dir"] == str(Path("my wörk").absolute())
    assert "s left" in done.stderr
    assert "\x1b" not in done.stderr


def test_help_spells_each_workload():
    text = harl("--help").stdout
    assert all(f"{name}:{family.example}" in text for name, family in FAMILIES.items())
    assert "file.py:function" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gemmm:8x8x8"], "Did you mean 'gemm'"),
        (["gemm:8x8x8", "--time", "soon"], "90s"),
        (["gemm:8x8x8", "--max-trials", "-1"], "0 or more"),
        (["gemm:8x8x8", "--target", "llvm -mcpu=nonesuch"], "Unknown CPU 'nonesuch'"),
    ],
)
def test_bad_input_is_one_message_and_no_traceback(arguments, message, command):
    (line,) = command("tune", *arguments, status=1).splitlines()
    assert message in line


@pytest.mark.slow
def test_ctrl_c_keeps_the_trials_and_reports_the_best_so_far():
    process = start_and_wait_for_trials()
    os.killpg(process.pid, signal.SIGINT)
    output, errors = process.communicate()
    assert process.returncode == 130
    assert "Traceback" not in errors
    trials = log_entries("my wörk", "trial")
    assert json.loads(output)["latency_s"] in [trial["latency_s"] for trial in trials]
    stock = [trial for trial in trials if trial["latency_s"] and not generated_text(trial["trace"])]
    records = Path("my wörk/database_tuning_record.json").read_text().splitlines()
    assert sum("harl.plan" not in each for each in records) == len(stock) > 0
    winner = next(each for each in trials if each["latency_s"] == json.loads(output)["latency_s"])
    assert len(records) == len(stock) + bool(generated_text(winner["trace"]))


def test_a_terminal_gets_a_live_line(simulated, monkeypatch):
    ours, theirs = pty.openpty()
    for name, value in {"TERM": "xterm", "COLUMNS": "100", "TTY_INTERACTIVE": "1"}.items():
        monkeypatch.setenv(name, value)
    with os.fdopen(theirs, "w") as terminal, contextlib.redirect_stderr(terminal):
        tune(max_trials=3, verbose=True)
        print("The end.", file=terminal, flush=True)
        screen = b""
        while b"The end." not in screen:  # A terminal hands its text over in pieces.
            screen += os.read(ours, 2**16)
    os.close(ours)
    assert b"\x1b[2K" in screen
    assert b"GFLOPS), 3 of 3 trials" in screen
