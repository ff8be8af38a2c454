"""The wide suite, beside the libraries: `python -m benchmarks.wide`."""

from __future__ import annotations

import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from tvm.s_tir.meta_schedule.testing.te_workload import CONFIGS

import harl
from benchmarks.judge import judge
from benchmarks.peers import machine_name
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder, result_path
from benchmarks.turns import table
from harl.tir.traces import to_json

FAMILIES = {"C1D": "conv1d", "C2D": "conv2d", "C3D": "conv3d", "T2D": "conv2d_transpose"}
BATCHES = (1, 16)


@click.command()
@click.option("--trials", default=12, show_default=True)
@click.option("--rounds", default=5, show_default=True, help="Of timing in turn.")
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(trials: int, rounds: int, folder: Path | None) -> None:
    """Tune GEMMs and TVM's own test convolutions, at batch 1 and 16, and check each winner."""
    target, folder = this_cpu(), race_folder(folder)
    ratios: dict[tuple[str, int], list[float]] = {}
    for batch in BATCHES:
        for family, workload in _workloads(batch):
            path = result_path(folder, workload, trials)
            if not path.exists():
                path.write_text(json.dumps(_over_library(workload, target, trials, rounds)))
            ratios.setdefault((family, batch), []).append(ratio := json.loads(path.read_text()))
            click.echo(f"{workload}: {ratio:.2f}", err=True)
    rows = []
    for family in ("GEMM", *FAMILIES):
        columns = [ratios[family, batch] for batch in BATCHES]
        cells = [
            f"{statistics.geometric_mean(c):.2f} ({min(c):.2f} to {max(c):.2f})" for c in columns
        ]
        rows.append([family, *cells])
    header = ["Over the best library", *(f"Batch {batch}" for batch in BATCHES)]
    click.echo(f"{machine_name(target)}\n\n{table(header, rows)}")


def _workloads(batch: int) -> Iterator[tuple[str, str]]:
    for size in (128, 256, 512, 1024):
        cube = f"{size}x{size}x{size}"
        yield "GEMM", f"gemm:{cube}" if batch == 1 else f"batch_matmul:{batch}x{cube}"
    for family, name in FAMILIES.items():
        for _, *sizes, kernel, stride, padding in CONFIGS[family][1]:
            options = f"kernel={kernel},stride={stride},padding={padding},batch={batch}"
            yield family, f"{name}:{'x'.join(map(str, sizes))},{options}"


def _over_library(workload: str, target: dict[str, Any], trials: int, rounds: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        result = harl.tune(workload, max_trials=trials, work_dir=folder, seed=1, verbose=False)
    verdict = judge(workload, target, {"harl": to_json(result.schedule.trace)}, rounds)
    return verdict.over_library("harl")


if __name__ == "__main__":
    main()
