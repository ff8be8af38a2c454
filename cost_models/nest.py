"""The geometry of a stage's loops: how often each runs, and what memory it accesses.

Arrays are indexed [position, access, schedule]. Position `p` stands for one run of the loops from
`p` inwards: 0 is the whole nest, and the last is one iteration.
"""

import math

import numpy as np

from harl.core.sketch import Floats, Ints, Loop, Stage, Term

LINE_BYTES = 64
WAY_BYTES = 4096
"""Addresses this far apart compete for one set of any cache, since pages are this size."""


class Layout:
    """A stage's description as arrays, made once."""

    def __init__(self, stage: Stage, width: int) -> None:
        self.stage = stage
        self.loops = loops = stage.loops or (Loop(0, 0, Term()),)
        self.depths = np.array([loop.depth for loop in loops])
        self.reduction = np.array([loop.reduction for loop in loops])
        self.fixed = not any(loop.extent.slots for loop in loops)
        self.write = np.array([access.write for access in stage.accesses])
        self.packed = np.array([[access.packed] for access in stage.accesses])
        self.item_bytes = np.array([[a.item_bytes] for a in stage.accesses], np.float32)
        terms = [loop.extent for loop in loops] + [loop.step for loop in loops]
        self._scales = np.array([[term.scale] for term in terms], np.float32)
        most = max(len(term.slots) for term in terms)
        padded = [(*term.slots, *[width] * most)[:most] for term in terms]
        self._slots = np.array(padded, np.int64)

        rank = max(1, *(len(access.shape) for access in stage.accesses))
        self.shape = np.ones((rank, len(stage.accesses), 1), np.float32)
        self.pitch = np.ones_like(self.shape)
        self.slopes = np.zeros((rank, len(loops), len(stage.accesses), 1), np.float32)
        for a, access in enumerate(stage.accesses):
            for d, size in enumerate(reversed(access.shape)):
                self.shape[d, a] = size
                self.pitch[d, a] = math.prod(access.shape[len(access.shape) - d :])
                for p, loop in enumerate(stage.loops):
                    if not (access.write and loop.reduction):
                        self.slopes[d, p, a] = abs(access.slopes[loop.axis][-1 - d])
        self.pitch_bytes = self.pitch * self.item_bytes
        self.alignment = np.gcd(self.pitch_bytes.astype(np.int64), WAY_BYTES).astype(np.float32)

    def extents_and_steps(self, decisions: Ints) -> tuple[Floats, Floats]:
        values = np.ones((decisions.shape[1] + 1, len(decisions)), np.float32)
        values[:-1] = decisions.T
        both = self._scales * values[self._slots].prod(axis=1)
        return both[: len(self.loops)], both[len(self.loops) :]

    def position(self, depth: Ints) -> Ints:
        """The position just inside the loop at `depth`."""
        return np.searchsorted(self.depths, depth, side="right")


class Nest:
    """A stage under a batch of decision vectors."""

    def __init__(self, layout: Layout, decisions: Ints) -> None:
        self.layout = layout
        self.extents, steps = layout.extents_and_steps(decisions)
        self.iterations = _inward(self.extents, np.multiply)
        self.trips = self.iterations[0] / self.iterations
        flat = (layout.slopes * layout.pitch[:, None]).sum(axis=0)
        self.strides = flat * steps[:, None]
        """Elements that one iteration of each loop moves each access by."""

        shape = (len(self.iterations), len(layout.write), len(decisions))
        self.elements = np.ones(shape, np.float32)
        self.run_bytes = np.broadcast_to(layout.item_bytes, shape)
        """The length of one unbroken stretch of the footprint."""
        rows, alignment = np.ones(shape, np.float32), np.zeros(shape, np.float32)
        travel = (steps * (self.extents - 1))[:, None]
        for d, slopes in enumerate(layout.slopes):
            if not slopes.any():
                continue
            reach = np.minimum(_inward(slopes * travel, np.add), layout.shape[d] - 1)
            count = _inward(np.where(slopes > 0, self.extents[:, None], 1), np.multiply)
            count = np.minimum(count, reach + 1)
            self.elements *= count
            reach *= layout.pitch_bytes[d]
            joins = (reach <= (count - 1) * (self.run_bytes + LINE_BYTES / 2)) & (rows == 1)
            self.run_bytes = self.run_bytes + reach * joins
            alignment += layout.alignment[d] * (~joins & (rows == 1))
            rows *= np.where(joins, 1, count)
        if layout.packed.any():
            self.run_bytes = np.where(
                layout.packed, self.elements * layout.item_bytes, self.run_bytes
            )
            rows, alignment = np.where(layout.packed, 1, rows), alignment * ~layout.packed
            in_order = self.elements[1:] * (self.strides != 0)
            self.strides = np.where(layout.packed, in_order, self.strides)
        lines = np.ceil(self.run_bytes / LINE_BYTES) * LINE_BYTES
        self.line_bytes = rows * lines
        """The footprint in whole cache lines."""
        self.crowding = np.maximum(alignment / lines, 1)
        """Rows a power of two apart reach only one in this many of a cache's sets."""


def at(values: Floats, position: Ints) -> Floats:
    """Each schedule's entry at its own position. A fixed stage's one column serves them all."""
    column = np.arange(len(position)) if values.shape[-1] > 1 else np.zeros_like(position)
    picked: Floats = values[position, ..., column].T
    return picked


def _inward(values: Floats, combine: np.ufunc) -> Floats:
    """For each position, the loops' values from there inwards, combined."""
    result = np.empty((len(values) + 1, *values.shape[1:]), np.float32)
    result[-1] = combine.identity
    for p in reversed(range(len(values))):
        combine(result[p + 1], values[p], out=result[p])
    return result
