"""A network as plain steps over buffers, which the executor runs with no TVM."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import tvm

from harl.core.dtypes import numpy_dtype
from harl.runtime.arrays import ALIGNMENT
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
    in_place: bool = False
    """Whether its last argument may be the memory of its first."""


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

    def may_overwrite(self, number: int, output: int) -> bool:
        """Whether that output may be given the memory of that input."""
        old, new = self.inputs[number].storage, self.outputs[output].storage
        uses = [
            (step, n)
            for step in self.steps
            for n, x in enumerate(step.arguments)
            if x.storage is old
        ]
        if not uses or any(each.storage is old for each in self.outputs):
            return False
        last, place = uses[-1]
        return last.in_place and place == 0 and last.arguments[-1].storage is new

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
