"""The primitives that every operator is made of. `evaluate` defines each, in NumPy.

A primitive is given its operands' values, and the shape and type of its result. It never sees a
16-bit float, which is widened first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from harl.core.dtypes import Array, is_float, numpy_dtype
from harl.core.softmax import Softmax
from harl.graph.ops import scalars
from harl.sizes.ranges import Sizes
from harl.sizes.shapes import shape_at

if TYPE_CHECKING:
    from tvm import tirx

Shape = tuple[int, ...]
"""Any of its sizes may be a `Size`."""


class Op:
    @property
    def sizes(self) -> Shape:
        """Those in its fields, which may vary."""
        return ()

    def at(self, sizes: Sizes) -> Op:
        """With these values for its symbols."""
        return self

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Input(Op):
    name: str
    is_weight: bool = False
    """Whether it is a weight that is read at each call."""


@dataclass(frozen=True, eq=False)
class Constant(Op):
    array: Array
    literal: bool
    """A number that is written into a kernel. Any other constant is passed to it, so that layers
    which differ only in their weights share their kernels."""


@dataclass(frozen=True, eq=False)
class Dequantised(Constant):
    """It is `steps * scale`, so a product may take the integers instead."""

    steps: Array
    scale: Array


@dataclass(frozen=True)
class Iota(Op):
    """The numbers below a size that varies."""

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        return np.arange(*shape)


@dataclass(frozen=True)
class SizeValues(Op):
    """A few sizes, of which some vary, as the elements of a tensor."""

    values: Shape

    @property
    def sizes(self) -> Shape:
        return self.values

    def at(self, sizes: Sizes) -> Op:
        return SizeValues(shape_at(self.values, sizes))

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        return np.array(self.values, object).reshape(shape)


@dataclass(frozen=True)
class Map(Op):
    """One of `scalars.FUNCTIONS`, or `cast`. Operands have its rank, and their ones broadcast."""

    function: str

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        if self.function == "cast":
            return scalars.cast(operands[0], dtype)
        if self.function == "bitcast":
            return operands[0].view(numpy_dtype(dtype))
        return scalars.FUNCTIONS[self.function](*operands)


@dataclass(frozen=True)
class Reshape(Op):
    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        return operands[0].reshape(shape)


@dataclass(frozen=True)
class Words(Op):
    """The same memory, with each 32 bits of the last axis as one integer."""

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        return np.ascontiguousarray(operands[0]).view(np.int32)


@dataclass(frozen=True)
class Permute(Op):
    order: tuple[int, ...]

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        return operands[0].transpose(self.order)


@dataclass(frozen=True)
class Contiguous(Op):
    """Its operand, which must lie in memory in the order of its axes."""

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        return operands[0]


@dataclass(frozen=True)
class View(Op):
    """Slices, broadcasts, reversals, diagonals and sliding windows: `x[starts + index @ steps]`."""

    starts: tuple[int, ...]
    steps: tuple[tuple[int, ...], ...]
    """For each axis of the result, how far it moves along each axis of the operand."""

    @property
    def sizes(self) -> Shape:
        return sum(self.steps, self.starts)

    def at(self, sizes: Sizes) -> Op:
        return View(shape_at(self.starts, sizes), tuple(shape_at(s, sizes) for s in self.steps))

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        source = operands[0]
        strides = [sum(map(int.__mul__, step, source.strides)) for step in self.steps]
        corner: Any = (*(slice(start, None) for start in self.starts), ...)
        first = source[corner]
        raw = first.view(f"u{first.itemsize}")  # `as_strided` knows only NumPy's own types.
        return np.lib.stride_tricks.as_strided(raw, shape, strides).view(source.dtype)


@dataclass(frozen=True)
class Pad(Op):
    """The second operand is the one value that surrounds the first."""

    before: tuple[int, ...]

    @property
    def sizes(self) -> Shape:
        return self.before

    def at(self, sizes: Sizes) -> Op:
        return Pad(shape_at(self.before, sizes))

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        source, value = operands
        padded = np.full(shape, value.reshape(()), source.dtype)
        inside = zip(self.before, source.shape, strict=True)
        padded[tuple(slice(start, start + size) for start, size in inside)] = source
        return padded


@dataclass(frozen=True)
class Dilate(Op):
    """Zeros, with its operand's element `i` at `starts + i * steps`, where that fits."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        source, dilated = operands[0], np.zeros(shape, operands[0].dtype)
        places = [
            s + np.arange(n) * d
            for s, n, d in zip(self.starts, source.shape, self.steps, strict=True)
        ]
        fits = [(each >= 0) & (each < size) for each, size in zip(places, shape, strict=True)]
        dilated[np.ix_(*map(np.compress, fits, places))] = source[np.ix_(*fits)]
        return dilated


@dataclass(frozen=True, eq=False)
class Alternative(Contiguous):
    """Its first operand. `form` computes the same from the others, with no large intermediate."""

    form: Callable[..., Any]
    intermediate: int
    """The elements of the largest one that the first operand needs."""
    largest: int
    """Those of the largest tensor in `form`, which the generator must be able to index."""

    __eq__, __hash__ = object.__eq__, object.__hash__


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        return np.concatenate(operands, self.axis)


@dataclass(frozen=True)
class Gather(Op):
    """The further operands are indices of the result's rank. One out of range takes the nearest."""

    axes: tuple[int | None, ...]
    """For each axis of the data, the result's axis that walks it; None for the next index."""

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        source, given, grid = operands[0], iter(operands[1:]), np.indices(shape, sparse=True)
        index = [
            next(given).clip(0, size - 1) if axis is None else grid[axis]
            for axis, size in zip(self.axes, source.shape, strict=True)
        ]
        return np.broadcast_to(source[tuple(index)], shape)


