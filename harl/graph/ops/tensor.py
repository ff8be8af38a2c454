"""A value in a graph, with its arithmetic and its views. What is constant is computed at once."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from harl.core.dtypes import HALVES, Array, computed_as, is_float, numpy_dtype
from harl.core.room import shortage
from harl.graph.ops import scalars, size_values
from harl.graph.ops.primitives import (
    Constant,
    Contiguous,
    Input,
    Iota,
    Map,
    Op,
    Opaque,
    Permute,
    Reshape,
    Shape,
    SizeValues,
    View,
    Words,
)
from harl.graph.settings import GRAPH
from harl.sizes.shapes import ranges_of, shape_at, sizes_in, sources_of
from harl.sizes.symbolic import as_size, highest, least, most, varies


class UnsupportedError(Exception):
    """An operator can't be taken as it is used. The message goes on from the operator's name."""


@dataclass(frozen=True)
class Origin:
    """The model's operator that a tensor was made for, and where that stands in the model."""

    operator: str = ""
    place: str = ""

    def __str__(self) -> str:
        return f"{self.operator} at {self.place}"


_ORIGIN = ContextVar("origin", default=Origin())  # noqa: B039


@contextlib.contextmanager
def made_for(origin: Origin) -> Iterator[None]:
    token = _ORIGIN.set(origin)
    try:
        yield
    finally:
        _ORIGIN.reset(token)


