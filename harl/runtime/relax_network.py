"""A network that TVM's virtual machine runs: a GPU's, or a file that can't run without TVM."""

import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from harl.core.dtypes import Array, carried
from harl.core.errors import HarlError
from harl.core.forks import between_forks
from harl.runtime import arrays, pool
from harl.runtime.arrays import ALIGNMENT
from harl.runtime.cpu import require_architecture, require_instructions
from harl.runtime.cuda import load_runtime
from harl.runtime.gpu_call import GpuCall, gpu_of, torchs_device_kept
from harl.runtime.library import Library, Trailer
from harl.runtime.network import Network
from harl.runtime.outputs import with_names
from harl.runtime.signature import FUNCTION, Signature
from harl.runtime.threads import VARIABLE, claim_threads

KEPT_FRAMES = 64
_FIRST_PROCESS = os.getpid()
_VIEWED = {"float32", "float64", "int32", "int64"}
_T = TypeVar("_T")


@dataclass(frozen=True)
class _Frame:
    """All that one call changes. Calls at the same time have one each."""

    main: Callable[..., tvm.runtime.Object]
    gpu: int | None
    inputs: dict[int, tvm.runtime.Tensor] = field(default_factory=dict)

    def tensor(self, array: Array, number: int) -> tvm.runtime.Tensor:
        """A copy is kept between calls: fresh pages cost a small network a tenth of its time."""
        is_plain = array.dtype.kind in "iuf" and array.flags.carray and array.size
        if is_plain and self.gpu is None and not arrays.address_of(array) % ALIGNMENT:
            return tvm_ffi.from_dlpack(array)
        array = carried(array)
        if (kept := self.inputs.get(number)) is None or tuple(kept.shape) != array.shape:
            device = tvm.cpu() if self.gpu is None else tvm.cuda(self.gpu)
            kept = self.inputs[number] = tvm.runtime.empty(array.shape, array.dtype.name, device)
        # NumPy copies, whatever the strides. PyTorch's copy would leave its threads spinning.
        return kept.copyfrom(array)


class RelaxNetwork(Network):
    """`module` is asked for at the first call."""

    def __init__(
        self,
        module: Callable[[], tvm.runtime.Module],
        signature: Signature,
        gpu: int | None,
        threads: int | None = None,
    ) -> None:
        super().__init__(signature, threads)
        self._make_module, self._gpu, self._on_gpus = module, gpu, dict[int, GpuCall]()
        self._frames = deque[_Frame](maxlen=KEPT_FRAMES)
        self._numbers = range(len(signature.inputs))
        self._pool_threads = threads or -signature.target.get("num-cores", 1)
        dtypes = {each.dtype for each in signature.outputs or ()}
        is_viewed = gpu is None and dtypes and dtypes <= _VIEWED
        self._copied = _through_view if is_viewed else tvm.runtime.Tensor.numpy

    def _outputs(self, values: Sequence[Any]) -> Any:
        if self._gpu is None:
            return super()._outputs(values)
        with torchs_device_kept():
            if not self._is_plain or (index := gpu_of(values)) is None:
                return super()._outputs(values)
            self._require_fit(values)
            call = self._on_gpu(index)
            results = call.for_torch(values) if arrays.is_torch(values[0]) else call(*values)
            return with_names(results, self._signature.outputs)

    def _require_runnable(self) -> None:
        self._main()

    @between_forks
    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            frame = self._frames.pop()
        except IndexError:
            frame = _Frame(self._main(), self._gpu)
        try:
            results = self._in_pool(frame.main, *map(frame.tensor, inputs, self._numbers))
            if self._is_plain and isinstance(results, tvm_ffi.Tensor):
                return [self._copied(results)]
            return self._restored(list(map(self._copied, arrays.flattened(results))))
        except (IndexError, ValueError) as error:
            if not hasattr(error, "__tvm_ffi_error__"):  # Such as a signal's handler raises.
                raise
            raise HarlError(str(error)) from None
        finally:
            self._frames.append(frame)

    def _in_pool(self, function: Callable[..., _T], *arguments: object) -> _T:
        if self._pool is None:
            return function(*arguments)
        return self._pool.run(self._pool_threads, function, *arguments)

    @cached_property
    def _pool(self) -> pool.Pool | None:
        return pool.pool() if self._gpu is None and pool.is_at_hand() else None

    @cached_property
    def _module(self) -> tvm.runtime.Module:
        """It raises if this machine's CPU can't run it."""
        if self._gpu is None:
            target = tvm.target.Target(self._signature.target)
            require_architecture(target.attrs.get("mtriple"))
            require_instructions(target)
            weakref.finalize(self._frames, _free_buffers, self._pool).atexit = False
        return self._make_module()

    def _on_gpu(self, index: int) -> GpuCall:
        if index not in self._on_gpus:
            with torchs_device_kept():
                self._on_gpus[index] = GpuCall(self._module, index)
        return self._on_gpus[index]

    def _main(self) -> Callable[..., tvm.runtime.Object]:
        """It raises if this machine can't run it."""
        if self._gpu is None:
            # Where a range has no end, TVM's pool would keep a buffer of each size there was.
            allocator = "pooled" if self._signature.is_bounded else "naive"
            machine = relax.VirtualMachine(self._module, tvm.cpu(), allocator)
            main: Callable[..., tvm.runtime.Object] = machine["main"]
            return main
        try:
            return self._on_gpu(self._gpu)
        except HarlError as error:
            raise HarlError(
                f"This network is for a CUDA GPU, and TVM finds none here. {error} Export it."
            ) from None


