"""A walk: many tracks edit their schedules step by step, guided by the agent and a score."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from harl.core.sketch import Floats, Ints
from harl.cost_models.features import Described
from harl.search_policies.engine.adaptive_stopping import AdaptiveStopping
from harl.search_policies.engine.agent import Action, Agent, Rollout
from harl.search_policies.engine.observation import Observation, Observer
from harl.search_policies.engine.settings import AGENT
from harl.search_policies.engine.space import Space

Scorer = Callable[[Ints], tuple[Described, Floats]]
"""Decision vectors to their descriptions and their scores: logarithms of speed."""


@dataclass(frozen=True)
class Walk:
    visited: Ints
    scores: Floats
    steps: Ints
    """How many steps each track made."""
    rollout: Rollout


def walk(
    space: Space, starts: Ints, score: Scorer, agent: Agent, stopping: AdaptiveStopping
) -> Walk:
    """Run one track from each start. The reward is the gain in score.

    A step that loses is taken back, and its moves are masked until the track has gained again. So
    where the model disagrees with the agent, a track goes on to the agent's next guess.
    """
    observe = Observer(space)
    rows, tracks = starts, np.arange(len(starts))
    described, scores = score(rows)
    visited, visited_scores = [rows], [scores]
    actions: list[Action] = []
    observations, walkers, reward = [], [], 0.0
    errors = np.zeros((stopping.max_steps, len(starts)))
    # The last column is what NO_MOVE, being -1, indexes.
    tried = np.zeros((len(starts), len(space.head) + 1), bool)
    while len(tracks):
        after, legal = space.neighbours(rows)
        observation = observe(rows, described, legal & ~tried[tracks, :-1])
        action = agent.act(space, observation)
        moved = space.step(rows, after, action.moves)
        moved_described, moved_scores = score(moved)
        kept, gain = moved_scores >= scores, np.maximum(moved_scores - scores, 0)
        rows, scores = np.where(kept[:, None], moved, rows), np.maximum(scores, moved_scores)
        both = Described.join([described, moved_described])
        described = both[np.arange(len(rows)) + len(rows) * kept]
        outlook = AGENT.discount * agent.value(described.features)
        tried[tracks[:, None], action.moves] = True
        tried[tracks[gain > 0]] = False
        errors[len(actions), tracks] = gain + outlook - action.value
        reward += float(gain.sum())

        visited.append(moved)
        visited_scores.append(moved_scores)
        observations.append(observation)
        actions.append(action)
        walkers.append(tracks)
        keep = stopping.survivors(len(actions), scores + outlook, errors[:, tracks])
        rows, tracks, described, scores = rows[keep], tracks[keep], described[keep], scores[keep]

    advantages = _advantages(errors)
    rollout = Rollout(
        Observation.join(observations),
        Action(
            np.concatenate([action.moves for action in actions]),
            np.concatenate([action.log_probability for action in actions]),
            np.concatenate([action.value for action in actions]),
        ),
        np.concatenate([advantages[step, who] for step, who in enumerate(walkers)]),
        reward / sum(map(len, walkers)),
    )
    steps = np.bincount(np.concatenate(walkers))
    return Walk(np.concatenate(visited), np.concatenate(visited_scores), steps, rollout)


def _advantages(errors: Floats) -> Floats:
    """Generalised advantage estimates from temporal-difference errors, which are 0 after a stop."""
    advantages = errors.copy()
    for step in reversed(range(len(errors) - 1)):
        advantages[step] += AGENT.discount * AGENT.gae_lambda * advantages[step + 1]
    return advantages