def current_origin() -> Origin:
    return _ORIGIN.get()


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """Tensors are equal only to themselves: `eq` compares their elements.

    Nothing is promoted. Operands have one type, which a Python number takes on.
    """

    op: Op
    operands: tuple[Tensor, ...] = field(repr=False)
    shape: Shape
    dtype: str
    origin: Origin = field(default_factory=current_origin, repr=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def value(self) -> Array | None:
        """None unless it is a constant."""
        return self.op.array if isinstance(self.op, Constant) else None

    @property
    def formula(self) -> Array | None:
        """Its value, or an array of the `Size`s that it holds."""
        if isinstance(self.op, SizeValues):
            return self.op.evaluate([], self.shape, self.dtype)
        return self.value

    @property
    def is_literal(self) -> bool:
        return isinstance(self.op, Constant) and self.op.literal

    def axis(self, axis: int) -> int:
        """Counted from the start. A scalar takes the axes of a vector."""
        rank = max(self.rank, 1)
        if not -rank <= axis < rank:
            raise UnsupportedError(f"names axis {axis} of a tensor that has {self.rank}")
        return axis % rank

    def astype(self, dtype: str) -> Tensor:
        return self if dtype == self.dtype else node(Map("cast"), [self], self.shape, dtype)

    def bitcast(self, dtype: str) -> Tensor:
        return self if dtype == self.dtype else node(Map("bitcast"), [self], self.shape, dtype)

    def widened(self) -> Tensor:
        return self.astype(computed_as(self.dtype))

    def like(self, value: Operand) -> Tensor:
        """A number as a tensor of this one's type."""
        return value if isinstance(value, Tensor) else constant(value, self.dtype)

    def map(self, function: str, *others: Operand) -> Tensor:
        return apply(function, self, *others)

    def reshape(self, shape: Sequence[int]) -> Tensor:
        """One size may be -1."""
        rest = -math.prod(shape)
        sizes = tuple(self.size // (rest or 1) if size == -1 else as_size(size) for size in shape)
        if math.prod(sizes) != self.size or any(highest(size) < 0 for size in sizes):
            raise UnsupportedError(f"reshapes {self.shape} to {tuple(shape)}")
        source = self.operands[0] if isinstance(self.op, Reshape) else self
        return source if sizes == source.shape else node(Reshape(), [source], sizes, self.dtype)

    def permute(self, order: Sequence[int]) -> Tensor:
        order = [self.axis(axis) for axis in order]
        if sorted(order) != list(range(self.rank)):
            raise UnsupportedError(f"permutes {self.rank} axes by {order}")
        if isinstance(self.op, Permute):
            return self.operands[0].permute([self.op.order[axis] for axis in order])
        shape = [self.shape[axis] for axis in order]
        if (moved := [axis for axis in order if self.shape[axis] != 1]) == sorted(moved):
            return self.reshape(shape)
        return node(Permute(tuple(order)), [self], shape, self.dtype)

    def move(self, axis: int, to: int) -> Tensor:
        order = list(range(self.rank))
        if order:
            order.insert(self.axis(to), order.pop(self.axis(axis)))
        return self.permute(order)

    def contiguous(self) -> Tensor:
        if isinstance(self.op, Permute):
            return node(Contiguous(), [self], self.shape, self.dtype)
        return self

    def unsqueeze(self, axis: int) -> Tensor:
        axis %= self.rank + 1
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def squeeze(self, *axes: int) -> Tensor:
        gone = {self.axis(axis) for axis in axes}
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in gone])

    def unflatten(self, axis: int, sizes: Sequence[int]) -> Tensor:
        axis = self.axis(axis)
        known = -math.prod(sizes) or 1
        sizes = [self.shape[axis] // known if size == -1 else size for size in sizes]
        return self.reshape((*self.shape[:axis], *sizes, *self.shape[axis + 1 :]))

    def flatten(self, first: int = 0, last: int = -1) -> Tensor:
        first, end = self.axis(first), self.axis(last) + 1
        merged = math.prod(self.shape[first:end])
        return self.reshape((*self.shape[:first], merged, *self.shape[end:]))

    def of_rank(self, rank: int) -> Tensor:
        return self.reshape((1,) * (rank - self.rank) + self.shape)

    def along(self, axis: int, rank: int) -> Tensor:
        """Its axes become those from `axis` on, among `rank`."""
        axis %= max(rank, 1)
        return self.reshape((1,) * axis + self.shape + (1,) * (rank - axis - self.rank))

    def view(
        self, shape: Sequence[int], steps: Sequence[Sequence[int]], starts: Sequence[int]
    ) -> Tensor:
        """As `View` defines it. Each element that it reads must exist."""
        shape, source = tuple(map(as_size, shape)), self
        kind = object if varies(*shape, *starts, *itertools.chain(*steps), *self.op.sizes) else int
        matrix, first = np.array(steps, kind).reshape(len(shape), self.rank), np.array(starts, kind)
        if _reads_outside(View(*_plain(first, matrix)), shape, self.shape):
            raise UnsupportedError(f"reads outside of a tensor of shape {self.shape}")
        if isinstance(self.op, View):
            source = self.operands[0]
            inner = np.array(self.op.steps, kind).reshape(self.rank, source.rank)
            matrix, first = matrix.dot(inner), first.dot(inner) + np.array(self.op.starts, kind)
        op, units = View(*_plain(first, matrix)), np.eye(len(shape), dtype=int).tolist()
        moves = zip(op.steps, units, shape, strict=True)
        unmoved = all(list(step) == unit for step, unit, size in moves if size != 1)
        if unmoved and shape == source.shape and not any(op.starts):
            return source
        return node(op, [source], shape, self.dtype)

    def expand(self, shape: Sequence[int]) -> Tensor:
        source = self.of_rank(len(shape))
        if broadcast_shape(source.shape, tuple(shape)) != tuple(shape):
            raise UnsupportedError(f"broadcasts {self.shape} to {tuple(shape)}")
        kept = [int(ours == size) for ours, size in zip(source.shape, shape, strict=True)]
        return source.view(shape, np.diag(kept).tolist(), [0] * len(shape))

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
        """As in Python."""
        axis = self.axis(axis)
        shape, steps, starts = list(self.shape), [1] * self.rank, [0] * self.rank
        starts[axis], shape[axis] = picked(self.shape[axis], start, stop, step)
        steps[axis] = 1 if shape[axis] in (0, 1) else step
        return self.view(shape, np.diag(steps).tolist(), starts)

    def select(self, axis: int, index: int) -> Tensor:
        size = self.shape[self.axis(axis)]
        if not -size <= index < size:
            raise UnsupportedError(f"takes element {index} of {size}")
        index += size * (index < 0)
        return self.slice(axis, index, index + 1).squeeze(axis)

    def split(self, axis: int, sizes: Sequence[int]) -> list[Tensor]:
        ends = itertools.accumulate(sizes)
        return [self.slice(axis, end - size, end) for size, end in zip(sizes, ends, strict=True)]

    def chunks(self, axis: int, count: int) -> list[Tensor]:
        return self.split(axis, [self.shape[axis] // count] * count)

    def eq(self, other: Operand) -> Tensor:
        return apply("equal", self, other)

    def isnan(self) -> Tensor:
        return ~self.eq(self) if is_float(self.dtype) else full(self.shape, False, "bool")

    def __add__(self, other: Operand) -> Tensor:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return apply("multiply", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return apply("divide", other, self)

    def __lt__(self, other: Operand) -> Tensor:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return apply("less_equal", other, self)

    def __and__(self, other: Operand) -> Tensor:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return apply("xor", self, other)

    def __invert__(self) -> Tensor:
        return apply("not", self)

    def __neg__(self) -> Tensor:
        return apply("negative", self)

    def __abs__(self) -> Tensor:
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor's value is not known until the network runs")

    __array_ufunc__ = None


Operand = Tensor | float
_OF_BOOLEANS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


def _plain(starts: Array, steps: Array) -> tuple[Shape, tuple[Shape, ...]]:
    return tuple(map(as_size, starts)), tuple(tuple(map(as_size, step)) for step in steps)


def _reads_outside(op: View, shape: Shape, source: Shape) -> bool:
    """Where sizes vary, at either end of their ranges."""
    ranges = ranges_of([shape, source, op.sizes])
    for side in range(1 + bool(ranges)):
        sizes = {name: ends[side] for name, ends in ranges.items()}
        counts, steps = shape_at(shape, sizes), [shape_at(step, sizes) for step in op.steps]
        ends = zip(shape_at(op.starts, sizes), shape_at(source, sizes), strict=True)
        for axis, (start, size) in enumerate(ends if math.prod(counts) else ()):
            reach = [step[axis] * (count - 1) for step, count in zip(steps, counts, strict=True)]
            if start + sum(n for n in reach if n < 0) < 0:
                return True
            if start + sum(n for n in reach if n > 0) >= size:
                return True
    return False


def placeholder(name: str, shape: Sequence[int], dtype: str, *, is_weight: bool = False) -> Tensor:
    return Tensor(Input(name, is_weight), (), tuple(map(as_size, shape)), dtype)


def constant(values: ArrayLike, dtype: str | None = None) -> Tensor:
    """An integer that is too large for the type wraps round."""
    with np.errstate(all="ignore"):
        array = np.asarray(values)
        if array.dtype == object and varies(*array.flat):
            return Tensor(
                SizeValues(tuple(map(as_size, array.flat))), (), array.shape, dtype or "int64"
            )
        array = array if dtype is None else array.astype(numpy_dtype(dtype), copy=False)
    return Tensor(Constant(array, np.isscalar(values)), (), array.shape, str(array.dtype))


def full(shape: Sequence[int], value: Operand, dtype: str) -> Tensor:
    filler = value.astype(dtype) if isinstance(value, Tensor) else constant(value, dtype)
    return filler.expand(shape)


def iota(size: int, axis: int = 0, rank: int = 1, dtype: str = "int64") -> Tensor:
    """The numbers below `size`, along one of `rank` axes."""
    numbers = (
        Tensor(Iota(), (), (size,), dtype) if varies(size) else constant(np.arange(size), dtype)
    )
    return numbers.along(axis, rank)


def picked(size: int, start: int | None, stop: int | None, step: int) -> tuple[int, int]:
    """The first place and the count of places of a slice, as Python takes it."""
    if not varies(size, start, stop):
        places = range(size)[start:stop:step]
        return places.start, len(places)
    back = step < 0

    def place(given: int | None, default: int) -> int:
        if given is None:
            return default
        return most(given + size, -back) if given < 0 else least(given, size - back)

    first, end = place(start, (size - 1) * back), place(stop, -1 if back else size)
    return first, (most((first - end) if back else (end - first), 0) + abs(step) - 1) // abs(step)


def node(op: Op, operands: Sequence[Tensor], shape: Sequence[int], dtype: str) -> Tensor:
    made = Tensor(op, tuple(operands), tuple(map(as_size, shape)), dtype)
    if varies(*made.shape):
        return (
            made if made.size else Tensor(_nothing(made), (constant(0, dtype),), made.shape, dtype)
        )
    if not made.size:
        return constant(np.zeros(made.shape), dtype)
    known = [value for each in operands if (value := each.formula) is not None]
    if len(known) < len(operands) or varies(*op.sizes):
        return made
    if any(each.value is None for each in operands):
        few = max(each.size for each in (made, *operands)) <= GRAPH.most_sizes
        found = size_values.folded(op, known, made.shape, dtype) if few else None
        return made if found is None else constant(found, dtype)
    in_place = isinstance(op, Reshape) and known[0].flags.c_contiguous
    in_place |= isinstance(op, View | Permute | Contiguous)
    if not in_place and (short := shortage(made.size * numpy_dtype(dtype).itemsize)):
        raise UnsupportedError(
            f"makes a constant of shape {made.shape}, too large for memory: it takes {short}"
        )
    literal = all(each.is_literal for each in operands) and isinstance(op, Map | Reshape | View)
    return Tensor(Constant(compute(made, known), literal), (), made.shape, dtype)


def _nothing(empty: Tensor) -> View:
    return View((), ((),) * empty.rank)


def compute(tensor: Tensor, operands: Sequence[Array]) -> Array:
    """Its value, from those of its operands."""
    op, dtype = tensor.op, numpy_dtype(tensor.dtype)
    if not isinstance(op, Reshape | Permute | View | Words | Opaque) and op != Map("bitcast"):
        operands = [a.astype(np.float32) if str(a.dtype) in HALVES else a for a in operands]
    with np.errstate(all="ignore"):
        result = np.asarray(op.evaluate(operands, tensor.shape, tensor.dtype))
        return result.astype(dtype, copy=False)


def broadcast_shape(*shapes: Shape) -> Shape:
    axes = [{*sizes} - {1} for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in axes):
        raise UnsupportedError(f"broadcasts the shapes {', '.join(map(str, shapes))}")
    return tuple(next(iter(sizes), 1) for sizes in reversed(axes))


def apply(function: str, *operands: Operand) -> Tensor:
    """A scalar function of each element."""
    values = operands[function == "where" :]
    typed = next(each for each in values if isinstance(each, Tensor))
    tensors = [typed.like(each) for each in operands]
    if len(dtypes := {each.dtype for each in tensors[function == "where" :]}) > 1:
        raise UnsupportedError(f"mixes the types {' and '.join(sorted(dtypes))}")
    if typed.dtype == "bool":
        function = _OF_BOOLEANS.get(function, function)
    shape = broadcast_shape(*(each.shape for each in tensors))
    for one, other in (
        (tensors, tensors[::-1]) if function == "and" and typed.dtype == "bool" else ()
    ):
        source = one.operands[0] if isinstance(one.op, View) else one
        if source.value is not None and source.value.all():
            return other.expand(shape)
    dtype = "bool" if function in scalars.COMPARISONS else typed.dtype
    return node(Map(function), [each.of_rank(len(shape)) for each in tensors], shape, dtype)


def where(condition: Tensor, then: Operand, otherwise: Operand) -> Tensor:
    """Either side must be a tensor."""
    chosen = apply("where", condition, then, otherwise)
    known = condition.value
    if known is not None and known.size and (known.all() or not known.any()):
        return chosen.like(then if known.all() else otherwise).expand(chosen.shape)
    return chosen


def in_order(results: Iterable[Tensor]) -> list[Tensor]:
    """The results and all that they come from, each after its operands."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack = [(each, False) for each in reversed(list(results))]
    while stack:
        tensor, ready = stack.pop()
        if ready:
            order.append(tensor)
        elif tensor not in seen:
            seen.add(tensor)
            stack += [(tensor, True), *((each, False) for each in reversed(tensor.operands))]
    return order


def evaluate(results: Sequence[Tensor], inputs: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    return dict(evaluate_in_turn(results, inputs))


def evaluate_in_turn(
    results: Sequence[Tensor],
    inputs: Mapping[Tensor, Array],
    step: Callable[[Tensor, Sequence[Array]], Array] = compute,
) -> Iterator[tuple[Tensor, Array]]:
    """Each distinct result with its value, as it is reached. A value goes after its last use."""
    values, wanted, order = dict(inputs), set(results), in_order(results)
    sizes = sizes_in(sources_of([t.shape for t in inputs]), [x.shape for x in inputs.values()])
    last_user = {each: tensor for tensor in order for each in (tensor, *tensor.operands)}
    for tensor in order:
        if isinstance(tensor.op, Constant):
            values[tensor] = tensor.op.array
        elif tensor not in values:
            fixed = replace(tensor, op=tensor.op.at(sizes), shape=shape_at(tensor.shape, sizes))
            if fixed.size:
                values[tensor] = step(fixed, [values[each] for each in tensor.operands])
            else:
                values[tensor] = np.zeros(fixed.shape, numpy_dtype(fixed.dtype))
        if tensor in wanted:
            yield tensor, values[tensor]
        for each in {tensor, *tensor.operands}:
            if last_user[each] is tensor:
                del values[each]
