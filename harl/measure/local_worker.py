"""The timing worker of TVM 0.27, on this machine."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import tvm
import tvm_ffi
from tvm.runtime import Device, Module, Tensor
from tvm_ffi.serialization import from_json_graph_str

from harl.measure.neighbour import Neighbour
from harl.measure.timing_worker import Setup, TimingWorker
from harl.runtime.cuda import local_gpu
from harl.runtime.pool import pool

if TYPE_CHECKING:
    from harl.kernels.program import Program


class LocalWorker(TimingWorker):
    def __init__(self, setup: Setup, marker: Path) -> None:
        super().__init__(setup, marker)
        if setup.pool:
            pool(setup.pool).enter(setup.threads)

    def _open_device(self) -> Device:
        return tvm.cpu() if self._setup.kind == "cpu" else local_gpu(self._setup.index)

    def _open(self, library: Path) -> Module:
        module = tvm_ffi.load_module(str(library), keep_module_alive=False)
        if self._setup.pool:
            pool().serve(str(library))
        return module

    def _neighbour(self, arguments: Sequence[int]) -> Callable[[], object]:
        if not self._setup.neighbour:
            return super()._neighbour(arguments)
        own = [(self._tensors[n], self._setup.arguments[n]) for n in arguments]
        places = [(tensor.data_ptr(), each.bytes) for tensor, each in own if not each.weight]
        return self._loaded_neighbour.writing(places)

    @functools.cached_property
    def _loaded_neighbour(self) -> Neighbour:
        return Neighbour(self._setup.neighbour)

    def _entry(self, module: Module) -> Callable[..., object]:
        main: Callable[..., object] = module.main
        return main

    def _empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return tvm.runtime.empty(shape, dtype, self._device)

    def _program(self, source_json: str) -> "Program":
        from harl.tir.reader.functions import program_of  # Other workers are spared the import.

        return program_of(from_json_graph_str(source_json)["main"])
