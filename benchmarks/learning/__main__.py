"""The search beside itself with learning off: `python -m benchmarks.learning [FILE.py]`."""

import json
import math
from pathlib import Path

import click
import numpy as np

from benchmarks.learning.means import mean_cell
from benchmarks.learning.subjects import Subject
from benchmarks.learning.variants import LEARNING_OFF
from benchmarks.peers import machine_name
from benchmarks.programs.suite import chosen
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder, result_path
from benchmarks.turns import table
from harl.tir.traces import to_json


@click.command()
@click.argument("names", nargs=-1)
@click.option("--seeds", default=3, show_default=True, type=click.IntRange(1))
@click.option("--trials", default=64, show_default=True, type=click.IntRange(0))
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(names: tuple[str, ...], seeds: int, trials: int, folder: Path | None) -> None:
    """Each of NAMES is a file that defines `tensors()`, a program or a family of
    `benchmarks.programs`, or a named operator. By default they are that benchmark's programs.

    The last word is the geometric mean of the winners' speed, with learning over without.
    """
    folder, gains = race_folder(folder), {}
    for name in chosen(names):
        if not (path := result_path(folder, name, seeds, trials)).exists():
            path.write_text(json.dumps(_gains(Subject.of(name), seeds, trials)))
        gains[name] = json.loads(path.read_text())
        click.echo(f"{name}: {mean_cell([gains[name]])}", err=True)
    rows = [[f"`{name}`", mean_cell([each])] for name, each in gains.items()]
    rows.append(["Geometric mean", mean_cell(list(gains.values()))])
    click.echo(f"{machine_name(this_cpu())}\n\n{table([f'{trials} trials', 'On, over off'], rows)}")
    click.echo(f"\nWith learning, over without: {math.exp(np.mean(list(gains.values()))):.3f}")


def _gains(subject: Subject, seeds: int, trials: int) -> list[float]:
    """For each seed, the logarithm of the ratio."""
    traces = [
        to_json(subject.tuned(variant, seed, max_trials=trials).schedule.trace)
        for seed in range(seeds)
        for variant in ({}, LEARNING_OFF)
    ]
    logarithms = np.log(subject.latencies_s(traces))
    return list(logarithms[1::2] - logarithms[::2])


if __name__ == "__main__":
    main()
