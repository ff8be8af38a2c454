"""A network as plain steps over buffers, which the executor runs with no TVM."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import tvm

from harl.core.dtypes import numpy_dtype
from harl.runtime.network import ALIGNMENT
from harl.sizes.symbolic import highest


@dataclass(frozen=True, eq=False)
class Storage:
    bytes: int
    """It may be a `Size`, as may a view's extents."""
    weight: tvm.runtime.Tensor | None = None


@dataclass(frozen=True)
class View:
    storage: Storage
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def new(
        cls, shape: Sequence[int], dtype: str, weight: tvm.runtime.Tensor | None = None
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
    input_alignment: int = ALIGNMENT
    """That the kernels need. Other inputs are copied."""

    @property
    def views(self) -> list[View]:
        return [*self.inputs, *self.outputs, *(v for step in self.steps for v in step.arguments)]

    def slots(self) -> dict[Storage, int]:
        """For all but the weights. A result takes the latest free slot of about its size."""
        ends = dict.fromkeys(each.storage for each in self.inputs + self.outputs)
        slots = {each: number for number, each in enumerate(e for e in ends if e.weight is None)}
        last = {view.storage: step for step in self.steps for view in step.arguments}
        sizes, free = [0] * len(slots), list[int]()
        for step in self.steps:
            used = dict.fromkeys(view.storage for view in step.arguments)
            inner = [each for each in used if each.weight is None and each not in ends]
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
