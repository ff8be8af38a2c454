"""`torch.compile(model, backend="harl")`.

AOTAutograd makes each graph functional, and gives its mutations and aliases back round it.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from harl.core.errors import HarlError, suggestion
from harl.core.json_lines import Json
from harl.core.limits import Limits
from harl.torch_backend.budget import SharedTime
from harl.torch_backend.gradients import WithGradients, is_transformed, tracks_gradients
from harl.torch_backend.parts import Part

OPTIONS = (
    *("time_limit_s", "max_trials", "work_dir", "target"),
    *("seed", "verbose", "max_workers", "warm_start", "tolerance", "cache", "freeze"),
)
TIME_LIMIT_S = 60.0


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[torch.Tensor],
    options: Mapping[str, Json] | None = None,
    mode: str | None = None,
) -> Callable[..., object]:
    """Each graph is tuned at its first call, once for all processes."""
    options = dict(options or {})
    for name in options.keys() - {*OPTIONS}:
        raise HarlError(
            f"The backend has no option {name!r}.{suggestion(str(name), OPTIONS)} "
            f"It has {', '.join(OPTIONS)}."
        )
    if options.get("freeze") not in (None, True, False):
        raise HarlError(f"freeze must be True or False, not {options['freeze']!r}.")
    if Limits(options.get("time_limit_s"), options.get("max_trials")) == Limits():
        options["time_limit_s"] = TIME_LIMIT_S
    compiled = _Compiled(graph, example_inputs, options)
    # Left to itself PyTorch would compile with, and inside, our own tracing.
    run: Callable[..., object] = torch.compiler.disable(compiled.run)  # type: ignore[no-untyped-call]
    return run


class _Compiled:
    def __init__(
        self,
        graph: torch.fx.GraphModule,
        examples: Sequence[torch.Tensor],
        options: dict[str, Json],
    ) -> None:
        from torch._functorch.aot_autograd import aot_module_simplified

        from harl.graph.importers.pytorch.aliases import (
            declare_views,
            eager_aliases,
            with_fresh_results,
        )
        from harl.graph.importers.pytorch.translator import decompositions
        from harl.torch_backend.dimensions import assume_alike

        self._graph, self._options, self._trains = graph, options, tracks_gradients(examples)
        self._warning: str | None = None
        self._parts: list[Part] = []
        self._run: Callable[..., object] | None = None
        self._eager = False
        mode: Any = torch._guards.TracingContext.get().fake_mode
        assume_alike(graph)
        declare_views(graph)
        inputs = list(examples)
        for number, node in enumerate(graph.graph.find_nodes(op="placeholder")):
            if self._trains and isinstance(inputs[number], torch.Tensor):
                inputs[number] = mode.from_tensor(node.meta["example_value"].detach())
        with eager_aliases():
            table = with_fresh_results(decompositions().materialize())
            run = aot_module_simplified(graph, inputs, self._compile, decompositions=table)
        self._run = run if self._parts and not self._eager else None

    def run(self, *arguments: torch.Tensor) -> object:
        if self._warning is not None:
            warnings.warn(self._warning, stacklevel=2)
            self._warning = None
        if self._run is None or is_transformed() or all(part.is_eager for part in self._parts):
            return self._graph(*arguments)
        if not self._trains:
            return self._run(*arguments)
        for part in self._parts:
            part.trains = True
        return WithGradients.apply(self._run, self._graph, *arguments)  # type: ignore[no-untyped-call]

    def _leave(self, reason: str) -> None:
        self._warning, self._eager = f"HARL leaves this graph to run eagerly. {reason}", True

    def _compile(self, gm: torch.fx.GraphModule, example_inputs: Sequence[object]) -> object:
        from harl.torch_backend import splitting
        from harl.torch_backend.dimensions import Dimensions

        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        changed = set(metadata.mutated_inp_runtime_indices)
        if self._trains and (changed or not splitting.can_be_repeated(gm)):
            self._leave(
                "It tracks gradients, and changes a tensor in place, returns views or draws random "
                "numbers. Call it under torch.no_grad()."
            )
        dimensions = Dimensions(gm)
        whole, names, refusals = splitting.split(gm, dimensions.symbols)
        if refusals and not self._eager:
            reasons = " ".join(dict.fromkeys(f"{r.origin.operator} {r.reason}." for r in refusals))
            self._warning = f"HARL leaves some operators of this graph to run eagerly. {reasons}"
        modules = {name: getattr(whole, name) for name in names}
        time = SharedTime(self._options.get("time_limit_s"), modules.values())
        for name, module in modules.items():
            updates = splitting.updates_by(whole, name, metadata.mutated_inp_runtime_indices)
            self._parts.append(part := Part(module, self._options, dimensions, time, updates))
            setattr(whole, name, part)
        dimensions.pass_to(whole, names)

        def run(arguments: list[torch.Tensor]) -> object:
            """A buffer that the graph changes is data, and not a weight."""
            return whole(*(x.detach() if n in changed else x for n, x in enumerate(arguments)))

        run._boxed_call = True  # type: ignore[attr-defined]
        return run
