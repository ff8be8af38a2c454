"""The events that a run sends to its observer, such as the progress display."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harl.targets.rpc import Rpc
from harl.targets.text import TargetConfig


@dataclass(frozen=True)
class Started:
    name: str
    flops: float
    target: TargetConfig
    rpc: Rpc | None
    folder: Path


@dataclass(frozen=True)
class TrialEnded:
    trials: int
    best_s: float
    elapsed_s: float


@dataclass(frozen=True)
class Working:
    """A step outside of the trials, which may take long."""

    text: str
    elapsed_s: float


@dataclass(frozen=True)
class Notice:
    """A message that is shown even when the run is not verbose."""

    text: str


Event = Started | TrialEnded | Working | Notice
Observer = Callable[[Event], None]
