"""HARL beside warm MetaSchedule and the libraries: `python -m benchmarks.race`."""

from __future__ import annotations

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from benchmarks.harl_run import HarlRun, harl_run
from benchmarks.judge import Verdict, judge
from benchmarks.peers import machine_name, peer_run
from benchmarks.resuming import race_folder, result_path
from benchmarks.suites import REGULAR, SUITES
from benchmarks.tables import Heat, report
from harl.frontend.target import local_target
from harl.frontend.threads import claim_threads
from harl.search_policies.meta_schedule.targets import config_of

TIME_SHARE = 1 / 5


@click.command()
@click.option("--suite", type=click.Choice(list(SUITES)), default="core", show_default=True)
@click.option("--seed", default=1, show_default=True, help="HARL's seed.")
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(suite: str, seed: int, folder: Path | None) -> None:
    """Give HARL a fifth of the time that warm MetaSchedule takes for 256 trials.

    Leave the machine to it. On a new CPU, the peers' runs come first, and take about an hour.
    """
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    target = config_of(local_target({"kind": "llvm"}, claim_threads(None)))
    folder = race_folder(folder)
    heats = []
    for workload in SUITES[suite]:
        variants = (
            ("warm", "stock", "droplet") if (suite, workload) == ("core", REGULAR[0]) else ("warm",)
        )
        heats.append(heat := _heat(workload, target, variants, seed, folder))
        click.echo(f"{workload}: {heat.over('warm'):.2f} of MetaSchedule's speed", err=True)
    click.echo(f"{machine_name(target)}, seed {seed}\n\n{report(heats)}")


def _heat(
    workload: str, target: dict[str, Any], variants: tuple[str, ...], seed: int, folder: Path
) -> Heat:
    peers = {variant: peer_run(workload, target, variant) for variant in variants}
    path = result_path(folder, workload, *variants, seed)
    if path.exists():
        stored = json.loads(path.read_text())
        return Heat(workload, HarlRun(**stored["harl"]), peers, Verdict(**stored["verdict"]))
    run = harl_run(workload, peers["warm"].wall_s * TIME_SHARE, seed)
    traces = {"harl": run.trace, **{name: peer.trace for name, peer in peers.items()}}
    # In a process of its own, so that no library's threads are left for the next tuner's run.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        verdict = pool.submit(judge, workload, target, traces).result()
    path.write_text(json.dumps({"harl": asdict(run), "verdict": asdict(verdict)}))
    return Heat(workload, run, peers, verdict)


if __name__ == "__main__":
    main()
