"""A part of a graph as a model. Its numbers follow from sizes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from harl.core.dtypes import Array
from harl.core.errors import HarlError, brief
from harl.graph.graph import Graph
from harl.graph.importers.converters import RefusedError
from harl.graph.importers.model import Model
from harl.graph.importers.pytorch.original import for_inference, laid_out
from harl.graph.importers.pytorch.precision import exactly
from harl.graph.importers.pytorch.program import fed, intermediates
from harl.graph.importers.pytorch.registry import dtype_name, traced
from harl.graph.importers.pytorch.translator import Translator, stand_in, value_of
from harl.graph.ops import checks
from harl.graph.ops.fourier import Complex
from harl.graph.ops.tensor import Tensor, placeholder
from harl.runtime import arrays
from harl.runtime.signature import Input, Output
from harl.sizes.ranges import Sizes
from harl.sizes.shapes import sizes_in, sources_of
from harl.sizes.symbolic import symbols_of
from harl.torch_backend.calls import carriers, likes_of
from harl.torch_backend.dimensions import Dimensions, coverage_of
from harl.torch_backend.layouts import Order, in_order, order_of
from harl.torch_backend.weights import Roles


def model_of(
    module: torch.fx.GraphModule,
    arguments: Sequence[Any],
    roles: Roles,
    dimensions: Dimensions,
    sizes: Sizes,
    name: str,
    *,
    is_function: bool,
) -> Model:
    """Its inputs are the data, `carriers` of the sizes that are returned, and the live weights."""
    nodes, translator = module.graph.find_nodes(op="placeholder"), Translator(dimensions.symbols)
    example = [arrays.to_numpy(each, "An input").copy() for each in roles.data_in(arguments)]
    inputs = []
    for (place, order), array in zip(roles.data.items(), example, strict=True):
        shape = array.shape if order else dimensions.symbols.shape(traced(nodes[place]))
        inputs.append(Input(nodes[place].name, list(shape), array.dtype.name))
    tensors, values = fed(inputs, example)
    held = [arrays.to_numpy(each, "A weight") for each in roles.live_weights(arguments)]
    live = list(map(Input.like, (nodes[place].name for place in roles.live), held))
    weights = [placeholder(x.name, x.shape, x.dtype, is_weight=True) for x in live]
    given: dict[torch.fx.Node, Any] = {}
    passed: list[Any] = [*values, *weights]
    for (place, order), t in zip((roles.data | roles.live).items(), passed, strict=True):
        given[nodes[place]] = t.permute(np.argsort(order).tolist()) if order else t
    for node, each in zip(nodes, arguments, strict=True):
        if node not in given and isinstance(each, torch.Tensor):
            given[node] = value_of(each)
        elif node not in given:
            given[node] = stand_in(node.name, traced(node), dimensions.symbols)
    with checks.collected() as found, for_inference():
        results = translator.translate(module, [given[node] for node in nodes])
    if translator.refusals:
        raise RefusedError(list(translator.refusals.values()))
    likes = likes_of(module)
    kept = [pair for pair in zip(results, likes, strict=True) if isinstance(pair[1], torch.Tensor)]
    graph = Graph(tensors, [_as_given(*each) for each in kept], found)

    used = [n for t in (*tensors, *graph.tensors()) for n in (*t.shape, *t.op.sizes)]
    readable = sources_of([each.shape for each in inputs])
    hidden = {key: each.size for key, each in symbols_of(*used).items() if key not in readable}
    inputs += [Input(name, [size], "uint8") for name, size in hidden.items()]
    tensors += [placeholder(name, [size], "uint8") for name, size in hidden.items()]
    graph = replace(graph, inputs=[*tensors, *weights])
    original = _Original(module, arguments, roles.data, dimensions, inputs, sizes)
    return Model(
        name,
        graph,
        inputs + live,
        [Output(None, dtype_name(like.dtype)) for _, like in kept],
        example + carriers(list(hidden), sizes) + held,
        original,
        lambda given: intermediates(module, translator, original.arguments_for(given)),
        fixed=frozenset(each.name for each in live),
        coverage=coverage_of(graph, sizes),
        is_function=is_function,
    )


def _as_given(result: Tensor | Complex, like: torch.Tensor) -> Tensor:
    if isinstance(result, Complex):
        return result.pairs()
    return result.permute(order) if (order := order_of(like)) else result


@dataclass(frozen=True)
class _Original:
    module: torch.fx.GraphModule
    arguments: Sequence[Any]
    data: Mapping[int, Order]
    """The places of the arguments that a check changes."""
    dimensions: Dimensions
    inputs: Sequence[Input]
    sizes: Sizes

    def arguments_for(self, given: Sequence[Array]) -> list[object]:
        """The graph's views expect the strides of its trace."""
        sources = sources_of([each.shape for each in self.inputs])
        sizes = self.sizes | sizes_in(sources, [each.shape for each in given])
        data = dict(zip(self.data, given, strict=False))
        likes = map(traced, self.module.graph.find_nodes(op="placeholder"))

        def argument(place: int, like: Any, value: object) -> object:
            if place in data:
                order = self.data[place]
                return laid_out(
                    like, data[place].transpose(np.argsort(order)) if order else data[place]
                )
            return self.dimensions.number(like, sizes) if hasattr(like, "node") else value

        return list(map(argument, itertools.count(), likes, self.arguments))

    def __call__(self, given: Sequence[Array]) -> list[Array]:
        try:
            with for_inference(), exactly():
                results = pytree.tree_leaves(self.module(*self.arguments_for(given)))
        except Exception as error:
            raise HarlError(f"The model fails on these inputs: {brief(error)}") from error
        pairs = zip(results, likes_of(self.module), strict=True)
        tensors = [in_order(x, order_of(like)) for x, like in pairs if isinstance(x, torch.Tensor)]
        return [arrays.to_numpy(each, "An output") for each in tensors]
