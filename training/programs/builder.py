"""What the families of random programs write their stages with.

Results must not depend on the order of a sum, so there are two kinds of tensor. An exact one holds
whole numbers, whose sums are never rounded, and may be compared or subtracted. Any other holds
numbers that are not negative, so that no sum cancels and relative errors stay small. Each stage is
evaluated as it is added, and its readers scale it by the values that it really has.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

from harl.core.dtypes import Array, is_float, is_signed
from harl.kernels.evaluator import evaluate
from harl.kernels.expr import Buffer, Expr, Reduction, Var, apply, axis, cast, index, load, nodes
from harl.kernels.program import Program, Scatter, Stage, loads_in

T = TypeVar("T")
Shape = Sequence[Expr | int]
_EXTENTS = (1, 2, 3, 3, 4, 5, 5, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33)


class UnfitError(Exception):
    """The stage is too large, or its family can't take this tensor. Another one is drawn."""


class Tensor(NamedTuple):
    buffer: Buffer
    data: Array
    is_exact: bool
    is_private: bool = False


class Reader(NamedTuple):
    """Calling it with indices gives an element, in the type that the stage computes in."""

    buffer: Buffer
    convert: Callable[[Expr], Expr] = lambda x: x

    @property
    def shape(self) -> tuple[Expr, ...]:
        return self.buffer.shape

    def __call__(self, *at: Expr | int) -> Expr:
        return self.convert(load(self.buffer, at))


@dataclass
class Builder:
    rng: np.random.Generator
    scale: int
    sizes: dict[Var, int]
    tensors: list[Tensor] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    steps: int = 0
    dtype: str = "float32"
    is_exact: bool = True
    """This and `dtype` describe the stages that are being added."""

    def copy(self) -> Builder:
        return replace(self, tensors=[*self.tensors], stages=[*self.stages])

    def pick(self, *choices: T) -> T:
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def some(self, items: Sequence[T], least: int = 1, most: int = 9) -> list[T]:
        """In a random order."""
        if len(items) < least:
            raise UnfitError
        count = self.rng.integers(least, min(most, len(items)) + 1)
        return [items[n] for n in self.rng.permutation(len(items))[:count]]

    def extent(self) -> Expr:
        """Most are just over or under a vector's length, or are small and prime."""
        n = self.pick(*_EXTENTS)
        return index(n * self.scale - self.pick(0, 0, n % 2) * (self.scale > 1) if n > 5 else n)

    def number(self, extent: Expr | int) -> int:
        return Program((), (), self.sizes).typical(index(extent))

    def given(self, shape: Shape, data: Array) -> Reader:
        buffer = Buffer(f"x{len(self.tensors)}", data.dtype.name, tuple(map(index, shape)))
        self.tensors.append(Tensor(buffer, data, self.is_exact or data.dtype.kind != "f"))
        return Reader(buffer)

    def fresh(self, shape: Shape) -> Tensor:
        """A new input."""
        numbers = [self.number(each) for each in shape]
        if math.prod(numbers) > 20_000 * self.scale**2:
            raise UnfitError
        dtype = self.dtype if self.chance(0.9) else self.pick("float16", "int8", "uint8", "bool")
        if self.is_exact or not is_float(dtype):
            top = 100 if dtype.endswith("int8") else 3
            data: Array = self.rng.integers(-top if is_signed(dtype) else 0, top + 1, numbers)
        else:
            data = self.rng.uniform(0.1, 2, numbers)
        self.given(shape, np.asarray(data).astype(dtype))
        return self.tensors[-1]

    def other(self, *shape: Expr | int) -> Reader:
        """A tensor that is already there, if one fits, or a new input."""
        wanted = tuple(map(index, shape))
        usable = [t for t in self.tensors if t.is_exact >= self.is_exact and not t.is_private]
        fits = [t for t in usable if t.buffer.shape == wanted]
        return self.reader(self.pick(*fits) if fits and self.chance(0.6) else self.fresh(shape))

    def reader(self, tensor: Tensor, *, signed: bool = False) -> Reader:
        """Exact floats are at most 32, or 3 in float16. Others are at most 4, and are not negative
        unless `signed`."""
        dtype, values = self.dtype, tensor.data.astype(np.float64)
        size, is_exact = float(abs(values).max(initial=0)) or 1, self.is_exact
        factor = 1 if 1 <= size <= 4 else 2 ** (2 - math.ceil(math.log2(size)))

        def convert(x: Expr) -> Expr:
            if not is_float(dtype):
                return cast(cast(x, "int32") if is_float(x.dtype) else x, dtype)
            if is_exact:
                is_small = size <= (3 if dtype == "float16" else 32)
                return cast(x if is_small else cast(x, "int32") % 7 - 3, dtype)
            x = cast(x, dtype) if factor == 1 else cast(x, dtype) * factor
            return x if signed or values.min(initial=0) >= 0 else apply("sigmoid", x)

        return Reader(tensor.buffer, convert)

    def stage(
        self, shape: Shape, body: Callable[..., Expr | Sequence[Expr]], scan: int | None = None
    ) -> list[Reader]:
        """`body` takes the axes. That of a scan first takes a reader of the stage's own output."""
        axes = tuple(axis("ijklmn"[n], extent) for n, extent in enumerate(shape))
        own = Buffer(f"t{len(self.stages)}", self.dtype, tuple(map(index, shape)))
        made = body(*axes) if scan is None else body(Reader(own), *axes)
        values = (made,) if isinstance(made, Expr) else tuple(made)
        outputs = tuple(
            Buffer(own.name + "b" * n, x.dtype, own.shape) for n, x in enumerate(values)
        )
        stage = Stage(outputs, axes, values, None if scan is None else axes[scan])
        elements, terms = math.prod(map(self.number, shape)), self._terms(values)
        scattered = scatter.places if (scatter := Scatter.of(stage)) else ()
        self.steps += elements * terms // math.prod(self.number(a.extent) for a in scattered)
        longest = (
            56 if self.dtype == "float16" else (4096 if self.is_exact else 300) * self.scale**2
        )
        too_large = elements > 20_000 * self.scale**2 or self.steps > 10**5 * self.scale**3
        if too_large or terms > longest or len(shape) > 5:
            raise UnfitError
        arrays = {each.buffer.name: each.data for each in self.tensors}
        results = evaluate(Program(outputs, (stage,), self.sizes), arrays)
        self.stages.append(stage)
        self.tensors += [Tensor(each, results[each.name], self.is_exact) for each in outputs]
        return [Reader(each) for each in outputs]

    def _terms(self, roots: Sequence[Expr]) -> int:
        """The steps for one element, where a loaded extent counts as 8."""
        total = 0
        for node in nodes(roots, lambda each: each.op != "reduce"):
            if node.op == "reduce":
                loop = Reduction.of(node)
                counts = (8 if loads_in([x]) else self.number(x) for x in loop.extents)
                total += math.prod(counts) * self._terms(loop.updates)
        return max(total, 1)
