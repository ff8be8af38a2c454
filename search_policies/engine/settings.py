"""Settings of the search. A score is the logarithm of a speed, so 0.05 is about 5%."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SearchSettings:
    tracks: int = 48  # Of a walk. One walk should cost less than one build.
    climbers: int = 10  # Of the shortlist's best, which then take greedy steps.
    optimism: float = 2.0  # The standard deviations of the model's doubt that a score includes.
    descent_from: float = 0.85  # Of a run. The winner's neighbours then come first.
    build_cost: float = 0.03  # The score for each doubling of a build's time,
    cheap_code_size: int = 96  # which so many unrolled instructions double.
    refusals_per_pull: int = 16  # So many in a row count as a failed trial.
    max_refusals: int = 512  # Or repeats, in a row. A large space is then used up.
    max_turned_away: int = 32  # The same for a cap, which is slower to test.
    shortlist: int = 192  # A sketch's best untried schedules, which each round ranks.
    samples: int = 384  # Random schedules that each round adds, to escape a local peak.
    mutations: int = 96  # Of the fastest schedules, and as many crossings of them.
    small_space: int = 512  # A smaller one is listed whole: that is cheaper than a walk.
    elites: int = 8  # The fastest measured schedules, from which tracks start.
    same_tile_cost: float = 0.05  # For each doubling of better ones with its tile.


@dataclass(frozen=True)
class EditSettings:
    """Of a round's walk among structures. It is short, since each step takes a descent."""

    tracks: int = 3
    steps: int = 2
    least_batch: int = 4  # A smaller one has no trial to spare for a new structure.
    slack: float = 0.1  # An edit that loses less is rewarded, as the model may be wrong by so much.
    within: float = 1.05  # Of the best latency: the sketches that are edited.
    kept: int = 3  # The most that become sketches.


@dataclass(frozen=True)
class NoveltySettings:
    memory: int = 192  # The recent proposals that a schedule is compared with.
    radius: float = 0.7  # The distance in features at which two are alike,
    tile_radius: float = 0.12  # and that of their register tiles.
    cost: float = 0.05  # The score that a crowded place costs.
    boldness: tuple[float, ...] = (0.3, 1.0, 2.5)  # In turn: some refine, some explore.
    twin_cost: float = 1.0  # Equal features are most likely equal code.


@dataclass(frozen=True)
class BanditSettings:
    window: int = 256  # Pulls. Older ones are forgotten, since the best arm changes.
    exploration: float = 0.25  # Low, as runs are short.
    sharpness: int = 3  # A sketch earns this power of its share of the best speed. Most have 0.7.
    sketch_spread: float = 0.5  # Of its bonus, since a score includes the doubt already.
    trust: float = 0.5  # The share of an arm's mean that comes from the cost model.
    failures: int = 3  # After so many, with no right kernel, that part of a sketch's is zero.
    leaders: int = 16  # Of a sketch's shortlist, which are scored anew for the bandits.
    listed_spread: float = 0.4  # The bonus of a small sketch, whose schedules are much alike.
    large_gain: float = 0.2  # Of a subgraph's latency in a round: the whole reward.
    first_gain: float = 0.06  # What its first round is expected to save.
    distance_share: float = 0.1  # Of its shortfall from its kind's speed, which counts as gain.
    wide_room: float = 0.4  # Its gains are taken to shrink once it is nearer to its roofline.
    subgraph_spread: float = 0.2  # Of its bonus, since most rounds gain little.
    barren_rounds: int = 3  # With no kernel by then, a subgraph goes last.


@dataclass(frozen=True)
class AgentSettings:
    """PPO's usual values, but where a reason is given."""

    hidden: int = 32  # Saved models depend on it.
    rate: float = 1e-3
    clip: float = 0.2
    value_weight: float = 0.5
    entropy_weight: float = 0.1  # An agent that is sure of the prior misses its errors.
    max_gradient_norm: float = 1.0
    minibatch: int = 192
    max_minibatches: int = 10  # So that search keeps its small share of a run.
    stay_logit: float = 2.0  # Else five heads' changes would hide each other's effect.
    discount: float = 0.9  # A walk is some ten steps long.
    gae_lambda: float = 0.5
    rate_factors: tuple[float, ...] = (1 / 1.5, 1.0, 1.5)  # The rate controller's actions.
    lowest_rate: float = 5e-5
    highest_rate: float = 2e-2
    usual_kl: float = 0.02  # Of one update.
    smoothing: float = 0.3  # Of the trends that the controller sees.


SEARCH = SearchSettings()
EDITS = EditSettings()
NOVELTY = NoveltySettings()
BANDIT = BanditSettings()
AGENT = AgentSettings()
