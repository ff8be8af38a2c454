"""Fit a GPU's costs on some cards, and judge them on others: `python -m training.gpu_model`."""

from collections.abc import Sequence
from dataclasses import asdict, astuple
from pathlib import Path

import click
import numpy as np
from scipy.optimize import least_squares
from scipy.stats import spearmanr

from benchmarks.turns import table
from harl.core.sketch import Floats
from harl.cost_models.gpu.plans import cycles_of
from harl.cost_models.settings import KernelCosts
from training.gpu_model import triton
from training.gpu_model.tables import Timed, tables

FITTED = "RTX 2080 Ti", "RTX 3060 laptop", "A4000"
NOMINAL = KernelCosts(1, 0.8, 1, 1, 2, 0.5, 1, 0.15, 1, 1, 1, 1, 4, 4)
"""What the hardware's own figures give. A cost that the tables say little about stays near it."""
PULL, TOP = 0.1, 8
_KNOWN = "instruction", "arithmetic"
"""They set the scale, which the tables' own clocks would otherwise leave open."""
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command()
@click.argument("clone", type=_FOLDER)
@click.option("--triton", "others", type=_FOLDER, help="A clone of AlnisM/autoheuristic-datasets.")
def main(clone: Path, others: Path | None) -> None:
    """CLONE is one of AutoTuningAssociation/benchmark_hub. The costs go in `KernelCosts`."""
    every = {name: [each] for name, each in tables(clone)}
    costs = fitted([own[0] for name, own in every.items() if name.endswith(FITTED)])
    click.echo({name: round(value, 2) for name, value in asdict(costs).items()})
    for card in ("A100", "H100") if others else ():
        every[f"Triton, {card}"] = list(triton.shapes(others or clone, card))
    rows = []
    for name, own in every.items():
        scores = [np.mean([judged(x, each) for x in own], axis=0) for each in (NOMINAL, costs)]
        cells = [text for rank, lost in scores for text in (f"{rank:.2f}", f"{lost:.1%}")]
        plans = str(sum(len(each.latencies_s) for each in own))
        rows.append([name + ", fitted" * name.endswith(FITTED), plans, *cells])
    header = "Rank correlation, nominal", f"Regret of the top {TOP}", "Fitted", "Regret"
    click.echo(table(["", "Plans", *header], rows))


def predicted(timed: Timed, costs: KernelCosts) -> Floats:
    return np.concatenate([cycles_of(each.times(costs), costs) for each in timed.kernels])


def judged(timed: Timed, costs: KernelCosts) -> tuple[float, float]:
    """The rank correlation, and how much longer than the best the best of the top few takes."""
    cycles, seconds = predicted(timed, costs), timed.latencies_s
    best = seconds[np.argsort(cycles, kind="stable")[:TOP]].min()
    return float(spearmanr(cycles, seconds)[0]), float(best / seconds.min() - 1)


def fitted(every: Sequence[Timed]) -> KernelCosts:
    """Each table has a clock of its own, and its fast kernels count the most."""
    start = np.log(astuple(NOMINAL))
    pulls = np.array([1 if name in _KNOWN else PULL for name in asdict(NOMINAL)])

    def errors(logarithms: Floats) -> Floats:
        found = [pulls * (logarithms - start)]
        for each in every:
            weights = each.latencies_s.min() / each.latencies_s
            own = np.log(predicted(each, KernelCosts(*np.exp(logarithms))) / each.latencies_s)
            own -= np.average(own, weights=weights)
            found.append(own * np.sqrt(weights / weights.sum()))
        return np.concatenate(found)

    return KernelCosts(*np.exp(least_squares(errors, start).x).tolist())


if __name__ == "__main__":
    main()
