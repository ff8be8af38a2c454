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
    *("seed", "verbose", "max_workers", "warm_start", "tolerance"),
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

        self._graph, self._options, self._trains = graph, options, tracks_gradients(examples)
        self._warning: str | None = None
        self._parts: list[Part] = []
        self._run: Callable[..., object] | None = None
        self._eager = False
        if not all(isinstance(each, torch.Tensor) for each in examples):
            self._leave("It has a dynamic dimension. Pass dynamic=False to torch.compile.")
            return
        mode: Any = torch._guards.TracingContext.get().fake_mode
        inputs = [
            mode.from_tensor(each.detach(), static_shapes=True) if self._trains else each
            for each in examples
        ]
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

        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        changed = set(metadata.mutated_inp_runtime_indices)
        if self._trains and (changed or not splitting.can_be_repeated(gm)):
            self._leave(
                "It tracks gradients, and changes a tensor in place, returns views or draws random "
                "numbers. Call it under torch.no_grad()."
            )
        whole, names, refusals = splitting.split(gm)
        if refusals and not self._eager:
            reasons = " ".join(dict.fromkeys(f"{r.origin.operator} {r.reason}." for r in refusals))
            self._warning = f"HARL leaves some operators of this graph to run eagerly. {reasons}"
        for name in names:
            self._parts.append(part := Part(getattr(whole, name), self._options))
            setattr(whole, name, part)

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
        context.save_for_backward(*arguments)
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
        arguments = [a.detach().requires_grad_(a.requires_grad) for a in context.saved_tensors]
        with torch.enable_grad():
            pairs = zip(context.graph(*arguments), gradients, strict=True)
            live = [pair for pair in pairs if getattr(pair[0], "requires_grad", False)]
            torch.autograd.backward([pair[0] for pair in live], [pair[1] for pair in live])
        return None, None, *(each.grad for each in arguments)
