"""The paper's experiment, on real kernels: `python -m benchmarks.learning.ablations`."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks.learning import variants
from benchmarks.learning.means import mean_cell
from benchmarks.learning.subjects import Subject
from benchmarks.learning.variants import Variant, with_options
from benchmarks.peers import machine_name
from benchmarks.programs.suite import chosen
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder, result_path
from benchmarks.turns import table
from harl.core.sketch import Floats
from harl.tir.traces import to_json

PROGRAMS = "C2D", "unsharp", "gated_mlp", "distances", "gated_scan", "rms_rope"
"""One of each family whose kernels don't depend on their data."""
HARL, EVOLUTION = "HARL", "Evolutionary search"
VARIANTS: dict[str, Variant] = {
    HARL: {},
    EVOLUTION: variants.EVOLUTION,
    "Learning off": variants.LEARNING_OFF,
    "Costs set by hand": variants.COSTS_BY_HAND,
    "No learning from the run's trials": variants.NO_ADAPTING,
    "Sketches in turn": variants.NO_BANDIT,
    "No walks": with_options(walks=False),
    "With edits of the structure": with_options(edits=True),
    "Random moves for the agent's": variants.RANDOM_MOVES,
    "No adaptive stopping": variants.NO_STOPPING,
}
LONGER = 4
"""HARL and evolutionary search get so many times the others' trials."""
PICTURE = Path("docs/ablations.svg")


class Curve(NamedTuple):
    """Of one variant. The arrays are [program, seed, checkpoint]."""

    trials: list[int]
    gains: Floats
    """The logarithm of the best kernel's speed, over that of the first choice."""
    seconds: Floats
    search_share: float


@click.command()
@click.argument("names", nargs=-1)
@click.option("--seeds", default=3, show_default=True, type=click.IntRange(1))
@click.option("--trials", default=64, show_default=True, type=click.IntRange(1))
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
@click.option("--picture", type=Path, default=PICTURE, show_default=True)
def main(
    names: tuple[str, ...], seeds: int, trials: int, folder: Path | None, picture: Path
) -> None:
    """Tune with each part of the search switched off, and plot speed against trials and time.

    NAMES are as for `benchmarks.learning`.
    """
    folder, runs = race_folder(folder), []
    for seed in range(seeds):
        for name in (programs := chosen(names or PROGRAMS)):
            if not (path := result_path(folder, "ablations", name, seed, trials)).exists():
                path.write_text(json.dumps(_runs(Subject.of(name), seed, trials)))
                click.echo(f"{name}, seed {seed}", err=True)
            runs.append(json.loads(path.read_text()))

    def curve(name: str) -> Curve:
        gains, seconds, shares = (
            np.array([each[name][n] for each in runs]).reshape(seeds, len(programs), -1)
            for n in range(3)
        )
        points = _checkpoints(name, trials)
        return Curve(points, gains.swapaxes(0, 1), seconds.swapaxes(0, 1), float(shares.mean()))

    curves = {name: curve(name) for name in VARIANTS}
    draw(curves, picture)
    click.echo(f"{machine_name(this_cpu())}\n\n{_table(curves, trials)}\n\n{_reaching(curves)}")


def _checkpoints(name: str, trials: int) -> list[int]:
    times = (1 / 8, 1 / 4, 1 / 2, 1, *([LONGER / 2, LONGER] * (name in (HARL, EVOLUTION))))
    return sorted({math.ceil(trials * each) for each in times})


def _runs(subject: Subject, seed: int, trials: int) -> dict[str, list[list[float]]]:
    """Each variant's gains and seconds at its checkpoints, and the share of its search.

    The kernels that led at the checkpoints are all timed again, in turn.
    """
    first = to_json(subject.tuned({}, seed, max_trials=0).schedule.trace)
    runs = {
        name: subject.followed(variant, seed, _checkpoints(name, trials))
        for name, variant in VARIANTS.items()
    }
    first_s, *others_s = subject.latencies_s(
        [first, *(x for r in runs.values() for x in r.leaders)]
    )
    gains = iter(np.log(first_s / np.array(others_s)).tolist())
    return {
        name: [[next(gains) for _ in run.leaders], run.seconds, [run.search_share]]
        for name, run in runs.items()
    }


def _table(curves: Mapping[str, Curve], trials: int) -> str:
    ours, early = curves[HARL], math.ceil(trials / 4)
    rows = []
    for name, own in curves.items():
        at_first, at_end = own.trials.index(early), own.trials.index(trials)
        gains = own.gains[..., at_first], own.gains[..., at_end]
        cells = [*map(mean_cell, gains), mean_cell(gains[1] - ours.gains[..., at_end])]
        rows.append(
            [name, *cells, f"{own.seconds[..., at_end].mean():.1f} s", f"{own.search_share:.0%}"]
        )
    header = ["Speed over the first choice", f"{early} trials", f"{trials} trials", "Over HARL's"]
    return table([*header, "Wall time", "Searching"], rows)


def _reaching(curves: Mapping[str, Curve]) -> str:
    ours, theirs = curves[HARL], curves[EVOLUTION]

    def needed(seeds: slice) -> str:
        gains = ours.gains[:, seeds].mean(axis=(0, 1))
        count = trials_to_reach(ours.trials, gains, theirs.gains[:, seeds, -1].mean())
        return f"{count:.0f}" if count < math.inf else f"over {ours.trials[-1]}"

    each = ", ".join(needed(slice(n, n + 1)) for n in range(ours.gains.shape[1]))
    last = [mean_cell(curve.gains[..., -1]) for curve in (theirs, ours)]
    return (
        f"After {theirs.trials[-1]} trials, evolutionary search has {last[0]} and HARL {last[1]}. "
        f"HARL reaches the former in {needed(slice(None))} trials (by seed: {each})."
    )


def trials_to_reach(trials: Sequence[int], gains: Floats, wanted: float) -> float:
    """Between two checkpoints, a gain is taken to grow with the logarithm of the trials."""
    if not (reached := np.flatnonzero(gains >= wanted)).size:
        return math.inf
    around = slice(max(reached[0] - 1, 0), reached[0] + 1)
    return float(np.exp(np.interp(wanted, gains[around], np.log(trials[around]))))


def draw(curves: Mapping[str, Curve], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((9, 4.6), layout="constrained")
    by_trials, by_time = figure.subplots(1, 2, sharey=True)
    for number, (name, own) in enumerate(curves.items()):
        speeds, width = np.exp(own.gains.mean(axis=(0, 1))), 2.5 if number < 3 else 1
        by_trials.plot(own.trials, speeds, "o-", label=name, linewidth=width, markersize=3)
        by_time.plot(own.seconds.mean(axis=(0, 1)), speeds, "o-", linewidth=width, markersize=3)
    by_trials.set(xlabel="Trials", ylabel="Best speed, over the first choice's")
    by_time.set(xlabel="Wall time (s)")
    for axes in (by_trials, by_time):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
