"""The engine beside Kernel Tuner's strategies: `python -m benchmarks.learning.tables CLONE`."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks.learning.tables.host import TABLES, Table
from benchmarks.peers import FOLDER
from benchmarks.turns import table
from harl.core.hardware import Hardware
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.search import Search

MOST = 400
"""The trials of one run."""
BATCH = 4
Trials = Sequence[int | None]
"""For each seed, those that it took to come within 5% of the best. None if it never did."""


@click.command()
@click.argument("clone", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", default=50, show_default=True, type=click.IntRange(1))
def main(clone: Path, seeds: int) -> None:
    """CLONE is one of AutoTuningAssociation/benchmark_hub."""
    if missing := [each for each in TABLES.values() if not (clone / each).is_file()]:
        raise click.UsageError(f"{clone} has no {missing[0]}. Check out commit 8eeb99e.")
    rows, shares = [], []
    for name, path in TABLES.items():
        host = Table(clone / path)
        ours = median([trials_of(host, seed) for seed in range(seeds)])
        peers = _peers(name, clone / path, host.wanted_s, seeds)
        theirs, best = min((median(each), strategy) for strategy, each in peers.items())
        # A median that lies past the end of the runs is at least that end.
        shares.append(ours / min(theirs, MOST))
        rows.append([name, _cell(ours), _cell(theirs), f"`{best}`", f"{shares[-1]:.2f}"])
        click.echo(" ".join(rows[-1]), err=True)
    rows.append(["Median", "", "", "", f"{statistics.median(shares):.2f}"])
    click.echo(table(["Median trials", "HARL", "Kernel Tuner", "Its best strategy", "Share"], rows))


def trials_of(host: Table, seed: int) -> int | None:
    search, count = Search([host], Hardware(), Learners(seed)), 0
    while count < MOST and (batch := search.propose(BATCH)):
        for each in batch:
            count += 1
            if (each.candidate or math.inf) <= host.wanted_s:
                return count
        search.observe((each, each.candidate) for each in batch)
    return None


def median(trials: Trials) -> float:
    return statistics.median(each or math.inf for each in trials)


def _peers(name: str, path: Path, wanted_s: float, seeds: int) -> dict[str, Trials]:
    """They are slow and depend on no machine, so they are stored."""
    from benchmarks.learning.tables import kernel_tuner_peer as peer

    file = FOLDER / f"kernel-tuner-{peer.VERSION}.json"
    stored = json.loads(file.read_text()) if file.exists() else {}
    own = stored.setdefault(name, {})
    for strategy in (each for each in peer.STRATEGIES if len(own.get(each, ())) < seeds):
        own[strategy] = peer.trials_of(path, strategy, wanted_s, seeds, MOST)
        file.write_text(json.dumps(stored, separators=(",", ":")) + "\n")
    return {strategy: trials[:seeds] for strategy, trials in own.items()}


def _cell(trials: float) -> str:
    return f"{trials:.0f}" if trials < math.inf else f"over {MOST}"


if __name__ == "__main__":
    main()
