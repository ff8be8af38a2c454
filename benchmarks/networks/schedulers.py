"""The subgraph bandit and shared learning, beside their absence, in MetaSchedule.

`python -m benchmarks.networks.schedulers`. All sides search TVM's own sketches with `HarlSearch`:
in HARL's, a first batch leaves a scheduler little to decide.
"""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import click
import torch
import tvm
from torch import nn
from tvm.s_tir import meta_schedule as ms

import harl
from benchmarks.race import this_cpu
from benchmarks.turns import ROUNDS, paired, table
from harl.graph.importers.model import made_up, model_of
from harl.graph.program import Program, lower
from harl.report.compare import turn_s
from harl.targets.hardware import hardware_of

BATCH = 6
VARIANTS: dict[str, tuple[Callable[[], Any], bool]] = {
    "The subgraph bandit": (lambda: harl.HarlTaskScheduler(), True),
    "Round robin": (lambda: "round-robin", True),
    "TVM's gradient scheduler": (lambda: "gradient", True),
    "The bandit, with no shared learning": (lambda: harl.HarlTaskScheduler(), False),
}


@click.command()
@click.option("--trials", default=96, show_default=True)
@click.option("--seeds", default=3, show_default=True)
def main(trials: int, seeds: int) -> None:
    """Tune a small network's subgraphs with each variant, and time the winners in turn."""
    target = tvm.target.Target(this_cpu())
    program = lower(model_of(*_network()).graph, hardware_of(target))
    builder, ratios = harl.HarlBuilder(), {name: [] for name in VARIANTS}  # type: ignore[var-annotated]
    for seed in range(1, seeds + 1):
        calls = {n: _tuned(program, target, builder, trials, seed, *v) for n, v in VARIANTS.items()}
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(2 * ROUNDS):
            for name, call in calls.items():
                times[name].append(turn_s(call))
        for name, each in times.items():
            ratios[name].append(paired(times[next(iter(VARIANTS))], each))
    rows = [
        [name, f"{statistics.geometric_mean(each):.2f}", ", ".join(f"{r:.2f}" for r in each)]
        for name, each in ratios.items()
    ]
    click.echo(table([f"Speed after {trials} trials", "Geometric mean", "Each seed"], rows))


def _network() -> tuple[nn.Module, torch.Tensor]:
    """Seven subgraphs of very unequal weight."""
    layers: list[nn.Module] = [nn.Linear(24, 320), nn.ReLU()]
    for _ in range(4):
        layers += [nn.Linear(320, 960), nn.ReLU(), nn.Linear(960, 320), nn.LayerNorm(320)]
    layers += [nn.Linear(320, 192), nn.ReLU(), nn.Linear(192, 96), nn.ReLU(), nn.Linear(96, 48)]
    return nn.Sequential(*layers).eval(), torch.randn(96, 24)


def _tuned(
    program: Program,
    target: tvm.target.Target,
    builder: Any,
    trials: int,
    seed: int,
    scheduler: Callable[[], Any],
    shared: bool,
) -> Callable[[], None]:
    """A call of each winner, as often as the network calls it."""
    strategy, counts = harl.HarlSearch(), program.weights.counts([])
    tasks = [
        ms.TuneContext(
            subgraph.func,
            target=target,
            space_generator="post-order-apply",
            search_strategy=strategy.clone() if shared else harl.HarlSearch(),
            rand_state=seed,
            num_threads=1,
        )
        for subgraph in program.subgraphs
    ]
    with tempfile.TemporaryDirectory() as folder:
        database = ms.tune_tasks(
            tasks=tasks,
            task_weights=[float(count) for count in counts],
            work_dir=folder,
            max_trials_global=trials,
            max_trials_per_task=10 * trials,
            num_trials_per_iter=BATCH,
            builder=builder,
            runner=harl.HarlRunner(),
            database="memory",
            cost_model="random",
            task_scheduler=scheduler(),
        )
    kernels = []
    for task, count in zip(tasks, counts, strict=True):
        kernel = tvm.tirx.build(database.query_ir_module(task.mod, target, "main"), target)["main"]
        shapes = [[int(size) for size in param.shape] for param in task.mod["main"].params]
        kernels += [(kernel, [tvm.runtime.tensor(made_up(s, "float32")) for s in shapes])] * count

    def call() -> None:
        for kernel, tensors in kernels:
            kernel(*tensors)

    return call


if __name__ == "__main__":
    main()
