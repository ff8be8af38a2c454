"""`torch.compile(model, backend="harl")`."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from harl.core.errors import HarlError, suggestion
from harl.frontend.limits import Limits
from harl.frontend.threads import claim_threads
from harl.store import log
from harl.store.folder import unwritable, work_folder
from harl.tuning import tune_network

OPTIONS = (
    *("time_limit_s", "max_trials", "work_dir", "target"),
    *("seed", "verbose", "max_workers", "warm_start"),
)
TIME_LIMIT_S = 60.0
MAX_WEIGHT_SETS = 32
"""PyTorch gives one graph to all the layers of one class, if it compiles them one by one."""


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Each graph is tuned at its first call, once for all processes."""
    options = dict(options or {})
    for name in options.keys() - {*OPTIONS}:
        raise HarlError(
            f"The backend has no option {name!r}.{suggestion(str(name), OPTIONS)} "
            f"It has {', '.join(OPTIONS)}."
        )
    if Limits(options.get("time_limit_s"), options.get("max_trials")) == Limits():
        options["time_limit_s"] = TIME_LIMIT_S
    # Left to itself PyTorch would compile with, and inside, our own tracing.
    run: Callable[..., Any] = torch.compiler.disable(_Compiled(graph, options).run)  # type: ignore[no-untyped-call]
    return run


class _Compiled:
    def __init__(self, graph: torch.fx.GraphModule, options: dict[str, Any]) -> None:
        self._graph, self._options, self._eager = graph, options, False
        self._networks: dict[tuple[int, ...], tuple[object, Any, list[Any]]] = {}

    def run(self, *arguments: Any) -> Any:
        if not self._eager:
            try:
                network = self._network(arguments)
            except HarlError as error:
                self._eager = True
                warnings.warn(f"HARL leaves this graph to run eagerly. {error}", stacklevel=2)
            else:
                if _tracks_gradients(arguments):
                    return _WithGradients.apply(network, self._graph, *arguments)  # type: ignore[no-untyped-call]
                return _outputs(network, arguments)
        return self._graph(*arguments)

    def _network(self, arguments: Sequence[Any]) -> Any:
        """Weights are compiled in, so other weights mean another network."""
        weights = list(filter(_is_weight, arguments))
        key = tuple(map(id, weights))
        state = [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in weights]
        if key in self._networks:
            if self._networks[key][0] == state:
                return self._networks[key][1]
            if _tracks_gradients(arguments):
                raise HarlError("Its weights are being trained, and HARL compiles for inference.")
        elif len(self._networks) >= MAX_WEIGHT_SETS:
            raise HarlError(f"It has been called with over {MAX_WEIGHT_SETS} sets of weights.")
        self._networks[key] = state, self._tuned(arguments), weights
        return self._networks[key][1]

    def _tuned(self, arguments: Sequence[Any]) -> Any:
        if not all(isinstance(each, torch.Tensor) for each in arguments):
            raise HarlError("It has a dynamic dimension. Pass dynamic=False to torch.compile.")
        results: Any = self._graph.graph.output_node().args[0]
        values = [getattr(each, "meta", {}).get("example_value") for each in results]
        data = [each for each in arguments if not _is_weight(each)]
        if not data or not all(isinstance(each, torch.Tensor) for each in values):
            raise HarlError("It doesn't compute tensors from tensors.")
        options = {"verbose": False, **self._options}
        if any(each.is_cuda for each in arguments):
            options.setdefault("target", f"cuda:{data[0].device.index or 0}")
        folder = options["work_dir"] = self._folder(arguments)
        with _alone_in(folder):
            path = folder / log.FILE_NAME
            if path.exists() and any(entry["kind"] == "network" for entry in log.read(path)):
                options |= {"max_trials": 0, "time_limit_s": None}
            return tune_network(_Frozen(self._graph, arguments), data, **options)

    def _folder(self, arguments: Sequence[torch.Tensor]) -> Path:
        from tvm.target import codegen

        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "harl")
        kinds = [(tuple(each.shape), each.dtype, each.device.type) for each in arguments]
        # Without the variables' names, which follow the model's, and without any address.
        steps = [
            (node.target, torch.fx.node.map_arg((node.args, node.kwargs), lambda _: 0))
            for node in self._graph.graph.nodes
            if node.op != "placeholder"
        ]
        machine = codegen.llvm_get_system_cpu(), claim_threads(None), self._options.get("target")
        text = re.sub(r" at 0x[0-9a-f]+", "", repr((kinds, steps, machine)))
        parent = work_folder(self._options.get("work_dir") or cache, "")
        return work_folder(parent / hashlib.sha256(text.encode()).hexdigest()[:16], "")


class _Frozen(torch.nn.Module):
    """The graph, as a module that holds its weights."""

    def __init__(self, graph: torch.fx.GraphModule, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.training, graph.training = graph, False, False
        self.held = list(map(_is_weight, arguments))
        for index, each in enumerate(arguments):
            if self.held[index]:
                self.register_buffer(f"weight{index}", each.detach())

    def forward(self, *data: Any) -> Any:
        given = iter(data)
        places = enumerate(self.held)
        return self.graph(
            *(getattr(self, f"weight{i}") if held else next(given) for i, held in places)
        )


class _WithGradients(torch.autograd.Function):
    """Outside of `no_grad` a backward pass must still be right. It computes the graph again."""

    @staticmethod
    def forward(context: Any, network: Any, graph: Any, *arguments: Any) -> tuple[Any, ...]:
        context.graph = graph
        context.save_for_backward(*arguments)
        return _outputs(network, arguments)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        arguments = [a.detach().requires_grad_(a.requires_grad) for a in context.saved_tensors]
        with torch.enable_grad():
            pairs = zip(context.graph(*arguments), gradients, strict=True)
            live = [(output, gradient) for output, gradient in pairs if output.requires_grad]
            torch.autograd.backward([pair[0] for pair in live], [pair[1] for pair in live])
        return None, None, *(each.grad for each in arguments)


def _outputs(network: Any, arguments: Sequence[Any]) -> tuple[Any, ...]:
    outputs = network(*(each for each in arguments if not _is_weight(each)))
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _is_weight(value: Any) -> bool:
    """PyTorch marks a module's buffers as static."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def _tracks_gradients(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments)


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Processes that start together take turns: the first tunes, and the others find it done."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise unwritable(folder, error) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
