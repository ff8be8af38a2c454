"""However a run dies, its finished trials stay, and the same command goes on.

`pytest tests/test_deaths.py --kills 20` kills one run at 20 random moments.
"""

import contextlib
import random
import resource
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import psutil
import pytest

import harl
from harl.build.settings import WORKERS
from harl.store import log
from harl.store.entries import TrialEntry
from harl.tir.operator import operator_of
from tests.helpers import ENVIRONMENT, assert_same_output, sabotage
from tests.measure import bad_kernels

GEMM = "gemm:24x32x16"
LOG = Path("work", log.FILE_NAME)


def start(*options, **more):
    Path("scratch").mkdir(exist_ok=True)
    # Under a limit on the size of files, Python would cache torn bytecode.
    environment = {**ENVIRONMENT, "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.Popen(
        [sys.executable, "-m", "harl", "tune", GEMM, "--work-dir", "work", *options],
        env={**environment, "TMPDIR": str(Path("scratch").absolute())},
        stdout=subprocess.DEVNULL,
        **{"stderr": subprocess.DEVNULL, "preexec_fn": with_ctrl_c, **more},
    )


def with_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def trials():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [e for e in log.read(LOG.parent) if isinstance(e, TrialEntry)]


def left_behind():
    """Our processes are those that were given our temporary folder."""
    found, scratch = (
        [p for p in Path("scratch").iterdir() if "harl" in p.name],
        str(Path("scratch").absolute()),
    )
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] * process.environ().get("TMPDIR", "").startswith(scratch)
    return found


def assert_soon_nothing_is_left():
    patience = time.monotonic() + 30
    while left_behind() and time.monotonic() < patience:
        time.sleep(0.05)
    assert left_behind() == []


@pytest.mark.usefixtures("shared_server")
@pytest.mark.slow
def test_a_run_that_is_killed_at_random_moments_loses_no_trial_and_counts_none_twice(request):
    rng, deaths = random.Random(0), [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
    for number in range(request.config.getoption("kills")):
        before, process = trials(), start("--max-trials", "9999")
        # One in four dies while it starts. The others have stored a trial first.
        while number % 4 != 3 and len(trials()) == len(before):
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(rng.uniform(0, 4 if number % 4 == 3 else 1.5))
        finished = trials()
        process.send_signal(deaths[number % 3])
        process.wait(60)
        assert trials()[: len(finished)] == finished
        assert_soon_nothing_is_left()
    kept = trials()
    result = harl.tune(GEMM, max_trials=len(kept) + 2, work_dir="work", verbose=False)
    assert trials()[:-2] == kept
    assert len(result.trials) == len({trial.program for trial in trials()}) == len(kept) + 2
    assert_same_output(result.schedule.mod, operator_of(GEMM).mod)


@pytest.mark.usefixtures("shared_server")
@pytest.mark.slow
def test_a_log_that_can_grow_no_more_ends_the_run_and_the_next_goes_on():
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    process = start("--max-trials", "999", stderr=subprocess.PIPE, preexec_fn=small_disk)
    errors = process.communicate()[1].decode()
    assert process.returncode == 1
    assert "trials are kept" in errors
    assert "Traceback" not in errors
    assert_soon_nothing_is_left()
    assert not list(Path("work").glob(".new*"))
    kept = trials()
    with pytest.warns(UserWarning, match="damaged"):
        result = harl.tune(GEMM, max_trials=len(kept) + 1, work_dir="work", verbose=False)
    assert len(result.trials) == len(kept) + 1 > 3


@pytest.mark.usefixtures("shared_server")
def test_a_full_temporary_disk_is_charged_to_no_schedule(monkeypatch, override):
    sabotage(monkeypatch, [bad_kernels.unbuildable()])
    override(WORKERS, least_disk_bytes=2**62)
    with pytest.raises(harl.HarlError, match=r"is full.*TMPDIR"):
        harl.tune(bad_kernels.WORKLOAD, max_trials=1, work_dir="work", verbose=False)
    assert trials() == []
