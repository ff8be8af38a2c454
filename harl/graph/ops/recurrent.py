"""LSTM, GRU and plain recurrent layers. They are unrolled, and all steps share their kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harl.graph.ops import indexing, products
from harl.graph.ops.tensor import Tensor, constant, where

Activation = Callable[[Tensor], Tensor]
State = Sequence[Tensor]
"""The hidden state, then an LSTM's cell state. Each is [batch, features]."""
Cell = Callable[[Tensor, State], State]
"""From a step's projected input and the state, the next state."""


def sigmoid(x: Tensor) -> Tensor:
    return x.map("sigmoid")


def tanh(x: Tensor) -> Tensor:
    return x.map("tanh")


def linear(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Weights are [output, input]."""
    sums = products.matmul(x, products.transposed(weights))
    return sums if bias is None else sums + bias


@dataclass(frozen=True)
class Plain:
    weights: Tensor
    bias: Tensor | None
    activation: Activation = tanh

    def __call__(self, projected: Tensor, state: State) -> State:
        return [self.activation(linear(state[0], self.weights, self.bias) + projected)]


@dataclass(frozen=True)
class Gru:
    """Its gates are in PyTorch's order: reset, update, new."""

    weights: Tensor
    bias: Tensor | None
    gate: Activation = sigmoid
    activation: Activation = tanh
    reset_first: bool = False
    """Whether the reset gate acts on the state, and not on its projection."""

    def __call__(self, projected: Tensor, state: State) -> State:
        (hidden,), size = state, self.weights.shape[-1]
        reset, update, new = projected.chunks(-1, 3)
        ours = self._project(hidden, 0, (2 if self.reset_first else 3) * size)
        reset = self.gate(reset + ours.slice(-1, 0, size))
        update = self.gate(update + ours.slice(-1, size, 2 * size))
        if self.reset_first:
            new = self.activation(new + self._project(hidden * reset, 2 * size, 3 * size))
        else:
            new = self.activation(new + ours.slice(-1, 2 * size, None) * reset)
        return [(hidden - new) * update + new]

    def _project(self, x: Tensor, start: int, stop: int) -> Tensor:
        bias = None if self.bias is None else self.bias.slice(0, start, stop)
        return linear(x, self.weights.slice(0, start, stop), bias)


@dataclass(frozen=True)
class Lstm:
    """Its gates are in PyTorch's order: input, forget, cell, output."""

    weights: Tensor
    bias: Tensor | None
    projection: Tensor | None = None
    peepholes: Sequence[Tensor] | None = None
    """For the input, forget and output gates."""
    gate: Activation = sigmoid
    activation: Activation = tanh
    squash: Activation = tanh
    coupled: bool = False
    """Whether it forgets as much as it takes in."""

    def __call__(self, projected: Tensor, state: State) -> State:
        hidden, cell = state
        sums = linear(hidden, self.weights, self.bias) + projected
        admit, keep, new, show = sums.chunks(-1, 4)
        if self.peepholes is not None:
            admit, keep = admit + cell * self.peepholes[0], keep + cell * self.peepholes[1]
        admit = self.gate(admit)
        keep = 1 - admit if self.coupled else self.gate(keep)
        cell = keep * cell + admit * self.activation(new)
        show = show if self.peepholes is None else show + cell * self.peepholes[2]
        hidden = self.gate(show) * self.squash(cell)
        return [hidden if self.projection is None else linear(hidden, self.projection), cell]


def step_of(x: Tensor, step: int, axis: int = 0) -> Tensor:
    """The step is an operand and not a part of the kernel, which thus serves all steps."""
    axis = x.axis(axis)
    index: list[Tensor | int] = [*range(axis), constant([step], "int32"), *range(axis, x.rank - 1)]
    if x.rank == 1:
        return indexing.take(x, constant([step], "int32"), 0).squeeze(0)
    return indexing.gather(x, index, [size for each, size in enumerate(x.shape) if each != axis])


def unrolled(
    cell: Cell, projected: Tensor, state: State, lengths: Tensor | None, *, backwards: bool
) -> tuple[Tensor, State]:
    """Over [step, batch, features]. Past its end, a sequence gives zeros and keeps its state."""
    outputs = []
    for step in range(projected.shape[0])[:: -1 if backwards else 1]:
        new = cell(step_of(projected, step), state)
        outputs.append(new[0])
        if lengths is not None:
            live = lengths.unsqueeze(-1) > constant([step], lengths.dtype)
            outputs[-1] = where(live, new[0], 0)
            new = [where(live, *pair) for pair in zip(new, state, strict=True)]
        state = new
    return indexing.stack(outputs[:: -1 if backwards else 1], 0), state
