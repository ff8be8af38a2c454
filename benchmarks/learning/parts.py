"""What one part of the search is worth: `python -m benchmarks.learning.parts`.

The ablations follow a few programs through a whole run. This takes many, and times only winners.
"""

import json
from pathlib import Path

import click
import numpy as np

from benchmarks.learning.ablations import VARIANTS
from benchmarks.learning.means import mean_cell
from benchmarks.learning.subjects import Subject
from benchmarks.peers import machine_name
from benchmarks.programs.suite import chosen
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder, result_path
from benchmarks.turns import table
from harl.tir.traces import to_json

PARTS = "With edits of the structure", "Sketches in turn"


@click.command()
@click.argument("names", nargs=-1)
@click.option("--part", "parts", multiple=True, default=PARTS, type=click.Choice(list(VARIANTS)))
@click.option("--trials", default=64, show_default=True, type=click.IntRange(0))
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(names: tuple[str, ...], parts: tuple[str, ...], trials: int, folder: Path | None) -> None:
    """NAMES are as for `benchmarks.learning`. By default they are the held-out programs.

    Each has a seed of its own, and the standard error is that among the programs.
    """
    folder, gains = race_folder(folder), {}
    for seed, name in enumerate(chosen(names or ["held_out"])):
        if not (path := result_path(folder, name, seed, trials, *parts)).exists():
            path.write_text(json.dumps(_gains(Subject.of(name), seed, trials, parts)))
        gains[name] = json.loads(path.read_text())
    rows = [[f"`{name}`", *(mean_cell([[x]]) for x in each)] for name, each in gains.items()]
    rows.append(["Geometric mean", *(mean_cell([x]) for x in np.transpose([*gains.values()]))])
    click.echo(f"{machine_name(this_cpu())}\n\n{table(['HARL, over', *parts], rows)}")


def _gains(subject: Subject, seed: int, trials: int, parts: tuple[str, ...]) -> list[float]:
    variants = [{}, *map(VARIANTS.__getitem__, parts)]
    winners = [subject.tuned(each, seed, max_trials=trials).schedule for each in variants]
    ours, *others = np.log(subject.latencies_s([to_json(each.trace) for each in winners]))
    return [each - ours for each in others]


if __name__ == "__main__":
    main()
