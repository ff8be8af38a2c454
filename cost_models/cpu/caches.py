"""How many bytes miss each cache."""

from dataclasses import dataclass

import numpy as np

from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints
from harl.cost_models.nest import Nest
from harl.cost_models.settings import CPU


@dataclass(frozen=True)
class Traffic:
    """Arrays indexed [cache, schedule]."""

    missed_bytes: Floats
    effective_bytes: Floats
    """The same, with short stretches counted dearer."""
    fill: Floats
    """The largest working set that the cache keeps, over its size."""


def traffic(nest: Nest, hardware: Hardware, scratch_from: Ints) -> Traffic:
    """A loop reuses an operand if a whole iteration of it, with all operands, fits in the cache.

    `scratch_from` is, for each access and schedule, the position at which its buffer is a compact
    tile that is used again and again; 0 for an ordinary buffer.
    """
    positions = np.arange(len(nest.iterations))[:, None, None]
    scratch = scratch_from > 0
    compact = nest.elements * nest.layout.item_bytes
    tile = (compact * (positions == scratch_from)).sum(axis=0)
    footprint = np.where(scratch, np.minimum(compact, tile), nest.line_bytes)
    total = footprint.sum(axis=1, keepdims=True)
    pressure = total + footprint * (nest.crowding - 1) * ~scratch
    moved = footprint * nest.trips[:, None] * (1 + nest.layout.write[:, None])
    effective = moved * (
        1 + CPU.prefetch_bytes / np.maximum(nest.run_bytes, CPU.prefetch_bytes) * ~scratch
    )

    missed, costs, fills = [], [], []
    for size, share in zip(hardware.cache_bytes, CPU.usable_share, strict=True):
        too_large = pressure > size * share
        last = too_large & ~np.concatenate([too_large[1:], np.zeros_like(too_large[:1])])
        missed.append((moved * last).max(axis=0).sum(axis=0))
        costs.append((effective * last).max(axis=0).sum(axis=0))
        fills.append((total * (total <= size)).max(axis=(0, 1)) / size)
    return Traffic(np.array(missed), np.array(costs), np.array(fills))
