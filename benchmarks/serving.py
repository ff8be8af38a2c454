"""An exported encoder in a server: `python -m benchmarks.serving`.

Each figure comes from a fresh process, in which no variable of TVM's is set.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import click

import harl
from benchmarks.resuming import race_folder

FORMS = ("usual", "standalone")
_SERVER = """
import json, os, sys, time
began = time.perf_counter()
import harl, numpy as np
path, threads, seconds, cpus, start_at = json.loads(sys.argv[1])
os.sched_setaffinity(0, cpus)
net, ones = harl.load(path, threads=threads), np.ones((1, 128), np.int64)
net(ones, ones, ones)
ready_s = time.perf_counter() - began
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)
time.sleep(max(start_at - time.time(), 0))
began, calls = time.perf_counter(), 0
while time.perf_counter() - began < seconds:
    net(ones, ones, ones)
    calls += 1
print(json.dumps([ready_s, peak * 1024, calls / (time.perf_counter() - began)]))
"""


@click.command()
@click.option("--rounds", default=5, show_default=True)
@click.option("--folder", type=Path, help="Where the exports are kept.")
def main(rounds: int, folder: Path | None) -> None:
    """all-MiniLM-L6-v2 on 128 tokens, with no trial."""
    folder = race_folder(folder)
    files = {form: folder / f"{form}.so" for form in FORMS}
    if not all(each.exists() for each in files.values()):
        _export(files)
    cpus = sorted(os.sched_getaffinity(0))
    for form, file in files.items():
        ready_s, peak, _ = map(
            statistics.median, zip(*(_serve(file, cpus, seconds=0) for _ in range(3)), strict=True)
        )
        click.echo(
            f"{form}: ready in {ready_s:.2f} s, {peak / 1e6:.0f} MB at most, "
            f"of a file of {file.stat().st_size / 1e6:.0f} MB"
        )
    alone = files["standalone"]
    sides: dict[str, Any] = {
        "the usual form": lambda: _serve(files["usual"], cpus)[2],
        "the best count by hand": lambda: max(_serve(alone, cpus, n)[2] for n in {1, len(cpus)}),
        "two servers together": lambda: _together(alone, cpus),
    }
    ratios: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, rate in sides.items():
            ratios[side].append(rate() / _serve(alone, cpus)[2])
    for side, each in ratios.items():
        click.echo(f"{side}: {statistics.median(each):.2f} of one standalone server's calls")


def _export(files: dict[str, Path]) -> None:
    import torch
    import transformers

    from benchmarks.networks.hub import MINI

    model = transformers.AutoModel.from_pretrained(MINI).eval()
    inputs = tuple(torch.ones(1, 128, dtype=torch.int64) for _ in range(3))
    net = harl.tune_network(model, inputs, max_trials=0, work_dir=files["usual"].parent / "work")
    for form, file in files.items():
        net.export(file, standalone=form == "standalone")


def _started(
    file: Path, cpus: list[int], threads: int | None, seconds: float, start_at: float
) -> subprocess.Popen[bytes]:
    clean = {name: value for name, value in os.environ.items() if not name.startswith("TVM_")}
    given = json.dumps([str(file), threads, seconds, cpus, start_at])
    return subprocess.Popen(
        [sys.executable, "-c", _SERVER, given], stdout=subprocess.PIPE, env=clean
    )


def _serve(file: Path, cpus: list[int], threads: int | None = None, seconds: float = 1) -> Any:
    return json.loads(_started(file, cpus, threads, seconds, 0).communicate()[0])


def _together(file: Path, cpus: list[int]) -> float:
    start_at = time.time() + 1
    servers = [_started(file, cpus, None, 1, start_at) for _ in range(2)]
    return float(sum(json.loads(each.communicate()[0])[2] for each in servers))


if __name__ == "__main__":
    main()
