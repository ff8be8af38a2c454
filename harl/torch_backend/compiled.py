"""One graph of Dynamo's, with its backward pass if it needs one.

AOTAutograd makes it functional, and gives its mutations and aliases back round it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from harl.core.errors import HarlError, brief
from harl.torch_backend.budget import SharedTime
from harl.torch_backend.gradients import WithGradients, is_transformed, tracks_gradients
from harl.torch_backend.options import Setup

if TYPE_CHECKING:
    from harl.torch_backend.functional import FunctionalGraph

Run = Callable[..., object]


class CompiledGraph:
    def __init__(
        self, graph: torch.fx.GraphModule, examples: Sequence[torch.Tensor], setup: Setup
    ) -> None:
        from harl.graph.importers.pytorch.aliases import declare_views, eager_aliases
        from harl.torch_backend.dimensions import assume_alike

        self._graph, self._setup, self._tracks = graph, setup, tracks_gradients(examples)
        self._warning: str | None = None
        self._functional: list[FunctionalGraph] = []
        """The forward pass, and then any backward pass."""
        self._run: Run | None = None
        assume_alike(graph)
        declare_views(graph)
        with eager_aliases():
            if self._tracks and not setup.options.get("freeze"):
                self._run = self._for_training(examples)
            if self._run is None:
                self._run = self._for_inference(examples)
        self._parts = self._functional[0].parts if self._functional else []

    def run(self, *arguments: torch.Tensor) -> object:
        if self._warning is not None:
            warnings.warn(self._warning, stacklevel=2)
            self._warning = None
        if self._run is not None and not is_transformed():
            for part in self._parts:
                if not part.is_eager:
                    return self._run(*arguments)
        return self._graph(*arguments)

    def _for_inference(self, examples: Sequence[torch.Tensor]) -> Run | None:
        """Where gradients are tracked all the same, a backward pass computes the graph again."""
        from torch._functorch.aot_autograd import aot_module_simplified

        from harl.graph.importers.pytorch.aliases import with_fresh_results
        from harl.graph.importers.pytorch.translator import decompositions
        from harl.torch_backend.functional import needs_no_wrapper
        from harl.torch_backend.splitting import can_be_repeated

        context: Any = torch._guards.TracingContext.get()
        inputs, repeats, is_bare = list(examples), False, False
        for number, node in enumerate(self._graph.graph.find_nodes(op="placeholder")):
            if self._tracks and isinstance(inputs[number], torch.Tensor):
                inputs[number] = context.fake_mode.from_tensor(node.meta["example_value"].detach())

        def compiled(gm: torch.fx.GraphModule, example_inputs: object) -> object:
            nonlocal repeats, is_bare
            metadata = context.fw_metadata
            repeats = not metadata.mutated_inp_runtime_indices and can_be_repeated(gm)
            is_bare = needs_no_wrapper(gm, metadata, inputs)
            return self._compiled([gm], trains=False)[0].boxed()

        table = with_fresh_results(decompositions().materialize())
        run: Run = aot_module_simplified(self._graph, inputs, compiled, decompositions=table)
        if not self._tracks:
            is_bare = is_bare and not self._warning and not torch._C._is_any_autocast_enabled()
            return self._functional[0].call if is_bare else run
        if not repeats:
            self._warning = (
                "HARL leaves this graph to run eagerly. It tracks gradients, and changes a tensor "
                "in place, returns views or draws random numbers. Call it under torch.no_grad()."
            )
            return None
        for part in self._functional[0].parts:
            part.trains = True
        return WithGradients.of(self._graph, run)

    def _for_training(self, examples: Sequence[torch.Tensor]) -> Run | None:
        """None if PyTorch can't trace its backward pass, which may never be called."""
        from torch._dynamo.exc import RestartAnalysis

        from harl.torch_backend.training import Training

        try:
            return Training(self._graph, examples, self._compiled, self._setup).run
        except (HarlError, RestartAnalysis):  # The second has Dynamo trace the graph again.
            raise
        except Exception as error:
            said = f"PyTorch can't trace the backward pass: {brief(error)}"
            if self._setup.function:
                raise HarlError(f"harl.jit can't compile {self._setup.function}. {said}") from error
            self._warning = f"HARL leaves this graph's backward pass to run eagerly. {said}"
            return None

    def _compiled(
        self, modules: Sequence[torch.fx.GraphModule], *, trains: bool
    ) -> list[FunctionalGraph]:
        """The forward pass, and then any backward pass. They share the time limit."""
        from harl.torch_backend.functional import FunctionalGraph

        context: Any = torch._guards.TracingContext.get()
        changed = context.fw_metadata.mutated_inp_runtime_indices
        graphs = self._functional = list(map(FunctionalGraph, modules, (changed, ())))
        if refusals := [each for graph in graphs for each in graph.refusals]:
            if self._setup.function:
                lines = dict.fromkeys(f"\n  {text}, at {line}." for text, line in refusals)
                raise HarlError(f"harl.jit can't compile {self._setup.function}:{''.join(lines)}")
            reasons = " ".join(dict.fromkeys(f"{text}." for text, _ in refusals))
            self._warning = f"HARL leaves some operators of this graph to run eagerly. {reasons}"
        every = [module for graph in graphs for module in graph.modules.values()]
        time = SharedTime(self._setup.options.get("time_limit_s"), every)
        for graph in graphs:
            graph.attach(self._setup, time, is_function=trains or bool(self._setup.function))
        return graphs
