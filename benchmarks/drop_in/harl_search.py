"""A MetaSchedule script whose only change is `strategy=`, in a process of its own."""

import json
import tempfile
from pathlib import Path

import click
import tvm
from tvm.s_tir import meta_schedule as ms

import harl
from benchmarks.drop_in.subjects import subject
from benchmarks.programs.metaschedule import runner_for
from harl.tir.traces import to_json


@click.command()
@click.argument("workload")
@click.argument("target")
@click.argument("trials", type=int)
@click.argument("output", type=Path)
def main(workload: str, target: str, trials: int, output: Path) -> None:
    """Tune WORKLOAD for TARGET (JSON), and write the trace of the best record to OUTPUT."""
    func = tvm.te.create_prim_func((program := subject(workload)).definition)
    parsed = tvm.target.Target(json.loads(target))
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "runner": runner_for(program),
            "num_tuning_cores": int(parsed.attrs["num-cores"]),
        }
        ms.tune_tir(func, parsed, folder, trials, strategy=harl.HarlSearch(), seed=1, **options)
        database = ms.database.JSONDatabase(work_dir=folder)
        winner = ms.tir_integration.compile_tir(database, func, parsed)
    tvm.compile(winner.mod, parsed)
    output.write_text(json.dumps({"trials": len(database), "trace": to_json(winner.trace)}))


if __name__ == "__main__":
    main()
