"""The timing worker of one session. The data stays on the board, and is compared there."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import tvm
from tvm.runtime import Tensor

from harl.core.dtypes import Array
from harl.measure.check import safe_bounds
from harl.measure.local_worker import LocalWorker
from harl.measure.probes import Probe
from harl.measure.rpc.connection import Connection
from harl.measure.rpc.tracker import Grant
from harl.measure.timing_worker import Setup
from harl.targets.device_info import BoardInfo


class RemoteTimingWorker(LocalWorker):
    def __init__(self, setup: Setup, marker: Path, grant: Grant, expiry_s: float) -> None:
        self._board = Connection(grant, expiry_s)
        super().__init__(replace(setup, pool=b""), marker)
        self._far, self._pool = True, setup.pool
        # `copyto` refuses to copy between a board's main memory and its GPU.
        self._copy = self._board.remote.get_function("runtime.TVMTensorCopyFromTo")

    def begin(self, guard: Path | None) -> BoardInfo:
        setup = self._setup
        info = self._board.begin(guard, None if setup.kind == "cpu" else setup.index)
        if self._pool:
            self._board.use_pool(self._pool, setup.threads)
        elif setup.kind == "cpu" and info.threads > setup.threads:
            self._board.use_threads(setup.threads)
        return info

    def watched(self, seconds: float, method: str, *arguments: object) -> object:
        """Call a method, while the board itself sees to it that no kernel hangs."""
        self._board.watch(seconds)
        result = getattr(self, method)(*arguments)
        self._board.watch(0)
        return result

    def ping(self) -> None:
        self._board.watch(0)

    def close(self) -> None:
        self._board.close()

    def ready(self) -> None:
        if self._tensors:
            return
        super().ready()
        self._fresh: dict[Probe, list[Tensor]] = {}
        self._bounds: dict[tuple[Probe, int], list[Tensor]] = {}
        for probe in self._answers or [self._timed_on]:
            self._fresh[probe] = [self._held(*each) for each in enumerate(self._inputs.of(probe))]
            for i, expected in self._answers.get(probe, {}).items():
                bounds = safe_bounds(expected, self._setup.precision)
                self._bounds[probe, i] = [self._held(i, each) for each in bounds]
        on_cpu = self._setup.kind == "cpu"
        self._readable = [t if on_cpu else self._held(i) for i, t in enumerate(self._tensors)]

    def _held(self, index: int, values: Array | None = None) -> Tensor:
        """A tensor like an argument, in the board's main memory."""
        argument = self._setup.arguments[index]
        tensor = tvm.runtime.empty(argument.shape, argument.dtype, self._board.remote.cpu())
        return tensor if values is None else tensor.copyfrom(values)

    def _open_device(self) -> tvm.runtime.Device:
        return self._board.remote.device(self._setup.kind, self._setup.index)

    def _open(self, library: Path) -> tvm.runtime.Module:
        return self._board.load(library)

    def _starts(self, probe: Probe) -> Sequence[Array]:
        """The board has them."""
        return []

    def _reset(self, probe: Probe, index: int, starts: Sequence[Array]) -> None:
        self._copy(self._fresh[probe][index], self._tensors[index])

    def _fault(self, probe: Probe, index: int, starts: Sequence[Array]) -> str | None:
        """Only an output that the board can't vouch for is fetched."""
        tensor, readable = self._tensors[index], self._readable[index]
        if readable is not tensor:
            self._copy(tensor, readable)
            self._device.sync()
        bounds = self._bounds.get((probe, index), [self._fresh[probe][index]])
        sizes = self._initial[index].nbytes, self._initial[index].itemsize
        if not self._board.outside(readable, bounds[0], bounds[-1], *sizes):
            return None
        self._board.watch(0)
        return super()._fault(probe, index, self._inputs.of(probe))
