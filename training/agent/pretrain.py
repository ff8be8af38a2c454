"""Makes the weights that HARL ships: `python -m training.agent.pretrain`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.turns import table
from harl.core.sketch import Floats, Ints
from harl.cost_models.features import WIDTH
from harl.search_policies.engine.adaptive_stopping import AdaptiveStopping
from harl.search_policies.engine.agent import Agent
from harl.search_policies.engine.learners import PRETRAINED
from harl.search_policies.engine.walk import walk
from training.agent import rates
from training.agent.landscapes import Landscape, random_landscapes

TRACKS = 160
STEPS = 12
FIRST_RATE, LAST_RATE = 3e-3, 1e-4
HELD_OUT = 12


@click.command()
@click.option("--workloads", default=120, show_default=True)
@click.option("--rounds", default=3000, show_default=True)
@click.option("--groups", default=10, show_default=True, help="Of the controller's episodes.")
@click.option("--output", type=Path, default=PRETRAINED)
def main(workloads: int, rounds: int, groups: int, output: Path) -> None:
    """Train the agent on the distorted model over random shapes, then its rate's controller."""
    torch.set_num_threads(1)
    threadpool_limits(1)
    rng = np.random.default_rng(0)
    landscapes = random_landscapes(workloads, rng)
    weights = train_agent(landscapes, rounds, rng)
    arrays: dict[str, Any] = {**weights, "rate": rates.FIXED}
    np.savez(output, **arrays)

    learned = rates.train_controller(landscapes, weights, groups, rng)
    policies = {"Fixed rate": rates.FIXED, "KL rule": rates.KL_RULE, "Learned": learned}
    held_out = random_landscapes(HELD_OUT, rng)
    held_out = [held_out[i] for i in rng.permutation(len(held_out))[:HELD_OUT]]
    scores = rates.compare_controllers(held_out, weights, policies, rng)
    gains = {name: each - scores["Fixed rate"] for name, each in scores.items()}
    # A controller must gain two standard errors.
    best = max(gains, key=lambda n: gains[n].mean() - 2 * gains[n].std() / np.sqrt(HELD_OUT))
    arrays["rate"] = policies[best]
    np.savez(output, **arrays)
    rows = [
        [name, f"{np.exp(gain.mean()):.3f}", f"{gain.std() / np.sqrt(len(gain)):.3f}"]
        for name, gain in gains.items()
    ]
    click.echo(table(["", "Predicted speed over the fixed rate's", "Standard error"], rows))
    click.echo(f"\nThe default is now: {best}.")


def train_agent(
    landscapes: Sequence[Landscape], rounds: int, rng: np.random.Generator
) -> dict[str, Floats]:
    agent, stopping = Agent(WIDTH, rng), AdaptiveStopping(window=STEPS, max_steps=STEPS)
    ends: dict[int, Ints] = {}
    rewards = []
    chances = np.array([2 if each.sketch.problem else 1 for each in landscapes])
    for number, rate in enumerate(np.linspace(FIRST_RATE, LAST_RATE, rounds), 1):
        landscape = landscapes[index := int(rng.choice(len(landscapes), p=chances / chances.sum()))]
        # As in a run, some tracks start from good schedules.
        fresh = landscape.space.sample(TRACKS, rng)
        starts = np.concatenate([ends.get(index, fresh[:0]), fresh])[:TRACKS]
        walked = walk(landscape.space, starts, landscape.distorted(rng).score, agent, stopping)
        ends[index] = walked.visited[-len(starts) :][-TRACKS // 3 :]
        agent.rate = float(rate)
        rewards.append(agent.learn(landscape.space, walked.rollout).reward)
        if number % 200 == 0:
            click.echo(f"Round {number}: reward {np.mean(rewards[-200:]):.4f}", err=True)
    return agent.weights()


if __name__ == "__main__":
    main()
