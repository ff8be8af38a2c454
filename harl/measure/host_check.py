"""The output check of `harl.tune`, for kernels that another tuner builds and times."""

import contextlib
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import tvm

from harl.build.compiler import library_from
from harl.build.pool import BuildPool
from harl.build.workers import ForkServer, WorkerError
from harl.core.errors import HarlError
from harl.core.hardware import usable_cores
from harl.measure.arguments import arguments_of
from harl.measure.device_runner import DeviceRunner, KernelError
from harl.measure.devices import device_for, fleet_for
from harl.measure.fleet import Fleet
from harl.measure.local_worker import LocalWorker
from harl.measure.reference import Reference
from harl.measure.settings import BOARDS, TIMEOUTS
from harl.measure.timing_worker import Kernel
from harl.targets.cpu import local_target
from harl.targets.device import DeviceSpec
from harl.targets.hardware import config_of
from harl.targets.rpc import Rpc


class Checkers:
    """The workers and the devices that the tasks of one call share."""

    def __init__(self) -> None:
        self._devices: dict[tuple[str, Rpc | None], DeviceSpec | HarlError] = {}

    @cached_property
    def pool(self) -> BuildPool:
        return BuildPool(ForkServer(LocalWorker.__module__))

    def device(self, target: tvm.target.Target, rpc: Rpc | None) -> DeviceSpec:
        """This machine if it can run the target, and else the boards."""
        if (key := (str(target), rpc)) not in self._devices:
            try:
                self._devices[key] = self._found(target, rpc)
            except HarlError as error:
                self._devices[key] = error
        if isinstance(found := self._devices[key], HarlError):
            raise found
        return found

    def _found(self, target: tvm.target.Target, rpc: Rpc | None) -> DeviceSpec:
        config = config_of(target)
        if target.kind.name == "llvm":
            try:
                # `device_for` would set TVM_NUM_THREADS, and so change the caller's own timings.
                threads = min(max(int(config.get("num-cores", 1)), 1), usable_cores())
                return DeviceSpec(local_target(config, threads))
            except HarlError:
                if rpc is None:
                    raise
        return device_for(config, rpc, self.pool.server, _say, time.monotonic() + BOARDS.visit_s)


class HostCheck:
    """One task's. Making it runs the unscheduled program, or raises `HarlError` with the cause."""

    def __init__(
        self, checkers: Checkers, mod: tvm.IRModule, target: tvm.target.Target, rpc: Rpc | None
    ) -> None:
        self._pool, self._target = checkers.pool, target
        with tvm.transform.PassContext():  # The caller's passes are among what is checked.
            self._device = checkers.device(target, rpc)
            reference = Reference(self._pool, self._device, mod, arguments_of(mod), thorough=True)
        self._setup = reference.setup()

    def faults(self, kernels: Sequence[tuple[tvm.IRModule, Path | None]]) -> list[str | None]:
        """What is wrong with each module's kernel. One that has no artifact is built here."""
        libraries = [self._library(*each) for each in kernels]
        fleet = fleet_for(self._pool.server, self._device, self._setup, _say)
        with contextlib.closing(fleet):  # The host's runner needs the boards next.
            return [each if isinstance(each, str) else _fault(fleet, each) for each in libraries]

    def _library(self, mod: tvm.IRModule, artifact: Path | None) -> Path | str:
        if artifact is not None:
            # A builder may write a format that only its own runner can load.
            with contextlib.suppress(OSError, RuntimeError, WorkerError):
                library = self._pool.server.new_path(".so")
                library_from(artifact, library, self._device.linker)
                return library
        with tvm.transform.PassContext():
            device = replace(self._device, target=self._target)
            (built,) = self._pool.build([mod], device, TIMEOUTS.long_build_s)
        return built.failure.reason if built.failure else built.path


def _fault(fleet: Fleet, library: Path) -> str | None:
    work = partial(DeviceRunner.check, kernel=Kernel(library.name, library))
    try:
        ran = fleet.run_last(work, time.monotonic() + BOARDS.visit_s)
    except KernelError as error:
        return error.failure.reason
    finally:
        library.unlink(missing_ok=True)
    return "no board was free to check its output" if ran is None else None


def _say(text: str) -> None:
    warnings.warn(text, stacklevel=2)