@dataclass(frozen=True)
class Reduce(Op):
    """By `add`, `multiply`, `maximum` or `minimum`. The axes stay, with a size of one.

    A kernel's extreme of floats may pass over a NaN. `reductions.amax` is the one that doesn't.
    """

    function: str
    axes: tuple[int, ...]

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        source, combine = operands[0], getattr(np, self.function)
        return np.asarray(combine.reduce(source, self.axes, source.dtype, keepdims=True))


@dataclass(frozen=True)
class Contract(Op):
    """A sum of products, with a label for each axis as in `einsum`. Sizes of one broadcast."""

    left: tuple[int, ...]
    right: tuple[int, ...]
    result: tuple[int, ...]
    windowed: bool = False
    """Whether the left operand is a convolution's windows, which are read where they lie."""
    panel: int | None = None
    """The right operand's last label is cut into panels this wide, which lie before its terms."""
    softmax: Softmax | None = None
    """The left operand goes through one first, along its last axis."""
    bytes_of: str | None = None
    """Each element is a word, of two `bfloat16` or of four bytes. The left operand's parts have
    this type, and the right one's bytes are signed."""

    in_pairs: bool = False
    """The last term but one has three places, and the first two are multiplied as
    `(a0 + b1) * (a1 + b0)`. So the sums also hold each operand's products of those two."""

    @property
    def terms(self) -> tuple[int, ...]:
        return tuple(label for label in self.left if label not in self.result)

    @property
    def panel_axis(self) -> int:
        """Of the right operand, the one along which its panels follow each other."""
        return min(map(self.right.index, self.terms))

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        a, b = operands
        if self.panel is not None:
            b = np.moveaxis(b, self.panel_axis, -2)
            b = b.reshape(*b.shape[:-2], -1)[..., : shape[-1]]
        if self.softmax is not None:
            a = _shares(a, self.softmax)
        left, right = self.left, self.right
        if self.in_pairs:
            terms, plain = (
                tuple(range(1 - len(self.terms), 0)),
                replace(self, panel=None, in_pairs=False),
            )
            rows = (a[..., 0, :] * a[..., 1, :]).sum(terms)[..., None]
            columns = np.moveaxis(b[..., 0, :] * b[..., 1, :], -1, 0).sum(terms)
            return np.asarray(plain.evaluate([a, b], shape, dtype) + rows + columns)
        if self.bytes_of is not None:
            kinds = map(numpy_dtype, (self.bytes_of, self.bytes_of.removeprefix("u")))
            a, b = (np.ascontiguousarray(x)[..., None].view(next(kinds)) for x in (a, b))
            a, b = (x.astype(dtype) if is_float(dtype) else x for x in (a, b))
            left, right = ((*each, max(*left, *right) + 1) for each in (left, right))
        # NumPy multiplies only floats quickly, and those hold sums of small integers exactly.
        if dtype == "int32" and all(-(2**12) < x.min() <= x.max() < 2**12 for x in (a, b)):
            sums = np.einsum(
                a.astype(float), left, b.astype(float), right, self.result, optimize=True
            )
            return np.asarray(sums).astype(np.int64)
        return np.asarray(np.einsum(a, left, b, right, self.result, optimize=True))


def _shares(scores: Array, mode: Softmax) -> Array:
    peak = np.maximum(scores.max(-1, keepdims=True), np.finfo(scores.dtype).min)
    total = (powers := np.exp(scores - peak)).sum(-1, keepdims=True)
    zeroed = {Softmax.PLAIN: False, Softmax.MASKED: total == 0, Softmax.CLEANED: ~(total > 0)}
    return np.where(zeroed[mode], 0, powers / total)


@dataclass(frozen=True)
class Unpack(Op):
    """Panels of weights, from their codes and from each block's scales and zeros.

    Along the middle axis, a byte holds several codes, the first in its lowest bits.
    """

    bits: int
    block: int

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        (codes, scales, zeros), steps = operands, np.arange(shape[1])
        places, within = np.divmod(steps, 8 // self.bits)
        values = (codes[:, places] >> (within * self.bits).astype(np.uint8)[:, None]) & (
            2**self.bits - 1
        )
        return np.asarray((values - zeros[:, steps // self.block]) * scales[:, steps // self.block])


@dataclass(frozen=True)
class Scan(Op):
    """The running results of a scalar function, along the middle of three axes."""

    function: str

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        return np.asarray(getattr(np, self.function).accumulate(operands[0], 1, operands[0].dtype))


@dataclass(frozen=True)
class Argsort(Op):
    """The stable, ascending order of each row of a matrix of integers."""

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        return np.argsort(operands[0], 1, kind="stable")


@dataclass(frozen=True)
class Scatter(Op):
    """Data, with updates written in order at indices along the middle of three axes.

    An update whose index is out of range is dropped.
    """

    function: str | None
    """The scalar function that combines an element with its update. None replaces it."""

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        result, updates = operands[0].copy(), operands[2]
        index = np.broadcast_to(operands[1], updates.shape)
        valid = (index >= 0) & (index < shape[1])
        outer, _, inner = valid.nonzero()
        if self.function is None:
            result[outer, index[valid], inner] = updates[valid]
        else:
            getattr(np, self.function).at(result, (outer, index[valid], inner), updates[valid])
        return result


@dataclass(frozen=True, eq=False)
class Foreign:
    """A kernel that came with a Relax module."""

    name: str
    func: tirx.PrimFunc
    results: tuple[tuple[Shape, str], ...]
    run: Callable[[Sequence[Array]], list[Array]]


@dataclass(frozen=True)
class Opaque(Op):
    """One result of a kernel that only TVM knows the meaning of."""

    kernel: Foreign
    result: int

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        return self.kernel.run(operands)[self.result]
