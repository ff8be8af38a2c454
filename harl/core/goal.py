"""What makes one kernel better than another: latency alone, unless the user says otherwise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harl.core.settings import RANKING
from harl.core.trial import Trial

OBJECTIVES = ("latency", "workspace", "traffic")


@dataclass(frozen=True)
class Goal:
    """The weights add up to 1."""

    latency: float = 1.0
    workspace: float = 0.0
    traffic: float = 0.0
    max_workspace_bytes: int | None = None

    def __post_init__(self) -> None:
        if not all(0 <= getattr(self, name) <= 1 for name in OBJECTIVES):
            raise ValueError("a weight is out of range")

    @property
    def by_latency(self) -> bool:
        return not self.workspace and not self.traffic

    def admits(self, workspace_bytes: int | None) -> bool:
        cap = self.max_workspace_bytes
        return cap is None or (workspace_bytes is not None and workspace_bytes <= cap)

    def cost(
        self, latency_s: float, workspace_bytes: int | None, traffic_bytes: int | None
    ) -> float:
        """Their weighted geometric mean, so that no unit matters. Infinity: it can't win."""
        if not self.admits(workspace_bytes):
            return math.inf
        cost: float = latency_s ** max(self.latency, RANKING.least_latency_weight)
        for size, weight in ((workspace_bytes, self.workspace), (traffic_bytes, self.traffic)):
            if weight:
                cost *= math.inf if size is None else (1 + size / RANKING.floor_bytes) ** weight
        return cost


def pareto_front(trials: Sequence[Trial]) -> list[Trial]:
    """Those that no other matches in all three objectives and beats in one. Fastest first."""
    points = [
        ((trial.latency_s, trial.workspace_bytes, trial.traffic_bytes), trial)
        for trial in trials
        if trial.latency_s and trial.workspace_bytes is not None and trial.traffic_bytes is not None
    ]
    front: list[tuple[tuple[float, int, int], Trial]] = []
    for point, trial in sorted(points, key=lambda each: each[0]):
        if not any(kept[1] <= point[1] and kept[2] <= point[2] for kept, _ in front):
            front.append((point, trial))
    return [trial for _, trial in front]
