"""One Ansor run, in a process of its own. Both policies get Ansor's own builder and runner."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import click
import psutil
from tvm import auto_scheduler

import harl
from benchmarks.drop_in.ansor_kernels import task_of
from benchmarks.drop_in.ansor_model import SurvivingModel
from benchmarks.drop_in.subjects import subject
from benchmarks.suites import CHECKPOINTS


@click.command()
@click.argument("workload")
@click.argument("target")
@click.argument("variant", type=click.Choice(["ansor", "harl"]))
@click.argument("trials", type=int)
@click.argument("output", type=Path)
def main(workload: str, target: str, variant: str, trials: int, output: Path) -> None:
    """Tune WORKLOAD for TARGET (JSON), and write the winning steps to OUTPUT."""
    task = task_of(workload, subject(workload), json.loads(target))
    if variant == "harl":
        policy = harl.HarlPolicy(task, seed=1)
    else:
        policy = auto_scheduler.SketchPolicy(task, SurvivingModel(), seed=1)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log.json"
        callbacks = [auto_scheduler.RecordToFile(str(log))]
        options = auto_scheduler.TuningOptions(trials, measure_callbacks=callbacks)
        task.tune(options, search_policy=policy)
        records = [json.loads(line) for line in log.read_text().splitlines()]

    def best_steps(count: int) -> object:
        """What `apply_best` takes: the lowest mean among the trials that ran."""
        ran = [record for record in records[:count] if record["r"][1] == 0]
        return min(ran, key=lambda record: sum(record["r"][0]) / len(record["r"][0]))["i"][1][1]

    # A log's timestamps are rounded down.
    began = psutil.Process().create_time() - 1
    checkpoints = [
        {"trials": n, "wall_s": round(records[n - 1]["r"][3] - began, 1), "trace": best_steps(n)}
        for n in CHECKPOINTS
        if n < len(records)
    ]
    result = {"trials": len(records), "trace": best_steps(trials), "checkpoints": checkpoints}
    output.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
