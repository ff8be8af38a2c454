"""Train the shipped cost model, and judge it: `python -m training.cost_model.train`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import click
import numpy as np
import xgboost
from scipy.optimize import least_squares
from scipy.stats import spearmanr

from benchmarks.turns import table
from harl.core.sketch import Floats
from harl.cost_models.cpu.plans import PlanFeatures
from harl.cost_models.features import Described, Featuriser
from harl.cost_models.pretrained import TREES
from harl.cost_models.settings import PLAN
from harl.kernels.plan import Knobs
from training.cost_model import timings

FOLDS, ROUNDS = 5, 240
BOOSTER = {
    "eta": 0.04,
    "max_depth": 6,
    "min_child_weight": 6,
    "subsample": 0.8,
    "colsample_bynode": 0.3,
    "base_score": 0.0,
}


@dataclass(frozen=True)
class Task:
    """The generated kernels of one program. Latencies are logarithms."""

    cpu: str
    features: Floats
    prior: Floats
    measured: Floats
    events: Floats
    """[kernel, kind]: what the prior counts."""
    stock_error: float | None
    """How much slower its fastest stock traces are than their own prior says."""

    @property
    def weights(self) -> Floats:
        weights: Floats = np.maximum(np.exp(2 * (self.measured.min() - self.measured)), 0.1)
        return weights


@click.command()
@click.option("--prior", is_flag=True, help="Only print the prior's costs that fit best.")
def main(prior: bool) -> None:
    """Each program is judged by trees that saw none of its timings."""
    tasks = load()
    if prior:
        click.echo(fitted_costs(tasks))
        return
    held_out = [each.prior for each in tasks]
    for fold in range(FOLDS):
        booster = fit([each for i, each in enumerate(tasks) if i % FOLDS != fold])
        held_out[fold::FOLDS] = [predict(booster, each) for each in tasks[fold::FOLDS]]
    rows = [
        ["The prior alone", *judged(tasks, [each.prior for each in tasks])],
        ["With the trees, on unseen programs", *judged(tasks, held_out)],
    ]
    for cpu in sorted(cpus) if len(cpus := {each.cpu for each in tasks}) > 1 else ():
        unseen = [each for each in tasks if each.cpu == cpu]
        booster = fit([each for each in tasks if each.cpu != cpu])
        rows.append([f"{cpu}: the prior", *judged(unseen, [each.prior for each in unseen])])
        rows.append([f"{cpu}, unseen", *judged(unseen, [predict(booster, t) for t in unseen])])
    # A search weighs generated kernels against stock traces, so the two must be on one scale.
    gaps = [
        np.average(task.measured - predicted, weights=task.weights) - task.stock_error
        for task, predicted in zip(tasks, held_out, strict=True)
        if task.stock_error is not None
    ]
    TREES.write_bytes(fit(tasks, level=float(np.median(gaps))).save_raw("ubj"))
    click.echo(f"{sum(len(each.prior) for each in tasks):,} kernels of {len(tasks)} programs\n")
    click.echo(table(["", "Rank correlation", "Regret of the top 1", "Of the top 8"], rows))


def load() -> list[Task]:
    tasks = []
    for path in sorted(timings.FOLDER.glob("*.xz")):
        for timed in timings.read(path):
            described, measured, events, stock = [], [], [], list[tuple[float, float]]()
            for sketch, rows, latencies_s in timings.recovered(timed):
                found = Featuriser(sketch, timed.hardware, pretrained=False)(rows)
                if not isinstance(sketch.problem, Knobs):
                    stock += zip(latencies_s, np.log(latencies_s) - found.prior, strict=True)
                    continue
                described.append(found)
                measured.append(np.log(latencies_s))
                events.append(PlanFeatures(sketch.problem, timed.hardware).events(rows).T)
            if described:
                whole, cpu = Described.join(described), path.name.partition(".jsonl")[0]
                error = float(np.mean([e for _, e in sorted(stock)[:3]])) if stock else None
                columns = whole.features, whole.prior, np.concatenate(measured)
                tasks.append(Task(cpu, *columns, np.concatenate(events), error))
    return tasks


def fitted_costs(tasks: Sequence[Task]) -> dict[str, float]:
    """For `PlanCosts`. The first, the arithmetic's, is the unit."""
    start = np.log(list(asdict(PLAN).values()))

    def errors(change: Floats) -> Floats:
        costs, parts = np.exp(start + np.append(0, change)), []
        for task in tasks:
            missed = np.log(task.events @ costs) - task.measured
            parts.append((missed - np.average(missed, weights=task.weights)) * task.weights**0.5)
        return np.concatenate([*parts, 0.2 * change])

    found = least_squares(errors, np.zeros(len(start) - 1), loss="soft_l1", f_scale=0.15).x
    costs = (float(f"{cost:.2g}") for cost in np.exp(start + np.append(0, found)))
    return dict(zip(asdict(PLAN), costs, strict=True))


def fit(tasks: Sequence[Task], level: float = 0.0) -> xgboost.Booster:
    """Only the order within a task matters, so its own offset is taken out at each round."""
    weight = np.concatenate([each.weights for each in tasks])
    owner = np.repeat(range(len(tasks)), [len(each.prior) for each in tasks])
    errors = np.concatenate([each.measured - each.prior for each in tasks])

    def objective(predicted: Floats, _: xgboost.DMatrix) -> tuple[Floats, Floats]:
        missed = predicted - errors
        missed -= (np.bincount(owner, weight * missed) / np.bincount(owner, weight))[owner]
        return weight * np.clip(missed, -0.3, 0.3), weight

    data = xgboost.DMatrix(np.concatenate([each.features for each in tasks]))
    return xgboost.train({**BOOSTER, "base_score": level}, data, ROUNDS, obj=objective)


def predict(booster: xgboost.Booster, task: Task) -> Floats:
    predicted: Floats = task.prior + booster.inplace_predict(task.features)
    return predicted


def judged(tasks: Sequence[Task], predictions: Sequence[Floats]) -> list[str]:
    """Means over the tasks. Regret is the speed that is lost, beside a task's fastest timing."""
    scores = []
    for task, predicted in zip(tasks, predictions, strict=True):
        speeds = np.exp(task.measured.min() - task.measured)[np.argsort(predicted, kind="stable")]
        rank = spearmanr(predicted, task.measured).statistic
        scores.append([rank, 1 - speeds[0], 1 - speeds[:8].max()])
    rank, first, eight = np.nanmean(scores, axis=0)
    return [f"{rank:.2f}", f"{first:.1%}", f"{eight:.1%}"]


if __name__ == "__main__":
    main()
