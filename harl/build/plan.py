"""A network as plain steps over buffers, which a standalone library runs with no TVM."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from harl.core.dtypes import Array, numpy_dtype
from harl.sizes.symbolic import highest


@dataclass(frozen=True, eq=False)
class Storage:
    bytes: int
    """It may be a `Size`, as may a view's extents."""
    weight: Callable[[], Array] | None = None


@dataclass(frozen=True)
class View:
    storage: Storage
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def new(
        cls, shape: Sequence[int], dtype: str, weight: Callable[[], Array] | None = None
    ) -> View:
        size = math.prod(shape) * numpy_dtype(dtype).itemsize
        return cls(Storage(size, weight), tuple(shape), dtype)


@dataclass(frozen=True)
class Step:
    kernel: str | None
    """None copies the first argument to the second."""
    arguments: Sequence[View]


@dataclass
class Plan:
    inputs: list[View] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    @property
    def views(self) -> list[View]:
        return [*self.inputs, *self.outputs, *(v for step in self.steps for v in step.arguments)]

    def slots(self) -> dict[Storage, int]:
        """For all but the weights. A result takes the latest free slot of about its size."""
        ends = dict.fromkeys(each.storage for each in self.inputs + self.outputs)
        slots = {each: number for number, each in enumerate(e for e in ends if not e.weight)}
        last = {view.storage: step for step in self.steps for view in step.arguments}
        sizes, free = [0] * len(slots), list[int]()
        for step in self.steps:
            used = dict.fromkeys(view.storage for view in step.arguments)
            inner = [each for each in used if not each.weight and each not in ends]
            for each in (each for each in inner if each not in slots):
                size = highest(each.bytes)
                if free:
                    slot = min(reversed(free), key=lambda n: abs(sizes[n] - size))
                    free.remove(slot)
                else:
                    slot, sizes = len(sizes), [*sizes, 0]
                slots[each], sizes[slot] = slot, max(sizes[slot], size)
            free += [slots[each] for each in inner if last[each] is step]
        return slots
