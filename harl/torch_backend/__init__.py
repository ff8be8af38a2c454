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
from harl.torch_backend.parts import Part, tracks_gradients

OPTIONS = (
    *("time_limit_s", "max_trials", "work_dir", "target"),
    *("seed", "verbose", "max_workers", "warm_start", "tolerance", "cache"),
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

        from harl.graph.importers.pytorch.translator import decompositions
        from harl.torch_backend.dimensions import assume_alike

        self._graph, self._options, self._trains = graph, options, tracks_gradients(examples)
        self._warning: str | None = None
        self._parts: list[Part] = []
        self._run: Callable[..., object] | None = None
        self._eager = False
        mode: Any = torch._guards.TracingContext.get().fake_mode
        assume_alike(graph)
        inputs = list(examples)
        for number, node in enumerate(graph.graph.find_nodes(op="placeholder")):
            if self._trains and isinstance(inputs[number], torch.Tensor):
                inputs[number] = mode.from_tensor(node.meta["example_value"].detach())
        table = decompositions().materialize()
        run = aot_module_simplified(graph, inputs, self._compile, decompositions=table)
        self._run = run if self._parts and not self._eager else None

    def run(self, *arguments: torch.Tensor) -> object:
        if self._warning is not None:
            warnings.warn(self._warning, stacklevel=2)
            self._warning = None
        if self._run is None or all(part.is_eager for part in self._parts):
            return self._graph(*arguments)
        if not self._trains:
            return self._run(*arguments)
        for part in self._parts:
            part.trains = True
        return _WithGradients.apply(self._run, self._graph, *arguments)  # type: ignore[no-untyped-call]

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
        for name in names:
            self._parts.append(part := Part(getattr(whole, name), self._options, dimensions))
            setattr(whole, name, part)
        dimensions.pass_to(whole, names)

        def run(arguments: list[torch.Tensor]) -> object:
            """A buffer that the graph changes is data, and not a weight."""
            return whole(*(x.detach() if n in changed else x for n, x in enumerate(arguments)))

        run._boxed_call = True  # type: ignore[attr-defined]
        return run


class _WithGradients(torch.autograd.Function):
    """Outside of `no_grad` a backward pass must still be right. It computes the graph again."""

    @staticmethod
    def forward(context: Any, run: Any, graph: Any, *arguments: torch.Tensor) -> tuple[object, ...]:
        context.graph = graph
        context.numbers = [None if isinstance(each, torch.Tensor) else each for each in arguments]
        context.save_for_backward(*(a if isinstance(a, torch.Tensor) else None for a in arguments))
        outputs = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in run(*arguments))
        traced = [
            getattr(each, "meta", {}).get("example_value")
            for each in graph.graph.output_node().args[0]
        ]
        pairs = zip(outputs, traced, strict=True)
        context.mark_non_differentiable(
            *(x for x, like in pairs if not getattr(like, "requires_grad", True))
        )
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[object, ...]:
        arguments = [
            number if each is None else each.detach().requires_grad_(each.requires_grad)
            for each, number in zip(context.saved_tensors, context.numbers, strict=True)
        ]
        with torch.enable_grad():
            pairs = zip(context.graph(*arguments), gradients, strict=True)
            live = [pair for pair in pairs if getattr(pair[0], "requires_grad", False)]
            torch.autograd.backward([pair[0] for pair in live], [pair[1] for pair in live])
        return None, None, *(getattr(each, "grad", None) for each in arguments)
