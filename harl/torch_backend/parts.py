"""A part of a graph: tuned at its first call, and from then on a call of its network."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from harl.api.tuning import run_network, tune_network
from harl.core.errors import HarlError
from harl.core.json_lines import Json
from harl.core.limits import Limits
from harl.core.locks import locked
from harl.driver.request import Request
from harl.runtime.load import load
from harl.sizes.ranges import Sizes
from harl.store import log
from harl.store.entries import NetworkEntry, TrialEntry
from harl.store.libraries import StoredLibrary
from harl.torch_backend.budget import NO_TRIAL, SharedTime
from harl.torch_backend.calls import PartCall, likes_of
from harl.torch_backend.folders import folder_of, identity_of
from harl.torch_backend.options import Setup
from harl.torch_backend.weights import Roles, is_weight, state_of

if TYPE_CHECKING:
    from harl.results.network import TunedNetwork
    from harl.torch_backend.dimensions import Dimensions

MAX_WEIGHT_SETS = 32
"""PyTorch gives one graph to all the layers of one class, if it compiles them one by one."""
LOCK_NAME = "compile.lock"


class Part:
    def __init__(
        self,
        graph: torch.fx.GraphModule,
        setup: Setup,
        dimensions: Dimensions,
        time: SharedTime,
        updates: Mapping[int, int],
        *,
        is_function: bool,
    ) -> None:
        """`updates` gives, by an output's place, the argument that the graph replaces by it."""
        self._updates, self._is_function, self._name = updates, is_function, setup.function
        self._graph, self._dimensions, self._time = graph, dimensions, time
        self._options = {"verbose": False, **setup.options}
        self._freezes = bool(self._options.pop("freeze", False))
        self._live: PartCall | None = None
        self._frozen: dict[tuple[int, ...], tuple[object, PartCall, list[torch.Tensor]]] = {}
        self._several = isinstance(graph.graph.output_node().args[0], list | tuple)
        self._computes = any(isinstance(like, torch.Tensor) for like in likes_of(graph))
        self.is_eager = self.trains = False

    def call(self, *arguments: torch.Tensor, sizes: Sizes) -> object:
        try:
            network = self._live or self._network(arguments, sizes)
        except HarlError as error:
            if self._name:
                raise HarlError(f"harl.jit can't compile {self._name}. {error}") from error
            self.is_eager, network = True, None
            warnings.warn(f"HARL leaves this graph to run eagerly. {error}", stacklevel=2)
        if network is None:
            return self._graph(*arguments)
        try:
            outputs = network.run(arguments, sizes)
        except HarlError:
            return self._graph(*arguments)  # It raises the error that its caller expects.
        return outputs if self._several else outputs[0]

    def _network(self, arguments: Sequence[torch.Tensor], sizes: Sizes) -> PartCall | None:
        """None if the part runs eagerly. Where weights are frozen, each set of them has its own."""
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        has_data = any(self._name or not is_weight(each) for each in tensors)
        if self.is_eager or not has_data or not self._computes:
            self._time.excuse(self._graph)
            return None
        if not self._freezes:
            self._live = self._compiled(arguments, sizes)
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
        self._frozen[key] = state, self._compiled(arguments, sizes), weights
        return self._frozen[key][1]

    def _compiled(self, arguments: Sequence[torch.Tensor], sizes: Sizes) -> PartCall:
        """A function that an earlier process has compiled is only loaded."""
        roles = Roles.of(self._graph, arguments, self._updates.values(), freezes=self._freezes)
        gpus = [each.device for each in arguments if getattr(each, "is_cuda", False)]
        device = gpus[0] if gpus else torch.device("cpu")
        known = self._graph, roles, self._dimensions, device
        is_kept = self._name and not (gpus or sizes or self._updates)
        key = identity_of(self._graph, roles, self._options) if is_kept else None
        stored = StoredLibrary(key) if key else None
        if stored and (path := stored.find(tuned=self._options.get("max_trials") != 0)):
            try:
                found = PartCall(load(path), *known)
            except HarlError:
                pass  # It is damaged, and is compiled again.
            else:
                self._time.excuse(self._graph)
                return found
        network, is_tuned = self._tuned(arguments, sizes, roles, device)
        if stored:
            stored.store(
                lambda path: network.export(path, standalone=True), network.work_dir, tuned=is_tuned
            )
        level, data = network._compiled.level, list(roles.data)
        tensors = [n for n, x in enumerate(likes_of(self._graph)) if isinstance(x, torch.Tensor)]
        pairs = ((tensors.index(n), data.index(x)) for n, x in self._updates.items())
        updates = {out: n for out, n in pairs if level and level.plan.may_overwrite(n, out)}
        return PartCall(network._network, *known, updates)

    def _tuned(
        self, arguments: Sequence[torch.Tensor], sizes: Sizes, roles: Roles, device: torch.device
    ) -> tuple[TunedNetwork, bool]:
        """And whether it has had its chance of trials."""
        from harl.torch_backend.model import model_of

        options = dict(self._options)
        if device.type == "cuda":
            options.setdefault("target", f"cuda:{device.index or 0}")
        # The graph holds autocast's casts already, and AOTAutograd watches its first call.
        with (
            self._time.turn(self._graph) as limits,
            torch.autocast(device.type, enabled=False),
            _disable_current_modes(),
        ):
            known = self._graph, arguments, roles, self._dimensions, sizes
            model = model_of(*known, self._name or "graph", is_function=self._is_function)
            options["work_dir"] = folder = folder_of(
                self._graph, model, roles, self._options, options.get("target")
            )
            # Processes that start together take turns: the first tunes, the rest find it done.
            with locked(folder / LOCK_NAME, wait=True):
                done = {NetworkEntry, TrialEntry} <= set(map(type, log.read(folder)))
                tune: Any = _with_no_summary if self._name else tune_network
                network = tune(model, **options | (NO_TRIAL if done else limits()))
        return network, done or options.get("max_trials") != 0


def _with_no_summary(model: object, **options: Json) -> TunedNetwork:
    limits = Limits(options.pop("time_limit_s", None), options.pop("max_trials", None))
    return run_network(Request(workload=model, limits=limits, **options))