def _through_view(tensor: tvm.runtime.Tensor) -> Array:
    """`Tensor.numpy` takes several microseconds to look up its type."""
    return np.from_dlpack(tensor).copy()


class _Loaded:
    """A file as TVM has loaded it. All the networks of that file share it.

    A second load would point the same kernels at TVM's pool and allocator, in the middle of a call.
    """

    def __init__(self, file: Library, brought: bytes) -> None:
        self.file, self.module = file, module_of(file)
        text = str(relax.VirtualMachine(self.module, tvm.cpu())[FUNCTION]())
        self.signature = Signature.parse(text, file.name)
        self.gpu = 0 if self.signature.target["kind"] == "cuda" else None
        self.is_on_tvms_pool = self.gpu is None and not (brought or pool.is_at_hand())
        if self.gpu is None and not self.is_on_tvms_pool:
            pool.pool(brought).serve(file.path)


_LOADING, _LOADED = threading.RLock(), weakref.WeakValueDictionary[int, _Loaded]()


def _loaded_once(file: Library, trailer: Trailer | None) -> _Loaded:
    with _LOADING:
        loaded = _LOADED.get(file.identity) or _Loaded(file, trailer.pool if trailer else b"")
        return _LOADED.setdefault(file.identity, loaded)


class LoadedNetwork(RelaxNetwork):
    def __init__(self, file: Library, trailer: Trailer | None, threads: int | None) -> None:
        loaded = self._loaded = _loaded_once(file, trailer)
        super().__init__(lambda: loaded.module, loaded.signature, loaded.gpu, threads)
        self._file = file
        if loaded.is_on_tvms_pool:
            claim_threads(threads or loaded.signature.target.get("num-cores", 1))
            warnings.warn(
                f"{file.name} brings no thread pool, and there is no C compiler to build one. It "
                f"runs on TVM's, which follows {VARIABLE}. Export it again.",
                stacklevel=4,
            )

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        if self._loaded.is_on_tvms_pool and os.getpid() != _FIRST_PROCESS:
            return _thread_of(os.getpid()).submit(super()._run, inputs).result()
        return super()._run(inputs)

    def __reduce__(self) -> tuple[object, ...]:
        return unpickled, (self._file.content(), self._threads)


@cache
def _thread_of(_process: int) -> ThreadPoolExecutor:
    """TVM gives each thread a pool. That of the thread that forked has lost its workers."""
    return ThreadPoolExecutor(1)


@between_forks
def unpickled(content: bytes, threads: int | None) -> LoadedNetwork:
    file = Library.of(content, "The pickled network")
    return LoadedNetwork(file, file.checked(), threads)


def module_of(file: Library) -> tvm.runtime.Module:
    """Unlike one from `load_module`, it is unloaded when it is dropped."""
    load = tvm.get_global_func("ffi.Module.load_from_file.so")
    try:
        return load(file.path, "so")
    except RuntimeError as error:
        if "load_from_bytes.cuda" not in str(error):
            raise
    load_runtime()  # It holds CUDA kernels, and TVM has not found what they need.
    return load(file.path, "so")


def _free_buffers(threads: pool.Pool | None) -> None:
    """Those that are kept for reuse. Other networks allocate theirs again."""
    clear = tvm.get_global_func("vm.builtin.memory_manager.clear")
    clear.release_gil = False  # So no thread forks while the allocators are locked.
    clear()
    if threads:
        threads.trim()
