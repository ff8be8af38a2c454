"""One step of an LSTM, a GRU or a plain recurrent layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harl.graph.ops import products
from harl.graph.ops.tensor import Tensor

Activation = Callable[[Tensor], Tensor]
State = Sequence[Tensor]
"""The hidden state, then an LSTM's cell state. The features are the last axis of each."""


def sigmoid(x: Tensor) -> Tensor:
    return x.map("sigmoid")


def tanh(x: Tensor) -> Tensor:
    return x.map("tanh")


def linear(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Weights are [output, input]."""
    return _biased(products.matmul(x, products.transposed(weights)), bias)


def _biased(sums: Tensor, bias: Tensor | None) -> Tensor:
    return sums if bias is None else sums + bias


@dataclass(frozen=True)
class Cell:
    """From a step's projected input and the state, it gives the next state."""

    weights: Tensor
    bias: Tensor | None

    def __call__(self, projected: Tensor, state: State) -> State:
        return self.after(linear(state[0], self.weights), projected, state)

    def after(self, product: Tensor, projected: Tensor, state: State) -> State:
        """The same, given the product of the hidden state and the weights."""
        raise NotImplementedError

    @property
    def has_one_product(self) -> bool:
        """Whether all that follows that product is element-wise."""
        return True


@dataclass(frozen=True)
class Plain(Cell):
    activation: Activation = tanh

    def after(self, product: Tensor, projected: Tensor, state: State) -> State:
        return [self.activation(_biased(product, self.bias) + projected)]


@dataclass(frozen=True)
class Gru(Cell):
    """Its gates are in PyTorch's order: reset, update, new."""

    gate: Activation = sigmoid
    activation: Activation = tanh

    def after(self, product: Tensor, projected: Tensor, state: State) -> State:
        *ours, new = _biased(product, self.bias).chunks(-1, 3)
        return self._gated(ours, lambda reset: new * reset, projected, state[0])

    def _gated(
        self, ours: Sequence[Tensor], after_reset: Activation, projected: Tensor, hidden: Tensor
    ) -> State:
        *given, new = projected.chunks(-1, 3)
        reset, update = (self.gate(a + b) for a, b in zip(given, ours, strict=True))
        new = self.activation(new + after_reset(reset))
        return [(hidden - new) * update + new]


class ResetFirstGru(Gru):
    """Its reset gate acts on the state, and not on the state's product."""

    def __call__(self, projected: Tensor, state: State) -> State:
        (hidden,), split = state, 2 * self.weights.shape[-1]

        def project(x: Tensor, start: int | None, stop: int | None) -> Tensor:
            bias = None if self.bias is None else self.bias.slice(0, start, stop)
            return linear(x, self.weights.slice(0, start, stop), bias)

        ours = project(hidden, None, split).chunks(-1, 2)
        return self._gated(ours, lambda r: project(hidden * r, split, None), projected, hidden)

    @property
    def has_one_product(self) -> bool:
        return False


@dataclass(frozen=True)
class Lstm(Cell):
    """Its gates are in PyTorch's order: input, forget, cell, output."""

    projection: Tensor | None = None
    peepholes: Tensor | None = None
    """Those of the input, the output and the forget gate, one after another."""
    gate: Activation = sigmoid
    activation: Activation = tanh
    squash: Activation = tanh
    coupled: bool = False
    """Whether it forgets as much as it takes in."""

    def after(self, product: Tensor, projected: Tensor, state: State) -> State:
        cell, holes = state[1], [] if self.peepholes is None else self.peepholes.chunks(-1, 3)
        admit, keep, new, show = (_biased(product, self.bias) + projected).chunks(-1, 4)
        if holes:
            admit, keep = admit + cell * holes[0], keep + cell * holes[2]
        admit = self.gate(admit)
        keep = 1 - admit if self.coupled else self.gate(keep)
        cell = keep * cell + admit * self.activation(new)
        hidden = self.gate(show + cell * holes[1] if holes else show) * self.squash(cell)
        return [hidden if self.projection is None else linear(hidden, self.projection), cell]

    @property
    def has_one_product(self) -> bool:
        return self.projection is None
