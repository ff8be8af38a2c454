"""The PPO actor-critic that edits schedules (Schulman et al., 2017)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from harl.core.sketch import Floats, Head, Ints
from harl.search_policies.engine.observation import SLOT_WIDTH, Observation
from harl.search_policies.engine.settings import AGENT
from harl.search_policies.engine.space import NO_MOVE, Space


@dataclass(frozen=True)
class Action:
    moves: Ints
    """[track, head]: a move of the space, or `NO_MOVE`."""
    log_probability: Floats
    value: Floats


@dataclass(frozen=True)
class Rollout:
    """A walk's steps, in any order."""

    observation: Observation
    action: Action
    advantage: Floats
    reward: float
    """The mean, for one step."""


@dataclass(frozen=True)
class Update:
    """Signs of whether the agent learns."""

    kl: float
    clip_fraction: float
    entropy: float
    explained_variance: float
    value_loss: float
    reward: float


class _Linear(nn.Module):
    """`nn.Linear` would draw from torch's global generator, which is the user's."""

    def __init__(self, inputs: int, outputs: int, gain: float, generator: torch.Generator) -> None:
        super().__init__()
        weight = nn.init.orthogonal_(
            torch.empty(outputs, inputs, dtype=torch.float32), gain, generator
        )
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(outputs, dtype=torch.float32))

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self.weight, self.bias)


class _Actor(nn.Module):
    """Scores each slot as a source and as a sink; a move's logit is the sum of its two ends."""

    def __init__(self, width: int, generator: torch.Generator) -> None:
        super().__init__()
        gain = math.sqrt(2)
        self.state = _Linear(width, AGENT.hidden, 1.0, generator)
        self.slot = _Linear(SLOT_WIDTH, AGENT.hidden, gain, generator)
        self.mix = _Linear(AGENT.hidden, AGENT.hidden, gain, generator)
        self.ends = _Linear(AGENT.hidden, 2, 0.01, generator)
        self.stay = _Linear(AGENT.hidden, len(Head), 0.01, generator)
        self.stay.bias.data[Head.TILING + 1 :] = AGENT.stay_logit

    def forward(self, space: Space, observation: Observation) -> list[Tensor]:
        """For each head, the log-probabilities of its moves and, last, of making none."""
        state = torch.tanh(self.state(torch.from_numpy(observation.features)))
        slots = torch.relu(self.slot(torch.from_numpy(observation.slots)) + state[:, None])
        # The padding is what NO_MOVE, being -1, indexes.
        ends = nn.functional.pad(self.ends(torch.relu(self.mix(slots))), (0, 0, 0, 1))
        logits = ends[:, space.source, 0] + ends[:, space.sink, 1]
        logits = logits.masked_fill(~torch.from_numpy(observation.legal), -1e9)
        stay = self.stay(state)
        return [
            torch.cat(
                [logits[:, m[0] : m[-1] + 1], stay[:, space.head[m[0]], None]], 1
            ).log_softmax(1)
            for m in space.heads
        ]


class _Adam:
    """`torch.optim.Adam`'s step, without the second that its constructor spends on imports."""

    def __init__(self, network: nn.Module) -> None:
        self._parameters: list[Tensor] = list(network.parameters())
        self._means = [torch.zeros_like(p) for p in self._parameters]
        self._squares = [torch.zeros_like(p) for p in self._parameters]
        self._steps = [torch.zeros(()) for _ in self._parameters]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        nn.utils.clip_grad_norm_(self._parameters, AGENT.max_gradient_norm)
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        adam(
            *(self._parameters, gradients, self._means, self._squares, [], self._steps),
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=rate,
            weight_decay=0.0,
            eps=1e-5,
            maximize=False,
            foreach=True,
        )
        for parameter in self._parameters:
            parameter.grad = None


