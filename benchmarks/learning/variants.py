"""The search with some of its parts switched off or replaced."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias
from unittest import mock

import numpy as np

from benchmarks.learning import evolution
from harl.core.search_options import SearchOptions
from harl.core.sketch import Mask
from harl.core.trial import Origin
from harl.cost_models.settings import MODEL
from harl.search_policies.engine.adaptive_stopping import AdaptiveStopping
from harl.search_policies.engine.arm import Arm
from harl.search_policies.engine.learners import Learners, pretrained
from harl.search_policies.engine.settings import AGENT, NOVELTY, SEARCH
from harl.search_policies.engine.sketch_bandit import SketchBandit

Variant: TypeAlias = Mapping[str, Any]
"""What stands in for each of some names."""
ENGINE = "harl.search_policies.engine"


@contextlib.contextmanager
def patched(variant: Variant) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in variant.items():
            stack.enter_context(mock.patch(name, value))
        yield


def _only_samples(self: Any, arm: Arm, *, with_walk: bool) -> None:
    arm.consider({Origin.RANDOM: arm.fresh(self._learners.rng)})


def with_options(**options: bool) -> Variant:
    chosen = SearchOptions(**options)
    return {"harl.driver.run.Learners": lambda seed, warm, _: Learners(seed, warm, chosen)}


class _InTurn(SketchBandit):
    _turn = 0

    def choose(self, count: int, available: Mask, *_: object) -> list[int]:
        arms, self._turn = np.flatnonzero(available), self._turn + count
        return [int(arms[turn % len(arms)]) for turn in range(self._turn - count, self._turn)]


_SEARCH = f"{ENGINE}.search.Search"
COSTS_BY_HAND: Variant = {
    "harl.cost_models.cpu.plans.factors": lambda *_: np.ones((1, 1, 1, 1)),
    "harl.cost_models.features.correction": lambda _: 0,
}
NO_ADAPTING: Variant = {
    "harl.cost_models.xgboost.MODEL": replace(MODEL, min_rows=10**9),
    "harl.cost_models.xgboost.GaussianProcess": lambda *_: None,
}
NO_DOUBT: Variant = {f"{ENGINE}.search.SEARCH": replace(SEARCH, optimism=0.0)}
RANDOM_MOVES: Variant = {
    f"{ENGINE}.learners.pretrained": lambda: {"rate": pretrained()["rate"]},
    f"{ENGINE}.agent.AGENT": replace(AGENT, stay_logit=-20.0),
    f"{ENGINE}.learners.Learners.train_agent": lambda *_: None,
}
"""An agent that is neither pretrained nor trained draws its moves evenly."""
NO_STOPPING: Variant = {
    f"{ENGINE}.search.AdaptiveStopping": lambda **_: AdaptiveStopping(window=8, max_steps=8)
}
NO_BANDIT: Variant = {f"{ENGINE}.search.SketchBandit": _InTurn}
EVOLUTION: Variant = {
    **RANDOM_MOVES,
    **NO_DOUBT,
    f"{ENGINE}.novelty.NOVELTY": replace(NOVELTY, cost=0.0),
    f"{_SEARCH}.propose": evolution.propose,
}
LEARNING_OFF: Variant = {
    **COSTS_BY_HAND,
    **NO_ADAPTING,
    **RANDOM_MOVES,
    **with_options(edits=True),
    f"{_SEARCH}._refresh": _only_samples,
    f"{_SEARCH}._climb": lambda *_: None,
    f"{_SEARCH}._descend": lambda *_: None,
}
"""Random schedules and random edits of the structure, ranked by the counted events at the costs
that were set by hand. Those costs also choose the first sketches, and each sketch's best start by
them is among the schedules. The sketch bandit stays."""
