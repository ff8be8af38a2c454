"""The agent and adaptive stopping, on a landscape whose optimum is known."""

import numpy as np
import pytest
import torch

from benchmarks.learning.walkers import local_search
from harl.core.hardware import Hardware
from harl.cost_models.features import WIDTH, Featuriser
from harl.search_policies.engine.adaptive_stopping import AdaptiveStopping
from harl.search_policies.engine.agent import Action, Agent
from harl.search_policies.engine.learners import PRETRAINED, Learners
from harl.search_policies.engine.space import NO_MOVE, Space
from harl.search_policies.engine.walk import walk
from tests.search_policies.engine.landscapes import gemm

FIXED_LENGTH = AdaptiveStopping(window=12, max_steps=12)


def landscape(sketch):
    """Its best score, 0, is at a 4 x 16 tile with 8 reduction steps and 64 unrolled."""
    describe = Featuriser(sketch, Hardware(2, 32))

    def score(rows):
        distance = abs(np.log2(rows[:, [2, 5, 7]] / [4, 16, 8])).sum(1) + (rows[:, 9] != 64)
        return describe(rows), -distance / 4

    return score


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow(after=1)
def test_the_trained_agent_beats_a_random_walk_of_as_many_steps_on_another_shape(seed):
    learners, space = Learners(seed), Space(gemm())
    learners.agent = Agent(WIDTH, learners.rng)
    learners.agent.rate = 4e-3
    with learners.alone():
        for _ in range(30):
            starts = space.sample(64, learners.rng)
            walked = walk(space, starts, landscape(space.sketch), learners.agent, FIXED_LENGTH)
            update = learners.agent.learn(space, walked.rollout)
        assert update.explained_variance > 0.3
        assert 0 < update.kl < 0.5

        unseen = Space(gemm(256, 192, 160))
        starts = unseen.sample(128, learners.rng)
        score = landscape(unseen.sketch)
        trained = walk(unseen, starts, score, learners.agent, FIXED_LENGTH).scores.reshape(-1, 128)
        random, climbed = (
            local_search(unseen, starts, score, trained.size, learners.rng, greedy=greedy)[1]
            for greedy in (False, True)
        )
    random, climbed = random.reshape(trained.shape), climbed.reshape(trained.shape)
    assert trained[-1].mean() > random[-1].mean() + 0.75
    assert (trained.max(axis=0) == 0).sum() > 3 * (random == 0).any(axis=0).sum() + 10
    assert trained.max(axis=0).mean() > climbed[1:].max(axis=0).mean()


def test_the_pretrained_agent_climbs_the_prior_of_an_unseen_sketch_at_once():
    learners, space = Learners(0), Space(gemm(288, 240, 176))
    describe, starts = Featuriser(space.sketch, Hardware(4, 32)), space.sample(96, learners.rng)

    def score(rows):
        described = describe(space.canonical(rows))
        return described, -described.prior

    pretrained, untrained = (
        walk(space, starts, score, agent, FIXED_LENGTH).scores[-96:].mean()
        for agent in (learners.agent, Agent(WIDTH, learners.rng))
    )
    assert pretrained > untrained + np.log(1.3)
    assert PRETRAINED.stat().st_size < 1e6


def test_the_agent_makes_only_legal_moves():
    learners, space = Learners(0), Space(gemm(7, 2, 1))
    starts = space.sample(64, learners.rng)
    rollout = walk(space, starts, landscape(space.sketch), learners.agent, FIXED_LENGTH).rollout
    made = rollout.action.moves != NO_MOVE
    assert made.any()
    assert np.take_along_axis(rollout.observation.legal, rollout.action.moves, axis=1)[made].all()


def test_adaptive_stopping_gives_promising_tracks_more_steps():
    """Tracks with slot 10 at 4 can climb; the others are on a plain, and none can change over."""
    sketch = gemm(4096, 4096, 4096)
    space, describe = Space(sketch), Featuriser(sketch, Hardware())

    class Climber:
        def value(self, features):
            return np.zeros(len(features))

        def act(self, space, observation):
            (move,) = np.flatnonzero((space.source == 0) & (space.sink == 1))
            moves = np.full((len(observation.legal), len(space.heads)), NO_MOVE)
            moves[observation.legal[:, move], 0] = move
            return Action(moves, *[self.value(observation.features)] * 2)

    def score(rows):
        return describe(rows), np.log2(rows[:, 1]) * (rows[:, 10] == 4)

    starts = np.repeat(sketch.outermost()[None], 32, axis=0)
    promising = np.random.default_rng(0).permutation(32) < 8
    starts[promising, 10] = 4
    stopping = AdaptiveStopping(window=3, min_tracks=8, max_steps=12)
    walked = walk(space, starts, score, Climber(), stopping)
    assert (walked.steps[promising] == 12).all()
    assert (walked.steps[~promising] <= 6).all()
    assert walked.scores.max() == 12


def test_learners_leave_the_callers_torch_as_it_was():
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    learners, space = Learners(0), Space(gemm())
    with torch.no_grad(), learners.alone():
        starts = space.sample(8, learners.rng)
        walked = walk(space, starts, landscape(space.sketch), learners.agent, FIXED_LENGTH)
        learners.agent.learn(space, walked.rollout)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_num_threads() == threads


def test_stopping_by_advantage_keeps_the_tracks_whose_last_steps_beat_the_critics_guess():
    promise, advantages = np.array([3.0, 2, 1, 0]), np.array([[9.0, 9, 0, 0], [0, 0, 1, 2]])
    for by_advantage, kept in ((False, [0, 1]), (True, [2, 3])):
        stopping = AdaptiveStopping(window=1, min_tracks=1, by_advantage=by_advantage)
        assert stopping.survivors(2, promise, advantages).tolist() == kept
