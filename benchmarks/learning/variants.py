"""The search with some of its parts switched off or replaced."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias
from unittest import mock

import numpy as np

from harl.core.trial import Origin
from harl.cost_models.settings import MODEL
from harl.search_policies.engine.arm import Arm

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


COSTS_BY_HAND: Variant = {
    "harl.cost_models.cpu.plans.factors": lambda *_: np.ones((1, 1, 1, 1)),
    "harl.cost_models.features.correction": lambda _: 0,
}
NO_TREES: Variant = {"harl.cost_models.xgboost.MODEL": replace(MODEL, min_rows=10**9)}
NO_PROCESS: Variant = {
    "harl.cost_models.xgboost.GaussianProcess": lambda *_: None,
}
LEARNING_OFF: Variant = {
    **COSTS_BY_HAND,
    **NO_TREES,
    **NO_PROCESS,
    f"{ENGINE}.search.Search._refresh": _only_samples,
    f"{ENGINE}.search.Search._climb": lambda *_: None,
    f"{ENGINE}.search.Search._descend": lambda *_: None,
}
"""Random schedules, ranked by the counted events at the costs that were set by hand. Those costs
also choose the sketches, and each sketch's best start by them is among the schedules. The sketch
bandit stays."""
