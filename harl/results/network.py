"""What `harl.tune_network` returns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harl.build.executables import export_standalone
from harl.build.level import ordered, require_sequence
from harl.core.dtypes import Array
from harl.core.errors import HarlError
from harl.core.files import PathLike
from harl.core.profile import KernelTime
from harl.core.scratch import scratch_folder
from harl.core.trial import Trial
from harl.driver.network_build import NetworkBuild
from harl.driver.run import Run
from harl.measure.profile import profile_of
from harl.results.recall import recall_of
from harl.runtime import arrays
from harl.runtime.executor import CpuNetwork
from harl.runtime.load import from_content
from harl.runtime.network import Network
from harl.runtime.signature import sizes_of


class TunedNetwork(Network):
    """A network whose outputs have been checked against the original's."""

    def __init__(
        self, build: NetworkBuild, run: Run, trials: list[Trial], stopped: str, fingerprint: bytes
    ) -> None:
        super().__init__(build.network._signature, None)
        self._network, self._fingerprint = build.network, fingerprint
        self.latency_s = build.latency_s
        """Seconds for one call, end to end. None if no device here could run it."""
        self.trials, self.work_dir = trials, run.log.folder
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

    def _outputs(self, values: Sequence[Any]) -> Any:
        return self._network._outputs(values)

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._network._run(inputs)

    @property
    def _can_profile(self) -> bool:
        return self._spec.at_hand and self._spec.rpc is None and self._spec.gpu is None
