"""The subgraph bandit beside round robin: `python -m benchmarks.networks.schedulers`."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial

import click
import numpy as np

import harl
from benchmarks.learning.variants import patched
from benchmarks.peers import machine_name
from benchmarks.race import this_cpu
from benchmarks.turns import ROUNDS, paired, table
from harl.report.compare import turn_s
from harl.search_policies.engine.subgraphs import SubgraphBandit
from harl.workloads import models


def _in_turn(self: SubgraphBandit, _: object, available: Sequence[bool], *__: object) -> int | None:
    return int(np.argmin(np.where(available, self._rounds, np.inf))) if any(available) else None


ROUND_ROBIN = {
    "harl.driver.driver.SubgraphBandit.choose": _in_turn,
    "harl.driver.rooflines.Rooflines.measure": lambda *_: None,
}


@click.command()
@click.argument("names", nargs=-1)
@click.option("--trials", default=240, show_default=True, help="Round robin's.")
@click.option("--seed", default=1, show_default=True)
def main(names: tuple[str, ...], trials: int, seed: int) -> None:
    """The bandit gets half the trials. The networks are timed in turn, with one that had none."""
    target, rows = this_cpu(), []
    for name in names or ("bert", "resnet50"):
        with patched(ROUND_ROBIN):
            calls = [_tuned(name, trials, seed)]
        calls += [_tuned(name, count, seed) for count in (trials // 2, 0)]
        theirs, *ours = np.transpose([list(map(turn_s, calls)) for _ in range(2 * ROUNDS)]).tolist()
        rows.append([f"`{name}`", *(f"{paired(theirs, each):.2f}" for each in ours)])
        click.echo(" ".join(rows[-1]), err=True)
    header = [f"Speed over round robin's {trials} trials", f"The bandit's {trials // 2}", "None"]
    click.echo(f"{machine_name(target)}\n\n{table(header, rows)}")


def _tuned(name: str, trials: int, seed: int) -> Callable[[], object]:
    model, inputs = models.parse(name).build()
    with tempfile.TemporaryDirectory() as folder:
        network = harl.tune_network(
            model, inputs, max_trials=trials, work_dir=folder, seed=seed, verbose=False
        )
    return partial(network, *inputs)


if __name__ == "__main__":
    main()
