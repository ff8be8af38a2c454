"""`harl.jit`. Dynamo traces the function, and guards all that it reads."""

from __future__ import annotations

import functools
import inspect
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list

from harl.core.errors import HarlError, brief
from harl.core.json_lines import Json
from harl.torch_backend.budget import NO_TRIAL
from harl.torch_backend.compiled import CompiledGraph
from harl.torch_backend.gradients import is_transformed
from harl.torch_backend.options import OPTIONS, Setup, checked

TIME_LIMIT_S = 30.0
MOST_GRAPHS = 256
"""Of one function. Each set of shapes and Python values has its own."""
_COMPILING = threading.RLock()


def jit(function: Callable[..., Any] | None = None, /, **options: Json) -> Callable[..., Any]:
    """Compile a PyTorch function, and its backward pass where gradients are needed.

    Write `@harl.jit`, or `@harl.jit(time_limit_s=20)`. The function is tuned at its first call, for
    30 s by default, and later processes find it compiled. Inputs of other shapes get the cost
    model's first choice, with no trial. Tensors that it reads from elsewhere are read at each call.

    Args:
        options: `time_limit_s`, `max_trials`, `work_dir`, `target`, `seed`, `verbose`,
            `max_workers`, `warm_start`, `tolerance` and `cache`, as `tune_network` takes them.

    Raises:
        HarlError: At a call, for what can't be compiled. It names the operator and its line.
    """
    known = [each for each in OPTIONS if each != "freeze"]
    options = checked({"verbose": True, **options}, "harl.jit", known, TIME_LIMIT_S)
    if function is None:
        return functools.partial(jit, **options)
    if not callable(function):
        raise HarlError(f"harl.jit takes a function, not {function!r}. Its options go by name.")
    tracer, is_compiling = _Tracer(function, options), torch.compiler.is_compiling

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():  # It becomes part of the caller's graph.
            return function(*args, **kwargs)
        # Dynamo's own way in would take longer than a small kernel, so its guards are asked here.
        scope = {"function": function, "args": args, "kwargs": kwargs}
        for guards, hold, body in tracer.graphs:
            if guards.cache_entry is not None and hold(scope):
                return body(function, args, kwargs)
        return tracer.traced(args, kwargs)

    call.__harl_original__ = function  # type: ignore[attr-defined]
    return call


def _entry(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return function(*args, **kwargs)


class _Tracer:
    def __init__(self, function: Callable[..., Any], options: Mapping[str, Json]) -> None:
        self._function, self._options = function, options
        self._name = getattr(function, "__name__", type(function).__name__)
        self.entry = types.FunctionType(
            _entry.__code__.replace(), {"__name__": __name__, "__builtins__": __builtins__}
        )
        """Dynamo keeps its graphs with a function's code, so each has a copy of its own."""
        self.graphs: list[tuple[Any, Callable[[object], bool], Callable[..., Any]]] = []
        """Each one's guards, their test, and Dynamo's code. Lapsed guards have no `cache_entry`."""
        self._is_tuned = False

    def traced(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if is_transformed():
            return self._function(*args, **kwargs)
        from torch._dynamo import config, exc

        self._require_bound(args, kwargs)
        limits = {"cache_size_limit": MOST_GRAPHS, "accumulated_cache_size_limit": MOST_GRAPHS}
        limits |= {name: False for name in ["record_runtime_overhead"] if hasattr(config, name)}
        with _COMPILING, config.patch(limits):
            if len(_debug_get_cache_entry_list(self.entry.__code__)) >= MOST_GRAPHS:
                raise HarlError(
                    f"{self._name} has been compiled for {MOST_GRAPHS} sets of shapes and Python "
                    "values, which is the most. Pass a number that varies as a tensor. For shapes "
                    'that vary, use torch.compile(backend="harl", dynamic=True).'
                )
            compiled = torch.compile(
                self.entry, backend=self._backend, fullgraph=True, dynamic=False
            )
            try:
                found = compiled(self._function, args, kwargs)
            except exc.TorchDynamoException as error:
                raise self._refusal(error) from None
            self._note_graphs()
        return found

    @functools.cached_property
    def _backend(self) -> Callable[..., object]:
        """Dynamo tells backends apart by their identity."""

        def backend(graph: torch.fx.GraphModule, examples: Sequence[torch.Tensor]) -> object:
            options = {**self._options, **(NO_TRIAL if self._is_tuned else {})}
            compiled = CompiledGraph(graph, examples, Setup(options, self._name))
            self._is_tuned = True
            return compiled.run

        return backend

    def _note_graphs(self) -> None:
        """They run outside of Dynamo, so their graphs need no wrapper that switches it off."""
        scope = {
            name: getattr(value, "_torchdynamo_orig_callable", value)
            if name.startswith("__compiled_fn")
            else value
            for name, value in self.entry.__globals__.items()
        }
        self.graphs = [
            (x.guard_manager, x.guard_manager.root.check, types.FunctionType(x.code, scope))
            for x in _debug_get_cache_entry_list(self.entry.__code__)
            if x.code is not None
        ]

    def _require_bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if inspect.isfunction(self._function):
            signature = inspect.signature(self._function, follow_wrapped=False)
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                names = ", ".join(signature.parameters)
                raise HarlError(f"{self._name}({names}) can't be called so: {error}.") from None

    def _refusal(self, error: Exception) -> HarlError:
        if isinstance(inner := getattr(error, "inner_exception", error), HarlError):
            return inner
        frames = getattr(error, "real_stack", None) or []
        own = [x for x in frames if not x.filename.startswith((torch.__path__[0], __file__))]
        at = f", at line {own[-1].lineno} of {own[-1].filename} ({own[-1].line})" if own else ""
        lines = [each.strip() for each in str(error).partition("\n\n")[0].splitlines()]
        said = [each.removeprefix("Explanation: ") for each in lines if "Explanation: " in each]
        cause = brief(inner) if inner is not error else (said or lines)[0]
        return HarlError(f"harl.jit can't compile {self._name}{at}: {cause}")
