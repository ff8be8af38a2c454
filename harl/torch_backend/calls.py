"""A part's network, called on the part's arguments. Its outputs have the strides of the trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from harl.core.dtypes import Array
from harl.runtime.executor import CpuNetwork
from harl.runtime.network import Network
from harl.runtime.torch_call import TorchCall, can_be_read
from harl.sizes.ranges import Sizes
from harl.torch_backend.layouts import is_dense, laid_out, order_of, out_of_order
from harl.torch_backend.live import LiveNetwork
from harl.torch_backend.weights import Roles

if TYPE_CHECKING:
    from harl.torch_backend.dimensions import Dimensions


def likes_of(module: torch.fx.GraphModule) -> list[Any]:
    """What PyTorch has inferred for its results."""
    results: Any = module.graph.output_node().args[0]
    return [x.meta["val"] for x in (results if isinstance(results, list | tuple) else [results])]


def carriers(names: Sequence[str], sizes: Sizes) -> list[Array]:
    """Further inputs, for the sizes that can't be read off the data's shapes."""
    return [np.zeros(max(sizes[name], 0), np.uint8) for name in names]


class PartCall:
    """`updates` gives, by an output's number, the input that it may be written over."""

    def __init__(
        self,
        network: Network,
        module: torch.fx.GraphModule,
        roles: Roles,
        dimensions: Dimensions,
        device: torch.device,
        updates: Mapping[int, int] | None = None,
    ) -> None:
        self._network, self._roles, self._dimensions = network, roles, dimensions
        self._likes, inputs = likes_of(module), network._signature.inputs
        self._orders = [order_of(x) if isinstance(x, torch.Tensor) else None for x in self._likes]
        self._hidden = [x.name for x in inputs[len(roles.data) : len(inputs) - len(roles.live)]]
        self._places = [*roles.data, *roles.live]
        self._direct: TorchCall | None = None
        self._run: Callable[..., Any]
        self._may_be_direct = False
        if isinstance(network, CpuNetwork) and device.type == "cpu":
            self._run = LiveNetwork(network, len(roles.live), updates or {}).with_weights
            is_fixed = not (updates or network._signature.ranges) and network._is_plain
            self._may_be_direct = is_fixed and all(map(_is_fixed_and_dense, self._likes))
        else:  # One tensor on the host would take all the others, which are on a GPU, through it.
            self._run = lambda data, weights: network(*(x.to(device) for x in data), *weights)

    def run(self, arguments: Sequence[torch.Tensor], sizes: Sizes) -> Sequence[object]:
        if self._direct and (found := self._direct.run([arguments[n] for n in self._places])):
            return found
        data, weights = self._roles.data_in(arguments), self._roles.live_weights(arguments)
        tensors = self._run([*data, *map(torch.from_numpy, carriers(self._hidden, sizes))], weights)
        if self._may_be_direct and all(map(can_be_read, read := [*data, *weights])):
            assert isinstance(self._network, CpuNetwork)
            given = [arguments[place] for place in self._places]
            self._direct = TorchCall(
                self._network._executor, given, read, self._likes, borrows=True
            )
        left = iter(tensors if isinstance(tensors, tuple) else [tensors])
        return [
            laid_out(out_of_order(next(left), order), like)
            if isinstance(like, torch.Tensor)
            else self._dimensions.number(like, sizes)
            for like, order in zip(self._likes, self._orders, strict=True)
        ]


def _is_fixed_and_dense(like: object) -> bool:
    if not isinstance(like, torch.Tensor):
        return False
    return not like._has_symbolic_sizes_strides and is_dense(like)
