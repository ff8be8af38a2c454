"""The shipped trees, which correct what a plan's learned costs leave.

`python -m training.cost_model.train` makes them from real timings.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from harl.core.sketch import Floats

if TYPE_CHECKING:
    import xgboost

TREES = Path(__file__).with_name("pretrained.ubj")


def correction(features: Floats) -> Floats:
    """To the logarithm of the latency."""
    found: Floats = _booster().inplace_predict(features, validate_features=False)
    return found


@functools.cache
def _booster() -> xgboost.Booster:
    import xgboost  # A run with no generated kernel needn't wait for it.

    return xgboost.Booster({"nthread": 1}, model_file=TREES)
