"""The search without each of its parts: `python -m benchmarks.learning.ablations`."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from functools import partial
from typing import Any

import click
import numpy as np

import harl
from benchmarks.learning.subspace import timed_sketches
from benchmarks.learning.variants import (
    COSTS_BY_HAND,
    ENGINE,
    NO_PROCESS,
    NO_TREES,
    Variant,
    patched,
)
from benchmarks.learning.walkers import local_search
from benchmarks.turns import paired, table
from harl.core.sketch import Floats, Ints, Mask
from harl.cost_models.features import Described, Featuriser
from harl.search_policies.engine import search
from harl.search_policies.engine.adaptive_stopping import AdaptiveStopping
from harl.search_policies.engine.arm import Arm
from harl.search_policies.engine.bandit import Bandit
from harl.search_policies.engine.learners import Learners, pretrained
from harl.search_policies.engine.settings import SEARCH
from harl.targets.hardware import config_of
from harl.tir.traces import to_json

BATCH = 6
CHECKPOINTS = (6, 18, 48)
ON_HARDWARE = "conv2d:20x20x96x160"
SMALL = replace(SEARCH, small_space=0, samples=8, shortlist=16, tracks=8, climbers=1)
SCALED_DOWN = {f"{ENGINE}.{module}.SEARCH": SMALL for module in ("arm", "search")}
"""At its usual effort, one round would score every program of the sub-space."""
_describe = Featuriser.__call__


class _InTurn(Bandit):
    _turn = 0

    def choose(
        self, count: int, available: Mask | None = None, stakes: Floats | float = 1.0
    ) -> list[int]:
        assert available is not None
        arms, self._turn = np.flatnonzero(available), self._turn + count
        return [int(arms[turn % len(arms)]) for turn in range(self._turn - count, self._turn)]


def _without_prior(self: Featuriser, decisions: Ints) -> Described:
    described = _describe(self, decisions)
    described.features[:, 0] = 0
    return replace(described, prior=np.zeros(len(decisions)))


def variants(tracks: int, stopping: AdaptiveStopping) -> dict[str, dict[str, Any]]:
    """What each one replaces. A walker gets as many evaluations of the model as the agent."""
    running, steps = tracks, 0
    for step in range(1, stopping.max_steps + 1):
        steps += running
        running = len(stopping.survivors(step, np.zeros(running)))

    def walker(*, greedy: bool, times: int = 1) -> dict[str, Any]:
        def walk(self: Any, arm: Arm, starts: Ints) -> tuple[Ints, Floats]:
            run = partial(local_search, greedy=greedy, tracks=tracks // 4 if greedy else None)
            return run(arm.space, starts, arm.score, times * (tracks + steps), self._learners.rng)

        return {f"{ENGINE}.search.Search._walk": walk}

    even = AdaptiveStopping(window=steps // tracks, max_steps=steps // tracks)
    weights, stored = pretrained(), f"{ENGINE}.learners.pretrained"
    changes: dict[str, Variant] = {
        "HARL": {},
        "Sketches in turn, no bandit": {f"{ENGINE}.search.Bandit": _InTurn},
        "A random walk for PPO": walker(greedy=False),
        "Hill climbing for PPO": walker(greedy=True),
        "That, with four times the evaluations": walker(greedy=True, times=4),
        "Tracks of one length": {f"{ENGINE}.search.AdaptiveStopping": lambda: even},
        "No prior": {"harl.cost_models.features.Featuriser.__call__": _without_prior},
        "Costs set by hand": COSTS_BY_HAND,
        "No trees in the run": NO_TREES,
        "No Gaussian process": NO_PROCESS,
        "No pretraining": {stored: lambda: {"rate": weights["rate"]}},
    }
    usual = {f"{ENGINE}.search.AdaptiveStopping": lambda: stopping}
    return {name: {**usual, **change} for name, change in changes.items()}


@click.command()
@click.option("--seeds", default=20, show_default=True)
@click.option("--hardware", is_flag=True, help="Also tune a convolution once with each variant.")
def main(seeds: int, hardware: bool) -> None:
    """Search the timed sub-space, with its measured noise on each draw."""
    header = ["Share of the best speed, after", *(f"{count} trials" for count in CHECKPOINTS)]
    columns = _simulated(seeds)
    if hardware:
        header.append(f"`{ON_HARDWARE}`, over HARL")
        for name, ratio in _on_hardware().items():
            columns[name].append(f"{ratio:.2f}")
    click.echo(table(header, [[name, *cells] for name, cells in columns.items()]))


def _simulated(seeds: int) -> dict[str, list[str]]:
    sketches, cpu, best_s, noise = timed_sketches()

    def run(seed: int) -> list[float]:
        """At each checkpoint, the true speed of the kernel that seems fastest."""
        engine, rng = search.Search(sketches, cpu, Learners(seed)), np.random.default_rng(seed)
        trials: list[tuple[float, float]] = []
        while len(trials) < CHECKPOINTS[-1]:
            batch = engine.propose(BATCH, len(trials) / CHECKPOINTS[-1])
            seen = [each.candidate * rng.lognormal(0, noise) for each in batch]
            engine.observe(zip(batch, seen, strict=True))
            trials += zip(seen, (each.candidate for each in batch), strict=True)
        return [best_s / min(trials[:count])[1] for count in CHECKPOINTS]

    columns = {}
    for name, changes in variants(8, AdaptiveStopping(3, 2, 12)).items():
        with patched({**SCALED_DOWN, **changes}):
            shares = np.array([run(seed) for seed in range(seeds)])
        errors = shares.std(axis=0) / np.sqrt(seeds)
        columns[name] = [f"{m:.3f} ± {e:.3f}" for m, e in zip(shares.mean(0), errors, strict=True)]
    return columns


def _on_hardware() -> dict[str, float]:
    from benchmarks.judge import judge

    traces = {}
    for name, changes in variants(SEARCH.tracks, AdaptiveStopping()).items():
        with patched(changes), tempfile.TemporaryDirectory() as folder:
            options: dict[str, Any] = {"work_dir": folder, "seed": 1, "verbose": False}
            result = harl.tune(ON_HARDWARE, max_trials=CHECKPOINTS[1], **options)
        traces[name] = to_json(result.schedule.trace)
    speeds = judge(ON_HARDWARE, config_of(result.target), traces).kernels
    return {name: paired(each, speeds["HARL"]) for name, each in speeds.items()}


if __name__ == "__main__":
    main()
