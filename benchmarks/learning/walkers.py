"""The agent beside simpler ways to search a model: `python -m benchmarks.learning.walkers`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import click
import numpy as np

from benchmarks.learning.means import mean_cell
from benchmarks.suites import REGULAR
from benchmarks.turns import table
from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints
from harl.cost_models.features import WIDTH
from harl.search_policies.engine.adaptive_stopping import AdaptiveStopping
from harl.search_policies.engine.agent import Agent
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.settings import EDITS, SEARCH
from harl.search_policies.engine.space import Space
from harl.search_policies.engine.walk import Scorer, walk
from training.agent.landscapes import (
    EditLandscape,
    Landscape,
    landscapes_of,
    plan_landscapes,
    stored_programs,
)

Place = TypeVar("Place")
BATCH = 12
DEVICES = (Hardware(2, 32, 16), Hardware(8, 64, 32))


def local_search(
    space: Space,
    starts: Ints,
    score: Scorer,
    evaluations: int,
    rng: np.random.Generator,
    *,
    greedy: bool,
    tracks: int | None = None,
) -> tuple[Ints, Floats]:
    """From the best starts, each track makes a random move. A greedy one takes back a loss."""
    scores = score(starts)[1]
    visited, found = [starts], [scores]
    best = np.argsort(-scores)[:tracks]
    rows, scores = starts[best], scores[best]
    for _ in range((evaluations - len(starts)) // len(rows)):
        after, legal = space.neighbours(rows)
        moved = after[np.arange(len(rows)), (rng.random(legal.shape) * legal).argmax(axis=1)]
        moved = np.where(legal.any(axis=1, keepdims=True), moved, rows)
        visited.append(moved)
        found.append(new := score(moved)[1])
        keep = (new >= scores) | (not greedy)
        rows, scores = np.where(keep[:, None], moved, rows), np.where(keep, new, scores)
    return np.concatenate(visited), np.concatenate(found)


RIVALS = {
    "Random walk": partial(local_search, greedy=False),
    "Hill climbing": partial(local_search, greedy=True),
    "Hill climbing from the best 6": partial(local_search, greedy=True, tracks=6),
}
STOPPINGS = {
    "PPO": AdaptiveStopping(),
    "PPO, stopped by advantage": AdaptiveStopping(by_advantage=True),
    "PPO, never stopped": AdaptiveStopping(window=8, max_steps=8),
}
UNTRAINED = "PPO, untrained"


@click.command()
@click.option("--programs", default=40, show_default=True, help="That the agent has not seen.")
@click.option("--seeds", default=3, show_default=True, type=click.IntRange(2))
def main(programs: int, seeds: int) -> None:
    """One walk each, from the same starts and with about as many evaluations of the model."""
    rng = np.random.default_rng(0)
    plans, edits = plan_landscapes(stored_programs(held_out=True), programs, rng)
    stock = [x for name in REGULAR for cpu in DEVICES for x in landscapes_of(name, cpu)]
    columns = {
        "A plan's knobs": _compared(plans, _among_knobs, seeds),
        "Its structure": _compared(edits, _among_edits, seeds),
        "Stock sketches": _compared(stock, _among_knobs, seeds),
    }
    rows = [
        [name, *(x.get(name, "") for x in columns.values())]
        for name in (*STOPPINGS, UNTRAINED, *RIVALS)
    ]
    click.echo(table(["Predicted speed, over PPO's", *columns], rows[1:]))


def _compared(
    landscapes: Sequence[Place], run: Callable[[Place, Learners], dict[str, float]], seeds: int
) -> dict[str, str]:
    with Learners(0).alone():
        found = [[run(each, Learners(seed)) for seed in range(seeds)] for each in landscapes]
    return {
        name: mean_cell([[x[name] - x["PPO"] for x in own] for own in found])
        for name in found[0][0]
    }


def _among_knobs(landscape: Landscape, learners: Learners) -> dict[str, float]:
    """The mean score of the best batch that each has visited."""
    space, score, rng = landscape.space, landscape.score, learners.rng
    run = partial(walk, space, starts := landscape.starts(SEARCH.tracks, rng), score)
    found = {name: run(learners.agent, each).scores for name, each in STOPPINGS.items()}
    found[UNTRAINED] = run(Agent(WIDTH, rng), AdaptiveStopping()).scores
    found |= {
        name: x(space, starts, score, len(found["PPO"]), rng)[1] for name, x in RIVALS.items()
    }
    return {name: float(np.unique(scores)[-BATCH:].mean()) for name, scores in found.items()}


def _among_edits(landscape: EditLandscape, learners: Learners) -> dict[str, float]:
    """The best score among a few edits, or that of the slack if none is better."""
    given = landscape.space, landscape.starts(EDITS.tracks), landscape.score
    one_step, rng = AdaptiveStopping(max_steps=1), learners.rng
    return {
        "PPO": walk(*given, learners.agent, one_step).scores.max(),
        "Random walk": local_search(*given, 2 * EDITS.tracks, rng, greedy=False)[1].max(),
    }


if __name__ == "__main__":
    main()
