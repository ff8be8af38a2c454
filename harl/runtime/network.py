"""A compiled network, and `harl.load`."""

import contextlib
import os
import struct
import tempfile
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from harl.core.dtypes import Array, carried, is_narrow, restored
from harl.core.errors import HarlError, brief
from harl.core.files import typed_path
from harl.runtime import arrays
from harl.runtime.cpu import require_architecture, require_instructions
from harl.runtime.cuda import load_runtime
from harl.runtime.gpu_call import ALIGNMENT, GpuCall, gpu_of, torchs_device_kept
from harl.runtime.outputs import with_names
from harl.runtime.signature import FUNCTION, Input, Signature, sizes_of
from harl.runtime.threads import claim_threads, warn_of_threads

_ELF_HEADER = struct.Struct("<5s35xQ10xHH")


class Network:
    """A compiled network, with its weights."""

    def __init__(self, module: tvm.runtime.Module, signature: Signature, gpu: int | None) -> None:
        self._module, self._signature, self._gpu = module, signature, gpu
        self._lock, self._on_gpus = threading.Lock(), dict[int, GpuCall]()
        self._last_kinds: object = None
        self._inputs: dict[int, tvm.runtime.Tensor] = {}

    def __call__(self, *inputs: object, **named: object) -> Any:
        """Torch tensors give torch tensors, TVM's give TVM's, and others give NumPy arrays.

        One output comes bare, and several as a tuple that also has them under their names.
        """
        values = self._in_order(inputs, named)
        with contextlib.nullcontext() if self._gpu is None else torchs_device_kept():
            return self._outputs(values)

    def _outputs(self, values: Sequence[object]) -> Any:
        declared = self._signature.outputs
        if self._is_plain and self._gpu is not None and (index := gpu_of(values)) is not None:
            self._require_fit(values)
            call = self._on_gpu(index)
            results = call.for_torch(values) if arrays.is_torch(values[0]) else call(*values)
            return with_names(results, declared)
        pairs = zip(self._signature.inputs, values, strict=True)
        given = [arrays.to_numpy(value, f"The input for {each.name}") for each, value in pairs]
        self._require_fit(given)
        for wanted, array in zip(self._signature.inputs, given, strict=True):
            _require_rows(wanted, array)
        outputs = self._run(given)
        for like in values:
            if arrays.is_torch(like) or isinstance(like, tvm.runtime.Tensor):
                return with_names([arrays.like(like, each) for each in outputs], declared)
        return with_names(outputs, declared)

    def _require_fit(self, values: Sequence[Any]) -> None:
        if (kinds := [(each.shape, each.dtype) for each in values]) != self._last_kinds:
            sizes_of(self._signature.inputs, values)
            self._last_kinds = kinds

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        main = self._main
        with self._lock:
            tensors = [self._tensor(number, carried(x)) for number, x in enumerate(inputs)]
            try:
                results = main(*tensors)
            except (IndexError, ValueError) as error:
                raise HarlError(str(error)) from None
            return self._restored([each.numpy() for each in arrays.flattened(results)])

    def _restored(self, outputs: list[Array]) -> list[Array]:
        if (declared := self._signature.outputs) is None:
            return outputs
        return [restored(x, each.dtype) for x, each in zip(outputs, declared, strict=True)]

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

    def _tensor(self, number: int, array: Array) -> tvm.runtime.Tensor:
        """A copy is kept between calls: fresh pages cost a small network a tenth of its time."""
        plain = array.dtype.kind in "iuf" and array.flags.c_contiguous and array.flags.writeable
        if plain and self._gpu is None and array.size and not array.ctypes.data % ALIGNMENT:
            return tvm.runtime.from_dlpack(array)
        if (kept := self._inputs.get(number)) is None or tuple(kept.shape) != array.shape:
            kept = self._inputs[number] = tvm.runtime.empty(
                array.shape, array.dtype.name, self._device
            )
        # NumPy copies, whatever the strides. PyTorch's copy would leave its threads spinning.
        return kept.copyfrom(array)

    @cached_property
    def _device(self) -> tvm.runtime.Device:
        return tvm.cpu() if self._gpu is None else tvm.cuda(self._gpu)

    @cached_property
    def _main(self) -> Callable[..., tvm.runtime.Object]:
        """It raises if this machine can't run it."""
        if self._gpu is not None:
            try:
                return self._on_gpu(self._gpu)
            except HarlError as error:
                raise HarlError(
                    f"This network is for a CUDA GPU, and TVM finds none here. {error} Export it."
                ) from None
        target = tvm.target.Target(self._signature.target)
        require_architecture(target.attrs.get("mtriple"))
        if target.attrs.get("mcpu") != tvm.target.codegen.llvm_get_system_cpu():
            require_instructions(target)
        claim_threads(threads := int(target.attrs.get("num-cores", 1)))
        warn_of_threads("network", threads)
        main: Callable[..., tvm.runtime.Object] = self._machine()["main"]
        return main

    def _machine(self) -> relax.VirtualMachine:
        """Where a range has no end, TVM's pool would keep a buffer of each size that there was."""
        allocator = "pooled" if self._signature.is_bounded else "naive"
        return relax.VirtualMachine(self._module, tvm.cpu(), allocator)

    def _in_order(self, inputs: Sequence[object], named: dict[str, object]) -> list[object]:
        names = [each.name for each in self._signature.inputs]
        if not named.keys() <= {*names}:
            named = {_as_declared(name, names): value for name, value in named.items()}
        if len(inputs) > len(names) or set(named) != set(names[len(inputs) :]):
            given = ", ".join([f"{len(inputs)} by position", *named])
            raise HarlError(f"The network's inputs are {', '.join(names)}. It was given {given}.")
        declared = self._signature.declared_order or names
        if any(
            ours != theirs for ours, theirs in zip(names[: len(inputs)], declared, strict=False)
        ):
            warnings.warn(
                f"By position, the network takes {', '.join(names)}, as in the example. The "
                f"model's forward takes {', '.join(declared)}. Call it by name: net(**inputs).",
                stacklevel=3,
            )
        return [*inputs, *(named[name] for name in names[len(inputs) :])]


