"""LSTM, GRU and RNN."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from harl.graph.importers.onnx.pointwise import ACTIVATIONS, activated
from harl.graph.importers.onnx.registry import ONNX, Optional
from harl.graph.ops import arithmetic, cells, indexing, recurrent
from harl.graph.ops.cells import Activation
from harl.graph.ops.checks import forbid
from harl.graph.ops.tensor import Tensor, full, where

Floats = Sequence[float] | None


@dataclass(frozen=True)
class _Kind:
    gates: Sequence[int]
    """ONNX's, in PyTorch's order."""
    activations: Sequence[str]
    states: int = 1


_KINDS = {
    "RNN": _Kind([0], ["Tanh"]),
    "GRU": _Kind([1, 0, 2], ["Sigmoid", "Tanh"]),
    "LSTM": _Kind([0, 2, 3, 1], ["Sigmoid", "Tanh", "Tanh"], states=2),
}


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> Iterator[Activation]:
    """Each takes from the lists as many values as it has parameters."""
    given = iter(alphas or ()), iter(betas or ())
    for name in names:
        count = len(getattr(ACTIVATIONS.get(name), "__kwdefaults__", None) or ())
        values = [next(each, None) for each in given[:count]]
        yield partial(activated, name=name, parameters=values)


def _clipped(function: Activation, limit: float | None) -> Activation:
    return function if limit is None else lambda x: function(arithmetic.clamp(x, -limit, limit))


def _converter(name: str, kind: _Kind) -> Callable[..., list[Tensor]]:
    def reordered(x: Tensor) -> Tensor:
        parts = x.chunks(0, len(kind.gates))
        return indexing.concat([parts[gate] for gate in kind.gates], 0)

    def convert(
        x: Tensor,
        of_input: Tensor,
        of_state: Tensor,
        biases: Optional,
        lengths: Optional,
        hidden: Optional,
        memory: Optional,
        peepholes: Optional,
        *,
        direction: str,
        layout: int = 0,
        activations: Sequence[str] | None,
        activation_alpha: Floats,
        activation_beta: Floats,
        clip: float | None,
        input_forget: int,
        linear_before_reset: int,
    ) -> list[Tensor]:
        ways, _, size = of_state.shape
        x, count = x.move(layout, 0), len(kind.activations)
        zeros = full((ways, x.shape[1], size), 0, x.dtype)
        first = [zeros if each is None else each.move(layout, 0) for each in (hidden, memory)]
        names = activations or [*kind.activations] * ways
        functions = list(_activations(names, activation_alpha, activation_beta))
        if lengths is not None:
            forbid((lengths < 0) | (lengths > x.shape[0]), "has a length beyond its sequence")
        results = []
        for way in range(ways):
            both = None if biases is None else biases.select(0, way).chunks(0, 2)
            before, after = (None, None) if both is None else map(reordered, both)
            weights, ours = reordered(of_state.select(0, way)), functions[way * count :]
            clipped = [_clipped(each, clip) for each in ours]
            cell: cells.Cell
            if name == "LSTM":
                holes = None if peepholes is None else peepholes.select(0, way)
                cell = cells.Lstm(
                    weights, after, None, holes, clipped[0], clipped[1], ours[2], bool(input_forget)
                )
            elif name == "GRU":
                gru = cells.Gru if linear_before_reset else cells.ResetFirstGru
                cell = gru(weights, after, clipped[0], clipped[1])
            else:
                cell = cells.Plain(weights, after, clipped[0])
            outputs, state = recurrent.over_steps(
                cell,
                cells.linear(x, reordered(of_input.select(0, way)), before),
                [each.select(0, way) for each in first[: kind.states]],
                lengths,
                backwards=direction == "reverse" or way == 1,
            )
            if lengths is not None:
                state = [where(lengths.unsqueeze(-1) > 0, each, 0) for each in state]
            results.append([outputs, *state])
        sequence, *last = (indexing.stack(each, -3) for each in zip(*results, strict=True))
        return [sequence.move(2, 0) if layout else sequence, *(s.move(0, layout) for s in last)]

    return convert


for _name, _kind in _KINDS.items():
    ONNX.add(_name, "hidden_size")(_converter(_name, _kind))
