"""What `harl.tune_network` returns."""

from pathlib import Path

from harl.build.export import export_library
from harl.core.files import PathLike
from harl.core.trial import Trial
from harl.driver.network_build import NetworkBuild
from harl.driver.run import Run
from harl.graph.assembly import Weight
from harl.runtime.network import Network


class TunedNetwork(Network):
    """A network whose outputs have been checked against the original's."""

    def __init__(
        self,
        build: NetworkBuild,
        run: Run,
        trials: list[Trial],
        stopped: str,
        weights: list[Weight],
    ) -> None:
        vars(self).update(vars(build.network))
        self.latency_s = build.latency_s
        """Seconds for one call, end to end. None if no device here could run it."""
        self.trials, self.work_dir = trials, run.log.folder
        self._weights = weights
        self._for_export, self._spec = build.for_export, run.device
        self._name, self._shares, self._stopped = run.name, build.applied.shares, stopped

    def export(self, path: PathLike) -> Path:
        """Write one shared library, with the weights. `harl.load` and plain TVM both run it."""
        return export_library(self._for_export, path, self._spec)
