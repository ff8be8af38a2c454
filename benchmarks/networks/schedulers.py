"""The subgraph bandit beside round robin: `python -m benchmarks.networks.schedulers`."""

import json
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np

import harl
from benchmarks.learning.means import mean_cell
from benchmarks.learning.variants import patched
from benchmarks.peers import machine_name
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder, result_path
from benchmarks.turns import ROUNDS, in_turn, paired, table
from harl.search_policies.engine.subgraphs import SubgraphBandit
from harl.workloads import models

SHARES = 0, 1 / 4, 1 / 2, 1
"""Of round robin's trials, after which the bandit's network is timed."""


def _in_turn(self: SubgraphBandit, _: object, available: Sequence[bool], *__: object) -> int | None:
    return int(np.argmin(np.where(available, self._rounds, np.inf))) if any(available) else None


ROUND_ROBIN = {
    "harl.driver.driver.SubgraphBandit.choose": _in_turn,
    "harl.driver.rooflines.Rooflines.measure": lambda *_: None,
}


@click.command()
@click.argument("names", nargs=-1)
@click.option("--trials", default=240, show_default=True, help="Round robin's.")
@click.option("--seeds", default=3, show_default=True, type=click.IntRange(1))
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(names: tuple[str, ...], trials: int, seeds: int, folder: Path | None) -> None:
    """The bandit's run is stopped at shares of the trials. All the networks are timed in turn."""
    folder, rows = race_folder(folder), []
    for name in names or ("bert", "resnet50"):
        paths = [result_path(folder, "schedulers", name, trials, seed) for seed in range(seeds)]
        for seed, path in enumerate(paths):
            if not path.exists():
                path.write_text(json.dumps(_gains(name, trials, seed)))
        gains = np.array([json.loads(path.read_text()) for path in paths])
        rows.append([f"`{name}`", *(mean_cell([each]) for each in gains.T)])
        click.echo(" ".join(rows[-1]), err=True)
    header = [f"Speed over round robin's {trials} trials", *(f"{x * trials:.0f}" for x in SHARES)]
    click.echo(f"{machine_name(this_cpu())}\n\n{table(header, rows)}")


def _gains(name: str, trials: int, seed: int) -> list[float]:
    """The logarithm of the bandit's speed over round robin's, at each of `SHARES`."""
    model, inputs = models.parse(name).build()

    def tuned(count: float, folder: str) -> Callable[[], object]:
        network = harl.tune_network(
            model, inputs, max_trials=round(count), work_dir=folder, seed=seed, verbose=False
        )
        return partial(network, *inputs)

    with patched(ROUND_ROBIN), tempfile.TemporaryDirectory() as folder:
        calls = {"round robin": tuned(trials, folder)}
    with tempfile.TemporaryDirectory() as folder:
        calls |= {str(share): tuned(share * trials, folder) for share in SHARES}
    theirs, *ours = in_turn(calls, 2 * ROUNDS).values()
    return [float(np.log(paired(theirs, each))) for each in ours]


if __name__ == "__main__":
    main()
