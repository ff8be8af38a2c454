"""Computes a `Program` with NumPy, one block of its axes at a time. Kernels are checked against it.

Each axis of a block has a dimension of its own, to the left of those of the enclosing loops, so a
value is only as large as the axes that it depends on. Folds of floats accumulate in float64.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from harl.core.dtypes import Array, extremes
from harl.kernels import expr
from harl.kernels.expr import INDEX, Buffer, Expr, Reduction, Var, every, select
from harl.kernels.numpy_ops import FOLDS, computed, stored_as
from harl.kernels.program import Fold, Program, Scatter, Stage, conjuncts

BLOCK = 2**18
"""The most elements in an intermediate array."""


class _Value(NamedTuple):
    data: Any
    fault: Any = None
    """Zero, except at elements that depend on a load outside its buffer: see `_Scope.load`."""


def evaluate(
    program: Program, inputs: Mapping[str, Array], sizes: Mapping[str, int] = {}
) -> dict[str, Array]:
    """The arguments that stages write. A symbolic size that isn't given has its typical value.

    It raises `IndexError` if an element of any stage depends on a load outside its buffer.
    """
    given = {n: _Value(np.int64(sizes.get(n.value, usual))) for n, usual in program.sizes.items()}
    root = _Scope({name: np.ravel(array) for name, array in inputs.items()}, {}, given)
    with np.errstate(all="ignore"):
        for stage in program.stages:
            for each in stage.outputs:
                root.memory[each.name] = np.zeros(
                    math.prod(root.shape_of(each)), stored_as(each.dtype)
                )
            scatter = Scatter.of(stage)
            if root.memory[stage.name].size and not (scatter and root.scatter(stage, scatter)):
                root.fill(stage, stage.values)
    written = {each.name for stage in program.stages for each in stage.outputs}
    return {each.name: root.array(each) for each in program.arguments if each.name in written}


class _Scope:
    """Values for some variables, and the results that have been computed from them."""

    def __init__(
        self,
        memory: dict[str, Array],
        faults: dict[tuple[Buffer, int], int],
        bound: Mapping[Var, _Value],
        parent: _Scope | None = None,
        shape: tuple[int, ...] = (),
    ) -> None:
        self.memory, self.faults, self.parent, self.shape = memory, faults, parent, shape
        self.bound, self.known = frozenset(bound), dict[Expr, Any](bound.items())

    def inner(self, bound: Mapping[Var, _Value], shape: tuple[int, ...] = ()) -> _Scope:
        return _Scope(self.memory, self.faults, bound, self, shape + self.shape)

    def shape_of(self, buffer: Buffer) -> list[int]:
        return [max(int(self[size].data), 0) for size in buffer.shape]

    def array(self, buffer: Buffer) -> Array:
        return self.memory[buffer.name].view(stored_as(buffer.dtype)).reshape(self.shape_of(buffer))

    def __getitem__(self, root: Expr) -> _Value:
        def is_outer(node: Expr) -> bool:
            return self.parent is not None and node.free.isdisjoint(self.bound)

        known = self.known
        for node in expr.nodes(
            [root], lambda x: not (x in known or x.op == "result" or is_outer(x))
        ):
            if node not in known:
                known[node] = (
                    self.parent[node] if self.parent and is_outer(node) else self.new(node)
                )
        value: _Value = known[root]
        return value

    def new(self, node: Expr) -> _Value:
        if node.op == "result":
            if (loop := node.args[0]) not in self.known:
                self.known[loop] = self.reduce(Reduction.of(loop))
            return _Value(*self.known[loop][node.value])
        args = [self.known[each] for each in node.args]
        if node.op == "load":
            return self.load(node.value, args)
        faults = [each.fault for each in args]
        if node.op == "select":
            faults[1:] = _only(args[0].data, faults[1]), _only(~args[0].data, faults[2])
        fault = _worst(faults)
        if fault is not None and node.dtype == "bool" and node.op in ("and", "or"):
            for each in args:  # One sound operand can decide the result.
                undecided = each.data == (node.op == "and")
                fault = _only(undecided | (False if each.fault is None else each.fault > 0), fault)
        return _Value(computed(node, [each.data for each in args]), fault)

    def load(self, buffer: Buffer, args: Sequence[_Value]) -> _Value:
        """A fault's high bits say which dimension of which buffer, and its low 32 the index."""
        array, faults, offsets = self.array(buffer), [each.fault for each in args[1:]], []
        for n, (size, (at, _)) in enumerate(zip(array.shape, args[1:], strict=True)):
            if at.min() < 0 or at.max() >= size:
                place = self.faults.setdefault((buffer, n), len(self.faults) + 1) << 32
                code = place + 2**31 + np.clip(at, -(2**31), 2**31 - 1)
                faults.append(_only((at < 0) | (at >= size), code))
            offsets.append(at * math.prod(array.shape[n + 1 :]))
        flat = array.ravel() if array.size else np.zeros(1, array.dtype)
        return _Value(flat.take(sum(sorted(offsets, key=np.size)), mode="clip"), _worst(faults))

    def sound(self, node: Expr) -> Any:
        data, fault = self[node]
        if fault is not None:
            place, at = divmod(int(fault.max()), 2**32)
            buffer, n = list(self.faults)[place - 1]
            raise IndexError(
                f"Index {at - 2**31} is outside dimension {n} of {buffer.name}, "
                f"whose shape is {tuple(self.shape_of(buffer))}."
            )
        return data

    def blocks(
        self, axes: Sequence[Var], extents: Sequence[Expr], arrays: Sequence[Collection[Var]] | None
    ) -> Iterator[_Scope]:
        """Blocks in which an array over any of these sets of variables is small, or else single
        steps in order. They cover the largest extents, so `_within` must mask their steps."""
        if not axes:
            yield self
            return
        n = next((n for n, x in enumerate(extents) if x.free.intersection(axes[:n])), len(axes))
        counts = {axes[m]: max(int(self[extents[m]].data.max()), 1) for m in range(n)}
        steps = dict.fromkeys(counts, 1) if arrays is None else dict(counts)
        for free in arrays or ():
            outer = np.broadcast_shapes(*(self[v].data.shape for v in {*free} - {*axes}))
            own = [a for a in counts if a in free]
            while own and math.prod(steps[a] for a in own) > max(BLOCK // math.prod(outer), 1):
                longest = max(own, key=steps.__getitem__)
                steps[longest] = -(-steps[longest] // 2)
        for starts in itertools.product(*(range(0, counts[a], steps[a]) for a in counts)):
            pairs = zip(counts, starts, strict=True)
            spans = [np.arange(at, min(at + steps[a], counts[a])) for a, at in pairs]
            grid = np.ix_(*spans, *[[0]] * len(self.shape)) if arrays else map(np.int64, starts)
            shape = tuple(map(len, spans)) if arrays else ()
            block = self.inner(dict(zip(counts, map(_Value, grid), strict=False)), shape)
            yield from block.blocks(axes[n:], extents[n:], arrays)

    def fill(self, stage: Stage, values: Sequence[Expr]) -> None:
        sizes = {each: each.extent for each in stage.axes}
        scan, rest = (
            [a for a in sizes if a is stage.scan],
            [a for a in sizes if a is not stage.scan],
        )
        for step in self.blocks(scan, [sizes[a] for a in scan], None):
            # A scan changes what it loads, so a step may reuse no result of the one before.
            given = {v: step[v] for v in self.bound | step.bound}
            fresh = _Scope(self.memory, self.faults, given)
            for block in fresh.blocks(rest, [sizes[a] for a in rest], [rest]):
                if stage.places is not None:
                    block.place(stage)
                    continue
                spans = {a: slice(block[a].data.min(), block[a].data.max() + 1) for a in rest}
                at = tuple(spans.get(a, block[a].data) for a in stage.axes)
                for buffer, value in zip(stage.outputs, values, strict=True):
                    self.array(buffer)[at] = block.sound(value)

    def place(self, stage: Stage) -> None:
        for buffer, value in zip(stage.outputs, stage.values, strict=True):
            inside, *places = stage.element(buffer).args
            parts = (
                self.sound(inside),
                self.sound(select(inside, value, 0)),
                *map(self.sound, places),
            )
            kept, values, *at = (np.broadcast_to(each, self.shape) for each in parts)
            self.array(buffer)[tuple(each[kept] for each in at)] = values[kept]

    def scatter(self, stage: Stage, scatter: Scatter) -> bool:
        """Whether it gave the result. It doesn't where a NaN makes the order of steps matter."""
        (loop, fold, places), output = scatter, self.array(stage.outputs[0])
        self.fill(stage, loop.starts)
        totals, sizes = _widened(output), dict(zip(stage.axes, stage.outputs[0].shape, strict=True))
        rest = [a for a in stage.axes if a not in places]
        axes, extents = [*rest, *loop.axes], [*(sizes[a] for a in rest), *loop.extents]
        inside = every((at >= 0) & (at < sizes[a]) for a, at in places.items())
        test, term = expr.substituted([fold.test, fold.term], places)
        test = _within(loop) & inside & test
        for block in self.blocks(axes, extents, [axes]):
            parts = term, *(places.get(a, a) for a in stage.axes)
            taken = np.broadcast_to(block.sound(test), block.shape)
            terms, *at = (block.sound(select(test, part, 0)) for part in parts)
            terms, *at = (np.broadcast_to(each, block.shape)[taken] for each in (terms, *at))
            FOLDS[fold.op].at(totals, tuple(at), _widened(terms))
        output[...] = totals
        return not _depends_on_order(fold, totals)

    def reduce(self, loop: Reduction) -> list[_Value]:
        parts = zip(loop.accumulators, loop.starts, loop.updates, strict=True)
        alone = [Reduction(loop.axes, loop.extents, (a,), (s,), (u,)) for a, s, u in parts]
        if all(len(each.free.intersection(loop.accumulators)) == 1 for each in loop.updates):
            folds = [(fold := Fold.of(each)) and self.fold(each, fold) for each in alone]
            if all(folds):
                return [each for each in folds if each]
        state, within = [self[each] for each in loop.starts], _within(loop)
        updates = list(map(functools.partial(select, within), loop.updates, loop.accumulators))
        for step in self.blocks(loop.axes, loop.extents, None):
            scope = step.inner(dict(zip(loop.accumulators, state, strict=True)))
            state = [scope[each] for each in updates]
        return state

    def fold(self, loop: Reduction, fold: Fold) -> _Value | None:
        test, dtype, operation = _within(loop) & fold.test, fold.term.dtype, FOLDS[fold.op]
        start, fault = self[loop.starts[0]]
        total = _widened(start)
        is_contraction = fold.op == "add" and fold.term.op == "mul" and dtype != "bool"
        if is_contraction and (sums := self.contract(loop, fold.term, test)) is not None:
            return _Value((total + sums.astype(total.dtype)).astype(start.dtype), fault)
        low, high = extremes("int32" if dtype == INDEX else dtype)
        ones = -1 if low else high
        term = select(
            test, fold.term, {"mul": 1, "max": low, "min": high, "and": ones}.get(fold.op, 0)
        )
        for block in self.blocks(loop.axes, loop.extents, [term.free]):
            (terms, faults), own = block[term], block.shape[: len(block.shape) - len(self.shape)]
            shape = np.broadcast_shapes(own + (1,) * len(self.shape), terms.shape)
            over = tuple(range(len(own)))
            total = operation(
                total, operation.reduce(np.broadcast_to(terms, shape), over, total.dtype)
            )
            if faults is not None:
                faults = faults.reshape((1,) * (len(shape) - faults.ndim) + faults.shape)
                fault = _worst([fault, faults.max(over)])
        return None if _depends_on_order(fold, total) else _Value(total.astype(start.dtype), fault)

    def contract(self, loop: Reduction, term: Expr, test: Expr) -> Any:
        """A sum of products by `einsum`, if all is finite: only then can a zero mask a step."""
        tests, total = list(conjuncts(test)), 0
        factors = [
            *(select(every(t for t in tests if t.free <= x.free), x, 0) for x in _factors(term)),
            *(expr.cast(each, term.dtype) for each in tests),
        ]
        for block in self.blocks(loop.axes, loop.extents, [each.free for each in factors]):
            values, rank = [block[each] for each in factors], len(block.shape)
            if any(each.fault is not None for each in values):
                return None
            shape = np.broadcast_shapes((1,) * rank, *(each.data.shape for each in values))
            own, operands = rank - len(self.shape), list[Any]()
            for data, _ in values:
                labels = [n for n, size in enumerate(data.shape, rank - data.ndim) if size > 1]
                operands += _widened(data).squeeze(), labels
            kept = [n for n in range(own, rank) if shape[n] > 1]
            sums = np.einsum(*operands, kept, optimize=("greedy", 16 * BLOCK))
            repeats = math.prod(block.shape[:own]) // math.prod(shape[:own])
            total = total + sums.reshape(shape[own:]) * np.int64(repeats).astype(sums.dtype)
        return total if np.isfinite(total).all() else None


def _within(loop: Reduction) -> Expr:
    pairs = zip(loop.axes, loop.extents, strict=True)
    return every(a < x for a, x in pairs if x.op != "const" or x.value <= 0)


def _factors(term: Expr, depth: int = 3) -> list[Expr]:
    """The depth is limited because repeated squaring doubles their number each time."""
    if term.op != "mul" or not depth:
        return [term]
    return [factor for each in term.args for factor in _factors(each, depth - 1)]


def _depends_on_order(fold: Fold, total: Any) -> bool:
    return fold.op in ("min", "max") and bool(np.isnan(total).any())


def _widened(data: Any) -> Any:
    return data.astype(np.float64) if data.dtype.kind in "fV" else data


def _only(where: Any, fault: Any) -> Any:
    return None if fault is None or not (fault := np.where(where, fault, 0)).any() else fault


def _worst(faults: Sequence[Any]) -> Any:
    found = [each for each in faults if each is not None]
    return functools.reduce(np.maximum, found) if found else None
