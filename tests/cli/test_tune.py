import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from harl.workloads.catalogue import FAMILIES
from tests.helpers import ENVIRONMENT, log_entries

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


def test_a_terminal_gets_a_live_line():
    ours, theirs = pty.openpty()
    environment = {**ENVIRONMENT, "TERM": "xterm", "COLUMNS": "100", "TTY_INTERACTIVE": "1"}
    command = [*HARL, *GEMM, "--max-trials", "3"]
    with subprocess.Popen(command, env=environment, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal:
            while b"JSONDatabase" not in screen:
                screen += terminal.read(4096)
            assert process.wait() == 0
    assert b"\x1b[2K" in screen
    assert b"GFLOPS), 3 of 3 trials" in screen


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
def test_bad_input_is_one_message_and_no_traceback(arguments, message):
    done = harl(*arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_ctrl_c_keeps_the_trials_and_reports_the_best_so_far():
    process = start_and_wait_for_trials()
    os.killpg(process.pid, signal.SIGINT)
    output, errors = process.communicate()
    assert process.returncode == 130
    assert "Traceback" not in errors
    trials = log_entries("my wörk", "trial")
    assert json.loads(output)["latency_s"] in [trial["latency_s"] for trial in trials]
    assert len(Path("my wörk/database_tuning_record.json").read_text().splitlines()) >= 3


def test_after_kill_9_no_worker_stays_and_the_same_folder_gives_a_winner():
    process = start_and_wait_for_trials()
    workers = psutil.Process(process.pid).children(recursive=True)
    scratch = Path(workers[0].environ()["TMPDIR"])
    process.kill()
    process.communicate()
    _, alive = psutil.wait_procs(workers, timeout=5)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    assert not scratch.exists()
    kept = len(log_entries("my wörk", "trial"))
    assert json.loads(harl(*GEMM, "--max-trials", "0", "--json").stdout)["trials"] == kept
