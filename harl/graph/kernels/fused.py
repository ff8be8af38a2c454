"""A kernel of fused primitives as tensor expressions, which the tuner then schedules.

Each product and each reduction is a stage. The other members are written into what reads them.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from tvm import IRModule, te, tirx

from harl.core.dtypes import bits, computed_as, is_integer
from harl.graph.kernels import scalars, serial
from harl.graph.kernels.extents import Extents
from harl.graph.kernels.scalars import Expr, Scope
from harl.graph.ops.primitives import (
    Concat,
    Contract,
    Dilate,
    Gather,
    Iota,
    Map,
    Pad,
    Permute,
    Reduce,
    Reshape,
    Shape,
    SizeValues,
    Unpack,
    View,
)
from harl.graph.ops.scalars import APPROXIMATE
from harl.graph.ops.tensor import Tensor
from harl.graph.passes.fusion import Kernel
from harl.graph.passes.requantisation import is_widened
from harl.kernels.program import Program
from harl.search_policies.sketches.plans.schedules import read
from harl.sizes.symbolic import varies
from harl.tir import seals
from harl.tir.attention import ATTENTION_KEY, normalised
from harl.tir.dot_products import BYTES_KEY, of_words
from harl.tir.indices import digits, flat

Index = Sequence[Expr | int]
Reader = Callable[[Index], Expr]
_REDUCERS = {
    "add": te.sum,
    "maximum": te.max,
    "minimum": te.min,
    "multiply": te.comm_reducer(lambda a, b: a * b, lambda t: tirx.const(1, t), name="product"),
}


def fused(kernel: Kernel, extents: Extents | None = None, *, on_gpu: bool = False) -> tirx.PrimFunc:
    func = Writer(kernel, extents).function(kernel.parameters)
    return scalars.for_gpu(func) if on_gpu else func


def program_of(kernel: Kernel) -> Program | str:
    """As the generator reads it, or else the reason why it can't."""
    return read(IRModule({"main": fused(kernel)}))


