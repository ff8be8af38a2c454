"""`HarlSearch` with the stock builder and runner: `python -m benchmarks.drop_in`."""

import json
import statistics
from pathlib import Path
from typing import Any

import click

from benchmarks.harl_run import harl_run
from benchmarks.judge import judge_apart
from benchmarks.peers import machine_name, peer_run, timed_run
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder, result_path
from benchmarks.suites import EARLY_TRIALS, SUITES
from benchmarks.turns import paired, table
from harl.search_policies.sketches.cpu.plans.carried import fallback_of

TUNE_S = 60.0
HEADER = [
    "",
    "Its time, in s",
    f"Over `harl.tune`'s {TUNE_S:g} s",
    "Over MetaSchedule",
    "With no `harl`, over MetaSchedule",
]


@click.command()
@click.argument("workloads", nargs=-1)
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(workloads: tuple[str, ...], folder: Path | None) -> None:
    """Give `HarlSearch` and MetaSchedule 64 trials each, on WORKLOADS or else on the core suite."""
    target, folder, figures = this_cpu(), race_folder(folder), dict[str, list[float]]()
    for name in workloads or SUITES["core"]:
        if not (path := result_path(folder, name, "harl-search")).exists():
            path.write_text(json.dumps(_heat(name, target)))
        figures[f"`{name}`"] = json.loads(path.read_text())
        click.echo(f"{name}: {figures[f'`{name}`'][1]:.2f} of harl.tune's speed", err=True)
    columns = zip(*figures.values(), strict=True)
    figures["Geometric mean"] = list(map(statistics.geometric_mean, columns))
    rows = [[name, f"{s:.0f}", *(f"{x:.2f}" for x in rest)] for name, (s, *rest) in figures.items()]
    click.echo(f"{machine_name(target)}\n\n{table(HEADER, rows)}")


def _heat(workload: str, target: dict[str, Any]) -> list[float]:
    theirs = peer_run(workload, target, "warm", EARLY_TRIALS)
    arguments = workload, json.dumps(target), str(EARLY_TRIALS)
    ours = timed_run("benchmarks.drop_in.harl_search", *arguments)
    fallback = fallback_of(ours.trace)
    traces = {
        "drop-in": ours.trace,
        "no harl": fallback.trace if fallback else ours.trace,
        "harl.tune": harl_run(workload, TUNE_S, seed=1).trace,
        "host": theirs.trace,
    }
    speeds = judge_apart(workload, target, traces).kernels
    pairs = ("drop-in", "harl.tune"), ("drop-in", "host"), ("no harl", "host")
    return [ours.wall_s, *(paired(speeds[a], speeds[b]) for a, b in pairs)]


if __name__ == "__main__":
    main()
