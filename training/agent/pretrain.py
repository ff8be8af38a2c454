"""Makes the weights that HARL ships: `python -m training.agent.pretrain`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.learning.means import mean_cell
from benchmarks.turns import table
from harl.core.sketch import Floats, Ints
from harl.cost_models.features import WIDTH
from harl.search_policies.engine.adaptive_stopping import AdaptiveStopping
from harl.search_policies.engine.agent import Agent
from harl.search_policies.engine.learners import PRETRAINED
from harl.search_policies.engine.space import Space
from harl.search_policies.engine.walk import Walk, walk
from training.agent import rates
from training.agent.landscapes import (
    EditLandscape,
    Landscape,
    plan_landscapes,
    random_landscapes,
    stored_programs,
)

TRACKS, STEPS = 96, 8
EDIT_TRACKS = 96
EDIT_SHARE = 0.4
"""Of the rounds. Each is one step, whose results are kept, so they take little time."""
FIRST_RATE, LAST_RATE = 3e-3, 1e-4
HELD_OUT = 16


@click.command()
@click.option("--programs", default=240, show_default=True, help="Whose plans it learns from.")
@click.option("--workloads", default=40, show_default=True, help="For stock and GPU sketches.")
@click.option("--rounds", default=4000, show_default=True)
@click.option("--groups", default=12, show_default=True, help="Of the controller's episodes.")
@click.option("--output", type=Path, default=PRETRAINED)
def main(programs: int, workloads: int, rounds: int, groups: int, output: Path) -> None:
    """Train the agent on the distorted model of random programs, then its rate's controller."""
    torch.set_num_threads(1)
    threadpool_limits(1)
    rng = np.random.default_rng(0)
    landscapes, edits = plan_landscapes(stored_programs(held_out=False), programs, rng)
    landscapes += random_landscapes(workloads, rng)
    weights = train_agent(landscapes, edits, rounds, rng)
    learned = rates.train_controller(landscapes, weights, groups, rng)
    arrays: dict[str, Any] = {**weights, "rate": learned}
    np.savez(output, **arrays)

    policies = {"Fixed rate": rates.FIXED, "KL rule": rates.KL_RULE, "Learned": learned}
    held_out = plan_landscapes(stored_programs(held_out=True), HELD_OUT, rng)[0]
    scores = rates.compare_controllers(held_out, weights, policies, rng)
    rows = [[name, mean_cell([each - scores["Fixed rate"]])] for name, each in scores.items()]
    click.echo(table(["", "Predicted speed over the fixed rate's"], rows))


def train_agent(
    landscapes: Sequence[Landscape],
    edits: Sequence[EditLandscape],
    rounds: int,
    rng: np.random.Generator,
) -> dict[str, Floats]:
    agent, rewards = Agent(WIDTH, rng), []
    ends: dict[int, Ints] = {}

    def among_knobs(index: int) -> tuple[Space, Walk]:
        """As in a run, some tracks start from good schedules."""
        landscape, stopping = landscapes[index], AdaptiveStopping(window=STEPS, max_steps=STEPS)
        fresh = landscape.starts(TRACKS, rng)
        starts = np.concatenate([ends.get(index, fresh[:0]), fresh])[:TRACKS]
        walked = walk(landscape.space, starts, landscape.distorted(rng).score, agent, stopping)
        ends[index] = walked.visited[-len(starts) :][-TRACKS // 4 :]
        return landscape.space, walked

    def among_edits(own: EditLandscape) -> tuple[Space, Walk]:
        one_step = AdaptiveStopping(max_steps=1)
        return own.space, walk(own.space, own.starts(EDIT_TRACKS), own.score, agent, one_step)

    for number, rate in enumerate(np.linspace(FIRST_RATE, LAST_RATE, rounds), 1):
        if rng.random() < EDIT_SHARE:
            space, walked = among_edits(edits[int(rng.integers(len(edits)))])
        else:
            space, walked = among_knobs(int(rng.integers(len(landscapes))))
        agent.rate = float(rate)
        rewards.append(agent.learn(space, walked.rollout).reward)
        if number % 200 == 0:
            click.echo(f"Round {number}: reward {np.mean(rewards[-200:]):.4f}", err=True)
    return agent.weights()


if __name__ == "__main__":
    main()
