"""A graph's forward and backward passes, which AOTAutograd traces together and then cuts apart."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch import config
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node

from harl.core.errors import HarlError
from harl.graph.importers.pytorch.aliases import with_fresh_results
from harl.graph.importers.pytorch.registry import traced
from harl.graph.importers.pytorch.symbols import memory_order
from harl.torch_backend.derivatives import training_decompositions
from harl.torch_backend.functional import FunctionalGraph, boxed, needs_no_wrapper
from harl.torch_backend.gradients import WithGradients, differentiable
from harl.torch_backend.layouts import laid_out
from harl.torch_backend.options import Setup
from harl.torch_backend.splitting import draws

_SECOND_DERIVATIVE = (
    "A compiled graph that changes a tensor in place, returns views or draws random numbers has no "
    "second derivative, and create_graph=True asks for one. Call that code without compiling it."
)


class Training:
    """`compiled` gives a `FunctionalGraph` for each pass."""

    def __init__(
        self,
        graph: GraphModule,
        examples: Sequence[torch.Tensor],
        compiled: Callable[..., list[FunctionalGraph]],
        setup: Setup,
    ) -> None:
        self._examples, self._compiled = examples, compiled
        self._modules: Sequence[GraphModule] = ()
        self._is_rehearsed = not setup.function
        """A function's backward pass is tuned at its first call, and any other's at its own."""
        self._count = len(outputs := differentiable(graph))
        self._places = [number for number, needs in enumerate(outputs) if needs]
        self._is_bare = False
        self.run: Callable[..., object] = aot_module_simplified(
            graph,
            list(examples),
            self._compile,
            lambda *_: boxed(self._backward_of_aot),
            self._partition,
            with_fresh_results(training_decompositions()),
        )
        if self._is_bare:
            self.run = WithGradients.of(graph, self._forward_alone, self._backward_alone)

    def _partition(
        self, joint: GraphModule, *arguments: Any, **named: Any
    ) -> Sequence[GraphModule]:
        """The inputs count as free to save, since they are kept for a higher derivative anyway.
        A saved view would be copied twice, so its base is saved."""
        if (key := "static_lifetime_input_indices") in named:
            named[key] = list(range(len(joint.graph.find_nodes(op="placeholder"))))
        with config.patch(recompute_views=True):
            self._modules = min_cut_rematerialization_partition(joint, *arguments, **named)
        return self._modules

    def _compile(self, gm: GraphModule, example_inputs: object) -> object:
        """There is no backward pass if no output needs a gradient."""
        if not self._modules:
            return self._compiled([gm], trains=True)[0].boxed()
        backward = self._modules[1]
        context: Any = torch._guards.TracingContext.get()
        context.fw_metadata.bw_donated_idxs = []  # Any would forbid retain_graph.
        results: Any = gm.graph.output_node().args[0]
        places = {each.name: n for n, each in enumerate(results) if isinstance(each, Node)}
        taken = list(backward.graph.find_nodes(op="placeholder"))
        self._saved = [places[each.name] for each in taken if each.name in places]
        """Where the forward pass gives the first arguments of the backward pass."""
        self._tangents = list(map(traced, taken[len(self._saved) :]))
        self._sources = _sources(backward, taken[len(self._saved) :])
        is_plain = all(each.name.startswith("tangents") for each in taken[len(self._saved) :])
        self._is_rehearsed |= not is_plain
        self._is_bare = is_plain and len(self._tangents) == len(self._places) and not draws(gm)
        self._is_bare &= needs_no_wrapper(gm, context.fw_metadata, self._examples)
        self._passes, self._examples = self._compiled([gm, backward], trains=True), ()
        return boxed(self._forward)

    def _forward(self, arguments: Sequence[Any]) -> Any:
        results = self._passes[0].run(arguments)
        if not self._is_rehearsed:
            self._passes[1].run([*(results[n] for n in self._saved), *map(_random, self._tangents)])
            self._is_rehearsed = True
        return results

    def _backward_of_aot(self, arguments: Sequence[Any]) -> object:
        if torch.is_grad_enabled():
            raise HarlError(_SECOND_DERIVATIVE)
        return self._passes[1].run(arguments)

    def _forward_alone(self, *arguments: Any) -> list[object]:
        """The outputs, and then what the backward pass takes. The graph holds autocast's casts."""
        with torch._C._DisableAutocast():
            results = self._forward(arguments)
        return [*results[: self._count], *(results[n] for n in self._saved)]

    def _backward_alone(
        self, saved: Sequence[Any], gradients: Sequence[Any], shapes: Sequence[Any]
    ) -> list[Any] | None:
        """An unused output gets zeros. None if those may have met its infinities."""
        missing = {n for n, place in enumerate(self._places) if gradients[place] is None}
        tangents = [
            torch.zeros(shapes[place], dtype=like.dtype, device=like.device)
            if gradients[place] is None
            else gradients[place]
            for place, like in zip(self._places, self._tangents, strict=True)
        ]
        with torch._C._DisableAutocast():
            found = self._passes[1].call(*saved, *map(laid_out, tangents, self._tangents))
        if not missing:
            return list(found)
        found = [None if own <= missing else x for x, own in zip(found, self._sources, strict=True)]
        return found if all(x is None or x.sum().isfinite() for x in found) else None


def _sources(module: GraphModule, tangents: Sequence[Node]) -> list[set[int]]:
    """For each of its outputs, the numbers of the tangents that it depends on."""
    found: dict[object, set[int]] = {each: {number} for number, each in enumerate(tangents)}
    for node in module.graph.nodes:
        own = map(found.__getitem__, node.all_input_nodes)
        found[node] = functools.reduce(set.union, own, found.get(node, set()))
    results: Any = module.graph.output_node().args[0]
    return [found.get(each, set()) for each in results]


def _random(like: torch.Tensor) -> torch.Tensor:
    """It leaves PyTorch's own random numbers as they are."""
    made = torch.empty_permuted(like.shape, memory_order(like), dtype=like.dtype)
    return made.normal_(generator=torch.Generator().manual_seed(0)).to(like.device)
