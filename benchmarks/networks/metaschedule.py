"""Warm MetaSchedule on a named network, with TVM's own passes, for a wall time.

It gets HARL's importer and its folding of batch norms, pads and clips, which TVM's need help with,
and which leave it more time to tune. Its weights are constants, and are packed ahead of time.
"""

from __future__ import annotations

import contextlib
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import psutil
import tvm
from tvm import relax
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from benchmarks.metaschedule import WarmBuilder
from benchmarks.networks.exports import relax_of
from harl.tir.intrinsics import import_intrinsics
from harl.tir.traces import to_json
from harl.workloads import models

COMPILE_S = 25.0
TRIALS_IN_THE_FIRST_ROUND = 256
"""Over all tasks. Even so, the first round of a large network may outlast the time."""


@derived_object
class Alarm(ms.measure_callback.PyMeasureCallback):
    """It waits for each task's first batch, which TVM stores only once all have been run."""

    def __init__(self, seconds: float, tasks: int) -> None:
        self.ends_at, self.waiting = psutil.Process().create_time() + seconds, tasks

    def apply(self, *_: Any) -> None:
        self.waiting -= 1
        if self.waiting <= 0 and time.time() > self.ends_at:
            raise TimeoutError


def fused(name: str, target: tvm.target.Target) -> tvm.IRModule:
    model, inputs = models.parse(name).build()
    if name.startswith("bert"):
        model.set_attn_implementation("eager")  # type: ignore[operator]
    mod, transform = relax_of(model, inputs), relax.transform
    passes = [
        transform.DecomposeOpsForInference(),
        transform.CanonicalizeBindings(),
        transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "HWIO"]}),
        transform.LegalizeOps(),
        transform.AnnotateTIROpPattern(),
        transform.FoldConstant(),
        transform.FuseOps(),
        transform.FuseTIR(),
        transform.DeadCodeElimination(),
        transform.AttachAttrLayoutFreeBuffers(),
    ]
    with target:
        for step in passes:
            if step.info.name != "ConvertLayout" or not name.startswith("bert"):
                mod = step(mod)
    return mod


def export(mod: tvm.IRModule, target: Any, traces: dict[str, Any], library: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        database = ms.database.JSONDatabase(work_dir=folder)
        for task in ms.relax_integration.extract_tasks(mod, target):
            if task.task_name in traces:
                workload = database.commit_workload(task.dispatched[0])
                record = [traces[task.task_name], [1e-3], None, None]
                database.commit_tuning_record(ms.database.TuningRecord.from_json(record, workload))
        with target:
            mod = relax.transform.MetaScheduleApplyDatabase(folder)(mod)
            mod = relax.transform.SplitLayoutRewritePreproc()(mod)
            mod = relax.transform.DeadCodeElimination()(relax.transform.FoldConstant()(mod))
    built = relax.build(mod, target)
    tvm.relax.VirtualMachine(built, tvm.cpu())
    library.with_suffix(".compiled").touch()
    built.export_library(str(library))


def tuned(mod: tvm.IRModule, target: Any, seconds: float) -> dict[str, Any]:
    # The stock runner's random indices would crash an embedding's lookup.
    tasks = ms.relax_integration.extract_tasks(mod, target)
    tasks = [task for task in tasks if not any(x in task.task_name for x in ("take", "index"))]
    cores = int(target.attrs["num-cores"])
    with tempfile.TemporaryDirectory() as folder:
        contexts, weights = ms.relax_integration.extracted_tasks_to_tune_contexts(
            tasks, folder, num_threads=cores, seed=1
        )
        database = ms.database.JSONDatabase(work_dir=folder)
        alarm = Alarm(seconds - COMPILE_S, len(tasks))
        with contextlib.suppress(RuntimeError):  # TVM passes any callback's error on as this.
            ms.tune_tasks(
                tasks=contexts,
                task_weights=weights,
                work_dir=folder,
                max_trials_global=10**6,
                num_trials_per_iter=16
                if len(tasks) < 24
                else TRIALS_IN_THE_FIRST_ROUND // len(tasks),
                builder=WarmBuilder(cores),
                database=database,
                measure_callbacks=[
                    *ms.MeasureCallback.create("default"),
                    alarm,
                ],
            )
        assert time.time() > alarm.ends_at, "MetaSchedule has failed before its time was over"
        best = {
            t.task_name: database.query_tuning_record(t.dispatched[0], target, "main")
            for t in tasks
        }
        traces = {name: to_json(record.trace) for name, record in best.items() if record}
        return {"trials": len(database), "tasks": len(tasks), "traces": traces}


@click.command()
@click.argument("name")
@click.argument("target")
@click.argument("seconds", type=float)
@click.argument("stored", type=Path)
@click.argument("library", type=Path)
def main(name: str, target: str, seconds: float, stored: Path, library: Path) -> None:
    """Compile NAME to LIBRARY from the run in STORED, which is made first if there is none."""
    import_intrinsics()
    device = tvm.target.Target(json.loads(target))
    mod = fused(name, device)
    run = json.loads(stored.read_text()) if stored.exists() else tuned(mod, device, seconds)
    if not stored.exists():
        stored.write_text(json.dumps(run) + "\n")
    export(mod, device, run["traces"], library)
    compiled_at = library.with_suffix(".compiled").stat().st_mtime
    run.setdefault("wall_s", round(compiled_at - psutil.Process().create_time(), 1))
    stored.write_text(json.dumps(run) + "\n")


if __name__ == "__main__":
    main()
