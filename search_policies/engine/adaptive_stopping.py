"""Adaptive stopping: the tracks from which the critic expects least end early."""

from dataclasses import dataclass

import numpy as np

from harl.core.sketch import Floats, Ints


@dataclass(frozen=True)
class AdaptiveStopping:
    """Every `window` steps the worse half of the tracks stop, down to `min_tracks`."""

    window: int = 3
    min_tracks: int = 24
    max_steps: int = 12
    by_advantage: bool = False
    """Whether tracks are ranked as in the paper, by the advantage of their last steps."""

    def survivors(self, steps_done: int, promise: Floats, advantages: Floats) -> Ints:
        """The tracks that go on. `promise` is each one's score, plus the gain still expected.

        `advantages` are [step, track].
        """
        tracks = len(promise)
        if steps_done >= self.max_steps:
            return np.arange(0)
        if steps_done % self.window:
            return np.arange(tracks)
        if self.by_advantage:
            promise = advantages[steps_done - self.window : steps_done].sum(axis=0)
        return np.sort(np.argsort(-promise, kind="stable")[: max(tracks // 2, self.min_tracks)])
