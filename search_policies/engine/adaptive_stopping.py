"""Adaptive stopping: tracks that do worse than the critic expects end early."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from harl.core.sketch import Floats, Ints


@dataclass(frozen=True)
class AdaptiveStopping:
    """Every `window` steps the worse half of the tracks stop, down to `min_tracks`."""

    window: int = 6
    min_tracks: int = 24
    max_steps: int = 24

    def survivors(self, steps_done: int, advantages: Floats) -> Ints:
        """The tracks that go on. `advantages` is indexed [step so far, running track]."""
        tracks = advantages.shape[1]
        if steps_done >= self.max_steps:
            return np.arange(0)
        if steps_done % self.window:
            return np.arange(tracks)
        recent = advantages[-self.window :].sum(axis=0)
        return np.sort(np.argsort(-recent, kind="stable")[: max(tracks // 2, self.min_tracks)])
