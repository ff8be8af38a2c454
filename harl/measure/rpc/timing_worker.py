"""The timing worker of one lease. The data stays on the board, and is compared there."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tvm

from harl.core.dtypes import Array
from harl.measure.check import safe_bounds
from harl.measure.rpc.connection import Session
from harl.measure.rpc.tracker import Grant
from harl.measure.timing_worker import Rig, Setup
from harl.targets.device_info import BoardFacts


class BoardRig(Rig):
    def __init__(self, setup: Setup, grant: Grant, expiry_s: float) -> None:
        super().__init__(setup)
        self._session = Session(grant, expiry_s)
        self._device = self._session.remote.device(setup.device, setup.index)
        self._far = True
        # `copyto` refuses to copy between a board's main memory and its GPU.
        self._copy = self._session.remote.get_function("runtime.TVMTensorCopyFromTo")

    def begin(self, guard: Path) -> BoardFacts:
        setup = self._setup
        facts = self._session.begin(guard, None if setup.device == "cpu" else setup.index)
        if setup.device == "cpu" and facts.threads > setup.threads:
            self._session.use_threads(setup.threads)
        return facts

    def watched(self, seconds: float, method: str, *arguments: object) -> Any:
        """Call a method, while the board itself sees to it that no kernel hangs."""
        self._session.watch(seconds)
        result = getattr(self, method)(*arguments)
        self._session.watch(0)
        return result

    def ping(self) -> None:
        self._session.watch(0)

    def close(self) -> None:
        self._session.close()

    def ready(self) -> None:
        if self._tensors:
            return
        super().ready()
        assert self._expected is not None
        self._fresh = [self._held(i, values) for i, values in enumerate(self._initial)]
        self._bounds = []
        for i, expected in enumerate(self._expected):
            if expected is self._initial[i]:
                self._bounds.append([self._fresh[i]] * 2)
            else:
                bounds = [self._held(i, b) for b in safe_bounds(expected, self._setup.precision)]
                self._bounds.append([bounds[0], bounds[-1]])
        on_cpu = self._setup.device == "cpu"
        self._readable = [t if on_cpu else self._held(i) for i, t in enumerate(self._tensors)]

    def _held(self, index: int, values: Array | None = None) -> Any:
        """A tensor like an argument, in the board's main memory."""
        argument = self._setup.arguments[index]
        tensor = tvm.runtime.empty(argument.shape, argument.dtype, self._session.remote.cpu())
        return tensor if values is None else tensor.copyfrom(values)

    def _open(self, kernel: Path) -> Any:
        return self._session.load(kernel)

    def _reset(self, index: int) -> None:
        self._copy(self._fresh[index], self._tensors[index])

    def _fault(self, index: int, expected: Array) -> str | None:
        """Only an output that the board can't vouch for is fetched."""
        tensor, readable = self._tensors[index], self._readable[index]
        if readable is not tensor:
            self._copy(tensor, readable)
            self._device.sync()
        sizes = expected.nbytes, expected.itemsize
        if not self._session.outside(readable, *self._bounds[index], *sizes):
            return None
        self._session.watch(0)
        return super()._fault(index, expected)
