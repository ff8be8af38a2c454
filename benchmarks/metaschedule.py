"""One MetaSchedule run, in a process of its own, so that its wall time includes its start.

`warm` is TVM's default search, sketches, cost model and runner, spared the intrinsics import and
the restart of the build server for each batch. `droplet` adds TVM's descent to `warm`. `stock`
only gets a longer build timeout: on a slow machine the import alone outlasts the default, and no
build ever ends.
"""

from __future__ import annotations

import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import psutil
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.support.popen_pool import PopenPoolExecutor, StatusKind

from benchmarks.suites import CHECKPOINTS
from harl.core.hardware import usable_cores
from harl.core.trial import recorded_latency_s
from harl.tir.intrinsics import import_intrinsics
from harl.workloads.names import parse

STOCK_BUILD_TIMEOUT_S = 30.0
COLD_BUILD_TIMEOUT_S = 120.0


class NoWinner(RuntimeError):
    """Every trial has failed."""


def _build(job: tuple[tvm.IRModule, tvm.target.Target]) -> str:
    mod = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(job[0])
    export = tvm.get_global_func("s_tir.meta_schedule.builder.default_export")
    return str(export(tvm.tirx.build(mod, target=job[1])))


@derived_object
class WarmBuilder(ms.builder.PyBuilder):
    """`LocalBuilder`'s work, in workers that are started once."""

    def __init__(self, server: int) -> None:
        self.pool = PopenPoolExecutor(max_workers=server, timeout=STOCK_BUILD_TIMEOUT_S)

    def build(self, build_inputs: list[Any]) -> list[Any]:
        jobs = [(each.mod, each.target) for each in build_inputs]
        return [
            ms.builder.BuilderResult(result.value, None)
            if result.status == StatusKind.COMPLETE
            else ms.builder.BuilderResult(None, str(result.value))
            for result in self.pool.map_with_error_catching(_build, jobs)
        ]


@derived_object
class Clock(ms.measure_callback.PyMeasureCallback):
    """Keeps the best trace and the wall time after each batch that reaches a checkpoint."""

    def __init__(self, checkpoints: list[dict[str, Any]], ends_at: float) -> None:
        self.checkpoints, self.ends_at = checkpoints, ends_at
        self.seen: list[tuple[float, Any]] = []

    def apply(self, _: Any, task: int, candidates: Any, builds: Any, results: Any) -> None:
        for candidate, result in zip(candidates, results, strict=True):
            self.seen.append((recorded_latency_s(result.run_secs) or 1e10, candidate.sch.trace))
        if any(len(self.seen) - len(results) < count <= len(self.seen) for count in CHECKPOINTS):
            wall_s = round(time.time() - psutil.Process().create_time(), 1)
            trace = min(self.seen, key=lambda each: each[0])[1].as_json()
            self.checkpoints.append({"trials": len(self.seen), "wall_s": wall_s, "trace": trace})
        if time.time() >= self.ends_at:
            raise TimeoutError


@click.command()
@click.argument("workload")
@click.argument("target")
@click.argument("variant", type=click.Choice(["warm", "stock", "droplet"]))
@click.argument("trials", type=int)
@click.argument("output", type=Path)
@click.option("--seconds", default=math.inf, help="Stop after the batch that ends past this.")
def main(
    workload: str, target: str, variant: str, trials: int, output: Path, seconds: float
) -> None:
    """Tune WORKLOAD for TARGET (JSON), and write the winning trace to OUTPUT."""
    func = tvm.te.create_prim_func(parse(workload).tensors())
    output.write_text(tuned(func, json.loads(target), variant, trials, seconds))


def tuned(
    func: tvm.tirx.PrimFunc,
    config: dict[str, Any],
    variant: str,
    trials: int,
    seconds: float,
    runner: Any = "local",
) -> str:
    """The winner, as the JSON of a `PeerRun`. The seconds count from the start of the process."""
    cores = config.get("num-cores") or usable_cores()
    if variant != "stock":
        import_intrinsics()
    checkpoints: list[dict[str, Any]] = []
    ends_at = psutil.Process().create_time() + seconds
    with tempfile.TemporaryDirectory() as folder:
        try:
            ms.tune_tir(
                func,
                tvm.target.Target(config),
                folder,
                max_trials_global=trials,
                builder=ms.builder.LocalBuilder(max_workers=cores, timeout_sec=COLD_BUILD_TIMEOUT_S)
                if variant == "stock"
                else WarmBuilder(cores),
                runner=runner,
                measure_callbacks=[
                    *ms.MeasureCallback.create("default"),
                    Clock(checkpoints, ends_at),
                ],
                num_tuning_cores=cores,
                seed=1,
                post_optimization=variant == "droplet",
            )
        except RuntimeError:  # As the clock's error comes back.
            if time.time() < ends_at:
                raise
        # Droplet writes to the folder, not to the database that `tune_tir` returns.
        database = ms.database.JSONDatabase(work_dir=folder)
        winner = ms.tir_integration.compile_tir(database, func, tvm.target.Target(config))
        if winner is None:
            raise NoWinner("MetaSchedule has found no schedule that builds and runs.")
        tvm.tirx.build(winner.mod, target=tvm.target.Target(config))
        lines = (Path(folder) / "database_tuning_record.json").read_text().splitlines()
    checkpoints = [each for each in checkpoints if each["trials"] < len(lines)]
    result = {"trials": len(lines), "trace": winner.trace.as_json(), "checkpoints": checkpoints}
    return json.dumps(result, default=lambda number: number.value)


if __name__ == "__main__":
    main()
