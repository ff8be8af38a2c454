"""A part of a graph: tuned at its first call, and from then on a call of its network."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from harl.api.tuning import tune_network
from harl.core.errors import HarlError
from harl.core.json_lines import Json
from harl.core.locks import locked
from harl.runtime.executor import CpuNetwork
from harl.runtime.network import Network
from harl.sizes.ranges import Sizes
from harl.store import log
from harl.store.entries import NetworkEntry, TrialEntry
from harl.torch_backend.budget import NO_TRIAL, SharedTime
from harl.torch_backend.folders import folder_of
from harl.torch_backend.weights import Roles, is_weight, state_of

if TYPE_CHECKING:
    from harl.torch_backend.dimensions import Dimensions

Call = Callable[[Sequence[torch.Tensor], Sizes], Any]
"""Of a part's arguments."""

MAX_WEIGHT_SETS = 32
"""PyTorch gives one graph to all the layers of one class, if it compiles them one by one."""
LOCK_NAME = "compile.lock"


class Part(torch.nn.Module):
    def __init__(
        self,
        graph: torch.fx.GraphModule,
        options: dict[str, Json],
        dimensions: Dimensions,
        time: SharedTime,
        updates: Mapping[int, int],
    ) -> None:
        """`updates` gives, by an output's place, the argument that the graph replaces by it."""
        super().__init__()
        self._updates = updates
        self._graph, self._dimensions, self._time = graph, dimensions, time
        self._options = {"verbose": False, **options}
        self._freezes = bool(self._options.pop("freeze", False))
        self._live: Call | None = None
        self._frozen: dict[tuple[int, ...], tuple[object, Call, list[torch.Tensor]]] = {}
        results: Any = graph.graph.output_node().args[0]
        self._several = isinstance(results, list | tuple)
        self._likes = [each.meta["val"] for each in (results if self._several else [results])]
        self._orders = [_order_of(like) for like in self._likes]
        self._computes = any(isinstance(like, torch.Tensor) for like in self._likes)
        self.is_eager = self.trains = False

    def forward(self, *arguments: torch.Tensor, sizes: Sizes) -> object:
        try:
            network = self._live or self._network(arguments, sizes)
        except HarlError as error:
            self.is_eager, network = True, None
            warnings.warn(f"HARL leaves this graph to run eagerly. {error}", stacklevel=2)
        if network is None:
            return self._graph(*arguments)
        try:
            tensors = network(arguments, sizes)
        except HarlError:
            return self._graph(*arguments)  # It raises the error that its caller expects.
        left = iter(tensors if isinstance(tensors, tuple) else [tensors])
        outputs = tuple(
            _laid_out(next(left), like, order)
            if isinstance(like, torch.Tensor)
            else self._dimensions.number(like, sizes)
            for like, order in zip(self._likes, self._orders, strict=True)
        )
        return outputs if self._several else outputs[0]

    def _network(self, arguments: Sequence[torch.Tensor], sizes: Sizes) -> Call | None:
        """None if the part runs eagerly. Where weights are frozen, each set of them has its own."""
        has_data = any(isinstance(x, torch.Tensor) and not is_weight(x) for x in arguments)
        if self.is_eager or not has_data or not self._computes:
            self._time.excuse(self._graph)
            return None
        if not self._freezes:
            self._live = self._tuned(arguments, sizes)
            return self._live
        weights = list(filter(is_weight, arguments))
        key, state = tuple(map(id, weights)), state_of(weights)
        if key in self._frozen:
            if self._frozen[key][0] == state:
                return self._frozen[key][1]
            if self.trains:
                raise HarlError("Its weights are frozen, and are being trained.")
        elif len(self._frozen) >= MAX_WEIGHT_SETS:
            raise HarlError(f"It has been called with over {MAX_WEIGHT_SETS} sets of weights.")
        self._frozen[key] = state, self._tuned(arguments, sizes), weights
        return self._frozen[key][1]

    def _tuned(self, arguments: Sequence[torch.Tensor], sizes: Sizes) -> Call:
        from harl.torch_backend.live import LiveNetwork
        from harl.torch_backend.model import carriers, model_of

        options = dict(self._options)
        roles = Roles.of(self._graph, arguments, freezes=self._freezes)
        if gpus := [each.device for each in arguments if getattr(each, "is_cuda", False)]:
            options.setdefault("target", f"cuda:{gpus[0].index or 0}")
        device = gpus[0] if gpus else torch.device("cpu")
        # The graph holds autocast's casts already, and AOTAutograd watches its first call.
        with (
            self._time.turn(self._graph) as limits,
            torch.autocast(device.type, enabled=False),
            _disable_current_modes(),
        ):
            model, hidden = model_of(self._graph, arguments, roles, self._dimensions, sizes)
            options["work_dir"] = folder = folder_of(
                self._graph, model.coverage, roles, self._options, options.get("target")
            )
            # Processes that start together take turns: the first tunes, the rest find it done.
            with locked(folder / LOCK_NAME, wait=True):
                done = {NetworkEntry, TrialEntry} <= set(map(type, log.read(folder)))
                network = tune_network(model, **options | (NO_TRIAL if done else limits()))

        run = _passing_weights(network, device)
        if (
            (level := network._compiled.level)
            and not gpus
            and isinstance(network._network, CpuNetwork)
        ):
            tensors = [n for n, like in enumerate(self._likes) if isinstance(like, torch.Tensor)]
            pairs = ((tensors.index(n), roles.data.index(x)) for n, x in self._updates.items())
            updates = {output: n for output, n in pairs if level.plan.may_overwrite(n, output)}
            if roles.live or updates:
                run = LiveNetwork(network._network, len(roles.live), updates).with_weights

        def call(arguments: Sequence[torch.Tensor], sizes: Sizes) -> object:
            data = [arguments[place] for place in roles.data]
            data += map(torch.from_numpy, carriers(hidden, sizes))
            return run(data, roles.live_weights(arguments))

        return call


def _passing_weights(network: Network, device: torch.device) -> Callable[..., object]:
    """One tensor on the host would take all the others, which are on a GPU, through it."""
    return lambda data, weights: network(*(each.to(device) for each in data), *weights)


def _order_of(like: object) -> list[int] | None:
    """Of its axes in memory. None unless its sizes vary."""
    from harl.graph.importers.pytorch.symbols import memory_order

    symbolic = isinstance(like, torch.Tensor) and like._has_symbolic_sizes_strides
    return memory_order(like) if isinstance(like, torch.Tensor) and symbolic else None


def _laid_out(output: torch.Tensor, like: torch.Tensor, order: list[int] | None) -> torch.Tensor:
    """With the strides that it has eagerly, on which later views count."""
    if order is not None:
        if order == sorted(order):
            return output
        return output.permute(order).contiguous().movedim(tuple(range(len(order))), tuple(order))
    if output.stride() == like.stride() or torch._debug_has_internal_overlap(like) == 1:
        return output
    return output.new_empty_strided(like.shape, like.stride()).copy_(output)