class Agent:
    """Its weights don't depend on the sketch, so one agent serves every task."""

    def __init__(
        self,
        feature_width: int,
        rng: np.random.Generator,
        weights: Mapping[str, Floats] | None = None,
    ) -> None:
        self._rng, self.rate = rng, AGENT.rate
        generator = torch.Generator().manual_seed(int(rng.integers(2**31)))
        self._actor = _Actor(feature_width, generator)
        self._critic = nn.Sequential(
            _Linear(feature_width, AGENT.hidden, 1.0, generator),
            nn.Tanh(),
            _Linear(AGENT.hidden, 1, 0.01, generator),
        )
        self._networks = nn.ModuleDict({"actor": self._actor, "critic": self._critic})
        if weights:
            self._networks.load_state_dict({k: torch.from_numpy(v) for k, v in weights.items()})
        self._optimisers = [_Adam(self._actor), _Adam(self._critic)]

    def weights(self) -> dict[str, Floats]:
        return {name: each.numpy().copy() for name, each in self._networks.state_dict().items()}

    @torch.no_grad()
    def value(self, features: Floats) -> Floats:
        """The discounted gain that the critic expects from each state."""
        values: Floats = self._critic(torch.from_numpy(features))[:, 0].numpy()
        return values

    @torch.no_grad()
    def act(self, space: Space, observation: Observation) -> Action:
        tracks = np.arange(len(observation.features))
        moves, total = [], np.zeros(len(tracks), np.float32)
        for options, head in zip(space.heads, self._actor(space, observation), strict=True):
            picks = np.argmax(head.numpy() + self._rng.gumbel(size=head.shape), axis=1)
            moves.append(np.append(options, NO_MOVE)[picks])
            total += head.numpy()[tracks, picks]
        return Action(np.stack(moves, axis=1), total, self.value(observation.features))

    @torch.enable_grad()
    def learn(self, space: Space, rollout: Rollout) -> Update:
        """Descend the clipped objective on random minibatches of a walk."""
        steps = len(rollout.advantage)
        returns = (rollout.advantage + rollout.action.value).astype(np.float32)
        advantage = rollout.advantage - rollout.advantage.mean()
        advantage = (advantage / (advantage.std() + 1e-6)).astype(np.float32)
        signs = []
        for _ in range(min(math.ceil(2 * steps / AGENT.minibatch), AGENT.max_minibatches)):
            rows = self._rng.choice(steps, min(steps, AGENT.minibatch), replace=False)
            observation = rollout.observation[rows]
            log_probability, entropy = self._evaluate(
                space, observation, rollout.action.moves[rows]
            )
            log_ratio = log_probability - torch.from_numpy(rollout.action.log_probability[rows])
            ratio, gain = log_ratio.exp(), torch.from_numpy(advantage[rows])
            policy_loss = -torch.min(
                ratio * gain, ratio.clamp(1 - AGENT.clip, 1 + AGENT.clip) * gain
            ).mean()
            values = self._critic(torch.from_numpy(observation.features))[:, 0]
            value_loss = (values - torch.from_numpy(returns[rows])).square().mean()
            (
                policy_loss + AGENT.value_weight * value_loss - AGENT.entropy_weight * entropy
            ).backward()
            for optimiser in self._optimisers:
                optimiser.step(self.rate)
            kl, clipped = (
                (ratio - 1 - log_ratio).mean(),
                ((ratio - 1).abs() > AGENT.clip).float().mean(),
            )
            signs.append([kl.item(), clipped.item(), entropy.item(), value_loss.item()])
        explained = 1 - float(rollout.advantage.var() / (returns.var() + 1e-9))
        mean_kl, clip_fraction, mean_entropy, loss = np.mean(signs, axis=0).tolist()
        return Update(mean_kl, clip_fraction, mean_entropy, explained, loss, rollout.reward)

    def _evaluate(
        self, space: Space, observation: Observation, moves: Ints
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of each track's moves, and the mean entropy, summed over heads."""
        chosen, entropies = [], []
        heads = self._actor(space, observation)
        for options, head, made in zip(space.heads, heads, moves.T, strict=True):
            picks = np.where(made == NO_MOVE, len(options), made - options[0])
            chosen.append(head.gather(1, torch.from_numpy(picks)[:, None])[:, 0])
            entropies.append(-(head.exp() * head).sum(1).mean())
        return torch.stack(chosen).sum(0), torch.stack(entropies).sum()
