"""A program that is no product, as its prior sees it: stages that map or reduce rows."""

import enum
from dataclasses import dataclass


class StageKnob(enum.IntEnum):
    """The slots of a decision vector. Logs hold these names, so their meanings are fixed."""

    PARALLEL = 0
    VECTORS = 1
    """That a step takes. With none, it takes one element."""


@dataclass(frozen=True)
class StageWork:
    rows: int
    length: int
    instructions: int
    """For one element."""
    accumulates: bool


@dataclass(frozen=True)
class Stagewise:
    stages: tuple[StageWork, ...]
    launches: int
    lanes: int
    bytes: int
