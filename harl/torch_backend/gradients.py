"""A compiled graph inside PyTorch's autograd."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad


def tracks_gradients(arguments: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments)


def is_transformed() -> bool:
    """Whether tensors may carry what no kernel of ours sees: a tangent, or `torch.func`'s state."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def differentiable(graph: torch.fx.GraphModule) -> list[bool]:
    """For each output of a graph of Dynamo's, whether it needs a gradient."""
    results: Any = graph.graph.output_node().args[0]
    likes = (getattr(each, "meta", {}).get("example_value") for each in results)
    return [getattr(each, "requires_grad", False) for each in likes]


class _Passes(NamedTuple):
    graph: torch.fx.GraphModule
    differentiable: list[bool]
    forward: Callable[..., Any]
    backward: Callable[..., Any] | None


class WithGradients(torch.autograd.Function):
    """Where no compiled backward pass serves, as for a higher derivative, eager's does."""

    @classmethod
    def of(
        cls,
        graph: torch.fx.GraphModule,
        forward: Callable[..., Any],
        backward: Callable[..., Any] | None = None,
    ) -> Callable[..., object]:
        """`forward` gives the graph's outputs, and then what `backward` takes first. That also gets
        the outputs' gradients and shapes, and gives the arguments' gradients, or else None."""
        return functools.partial(
            cls.apply, _Passes(graph, differentiable(graph), forward, backward)
        )

    @staticmethod
    def forward(context: Any, passes: _Passes, *arguments: torch.Tensor) -> tuple[object, ...]:
        results, count = passes.forward(*arguments), len(passes.differentiable)
        kept = [*arguments, *results[count:]]
        context.passes = passes
        context.numbers = [None if isinstance(each, torch.Tensor) else each for each in kept]
        context.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in kept))
        context.autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda")
        ]
        # Zeros in place of an unused output's gradient would meet its infinities, and give NaN.
        context.set_materialize_grads(False)
        outputs = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in results[:count])
        context.shapes = [getattr(each, "shape", None) for each in outputs]
        pairs = zip(outputs, passes.differentiable, strict=True)
        context.mark_non_differentiable(
            *(x for x, needs in pairs if isinstance(x, torch.Tensor) and not needs)
        )
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[object, ...]:
        pairs = zip(context.saved_tensors, context.numbers, strict=True)
        kept, count = [n if x is None else x for x, n in pairs], len(context.needs_input_grad) - 1
        compiled = context.passes.backward
        # With is_grads_batched, the gradients are vmap's.
        is_batched = any(x is not None and _is_batched(x) for x in gradients)
        if compiled and not (torch.is_grad_enabled() or is_batched or is_transformed()):
            found = compiled(kept[count:], gradients, context.shapes)
            if found is not None:
                return None, *found
        return None, *_eagerly(context, kept[:count], gradients)


_is_batched = torch._C._functorch.is_legacy_batchedtensor


def _eagerly(context: Any, given: Sequence[Any], gradients: Sequence[Any]) -> list[object]:
    """The arguments' gradients. The graph is computed again, under the same autocast."""
    with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
        for kind, dtype, enabled in context.autocasts:
            if enabled or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
        # A view keeps its history, for a higher derivative. It also ends this pass, which must not
        # go on from one argument to another that it was computed from.
        arguments = [x.view_as(x) if getattr(x, "requires_grad", False) else x for x in given]
        pairs = zip(context.passes.graph(*arguments), gradients, strict=True)
    live = [(x, gradient) for x, gradient in pairs if gradient is not None and x.requires_grad]
    wanted = context.needs_input_grad[1:]
    if not live:
        return [None] * len(wanted)
    outputs, tangents = zip(*live, strict=True)
    needed, recorded = list(itertools.compress(arguments, wanted)), torch.is_grad_enabled()
    found = iter(
        torch.autograd.grad(outputs, needed, tangents, create_graph=recorded, allow_unused=True)
    )
    return [next(found) if needs else None for needs in wanted]
