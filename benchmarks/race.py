"""HARL beside warm MetaSchedule and the libraries: `python -m benchmarks.race`."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from benchmarks.harl_run import HarlRun, harl_run
from benchmarks.judge import Verdict, judge_apart
from benchmarks.peers import PeerRun, machine_name, peer_run
from benchmarks.resuming import race_folder, result_path
from benchmarks.suites import LONG, LONG_TRIALS, REGULAR, SUITES
from benchmarks.tables import FIFTH, MINUTE, SEEDS, TENTH, Heat, report
from harl.runtime.threads import claim_threads
from harl.targets.cpu import local_target
from harl.targets.hardware import config_of

Budgets = dict[str, tuple[float, int]]
"""The seconds and the seed of each of HARL's runs."""


@click.command()
@click.argument("workloads", nargs=-1)
@click.option("--suite", type=click.Choice(list(SUITES)), default="core", show_default=True)
@click.option("--minute", is_flag=True, help="Add a run of a minute for each operator.")
@click.option("--full", is_flag=True, help="Add that, the long peers, and more seeds.")
@click.option("--others", is_flag=True, help="Add stock MetaSchedule and Droplet, on one GEMM.")
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(
    workloads: tuple[str, ...],
    suite: str,
    minute: bool,
    full: bool,
    others: bool,
    folder: Path | None,
) -> None:
    """Give HARL a fifth of the time that warm MetaSchedule takes for 256 trials.

    Leave the machine to it. On a new CPU the peers' runs come first: half an hour, and as much
    again with --full.
    """
    target, folder, heats = this_cpu(), race_folder(folder), []
    for workload in workloads or SUITES[suite]:
        peers = {}
        if full and workload in LONG:
            peers["long"] = peer_run(workload, target, trials=LONG_TRIALS)
        variants = ("warm", "stock", "droplet") if others and workload == REGULAR[0] else ("warm",)
        peers.update({variant: peer_run(workload, target, variant) for variant in variants})
        budgets = _budgets(peers, minute or full, full and workload in SUITES["quick"])
        heats.append(heat := _heat(workload, target, peers, budgets, folder))
        click.echo(f"{workload}: {heat.over(FIFTH, 'warm'):.2f} of MetaSchedule's speed", err=True)
    click.echo(f"{machine_name(target)}\n\n{report(heats)}")


def this_cpu() -> dict[str, Any]:
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    return config_of(local_target({"kind": "llvm"}, claim_threads(None)))


def _budgets(peers: dict[str, PeerRun], minute: bool, seeds: bool) -> Budgets:
    budgets = {FIFTH: (peers["warm"].wall_s / 5, 1)}
    if minute:
        budgets[MINUTE] = 60.0, 1
    if "long" in peers:
        budgets[TENTH] = peers["long"].wall_s / 10, 1
    if seeds:
        budgets.update({name: (budgets[FIFTH][0], i) for i, name in enumerate(SEEDS, 1)})
    return budgets


def _heat(
    workload: str, target: dict[str, Any], peers: dict[str, PeerRun], budgets: Budgets, folder: Path
) -> Heat:
    path = result_path(folder, workload, *peers, *budgets)
    if path.exists():
        stored = json.loads(path.read_text())
        runs = {name: HarlRun(**run) for name, run in stored["runs"].items()}
        return Heat(workload, runs, peers, Verdict(**stored["verdict"]))
    runs = {name: harl_run(workload, *budget) for name, budget in budgets.items()}
    traces = {name: run.trace for name, run in runs.items()}
    verdict = judge_apart(workload, target, traces | {name: p.trace for name, p in peers.items()})
    stored = {"runs": {name: asdict(run) for name, run in runs.items()}, "verdict": asdict(verdict)}
    path.write_text(json.dumps(stored))
    return Heat(workload, runs, peers, verdict)


if __name__ == "__main__":
    main()
