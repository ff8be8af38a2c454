"""What `harl.tune_network` and `harl.load` return."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from harl.build.export import export_library, load_library
from harl.core.dtypes import Array, carried, numpy_dtype, restored
from harl.core.errors import HarlError, brief
from harl.core.paths import typed_path
from harl.core.trial import Trial
from harl.runtime import arrays
from harl.runtime.outputs import with_names
from harl.runtime.signature import FUNCTION, Input, Signature
from harl.runtime.threads import claim_threads, warn_of_threads
from harl.targets.cpu import local_target
from harl.targets.device import Site


@dataclass(frozen=True)
class Share:
    """One distinct subgraph's part in a network."""

    name: str
    task: str | None
    calls: int
    latency_s: float | None


class Network:
    """A compiled network, with its weights."""

    def __init__(self, module: tvm.runtime.Module, signature: Signature, site: Site) -> None:
        self._module, self._signature, self._site = module, signature, site
        self._lock, self._main = threading.Lock(), None

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Torch tensors give torch tensors, TVM's give TVM's, and others give NumPy arrays.

        One output comes bare, and several as a tuple that also has them under their names.
        """
        values, declared = self._in_order(inputs, named), self._signature.outputs
        outputs = self._run(
            [_array(*each) for each in zip(self._signature.inputs, values, strict=True)]
        )
        for like in values:
            if arrays.is_torch(like) or isinstance(like, tvm.runtime.Tensor):
                outputs = [arrays.like(like, each) for each in outputs]
                break
        return with_names(outputs, declared)

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        main = self._start()
        with self._lock:
            # NumPy copies, whatever the strides. PyTorch's copy would leave its threads spinning.
            for tensor, array in zip(self._inputs, inputs, strict=True):
                tensor.copyfrom(carried(array))
            try:
                results = main(*self._inputs)
            except IndexError as error:
                raise HarlError(str(error)) from None
            return self._restored([each.numpy() for each in arrays.flattened(results)])

    def _restored(self, outputs: list[Array]) -> list[Array]:
        if (declared := self._signature.outputs) is None:
            return outputs
        return [restored(x, each.dtype) for x, each in zip(outputs, declared, strict=True)]

    @cached_property
    def _inputs(self) -> list[tvm.runtime.Tensor]:
        """Kept between calls: touching fresh pages costs a small network a tenth of its time."""
        likes = [carried(np.empty(i.shape, numpy_dtype(i.dtype))) for i in self._signature.inputs]
        return [tvm.runtime.empty(each.shape, each.dtype.name, self._device) for each in likes]

    @cached_property
    def _device(self) -> tvm.runtime.Device:
        return tvm.cpu() if self._site.gpu is None else tvm.cuda(self._site.gpu)

    def _start(self) -> Any:
        """Its main function. It raises if this machine can't run it."""
        if self._main is None:
            self._main = self._loaded()
        return self._main

    def _loaded(self) -> Any:
        site = self._site
        if site.gpu is not None and not self._device.exist:
            raise HarlError("This network is for a CUDA GPU, and TVM finds none here. Export it.")
        if site.gpu is None:
            local_target(self._signature.target, site.threads)  # It raises for another CPU.
            claim_threads(site.threads)
            warn_of_threads("network", site.threads)
        return relax.VirtualMachine(self._module, self._device)["main"]

    def _in_order(self, inputs: Sequence[Any], named: dict[str, Any]) -> list[Any]:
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


class TunedNetwork(Network):
    """A network whose outputs have been checked against the original's."""

    def __init__(
        self,
        network: Network,
        for_export: tvm.runtime.Module,
        name: str,
        latency_s: float | None,
        trials: list[Trial],
        work_dir: Path,
        shares: list[Share],
        stopped: str,
    ) -> None:
        vars(self).update(vars(network))
        self._for_export = for_export
        self.latency_s = latency_s
        """Seconds for one call, end to end. None if no device here could run it."""
        self.trials, self.work_dir = trials, work_dir
        self._name, self._shares, self._stopped = name, shares, stopped

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write one shared library, with the weights. `harl.load` and plain TVM both run it."""
        return export_library(self._for_export, path, self._site)


def load(path: str | os.PathLike[str]) -> Network:
    """A network that `export` has written. The file is a shared library: loading runs its code.

    It sets `TVM_NUM_THREADS` to the count that the network was tuned for, unless that is set.
    """
    if not isinstance(path, str | os.PathLike) or not typed_path(path).is_file():
        raise HarlError(f"There is no file {path}. Name one that net.export(...) has written.")
    try:
        module = load_library(typed_path(path))
        text = str(relax.VirtualMachine(module, tvm.cpu())[FUNCTION]())
    except (RuntimeError, AttributeError, ValueError, OSError) as error:
        raise HarlError(
            f"{path} is not a network that HARL has exported for this kind of machine, or is "
            f"damaged ({brief(error)})."
        ) from None
    signature = Signature.parse(text, path)
    target = tvm.target.Target(signature.target)
    site = Site(target, gpu=0 if target.kind.name == "cuda" else None)
    return Network(module, signature, site)


def _as_declared(name: str, declared: Sequence[str]) -> str:
    """An ONNX input also answers to the identifier that TVM makes of its name."""

    def identifier(text: str) -> str:
        text = text.replace(".", "_")
        return text if text[:1].isalpha() or text[:1] == "_" else f"input_{text}"

    return name if name in declared else next((d for d in declared if identifier(d) == name), name)


def _array(wanted: Input, value: Any) -> Array:
    array = arrays.to_numpy(value, f"The input for {wanted.name}")
    arrays.require_like(array, wanted.name, wanted.shape, wanted.dtype)
    if wanted.rows is not None and not 0 <= array.min() <= array.max() < wanted.rows:
        raise HarlError(
            f"{wanted.name} holds values from {array.min()} to {array.max()}, and looks up a "
            f"table of {wanted.rows} rows."
        )
    return array
