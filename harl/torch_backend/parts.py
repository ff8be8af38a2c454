"""A part of a graph: tuned at its first call, and compiled for each set of weights."""

from __future__ import annotations

import fcntl
import hashlib
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from harl.api.tuning import tune_network
from harl.core.errors import HarlError
from harl.core.files import cache_folder, opened, work_folder
from harl.core.json_lines import Json
from harl.core.ranges import Coverage, Sizes
from harl.runtime.threads import claim_threads
from harl.store import log
from harl.store.entries import NetworkEntry, TrialEntry

if TYPE_CHECKING:
    from harl.torch_backend.dimensions import Dimensions

Call = Callable[[Sequence[torch.Tensor], Sizes], Any]

MAX_WEIGHT_SETS = 32
"""PyTorch gives one graph to all the layers of one class, if it compiles them one by one."""
MOST_STATISTICS = 2**14
"""A buffer that is a vector of up to this many is compared by value: a batch norm that trains
changes its statistics and doesn't count that as a change."""


class Part(torch.nn.Module):
    def __init__(
        self, graph: torch.fx.GraphModule, options: dict[str, Json], dimensions: Dimensions
    ) -> None:
        super().__init__()
        self._graph, self._options, self._dimensions = graph, options, dimensions
        self.is_eager = self.trains = False
        self._networks: dict[tuple[int, ...], tuple[object, Call, list[torch.Tensor]]] = {}
        results: Any = graph.graph.output_node().args[0]
        self._several = isinstance(results, list | tuple)
        self._likes = [each.meta["val"] for each in (results if self._several else [results])]
        self._orders = [_order_of(like) for like in self._likes]
        self._computes = any(isinstance(like, torch.Tensor) for like in self._likes)

    def forward(self, *arguments: torch.Tensor, sizes: Sizes) -> object:
        data = list(filter(_is_data, arguments))
        if self.is_eager or not data or not self._computes:
            return self._graph(*arguments)
        try:
            network = self._network(arguments, sizes)
        except HarlError as error:
            self.is_eager = True
            warnings.warn(f"HARL leaves this graph to run eagerly. {error}", stacklevel=2)
            return self._graph(*arguments)
        try:
            tensors = network(data, sizes)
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

    def _network(self, arguments: Sequence[torch.Tensor], sizes: Sizes) -> Call:
        """Weights are compiled in, so other weights mean another network."""
        weights = list(filter(_is_weight, arguments))
        key, state = tuple(map(id, weights)), _state(weights)
        if key in self._networks:
            if self._networks[key][0] == state:
                return self._networks[key][1]
            if self.trains:
                raise HarlError("Its weights are being trained, and HARL compiles for inference.")
        elif len(self._networks) >= MAX_WEIGHT_SETS:
            raise HarlError(f"It has been called with over {MAX_WEIGHT_SETS} sets of weights.")
        self._networks[key] = state, self._tuned(arguments, sizes), weights
        return self._networks[key][1]

    def _tuned(self, arguments: Sequence[torch.Tensor], sizes: Sizes) -> Call:
        from harl.torch_backend.model import carriers, model_of

        options = {"verbose": False, **self._options}
        if gpus := [each.device for each in arguments if getattr(each, "is_cuda", False)]:
            options.setdefault("target", f"cuda:{gpus[0].index or 0}")
        # The graph holds autocast's casts already, and AOTAutograd watches its first call.
        with torch.autocast("cuda" if gpus else "cpu", enabled=False), _disable_current_modes():
            is_data = list(map(_is_data, arguments))
            model, hidden = model_of(self._graph, arguments, is_data, self._dimensions, sizes)
            folder = options["work_dir"] = self._folder(model.coverage)
            with opened(folder) as lock:
                # Processes that start together take turns: the first tunes, the rest find it done.
                fcntl.flock(lock, fcntl.LOCK_EX)
                if {NetworkEntry, TrialEntry} <= set(map(type, log.read(folder))):
                    options |= {"max_trials": 0, "time_limit_s": None}
                network = tune_network(model, **options)

        def call(data: Sequence[torch.Tensor], sizes: Sizes) -> object:
            more = (torch.from_numpy(each).to(data[0].device) for each in carriers(hidden, sizes))
            return network(*data, *more)

        return call

    def _folder(self, coverage: Coverage | None) -> Path:
        from tvm.target import codegen

        likes = [node.meta["val"] for node in self._graph.graph.find_nodes(op="placeholder")]
        kinds: list[object] = [
            (tuple(x.shape), x.dtype, x.device.type) if isinstance(x, torch.Tensor) else x
            for x in likes
        ]
        kinds += [coverage.tuned] if coverage and coverage.tuned else []
        # Without the variables' names, which follow the model's, and without any address.
        steps = [
            (node.target, torch.fx.node.map_arg((node.args, node.kwargs), lambda _: 0))
            for node in self._graph.graph.nodes
            if node.op != "placeholder"
        ]
        machine = codegen.llvm_get_system_cpu(), claim_threads(None), self._options.get("target")
        text = re.sub(r" at 0x[0-9a-f]+", "", repr((kinds, steps, machine)))
        parent = work_folder(self._options.get("work_dir") or cache_folder(), "")
        return work_folder(parent / hashlib.sha256(text.encode()).hexdigest()[:16], "")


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


def _state(weights: Sequence[torch.Tensor]) -> object:
    """It differs after any change but one through `.data`, or to an inference tensor."""
    versions = [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in weights]
    buffers = [
        w for w in weights if not isinstance(w, torch.nn.Parameter) and w.is_floating_point()
    ]
    statistics = [w for w in buffers if w.dim() == 1 and len(w) <= MOST_STATISTICS]
    return versions, statistics and torch.cat(statistics).view(torch.uint8).cpu().numpy().tobytes()


def _is_weight(value: object) -> bool:
    """PyTorch marks a module's buffers as static."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def _is_data(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not _is_weight(value)


def tracks_gradients(arguments: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments)