def load(path: str | os.PathLike[str]) -> Network:
    """A network that `export` has written. The file is a shared library: loading runs its code.

    It sets `TVM_NUM_THREADS` to the count that the network was tuned for, unless that is set.
    """
    if not isinstance(path, str | os.PathLike) or not typed_path(path).is_file():
        raise HarlError(f"There is no file {path}. Name one that net.export(...) has written.")
    try:
        module = _load_library(typed_path(path))
        text = str(relax.VirtualMachine(module, tvm.cpu())[FUNCTION]())
    except (RuntimeError, AttributeError, ValueError, OSError) as error:
        raise HarlError(
            f"{path} is not a network that HARL has exported for this kind of machine, or is "
            f"damaged ({brief(error)})."
        ) from None
    signature = Signature.parse(text, path)
    return Network(module, signature, 0 if signature.target["kind"] == "cuda" else None)


def _load_library(path: Path) -> tvm.runtime.Module:
    """The system's loader would crash on a cut file, and give an old one that had the same path."""
    with path.open("rb") as file:
        header = file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size)
    magic, sections_at, section_bytes, sections = _ELF_HEADER.unpack(header)
    if magic == b"\x7fELF\x02" and sections_at + section_bytes * sections > path.stat().st_size:
        raise ValueError("its end is missing")
    with tempfile.TemporaryDirectory(prefix="harl-") as folder:
        Path(folder, "library.so").symlink_to(path.absolute())
        try:
            return tvm_ffi.load_module(f"{folder}/library.so")
        except RuntimeError as error:
            if "load_from_bytes.cuda" not in str(error):
                raise
        load_runtime()  # It holds CUDA kernels, and TVM has not found what they need.
        return tvm_ffi.load_module(f"{folder}/library.so")


def _as_declared(name: str, declared: Sequence[str]) -> str:
    """An ONNX input also answers to the identifier that TVM makes of its name."""

    def identifier(text: str) -> str:
        text = text.replace(".", "_")
        return text if text[:1].isalpha() or text[:1] == "_" else f"input_{text}"

    return name if name in declared else next((d for d in declared if identifier(d) == name), name)


def _require_rows(wanted: Input, array: Array) -> None:
    if wanted.rows is not None and not 0 <= array.min() <= array.max() < wanted.rows:
        raise HarlError(
            f"{wanted.name} holds values from {array.min()} to {array.max()}, and looks up a "
            f"table of {wanted.rows} rows."
        )
