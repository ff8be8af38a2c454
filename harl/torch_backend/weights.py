"""Which arguments of a graph are weights, and how a network gets them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from harl.torch_backend.layouts import Order, in_order, order_of

MOST_STATISTICS = 2**14
"""A frozen buffer that is a vector of up to this many is compared by value: a batch norm that
trains changes its statistics and doesn't count that as a change."""


@dataclass(frozen=True)
class Roles:
    """By their places among the arguments. Any other tensor is a weight that is compiled in.

    One whose axes lie in memory in another order, as with `channels_last`, has that order, and is
    passed so without a copy.
    """

    data: dict[int, Order]
    live: dict[int, Order]
    """The weights that are read at each call."""

    @classmethod
    def of(
        cls,
        module: torch.fx.GraphModule,
        arguments: Sequence[Any],
        updated: Collection[int],
        *,
        freezes: bool,
    ) -> Roles:
        """A weight that no kernel can read as it is, such as a complex one, is passed as data."""
        data, live = dict[int, Order](), dict[int, Order]()
        has_data = any(isinstance(x, torch.Tensor) and not is_weight(x) for x in arguments)
        for place, node in enumerate(module.graph.find_nodes(op="placeholder")):
            if not isinstance(given := arguments[place], torch.Tensor):
                continue
            odd = node.meta["val"]._has_symbolic_sizes_strides or given.is_complex()
            odd = odd or not has_data or not given.numel()
            if not is_weight(given) or place in updated or (odd and not freezes):
                data[place] = None if place in updated else order_of(node.meta["val"])
            elif not freezes:
                order = sorted(range(given.dim()), key=given.stride, reverse=True)
                live[place] = None if given.is_contiguous() else order
        return cls(data, live)

    def data_in(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [in_order(arguments[place], order) for place, order in self.data.items()]

    def live_weights(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [in_order(arguments[place], order) for place, order in self.live.items()]


def is_weight(value: object) -> bool:
    """PyTorch marks a module's buffers as static."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def state_of(weights: Sequence[torch.Tensor]) -> object:
    """It differs after any change that PyTorch counts, and after one of a batch norm's."""
    versions = [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in weights]
    buffers = [
        w for w in weights if not isinstance(w, torch.nn.Parameter) and w.is_floating_point()
    ]
    statistics = [w for w in buffers if w.dim() == 1 and len(w) <= MOST_STATISTICS]
    return versions, statistics and torch.cat(statistics).view(torch.uint8).cpu().numpy().tobytes()
