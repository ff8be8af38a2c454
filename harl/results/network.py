"""What `harl.tune_network` returns."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm

from harl.build.executables import export_standalone
from harl.build.level import ordered, require_sequence
from harl.core.dtypes import Array
from harl.core.errors import HarlError
from harl.core.files import PathLike
from harl.core.profile import KernelTime
from harl.core.scratch import scratch_folder
from harl.driver.network_build import NetworkBuild
from harl.driver.run import Run
from harl.graph.catalogue import Subgraph
from harl.graph.graph import Graph
from harl.measure.profile import profile_of
from harl.results.recall import recall_of
from harl.runtime import arrays
from harl.runtime.executor import CpuNetwork
from harl.runtime.load import from_content
from harl.runtime.network import Network
from harl.runtime.signature import sizes_of
from harl.store.history import History


class TunedNetwork(Network):
    """A network whose outputs have been checked against the original's."""

    def __init__(
        self,
        build: NetworkBuild,
        run: Run,
        subgraphs: Sequence[Subgraph],
        histories: Mapping[int, History],
        stopped: str,
        graph: Graph,
    ) -> None:
        super().__init__(build.network._signature, None)
        self._network, self._fingerprint = build.network, graph.fingerprint()
        self._shapes = [each.shape for each in graph.outputs]
        self.latency_s = build.latency_s
        """Seconds for one call, end to end. None if no device here could run it."""
        self.trials = [trial for each in histories.values() for trial in each.public_trials()]
        self.work_dir, self._histories = run.log.folder, histories
        self._used = [
            (n, subgraphs[n].func, build.applied.scheduled.get(n)) for n in build.applied.used
        ]
        """For each of the shares: its subgraph's number, its program and its schedule."""
        self._compiled, self._spec, self._weights = build.compiled, run.device, build.weights
        self._name, self._shares, self._stopped = run.name, build.applied.shares, stopped
        self._work, self._example = build.work, build.example
        self._misses, self._recall = build.applied.misses, recall_of(run)
        self._profile = self.profile() if self._can_profile else []

    def __reduce__(self) -> tuple[object, ...]:
        """It is unpickled as a loaded network, which keeps the latency, trials and work folder."""
        with scratch_folder() as folder:
            content = self.export(folder / "network.so").read_bytes()
        known = {name: getattr(self, name) for name in ("latency_s", "trials", "work_dir")}
        return from_content, (content,), known

    def export(
        self, path: PathLike, *, standalone: bool = False, fallbacks: Sequence["TunedNetwork"] = ()
    ) -> Path:
        """Write one shared library, with the weights. `harl.load` and plain TVM both run it.

        A `standalone` one needs no TVM, and gets a C header beside it. Plain TVM doesn't run it.
        `fallbacks` are the same model's networks for other CPUs. The file holds them all, and runs
        the most demanding one that the CPU which loads it has the instructions for.
        """
        require_sequence(fallbacks, TunedNetwork)
        if not standalone and not fallbacks:
            return self._compiled.export(path)
        levels = ordered([(x._compiled.level, x._fingerprint) for x in (self, *fallbacks)])
        if standalone:
            return export_standalone(levels, path, self._spec)
        return self._compiled.export(path, levels)

    def as_torch_op(self, backward: object = None) -> Callable[..., Any]:
        """As an operator's result gives it. It takes a tensor for each of the `inputs`."""
        from harl.results.torch_op import torch_op

        pairs = zip(self._shapes, self.outputs, strict=True)
        shapes = [shape[:-1] if "complex" in each.dtype else shape for shape, each in pairs]
        network = own = self._network
        if isinstance(own, CpuNetwork):
            network = CpuNetwork(lambda: own._executor, self._signature, borrows=True)
        return torch_op(network, self._name, shapes, backward)

    def explain(self) -> str:
        """For each of its slowest kernels, what an operator's result explains."""
        from harl.results.explanation import Kernel, explained, slowest

        pairs = sorted(
            zip(self._shares, self._used, strict=True),
            key=lambda x: -x[0].calls * (x[0].latency_s or 0),
        )
        texts, is_remote = [], self._spec.rpc is not None
        for place, row in slowest([share.name for share, _ in pairs], self._profile):
            share, (number, func, scheduled) = pairs[place]
            mod = tvm.IRModule({"main": func.with_attr("global_symbol", "main")})
            trials = self._histories[number].timed() if number in self._histories else []
            known = self._signature.target, share.latency_s, trials, row, is_remote
            texts.append(explained(Kernel(share.name, mod, scheduled, *known)))
        return "\n\n".join(texts) or "The network has no kernel."

    def profile(self, *inputs: object, **named: object) -> list[KernelTime]:
        """A row for each distinct kernel, the slowest first, timed now inside the network.

        The inputs are those of a call. With none, they are the example.
        """
        network, level = self._network, self._compiled.level
        if not (self._can_profile and level and isinstance(network, CpuNetwork)):
            raise HarlError("profile() is for a network that runs on this machine's CPU.")
        given = self._in_order(inputs, named) if inputs or named else self._example
        data = [arrays.to_numpy(each, "An input") for each in given]
        sizes = sizes_of(self._signature.inputs, data)
        return profile_of(network._executor, level, self._work, data, sizes)

    def _called(self, values: Sequence[Any]) -> Any:
        return self._network._called(values)

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._network._run(inputs)

    @property
    def _can_profile(self) -> bool:
        return self._spec.at_hand and self._spec.rpc is None and self._spec.gpu is None
