"""Long runs: `python -m benchmarks.scale`.

A log of 10,000 trials is made of real traces of a GEMM's sketches, with made-up latencies.
"""

from __future__ import annotations

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import tvm

from benchmarks.harl_run import tree_bytes, watched
from benchmarks.race import this_cpu
from benchmarks.turns import table
from harl.driver.settings import DRIVER
from harl.search_policies.engine.space import Space
from harl.search_policies.meta_schedule.spaces import sketches_for
from harl.store import log
from harl.store.entries import Conditions, EndEntry, RunEntry, TrialEntry
from harl.store.tasks import task_for
from harl.targets.hardware import hardware_of
from harl.tir.operator import operator_of
from harl.tir.traces import to_json

WORKLOAD = "gemm:96x96x96"
MORE = 96
"""The real trials that each resumed run adds."""


@click.command()
@click.option(
    "--builds", default=2000, show_default=True, help="Of the run whose memory is watched."
)
def main(builds: int) -> None:
    """Resume and report long logs, and watch the memory of a long run."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        trials = _made_up_trials(10_000)
        for count in (1000, 10_000):
            rows.append([f"{count:,}", *_resumed(Path(scratch, str(count)), trials[:count])])
        header = [
            "Recorded trials",
            "Resuming, to the first new trial",
            "Search for each trial",
            "`harl report`",
            "With `--html` and `--csv`",
        ]
        click.echo(table(header, rows))
        click.echo(
            f"\n`harl --help`: {statistics.median(_wall_s('--help') for _ in range(5)):.2f} s\n"
        )
        if builds:
            click.echo(
                table(
                    ["After builds", "Memory of all processes"],
                    _memory(Path(scratch, "long"), builds),
                )
            )


def _made_up_trials(count: int) -> list[dict[str, object]]:
    target, rng = tvm.target.Target(this_cpu()), np.random.default_rng(0)
    sketches = sketches_for(operator_of(WORKLOAD).mod, target, hardware_of(target))[:3]
    trials: list[dict[str, object]] = []
    for sketch in sketches:
        for row in Space(sketch.description).sample(count // 2, rng):
            if len(trials) < count * (sketches.index(sketch) + 1) / 3 and (
                made := sketch.realise(row)
            ):
                latency_s = float(rng.lognormal(-9.5, 0.4))
                fields = {"sketch": sketch.description.name, "program": made.program}
                timings = {"latency_s": latency_s, "predicted_s": latency_s * rng.lognormal(0, 0.2)}
                trials.append({**fields, **timings, "trace": to_json(made.candidate.trace)})
    return [trials[index] for index in rng.permutation(len(trials))]


def _resumed(folder: Path, trials: list[dict[str, Any]]) -> list[str]:
    folder.mkdir()
    with contextlib.closing(log.Log(folder)) as opened:
        task = task_for(opened, WORKLOAD, operator_of(WORKLOAD).workload, this_cpu(), Conditions())
        known = {"error": None, "device": "local", "workspace_bytes": 0, "traffic_bytes": 1}
        for number, trial in enumerate(trials):
            fields: dict[str, Any] = {"id": str(number), "finished_at_s": number / 4, **known}
            opened.append(TrialEntry(task=task.id, **{**fields, **trial}))
    tune = ["tune", WORKLOAD, "--work-dir", str(folder), "--max-trials"]
    watched([*tune, "0"])  # As after any run, there are then a winner and the export.
    began = time.time()
    watched([*tune, str(len(trials) + MORE)])
    entries = log.read(folder)
    new = entries.of(TrialEntry)[-MORE:]
    first_s = entries.of(RunEntry)[-1].began_at + new[0].finished_at_s - began
    # The first batch's proposing is the resuming. The rest includes all the learning.
    resuming_s = sum(trial.seconds["search"] for trial in new[: DRIVER.first_batch])
    search_s = (entries.of(EndEntry)[-1].seconds["search"] - resuming_s) / (
        MORE - DRIVER.first_batch
    )
    files = ["--html", str(folder / "r.html"), "--csv", str(folder / "r.csv")]
    reports = [_wall_s("report", str(folder), *options) for options in ([], files)]
    return [f"{first_s:.1f} s", f"{search_s * 1e3:.0f} ms", *(f"{each:.1f} s" for each in reports)]


def _wall_s(*arguments: str) -> float:
    began = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "harl", *arguments], stdout=subprocess.DEVNULL, check=True
    )
    return time.monotonic() - began


def _memory(folder: Path, builds: int) -> list[list[str]]:
    command = [sys.executable, "-m", "harl", "tune", "gemm:24x32x16", "--work-dir", str(folder)]
    rows: list[list[str]] = []
    quiet, done, read = subprocess.DEVNULL, 0, 0
    with subprocess.Popen(
        [*command, "--max-trials", str(builds + 1)], stdout=quiet, stderr=quiet
    ) as run:
        while run.poll() is None:
            time.sleep(0.2)
            with (
                contextlib.suppress(FileNotFoundError),
                (folder / log.FILE_NAME).open("rb") as file,
            ):
                file.seek(read)
                lines = [line for line in file if line.endswith(b"\n")]
                read += sum(map(len, lines))
                done += sum(json.loads(line)["kind"] == "trial" for line in lines)
            if done >= builds * (len(rows) + 0.98) / 5 and len(rows) < 5:
                rows.append([f"{done:,}", f"{tree_bytes(run.pid) / 1e9:.2f} GB"])
    return rows


if __name__ == "__main__":
    main()
