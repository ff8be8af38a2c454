"""One run of the `harl` command from an empty folder, watched from outside."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from harl.core.goal import Goal
from harl.store import log
from harl.store.entries import EndEntry, RunEntry, TaskEntry
from harl.store.history import History

WATCH_S = 1.0


@dataclass(frozen=True)
class HarlRun:
    limit_s: float
    wall_s: float
    """From the start of the process to its exit."""
    first_kernel_s: float
    trials: int
    seconds: dict[str, float]
    peak_bytes: int
    """The resident memory of the whole process tree. Pages that workers share count for each."""
    trace: Any
    leaders: list[tuple[float, Any]]
    """When each trial that became the incumbent had ended, and its trace."""


def harl_run(
    workload: str,
    limit_s: float,
    seed: int,
    target: str = "native",
    package: Path | None = None,
    kept: Path | None = None,
) -> HarlRun:
    """With no time, it has no trial.

    `package` is a folder that holds another release of `harl`. The work folder is copied to `kept`.
    """
    with tempfile.TemporaryDirectory() as folder:
        options = ["--time", f"{limit_s:.2f}"] if limit_s else ["--max-trials", "0"]
        options += ["--work-dir", folder, "--seed", str(seed), "--target", target]
        began = time.time()
        wall_s, peak_bytes, _ = watched(["tune", workload, *options], package)
        entries = log.read(Path(folder))
        if kept is not None:
            shutil.copytree(folder, kept, dirs_exist_ok=True)
    history = History(entries, entries.of(TaskEntry)[0], Goal())
    start_s, best = entries.of(RunEntry)[0].began_at - began, history.ranking.incumbent
    gains = [history.trials[key] for key in history.gains]
    leaders = [(start_s + trial.finished_at_s, trial.trace) for trial in gains]
    assert best is not None
    return HarlRun(
        limit_s=limit_s,
        wall_s=wall_s,
        first_kernel_s=leaders[0][0] if leaders else wall_s,
        trials=len(history.trials),
        seconds=entries.of(EndEntry)[0].seconds,
        peak_bytes=peak_bytes,
        trace=best.trace,
        leaders=leaders,
    )


def watched(arguments: list[str], folder: Path | None = None) -> tuple[float, int, str]:
    """Run the command. Gives its wall time, its peak memory and its standard output."""
    began, peak_bytes = time.time(), 0
    command = [sys.executable, "-m", "harl", *arguments]
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(
            command, stdout=output, stderr=subprocess.DEVNULL, cwd=folder
        ) as process:
            while process.returncode is None:
                peak_bytes = max(peak_bytes, tree_bytes(process.pid))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(WATCH_S)
        if process.returncode:
            raise RuntimeError(f"`harl {' '.join(arguments)}` failed. Run it by hand to see why.")
        output.seek(0)
        return time.time() - began, peak_bytes, output.read()


def tree_bytes(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
    return total
