"""Two ways to tune some programs, compared by timing their winners in turn."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import numpy as np

from benchmarks.learning.means import mean_cell
from benchmarks.learning.subjects import Subject
from benchmarks.peers import machine_name
from benchmarks.programs.suite import chosen
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder, result_path
from benchmarks.turns import table
from harl.results.operator import Result
from harl.tir.traces import to_json

Side = Callable[[Subject, int], Result]
"""It tunes a program with a seed."""


def compared(
    names: Sequence[str], seeds: int, folder: Path | None, title: str, sides: tuple[Side, Side]
) -> float:
    """Print each program's speed on the first side over the second, and give the geometric mean."""
    folder, gains = race_folder(folder), {}
    for name in chosen(names):
        if not (path := result_path(folder, name, seeds, title)).exists():
            path.write_text(json.dumps(_gains(Subject.of(name), seeds, sides)))
        gains[name] = json.loads(path.read_text())
        click.echo(f"{name}: {mean_cell([gains[name]])}", err=True)
    rows = [[f"`{name}`", mean_cell([each])] for name, each in gains.items()]
    rows.append(["Geometric mean", mean_cell(list(gains.values()))])
    click.echo(f"{machine_name(this_cpu())}\n\n{table(['', title], rows)}")
    return float(np.exp(np.mean(list(gains.values()))))


def _gains(subject: Subject, seeds: int, sides: Sequence[Side]) -> list[float]:
    """For each seed, the logarithm of the ratio."""
    results = [side(subject, seed) for seed in range(seeds) for side in sides]
    logarithms = np.log(subject.latencies_s([to_json(each.schedule.trace) for each in results]))
    return list(logarithms[1::2] - logarithms[::2])
