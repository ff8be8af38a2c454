"""The worker processes of the Ansor host, which check and time what its builder has made."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import tvm
from tvm import auto_scheduler
from tvm.auto_scheduler.measure import BuildResult
from tvm.auto_scheduler.utils import request_remote

from harl.build.workers import ForkServer
from harl.core.dtypes import Array
from harl.core.errors import HarlError
from harl.kernels.program import Program
from harl.measure.probes import Probe
from harl.measure.timing_worker import Call, Device, Kernel, Module, Setup, Tensor, TimingWorker
from harl.search_policies.ansor.layouts import Permutation, permutations_of
from harl.search_policies.ansor.reader import program_of


@functools.cache
def server() -> ForkServer:
    """One serves the whole process, and ends with it."""
    return ForkServer(__name__, "harl.search_policies.ansor.expansion")


class Board(NamedTuple):
    """The arguments of `request_remote`."""

    key: str
    host: str
    port: int
    priority: int
    timeout_s: int


@dataclass(frozen=True)
class BuiltState(Kernel):
    permutations: tuple[Permutation, ...] = ()


def kernel_of(task: auto_scheduler.SearchTask, built: BuildResult) -> Kernel | str:
    """With a copy of the artifact, since a runner deletes that. Or why there is none."""
    try:
        copy = server().new_path(Path(built.filename).suffix)
        permutations = permutations_of(task, built.args)
        shutil.copy(built.filename, copy)
        return BuiltState(copy.name, copy, permutations=permutations)
    except (OSError, HarlError) as error:
        return f"load: {error}"


def discard(built: BuildResult) -> None:
    """As a stock runner does. A builder makes a temporary folder for each artifact."""
    if (artifact := Path(built.filename)).is_file():
        artifact.unlink()
        with contextlib.suppress(OSError):
            artifact.parent.rmdir()


def kind_of(target: tvm.target.Target) -> str:
    return "cpu" if target.kind.name in ("llvm", "c") else str(target.kind.name)


class AnsorWorker(TimingWorker):
    def __init__(self, setup: Setup, marker: Path, board: Board | None = None) -> None:
        self._remote = request_remote(*board) if board else None
        super().__init__(setup, marker)
        self._far |= board is not None
        self._permuted: dict[Permutation, Tensor] = {}

    def _open_device(self) -> Device:
        return (self._remote or tvm).device(self._setup.kind, self._setup.index)

    def _open(self, library: Path) -> Module:
        if self._remote is not None:
            self._remote.upload(str(library))
            return self._remote.load_module(library.name)
        module = tvm.runtime.load_module(str(library))
        Path(f"{library}.so").unlink(missing_ok=True)  # TVM has linked an archive into that.
        return module

    def _entry(self, module: Module) -> Callable[..., object]:
        entry: Callable[..., object] = module.entry_func
        return entry

    def _empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return tvm.nd.empty(shape, dtype, self._device)

    def _program(self, source_json: str) -> Program:
        return program_of(auto_scheduler.ComputeDAG(tvm.ir.load_json(source_json)))

    def _start(self, probe: Probe, starts: Sequence[Array]) -> None:
        super()._start(probe, starts)
        self._values, self._permuted = starts, {}

    def _given(self, call: Call) -> list[Tensor]:
        tensors = super()._given(call)
        for each in getattr(call[0], "permutations", ()):
            if each not in self._permuted:
                values = self._values[each.number].reshape(each.split).transpose(each.order)
                dtype = self._setup.arguments[each.number].dtype
                self._permuted[each] = self._empty(values.shape, dtype).copyfrom(values)
            tensors[each.number] = self._permuted[each]
        return tensors
