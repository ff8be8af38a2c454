"""Train the shipped cost model, and judge it: `python -m training.cost_model.train`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import xgboost

from benchmarks.turns import table
from harl.core.sketch import Floats
from harl.cost_models.cpu import coefficients
from harl.cost_models.pretrained import TREES
from training.cost_model import dataset, networks, timings, trees
from training.cost_model.dataset import Task
from training.cost_model.ranking import MEASURES, judged

HELD_OUT = 5
"""One in so many programs judges a model that was trained on the others."""


@dataclass(frozen=True)
class Model:
    networks: coefficients.Networks
    trees: xgboost.Booster

    @classmethod
    def fit(cls, tasks: Sequence[Task]) -> "Model":
        fitted = networks.fit(tasks)
        unseen = [networks.predict(fitted, x)[n % networks.COUNT] for n, x in enumerate(tasks)]
        # A search weighs generated kernels against stock traces, so the two must be on one scale.
        gaps = [
            np.average(task.measured - prior, weights=task.weights) - task.stock_error
            for task, prior in zip(tasks, unseen, strict=True)
            if task.stock_error is not None
        ]
        return cls(fitted, trees.fit(tasks, unseen, float(np.median(gaps or [0]))))

    def priced(self, task: Task) -> Floats:
        estimates: Floats = networks.predict(self.networks, task).mean(axis=0)
        return estimates

    def corrected(self, task: Task) -> Floats:
        estimates: Floats = self.priced(task) + self.trees.inplace_predict(task.features)
        return estimates


@click.command()
@click.option("--folder", type=Path, default=timings.FOLDER)
@click.option("--judge/--no-judge", default=True, help="First train on some, and judge on others.")
def main(folder: Path, judge: bool) -> None:
    """Write the shipped networks and trees, trained on all the timings in the folder."""
    tasks = dataset.load(folder)
    click.echo(f"{sum(len(each.measured) for each in tasks):,} kernels of {len(tasks):,} programs")
    if judge:
        click.echo(f"\n{table(['On unseen programs', *MEASURES], _rows(tasks))}")
    model = Model.fit(tasks)
    np.savez(coefficients.FILE, **model.networks._asdict())
    TREES.write_bytes(model.trees.save_raw("ubj"))


def _rows(tasks: Sequence[Task]) -> list[list[str]]:
    unseen = [each for each in tasks if each.number % HELD_OUT == 1]
    model = Model.fit([each for each in tasks if each.number % HELD_OUT != 1])
    ways: dict[str, Callable[[Task], Floats]] = {
        "Costs set by hand": Task.priced,
        "Learned costs": model.priced,
        "With the trees": model.corrected,
        "Another timing of the same kernels": lambda task: task.earlier,
    }
    rows = [[name, *judged(unseen, list(map(way, unseen)))] for name, way in ways.items()]
    for cpu in sorted(cpus) if len(cpus := {each.cpu for each in tasks}) > 1 else ():
        own, model = (
            [x for x in tasks if x.cpu == cpu],
            Model.fit([x for x in tasks if x.cpu != cpu]),
        )
        rows.append([f"{cpu}: by hand", *judged(own, list(map(Task.priced, own)))])
        rows.append([f"{cpu}: from the others", *judged(own, list(map(model.corrected, own)))])
    return rows


if __name__ == "__main__":
    main()
