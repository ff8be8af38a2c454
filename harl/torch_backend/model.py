"""A part of a graph as a model. Its numbers follow from sizes."""

import itertools
from collections.abc import Sequence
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
from harl.torch_backend.dimensions import Dimensions, coverage_of
from harl.torch_backend.weights import Roles


def carriers(names: Sequence[str], sizes: Sizes) -> list[Array]:
    """Further inputs, for the sizes that can't be read off the data's shapes."""
    return [np.zeros(max(sizes[name], 0), np.uint8) for name in names]


def model_of(
    module: torch.fx.GraphModule,
    arguments: Sequence[Any],
    roles: Roles,
    dimensions: Dimensions,
    sizes: Sizes,
) -> tuple[Model, list[str]]:
    """Its inputs are the data, `carriers` of the sizes that are returned, and the live weights."""
    nodes, translator = module.graph.find_nodes(op="placeholder"), Translator(dimensions.symbols)
    example = [arrays.to_numpy(arguments[place], "An input").copy() for place in roles.data]
    inputs = [
        Input(node.name, list(dimensions.symbols.shape(traced(node))), each.dtype.name)
        for node, each in zip(map(nodes.__getitem__, roles.data), example, strict=True)
    ]
    tensors, values = fed(inputs, example)
    given = {nodes[place]: value for place, value in zip(roles.data, values, strict=True)}
    held = [arrays.to_numpy(each, "A weight") for each in roles.live_weights(arguments)]
    live = list(map(Input.like, (nodes[place].name for place in roles.live), held))
    weights = [placeholder(x.name, x.shape, x.dtype, is_weight=True) for x in live]
    for (place, order), t in zip(roles.live.items(), weights, strict=True):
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
    likes = map(traced, pytree.tree_leaves(module.graph.output_node().args))
    kept = [pair for pair in zip(results, likes, strict=True) if isinstance(pair[1], torch.Tensor)]
    outputs: list[Tensor] = [x.pairs() if isinstance(x, Complex) else x for x, _ in kept]
    graph = Graph(tensors, outputs, found)

    used = [n for t in (*tensors, *graph.tensors()) for n in (*t.shape, *t.op.sizes)]
    readable = sources_of([each.shape for each in inputs])
    hidden = {name: each.size for name, each in symbols_of(*used).items() if name not in readable}
    inputs += [Input(name, [size], "uint8") for name, size in hidden.items()]
    tensors += [placeholder(name, [size], "uint8") for name, size in hidden.items()]
    graph = replace(graph, inputs=[*tensors, *weights])
    original = _Original(module, arguments, roles.data, dimensions, inputs, sizes)
    model = Model(
        "graph",
        graph,
        inputs + live,
        [Output(None, dtype_name(like.dtype)) for _, like in kept],
        example + carriers(list(hidden), sizes) + held,
        original,
        lambda given: intermediates(module, translator, original.arguments_for(given)),
        fixed=frozenset(each.name for each in live),
        coverage=coverage_of(graph, sizes),
    )
    return model, list(hidden)


@dataclass(frozen=True)
class _Original:
    module: torch.fx.GraphModule
    arguments: Sequence[Any]
    data: Sequence[int]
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
                return laid_out(like, data[place])
            return self.dimensions.number(like, sizes) if hasattr(like, "node") else value

        return list(map(argument, itertools.count(), likes, self.arguments))

    def __call__(self, given: Sequence[Array]) -> list[Array]:
        try:
            with for_inference(), exactly():
                results = pytree.tree_leaves(self.module(*self.arguments_for(given)))
        except Exception as error:
            raise HarlError(f"The model fails on these inputs: {brief(error)}") from error
        return [arrays.to_numpy(x, "An output") for x in results if isinstance(x, torch.Tensor)]
