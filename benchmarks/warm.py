"""What a warm start gains on an unseen shape: `python -m benchmarks.warm`."""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path

import click

import harl
from benchmarks.judge import judge_apart
from benchmarks.race import this_cpu
from benchmarks.turns import paired, table
from harl.tir.traces import to_json

TAUGHT_ON = "gemm:384x640x448"
UNSEEN = ("gemm:200x704x320", "conv2d:24x24x64x96")


@click.command()
@click.option("--teach", default=96, show_default=True, help="The trials of the first run.")
@click.option("--trials", default=6, show_default=True, help="Those of each later one.")
@click.option("--seeds", default=3, show_default=True)
def main(teach: int, trials: int, seeds: int) -> None:
    """Tune other shapes briefly, warm and cold, and time the winners in turn."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        teacher = Path(scratch, "teacher")
        harl.tune(TAUGHT_ON, max_trials=teach, work_dir=teacher, seed=0, verbose=False)
        for workload in UNSEEN:
            traces = {}
            for seed in range(seeds):
                for side, start in (("warm", teacher), ("cold", None)):
                    folder = tempfile.mkdtemp(dir=scratch)
                    result = harl.tune(
                        workload,
                        max_trials=trials,
                        work_dir=folder,
                        seed=seed,
                        warm_start=start,
                        verbose=False,
                    )
                    traces[f"{side}{seed}"] = to_json(result.schedule.trace)
            speeds = judge_apart(workload, this_cpu(), traces).kernels
            ratios = [paired(speeds[f"warm{seed}"], speeds[f"cold{seed}"]) for seed in range(seeds)]
            each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            rows.append([f"`{workload}`", f"{statistics.geometric_mean(ratios):.2f}", each])
    click.echo(
        table([f"Warm over cold, after {trials} trials", "Geometric mean", "Each seed"], rows)
    )


if __name__ == "__main__":
    main()
