"""A recurrent layer over its steps: as a scan, or unrolled into steps that share their kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harl.core.dtypes import Array
from harl.graph.ops import indexing
from harl.graph.ops.cells import Cell, State
from harl.graph.ops.primitives import Contract, Op, Shape
from harl.graph.ops.tensor import (
    Tensor,
    compute,
    constant,
    evaluate_in_turn,
    iota,
    node,
    placeholder,
    where,
)

_BY_GATES = Contract((0, 1, 2), (3, 4, 2), (0, 1, 3, 4))
"""From [step, batch, input] and [gate, output, input] to [step, batch, gate, output]."""
_ONE_GATE = (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 0, 1)


def over_steps(
    cell: Cell, projected: Tensor, state: State, lengths: Tensor | None, *, backwards: bool
) -> tuple[Tensor, State]:
    """Over [step, batch, features]. Past its end, a sequence gives zeros and keeps its state."""

    def in_order(x: Tensor) -> Tensor:
        return x.slice(0, None, None, -1) if backwards else x

    steps, sequences = projected.shape[0], [projected]
    if lengths is not None:
        sequences.append(lengths.along(1, 3) > iota(steps, 0, 3, lengths.dtype))
    run = _scanned if cell.has_one_product else _unrolled
    outputs, state = run(cell, list(map(in_order, sequences)), state)
    outputs = in_order(outputs)
    return outputs if lengths is None else where(sequences[1], outputs, 0), state


def step_of(x: Tensor, step: int, axis: int = 0) -> Tensor:
    """The step is an operand and not a part of the kernel, which thus serves all steps."""
    axis = x.axis(axis)
    index: list[Tensor | int] = [*range(axis), constant([step], "int32"), *range(axis, x.rank - 1)]
    if x.rank == 1:
        return indexing.take(x, constant([step], "int32"), 0).squeeze(0)
    return indexing.gather(x, index, [size for each, size in enumerate(x.shape) if each != axis])


@dataclass(frozen=True, eq=False)
class Recurrence(Op):
    """The first hidden state, that after each step, and the last of each other state, stacked.

    Its operands are the first states, the projected inputs, perhaps whether each step counts, the
    cell's `vectors`, and its weights. All but the weights broadcast to [step, batch, features].
    """

    cell: Cell
    states: int
    vectors: tuple[str, ...]
    """The names of those fields of the cell."""
    product: Contract = _BY_GATES

    def stepped(self, operands: Sequence[Tensor]) -> State:
        """With the states before some steps in place of the first ones, the states after them."""
        cell, (projected, *live), state = self._parts(operands)
        hidden, weights, gates = state[0], operands[-1], projected.shape[2] // state[0].shape[2]
        shape = *hidden.shape[:2], gates, hidden.shape[2]
        sums = node(self.product, [hidden, weights], shape, hidden.dtype)
        parts = [sums.view(hidden.shape, _ONE_GATE, (0, 0, each, 0)) for each in range(gates)]
        return _kept(cell.after(indexing.concat(parts, -1), projected, state), state, live)

    def unrolled(self, operands: Sequence[Tensor]) -> Tensor:
        """Its result, from a few operations for each step."""
        cell, sequences, state = self._parts(operands)
        vectors: dict[str, Any] = {name: getattr(cell, name).flatten() for name in self.vectors}
        cell = replace(cell, weights=operands[-1].flatten(0, 1), **vectors)
        outputs, last = _unrolled(cell, sequences, [each.squeeze(0) for each in state])
        return indexing.concat([state[0], outputs, *(each.of_rank(3) for each in last[1:])], 0)

    def evaluate(self, operands: Sequence[Array], shape: Shape, dtype: str) -> Array:
        return self.evaluate_with(operands, compute)

    def evaluate_with(
        self, operands: Sequence[Array], step: Callable[[Tensor, Sequence[Array]], Array]
    ) -> Array:
        """`step` computes each operation of the cell."""
        state, (*others, weights) = operands[: self.states], operands[self.states :]
        firsts = *state, *(each[:1] for each in others), weights
        given = [placeholder("operand", each.shape, str(each.dtype)) for each in firsts]
        new, outputs = self.stepped(given), [state[0]]
        for number in range(len(others[0])):
            own = (each[None, number % len(each)] for each in others)
            inputs = dict(zip(given, (*state, *own, weights), strict=True))
            state = list(map(dict(evaluate_in_turn(new, inputs, step)).__getitem__, new))
            outputs.append(state[0])
        return np.concatenate([*outputs, *state[1:]])

    def _parts(self, operands: Sequence[Tensor]) -> tuple[Cell, Sequence[Tensor], State]:
        end = len(operands) - 1 - len(self.vectors)
        vectors: dict[str, Any] = dict(zip(self.vectors, operands[end:-1], strict=True))
        return replace(self.cell, **vectors), operands[self.states : end], operands[: self.states]


def _scanned(cell: Cell, sequences: Sequence[Tensor], state: State) -> tuple[Tensor, State]:
    vectors = {k: x for k, x in vars(cell).items() if isinstance(x, Tensor) and k != "weights"}
    (steps, batch, _), size = sequences[0].shape, cell.weights.shape[-1]
    operands = [each.of_rank(3) for each in (*state, *sequences, *vectors.values())]
    stacked = node(
        Recurrence(cell, len(state), tuple(vectors)),
        [*operands, cell.weights.unflatten(0, (-1, size))],
        (steps + len(state), batch, size),
        state[0].dtype,
    )
    last = [stacked.select(0, steps + number) for number in range(len(state))]
    return stacked.slice(0, 1, steps + 1), last


def _unrolled(cell: Cell, sequences: Sequence[Tensor], state: State) -> tuple[Tensor, State]:
    outputs = []
    for step in range(sequences[0].shape[0]):
        projected, *live = (step_of(each, step) for each in sequences)
        state = _kept(cell(projected, state), state, live)
        outputs.append(state[0])
    return indexing.stack(outputs, 0), state


def _kept(new: State, old: State, live: Sequence[Tensor]) -> State:
    return [where(live[0], *pair) for pair in zip(new, old, strict=True)] if live else new
