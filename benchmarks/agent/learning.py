"""The search beside itself with learning off: `python -m benchmarks.agent.learning`."""

import statistics
import tempfile
from dataclasses import replace
from typing import Any

import click

import harl
from benchmarks.agent.ablations import ENGINE, patched
from benchmarks.judge import judge_apart
from benchmarks.peers import machine_name
from benchmarks.race import this_cpu
from benchmarks.suites import SUITES
from benchmarks.turns import paired, table
from harl.core.trial import Origin, TraceJson
from harl.cost_models.settings import MODEL
from harl.search_policies.engine.arm import Arm
from harl.tir.traces import to_json


def _only_samples(self: Any, arm: Arm, *, with_walk: bool) -> None:
    arm.consider({Origin.RANDOM: arm.fresh(self._learners.rng)})


LEARNING_OFF = {
    "harl.cost_models.features.correction": lambda _: 0,
    "harl.cost_models.xgboost.MODEL": replace(MODEL, min_rows=10**9),
    f"{ENGINE}.search.Search._refresh": _only_samples,
    f"{ENGINE}.search.Search._climb": lambda *_: None,
    f"{ENGINE}.search.Search._descend": lambda *_: None,
}
"""Random schedules of the same sketches, ranked by the prior. The sketch bandit stays."""


@click.command()
@click.argument("workloads", nargs=-1)
@click.option("--trials", default=32, show_default=True)
@click.option("--seeds", default=5, show_default=True)
def main(workloads: tuple[str, ...], trials: int, seeds: int) -> None:
    """On the WORKLOADS, or else on the core suite."""
    target, means = this_cpu(), {}
    for workload in workloads or SUITES["core"]:
        traces = {}
        for seed in range(seeds):
            traces[f"on {seed}"] = _winner(workload, trials, seed)
            with patched(LEARNING_OFF):
                traces[f"off {seed}"] = _winner(workload, trials, seed)
        speeds = judge_apart(workload, target, traces).kernels
        ratios = [paired(speeds[f"on {seed}"], speeds[f"off {seed}"]) for seed in range(seeds)]
        means[f"`{workload}`"] = mean = statistics.geometric_mean(ratios)
        click.echo(f"{workload}: {mean:.2f}", err=True)
    means["Geometric mean"] = statistics.geometric_mean(means.values())
    rows = [[name, f"{mean:.2f}"] for name, mean in means.items()]
    click.echo(f"{machine_name(target)}\n\n{table([f'{trials} trials', 'On, over off'], rows)}")


def _winner(workload: str, trials: int, seed: int) -> TraceJson:
    with tempfile.TemporaryDirectory() as folder:
        result = harl.tune(workload, max_trials=trials, work_dir=folder, seed=seed, verbose=False)
    return to_json(result.schedule.trace)


if __name__ == "__main__":
    main()
