"""The agent beside simpler ways to search a model: `python -m benchmarks.learning.walkers`."""

from __future__ import annotations

from functools import partial

import click
import numpy as np

from benchmarks.suites import REGULAR
from benchmarks.turns import table
from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints
from harl.cost_models.features import WIDTH
from harl.search_policies.engine.adaptive_stopping import AdaptiveStopping
from harl.search_policies.engine.agent import Agent
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.settings import SEARCH
from harl.search_policies.engine.space import Space
from harl.search_policies.engine.walk import Scorer, walk
from training.agent.landscapes import landscapes_of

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
    "Hill climbing, 96 tracks": partial(local_search, greedy=True),
    "Hill climbing, the best 24": partial(local_search, greedy=True, tracks=24),
    "Hill climbing, the best 6": partial(local_search, greedy=True, tracks=6),
}


@click.command()
@click.option("--seeds", default=3, show_default=True)
def main(seeds: int) -> None:
    """One walk each, from the same starts and with as many evaluations of the prior."""
    landscapes = [x for name in REGULAR for cpu in DEVICES for x in landscapes_of(name, cpu)]
    found: dict[str, list[float]] = {}
    for seed in range(seeds):
        learners = Learners(seed)
        rng, untrained = learners.rng, Agent(WIDTH, learners.rng)
        with learners.alone():
            for landscape in landscapes:
                space, score = landscape.space, landscape.score
                starts, results = space.sample(SEARCH.tracks, rng), {}
                for name, agent in (("PPO", learners.agent), ("PPO, untrained", untrained)):
                    walked = walk(space, starts, score, agent, AdaptiveStopping())
                    results[name] = walked.scores
                for name, rival in RIVALS.items():
                    results[name] = rival(space, starts, score, len(results["PPO"]), rng)[1]
                for name, scores in results.items():
                    found.setdefault(name, []).append(float(np.unique(scores)[-BATCH:].mean()))
    rows = []
    for name, values in found.items():
        gaps = np.array(values) - found["PPO"]
        rows.append([name, f"{np.exp(gaps.mean()):.3f}", f"{gaps.std() / len(gaps) ** 0.5:.3f}"])
    click.echo(table(["", f"Predicted speed of the best {BATCH}", "Standard error"], rows))


if __name__ == "__main__":
    main()
