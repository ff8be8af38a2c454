"""A network that TVM's virtual machine runs."""

import contextlib
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import tvm
from tvm import relax

from harl.core.dtypes import Array, carried, is_narrow
from harl.core.errors import HarlError
from harl.runtime import arrays, pool
from harl.runtime.cpu import require_architecture, require_instructions
from harl.runtime.cuda import load_runtime
from harl.runtime.gpu_call import GpuCall, gpu_of, torchs_device_kept
from harl.runtime.library import Library, Trailer
from harl.runtime.network import ALIGNMENT, Network
from harl.runtime.outputs import with_names
from harl.runtime.signature import FUNCTION, Signature
from harl.runtime.threads import VARIABLE, claim_threads

KEPT_FRAMES = 64


@dataclass(frozen=True)
class _Frame:
    """All that one call changes. Calls at the same time have one each."""

    main: Callable[..., tvm.runtime.Object]
    inputs: dict[int, tvm.runtime.Tensor] = field(default_factory=dict)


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

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        frame = None
        with contextlib.suppress(IndexError):
            frame = self._frames.pop()
        frame = frame or _Frame(self._main())
        try:
            tensors = [self._tensor(frame, n, carried(x)) for n, x in enumerate(inputs)]
            with self._in_pool():
                results = frame.main(*tensors)
            return self._restored([each.numpy() for each in arrays.flattened(results)])
        except (IndexError, ValueError) as error:
            raise HarlError(str(error)) from None
        finally:
            self._frames.append(frame)

    @contextlib.contextmanager
    def _in_pool(self) -> Iterator[None]:
        if (threads := self._pool) is None:
            yield
            return
        threads.enter(self._threads or -self._signature.target.get("num-cores", 1))
        try:
            yield
        finally:
            threads.leave()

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

    @cached_property
    def _is_plain(self) -> bool:
        """Whether its kernels take and give the caller's own types."""
        inputs, outputs = self._signature.inputs, self._signature.outputs
        dtypes = [each.dtype for each in inputs] + [each.dtype for each in outputs or ()]
        return outputs is not None and not any("complex" in t or is_narrow(t) for t in dtypes)

    def _tensor(self, frame: _Frame, number: int, array: Array) -> tvm.runtime.Tensor:
        """A copy is kept between calls: fresh pages cost a small network a tenth of its time."""
        plain = array.dtype.kind in "iuf" and array.flags.c_contiguous and array.flags.writeable
        if plain and self._gpu is None and array.size and not array.ctypes.data % ALIGNMENT:
            return tvm.runtime.from_dlpack(array)
        if (kept := frame.inputs.get(number)) is None or tuple(kept.shape) != array.shape:
            device = tvm.cpu() if self._gpu is None else tvm.cuda(self._gpu)
            kept = frame.inputs[number] = tvm.runtime.empty(array.shape, array.dtype.name, device)
        # NumPy copies, whatever the strides. PyTorch's copy would leave its threads spinning.
        return kept.copyfrom(array)

    def _main(self) -> Callable[..., tvm.runtime.Object]:
        """It raises if this machine can't run it."""
        if self._gpu is None:
            main: Callable[..., tvm.runtime.Object] = self._machine()["main"]
            return main
        try:
            return self._on_gpu(self._gpu)
        except HarlError as error:
            raise HarlError(
                f"This network is for a CUDA GPU, and TVM finds none here. {error} Export it."
            ) from None

    def _machine(self) -> relax.VirtualMachine:
        """Where a range has no end, TVM's pool would keep a buffer of each size that there was."""
        allocator = "pooled" if self._signature.is_bounded else "naive"
        return relax.VirtualMachine(self._module, tvm.cpu(), allocator)


class LoadedNetwork(RelaxNetwork):
    def __init__(self, file: Library, trailer: Trailer | None, threads: int | None) -> None:
        self._file, module = file, module_of(file)
        text = str(relax.VirtualMachine(module, tvm.cpu())[FUNCTION]())
        signature = Signature.parse(text, file.name)
        gpu = 0 if signature.target["kind"] == "cuda" else None
        super().__init__(lambda: module, signature, gpu, threads)
        brought = trailer.pool if trailer else b""
        if gpu is None and (brought or pool.is_at_hand()):
            pool.pool(brought).serve(file)
        elif gpu is None:
            claim_threads(threads or signature.target.get("num-cores", 1))
            warnings.warn(
                f"{file.name} brings no thread pool, and there is no C compiler to build one. It "
                f"runs on TVM's, which follows {VARIABLE} and hangs after a fork. Export it again.",
                stacklevel=3,
            )

    def __reduce__(self) -> tuple[object, ...]:
        return unpickled, (self._file.content(), self._threads)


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
    tvm.get_global_func("vm.builtin.memory_manager.clear")()
    if threads:
        threads.trim()
