"""Features of schedules, from their decision vectors alone.

A feature means the same for every operator and sketch on one kind of device, so what is learned on
one carries over.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Head, Ints, Sketch
from harl.cost_models.cpu import features as cpu_features
from harl.cost_models.cpu import plans
from harl.cost_models.estimate import Estimate, scaled_log
from harl.cost_models.gpu.features import GpuFeatures
from harl.cost_models.gpu.plans import BlockFeatures
from harl.cost_models.pretrained import correction
from harl.kernels.gpu.plan import BlockKnobs
from harl.kernels.plan import Knobs

OTHER_KNOBS = 4
REGISTER_TILE = slice(1, 3)
"""The features that tell one register tile from another: its row, and its count of rows."""
STAGES_WIDTH = cpu_features.WIDTH + OTHER_KNOBS
"""The columns of a sketch that has stages. A generated kernel has the first three, and the rest."""
WIDTH = STAGES_WIDTH + plans.WIDTH


@dataclass(frozen=True)
class Described:
    """A batch of schedules, as the cost model sees them."""

    features: Floats
    prior: Floats
    """The logarithm of the estimated latency in seconds, by the shipped models."""
    code_size: Floats
    """Instructions after unrolling. Build time grows with it."""
    traffic: Floats
    """The estimated bytes that miss a CPU's second cache, or move in a GPU's global memory."""
    profile: Floats
    """[schedule, stage, event]: where a plan's time goes, by the costs that were set by hand, as
    the roots of shares. The stage with the most work is first. Other schedules have zeros."""

    @property
    def priors_kind(self) -> Ints:
        """0 for a sketch with stages, and 1 for a generated kernel, which has another prior."""
        kinds: Ints = np.asarray(self.features[:, STAGES_WIDTH:].any(axis=1), np.int64)
        return kinds

    def __getitem__(self, rows: Ints | slice) -> Described:
        return Described(*(column[rows] for column in vars(self).values()))

    @staticmethod
    def join(parts: list[Described]) -> Described:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return Described(*map(np.concatenate, columns))


class Featuriser:
    """Describes the schedules of one sketch."""

    def __init__(self, sketch: Sketch, hardware: Hardware, *, pretrained: bool = True) -> None:
        self._corrects = pretrained and isinstance(sketch.problem, Knobs)
        self._knobs: dict[int, int] = {}
        """The columns that hold a knob's own value, with its slot."""
        self._columns = list(range(STAGES_WIDTH))
        self._estimate: Callable[[Ints], Estimate] | None = None
        if sketch.problem is not None:
            self._columns = [*range(REGISTER_TILE.stop), *range(STAGES_WIDTH, WIDTH)]
            if isinstance(sketch.problem, Knobs):
                self._estimate = plans.PlanFeatures(sketch.problem, hardware, learned=pretrained)
            elif isinstance(sketch.problem, BlockKnobs):
                self._estimate = BlockFeatures(sketch.problem, hardware)
            return
        others = [each.slot for each in sketch.choices if each.head is Head.OTHER][:OTHER_KNOBS]
        self._knobs = {STAGES_WIDTH - number: slot for number, slot in enumerate(others, 1)}
        if not sketch.stages:  # Its knobs are all that the model can learn from.
            self._knobs = dict(zip(range(STAGES_WIDTH, WIDTH), range(sketch.width), strict=False))
        elif hardware.gpu is None:
            self._estimate = cpu_features.CpuFeatures(sketch, hardware)
        else:
            self._estimate = GpuFeatures(sketch, hardware.gpu)

    def __call__(self, decisions: Ints) -> Described:
        count = len(decisions)
        features = np.zeros((WIDTH, count), np.float32)
        for number, slot in self._knobs.items():
            features[number] = scaled_log(1.0 + abs(decisions[:, slot]))
        blank = np.broadcast_to(np.float32(0), (count, *plans.PROFILE))
        if self._estimate is None:
            prior, code_size, traffic = np.zeros((3, count))
            return Described(features.T, prior, code_size, traffic, blank)
        estimate = self._estimate(decisions)
        for number, column in enumerate(estimate.columns):
            features[self._columns[number]] = column
        code_size = np.broadcast_to(estimate.code_size, count)
        traffic = np.broadcast_to(estimate.traffic_bytes, count)
        rows = features.T.copy()
        prior = np.log(estimate.latency_s) + (correction(rows) if self._corrects and count else 0)
        profile = blank if estimate.profile is None else estimate.profile
        return Described(rows, prior, code_size, traffic, profile)