class Writer:
    def __init__(self, kernel: Kernel, extents: Extents | None = None) -> None:
        self._kernel, self._sizes = kernel, extents or Extents(kernel, {})
        self._uses = Counter(each for t in kernel.members for each in t.operands)
        self._buffers: dict[Tensor, te.Tensor] = {}
        self._readers: dict[Tensor, Reader] = {}
        self._attributes: dict[str, int | str] = {}

    def function(self, parameters: Sequence[Tensor]) -> tirx.PrimFunc:
        result = self._kernel.result
        arguments = [self.buffer(each) for each in parameters]
        for t in self._kernel.stages or [result]:
            if isinstance(t.op, Reduce | Contract) and t.dtype == computed_as(t.dtype):
                self._reader(t)
            elif serial.is_stage(t):
                self.provide(t, serial.stage(t, list(map(self._stored, t.operands)), self._sizes))
            else:
                self.provide(t, self.stage(t, t.dtype, "result"))
        outputs = [self._buffers[t] for t in (result, *self._kernel.others)]
        func = te.create_prim_func([*arguments, *outputs, *map(self.buffer, self._sizes.carriers)])
        return func.with_attr(self._attributes) if self._attributes else func

    def buffer(self, t: Tensor) -> te.Tensor:
        """Of a parameter."""
        if t not in self._buffers:
            name = f"p{len(self._buffers)}"
            self.provide(t, te.placeholder(self._sizes.of(t.shape), t.dtype, name))
        return self._buffers[t]

    def provide(self, t: Tensor, buffer: te.Tensor) -> None:
        """Have a tensor read from this buffer, however else it could be computed."""
        self._buffers[t] = buffer
        self._readers[t] = lambda index: tirx.convert(buffer(*(index or [0])))

    def _stored(self, t: Tensor) -> te.Tensor:
        return self._buffers[t] if t in self._buffers else self.stage(t, t.dtype, "operand")

    def _terms(self, sizes: Sequence[int]) -> list[tirx.IterVar]:
        zero, extents = self._sizes(0), map(self._sizes, sizes)
        return [te.reduce_axis((zero, size), f"r{n}") for n, size in enumerate(extents)]

    def stage(self, t: Tensor, dtype: str, name: str) -> te.Tensor:
        def element(*index: Expr) -> Expr:
            scope = Scope()
            return scalars.stored(scope.closed(self._computed(t, index[: t.rank], scope)), dtype)

        return te.compute(self._sizes.of(t.shape), element, name)

    def _reader(self, t: Tensor) -> Reader | None:
        """For a tensor that lies in a buffer. A stage is made when it is first read."""
        if t not in self._readers:
            if isinstance(t.op, Reduce):
                self._reduce(t, t.op)
            elif isinstance(t.op, Contract):
                self._contract(t, t.op)
            elif self._is_worth_a_stage(t):
                self.provide(t, self.stage(t, computed_as(t.dtype), "shared"))
        return self._readers.get(t)

    def _is_worth_a_stage(self, t: Tensor) -> bool:
        """A costly value that a sum and the result both need, as the shares of a softmax. Or
        widened bytes, which windows read many times."""
        if is_widened(t):
            readers = (m.op for m in self._kernel.members if m.operands[:1] == (t,))
            return any(isinstance(op, Pad | View) for op in readers)
        if not isinstance(t.op, Map) or t.op.function not in APPROXIMATE or self._uses[t] < 2:
            return False
        return any(isinstance(m.op, Reduce) and m.operands[0] is t for m in self._kernel.members)

    def _element(self, t: Tensor, index: Index, scope: Scope) -> Expr:
        if t.value is not None and t not in self._readers:
            return seals.number(t.value.flat[0], t.dtype)
        key = t, *(each if isinstance(each, int) else each.__chandle__() for each in index)
        if key not in scope.known:
            read = self._reader(t)
            value = scalars.loaded(read(index)) if read else self._computed(t, index, scope)
            scope.known[key] = scope.let(value) if self._uses[t] > 1 else value
            scope.known[key, "index"] = index  # Alive, so that no other gets its addresses.
        return scope.known[key]

    def _computed(self, t: Tensor, index: Index, scope: Scope) -> Expr:
        if not t.operands:
            return scalars.cast(self._numbered(t, index), t.dtype, scope)
        source = t.operands[0]
        match t.op:
            case Map(function):
                values = [
                    self._element(x, _broadcast(x, index, t.shape), scope) for x in t.operands
                ]
                if function == "cast":
                    return scalars.cast(values[0], t.dtype, scope)
                if function == "bitcast":
                    return scalars.bitcast(values[0], source.dtype, t.dtype)
                return scalars.applied(function, values, scope)
            case Pad(before):
                return self._padded(t, before, index, self._closed)
            case Dilate(starts, steps):
                places = [tirx.convert(i) - start for i, start in zip(index, starts, strict=True)]
                tests, inside = [], [i // step for i, step in zip(places, steps, strict=True)]
                for i, step, size in zip(places, steps, source.shape, strict=True):
                    tests += [i >= 0, i < size * step, *[tirx.EQ(i % step, 0)] * (step > 1)]
                return tirx.if_then_else(
                    tirx.all(*tests), self._closed(source, inside), seals.number(0, t.dtype)
                )
            case Concat(axis):
                return self._joined(t.operands, axis, list(index))
            case Gather(axes):
                given = iter(t.operands[1:])
                places = [
                    self._place(next(given), index, t.shape, size) if axis is None else index[axis]
                    for axis, size in zip(axes, source.shape, strict=True)
                ]
                return self._element(source, places, scope)
            case Unpack(bits, block):
                (panel, step, lane), per_byte = index, 8 // bits
                places = [step // per_byte, step // block, step // block]
                code, scale, zero = (
                    self._as_stored(each, [panel, at, lane])
                    for each, at in zip(t.operands, places, strict=True)
                )
                shift = tirx.convert(step % per_byte * bits).astype("int32")
                return (
                    ((code.astype("int32") >> shift) & (2**bits - 1)).astype(t.dtype) - zero
                ) * scale
            case Reduce() | Contract():
                return self._element(t, index, scope)
        return self._element(source, self._moved(t, index), scope)

    def _numbered(self, t: Tensor, index: Index) -> Expr:
        """An element of `Iota`, or of `SizeValues`."""
        place = self._sizes(0)
        for each, size in zip(index, t.shape, strict=True):
            place = place * self._sizes(size) + each
        if isinstance(t.op, Iota):
            return place
        assert isinstance(t.op, SizeValues)
        *earlier, value = (
            self._sizes(n).astype("int64") if varies(n) else tirx.const(n, "int64")
            for n in t.op.values
        )
        for number, size in enumerate(earlier):
            value = tirx.Select(tirx.EQ(place, tirx.const(number, place.ty.dtype)), size, value)
        return value

    def _moved(self, t: Tensor, index: Index) -> Index:
        """The index into the operand of a permutation, a reshape, a view or a copy."""
        if isinstance(t.op, Permute):
            return [index[t.op.order.index(axis)] for axis in range(t.rank)]
        if isinstance(t.op, Reshape):
            return digits(flat(index, t.shape), t.operands[0].shape)
        if not isinstance(t.op, View):
            return index
        places = list(map(self._sizes.index, t.op.starts))
        for i, steps in zip(index, t.op.steps, strict=True):
            for axis, step in enumerate(steps):
                places[axis] = places[axis] + i * self._sizes.index(step) if step else places[axis]
        return places

    def _closed(self, t: Tensor, index: Index) -> Expr:
        """For a branch, outside of which none of it may be computed."""
        scope = Scope()
        return scope.closed(self._element(t, index, scope))

    def _as_stored(self, t: Tensor, index: Index) -> Expr:
        """Of a view, with no conversion and no `Let`, which an index may not hold."""
        if t in self._readers:
            return self._readers[t](index)
        if t.value is not None:
            return tirx.const(t.value.flat[0].item(), t.dtype)
        if isinstance(t.op, Unpack | Map):
            self.provide(t, self.stage(t, t.dtype, "wide" if is_widened(t) else "weights"))
            return self._readers[t](index)
        if not isinstance(op := t.op, Pad):
            return self._as_stored(t.operands[0], self._moved(t, index))
        padded = te.compute(
            self._sizes.of(t.shape),
            lambda *at: self._padded(t, op.before, at, self._as_stored),
            "border",
        )
        self.provide(t, padded)
        return self._readers[t](index)

    def _padded(
        self, t: Tensor, before: Shape, index: Index, read: Callable[[Tensor, Index], Expr]
    ) -> Expr:
        (source, filler), inside = t.operands, []
        at = [
            i - self._sizes.index(width) if width else i
            for i, width in zip(index, before, strict=True)
        ]
        for i, size, whole in zip(at, source.shape, t.shape, strict=True):
            tests = [tirx.convert(i) >= 0, tirx.convert(i) < self._sizes.index(size)]
            inside += tests if size != whole else []
        return tirx.if_then_else(tirx.all(*inside), read(source, at), read(filler, []))

    def _joined(self, parts: Sequence[Tensor], axis: int, index: list[Expr | int]) -> Expr:
        """By halves, so that a part among many takes few tests."""
        if len(parts) == 1:
            return self._closed(parts[0], index)
        place, half = tirx.convert(index[axis]), len(parts) // 2
        size = self._sizes.index(sum(each.shape[axis] for each in parts[:half]))
        first = self._joined(parts[:half], axis, index)
        rest = self._joined(parts[half:], axis, [*index[:axis], place - size, *index[axis + 1 :]])
        return tirx.if_then_else(place < size, first, rest)

    def _place(self, indices: Tensor, index: Index, shape: Shape, size: int) -> Expr:
        """No index reads outside of the buffer."""
        place = self._as_stored(indices, _broadcast(indices, index, shape))
        zero = tirx.const(0, dtype := indices.dtype)
        last = self._sizes(size).astype(dtype) - 1 if varies(size) else tirx.const(size - 1, dtype)
        return tirx.min(tirx.max(seals.unrelated(place), zero), last).astype(self._sizes.dtype)

    def _reduce(self, t: Tensor, op: Reduce) -> None:
        (source,) = t.operands
        kept = [axis for axis in range(t.rank) if axis not in op.axes]
        terms = self._terms([source.shape[axis] for axis in op.axes])
        wraps = self._may_overflow(op, source)
        reducer = _wrapping(op.function) if wraps else _REDUCERS[op.function]

        def element(*index: Expr) -> Expr:
            places = dict(zip(kept, index, strict=False))
            places |= {axis: term.var for axis, term in zip(op.axes, terms, strict=True)}
            value = self._closed(source, [places[axis] for axis in range(t.rank)])
            return reducer(seals.sealed(value), axis=terms)

        shape = self._sizes.of(tuple(t.shape[axis] for axis in kept))
        stage = self._buffers[t] = te.compute(shape, element, op.function)
        self._readers[t] = lambda index: tirx.convert(stage(*([index[a] for a in kept] or [0])))

    def _may_overflow(self, op: Reduce, source: Tensor) -> bool:
        """In a way that LLVM would rule out, as it does for terms whose sign it knows."""
        if not is_integer(source.dtype) or op.function != "add":
            return is_integer(source.dtype) and op.function == "multiply"
        is_cast = isinstance(source.op, Map) and source.op.function == "cast"
        is_small = is_cast and 4 * bits(source.operands[0].dtype) <= bits(source.dtype)
        return source in self._kernel.members and not is_small

    def _contract(self, t: Tensor, op: Contract) -> None:
        """16-bit floats are summed in float32, as PyTorch's are."""
        (a, b), wide = t.operands, computed_as(t.dtype)
        sizes = dict(zip(op.left, a.shape, strict=True))
        right_sizes = zip(op.right[::-1], b.shape[::-1], strict=False)
        sizes |= {label: size for label, size in right_sizes if size != 1}
        sizes |= dict(zip(op.result, t.shape, strict=True))
        summed = [*op.terms[:-2], op.terms[-1]] if op.in_pairs else op.terms
        terms = self._terms([sizes[label] for label in summed])
        totals = None if op.softmax is None else self._shares(a)
        self._attributes |= {} if op.bytes_of is None else {BYTES_KEY: op.bytes_of}

        def factors(places: Mapping[int, Expr | int]) -> tuple[Expr, Expr]:
            left, right = ([places[label] for label in each] for each in (op.left, op.right))
            extents = [sizes[label] for label in op.right]
            if op.panel is not None:
                at, column = op.panel_axis, right.pop()
                several = b.shape[at] > 1
                right.insert(at, column // op.panel if several else 0)
                right.append(column % op.panel if several else column)
                extents[at:] = [b.shape[at], *extents[at:-1], op.panel]
            first = self._as_stored(a, _broadcast(a, left, [sizes[label] for label in op.left]))
            return first, self._as_stored(b, _broadcast(b, right, extents))

        def element(*index: Expr) -> Expr:
            places = dict(zip(op.result, index, strict=False))
            places |= {label: term.var for label, term in zip(summed, terms, strict=True)}
            if op.in_pairs:
                x, y = zip(*(factors(places | {op.terms[-2]: n}) for n in range(3)), strict=True)
                return te.sum(x[2] * y[2] + (x[0] + y[1]) * (x[1] + y[0]), axis=terms)
            first, second = factors(places)
            if op.bytes_of is not None:
                return te.sum(of_words(first, second, op.bytes_of), axis=terms)
            return te.sum(first.astype(wide) * second.astype(wide), axis=terms)

        sums = te.compute(
            self._sizes.of(t.shape), element, "product" if totals is None else "weighted"
        )
        if totals is None or (mode := op.softmax) is None:
            self.provide(t, sums)
            return

        def attended(*index: Expr) -> Expr:
            total = totals(*(index[op.result.index(label)] for label in op.left[:-1]))
            return normalised(mode, sums(*index) * (1 / total), tirx.convert(total))

        self._attributes[ATTENTION_KEY] = int(mode)
        self.provide(t, te.compute(sums.shape, attended, "attended"))

    def _shares(self, t: Tensor) -> te.Tensor:
        """From now on the scores read as their powers. It gives the total of each row's."""
        scores, rows = self.stage(t, t.dtype, "scores"), self._sizes.of(t.shape[:-1])
        (key,), (again,) = (self._terms(t.shape[-1:]) for _ in range(2))
        peak = te.compute(rows, lambda *row: te.max(scores(*row, key), axis=key), "peak")
        shares = te.compute(scores.shape, lambda *i: te.exp(scores(*i) - peak(*i[:-1])), "shares")
        self.provide(t, shares)
        return te.compute(rows, lambda *row: te.sum(shares(*row, again), axis=again), "total")


def _wrapping(function: str) -> Callable[..., Expr]:
    kind, neutral = (tirx.Add, 0) if function == "add" else (tirx.Mul, 1)
    reducer: Callable[..., Expr] = te.comm_reducer(
        lambda a, b: seals.wrapping(kind, a, b), lambda dtype: tirx.const(neutral, dtype), function
    )
    return reducer


def _broadcast(t: Tensor, index: Index, shape: Sequence[int]) -> Index:
    """An axis of one that isn't broadcast keeps its variable, which the sketches look for."""
    return [i if ours == size else 0 for i, ours, size in zip(index, t.shape, shape, strict=True)]
