"""Fused attention, as its prior and its writer both see it."""

import enum
from dataclasses import dataclass

ATTENTION_KEY = "harl.attention"
"""The attribute of a function that is attention. It holds a `Softmax`."""


class Softmax(enum.IntEnum):
    """What a row gives whose shares are undefined. Logs hold these numbers."""

    PLAIN = 0
    MASKED = 1
    """Zeros, if all its scores are minus infinity."""
    CLEANED = 2
    """Zeros, also for a NaN among them."""


class AttentionKnob(enum.IntEnum):
    """The slots of a decision vector. Logs hold these names, so their meanings are fixed."""

    PARALLEL = 0
    VECTORS = 1
    """Of queries, in a job."""
    KEYS = 2
    """Register tiles of keys in a block, whose scores are held together."""


@dataclass(frozen=True)
class Attention:
    """Sizes that vary are those in the middle of their cell."""

    batch: int
    queries: int
    keys: int
    depth: int
    """Of a query."""
    width: int
    """Of a value."""
    lanes: int


def tile_rows(vectors: int, registers: int) -> int:
    """Beside its accumulators, a tile holds a row of vectors and one broadcast value."""
    return max(min((registers - 1) // vectors - 1, 8), 1)
