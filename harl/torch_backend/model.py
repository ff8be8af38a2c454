"""A part of a graph as a model. Its weights are constants, and its numbers follow from sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from harl.core.dtypes import Array
from harl.core.errors import HarlError, brief
from harl.core.ranges import Sizes
from harl.core.shapes import sizes_in, sources_of
from harl.core.sizes import symbols_of
from harl.graph.graph import Graph
from harl.graph.importers.converters import RefusedError
from harl.graph.importers.model import Model
from harl.graph.importers.pytorch.precision import exactly
from harl.graph.importers.pytorch.program import fed, for_inference, intermediates, laid_out
from harl.graph.importers.pytorch.registry import dtype_name, traced
from harl.graph.importers.pytorch.translator import Translator, stand_in, value_of
from harl.graph.ops import checks
from harl.graph.ops.fourier import Complex
from harl.graph.ops.tensor import Tensor, placeholder
from harl.runtime import arrays
from harl.runtime.signature import Input, Output
from harl.torch_backend.dimensions import Dimensions, coverage_of


def carriers(names: Sequence[str], sizes: Sizes) -> list[Array]:
    """Further inputs, for the sizes that can't be read off the data's shapes."""
    return [np.zeros(max(sizes[name], 0), np.uint8) for name in names]


def model_of(
    module: torch.fx.GraphModule,
    arguments: Sequence[Any],
    is_data: Sequence[bool],
    dimensions: Dimensions,
    sizes: Sizes,
) -> tuple[Model, list[str]]:
    """With the names of the sizes that it takes as `carriers`."""
    nodes, translator = module.graph.find_nodes(op="placeholder"), Translator(dimensions.symbols)
    data = {n: x for n, x, wanted in zip(nodes, arguments, is_data, strict=True) if wanted}
    example = [arrays.to_numpy(each, "An input").copy() for each in data.values()]
    inputs = [
        Input(node.name, list(dimensions.symbols.shape(traced(node))), dtype_name(each.dtype))
        for node, each in data.items()
    ]
    tensors, values = fed(inputs, example)
    given = dict(zip(data, values, strict=True))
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
    graph = replace(
        graph, inputs=[*tensors, *(placeholder(n, [s], "uint8") for n, s in hidden.items())]
    )
    original = _Original(module, arguments, is_data, dimensions, inputs, sizes)
    model = Model(
        "graph",
        graph,
        inputs,
        [Output(None, dtype_name(like.dtype)) for _, like in kept],
        example + carriers(list(hidden), sizes),
        original,
        lambda given: intermediates(module, translator, original.arguments_for(given)),
        coverage=coverage_of(graph, sizes),
    )
    return model, list(hidden)


@dataclass(frozen=True)
class _Original:
    module: torch.fx.GraphModule
    arguments: Sequence[Any]
    is_data: Sequence[bool]
    dimensions: Dimensions
    inputs: Sequence[Input]
    sizes: Sizes

    def arguments_for(self, given: Sequence[Array]) -> list[object]:
        """The graph's views expect the strides of its trace."""
        sources = sources_of([each.shape for each in self.inputs])
        sizes, left = self.sizes | sizes_in(sources, [each.shape for each in given]), iter(given)
        likes = map(traced, self.module.graph.find_nodes(op="placeholder"))

        def argument(like: Any, value: object, is_data: bool) -> object:
            if is_data:
                return laid_out(like, next(left))
            return self.dimensions.number(like, sizes) if hasattr(like, "node") else value

        return list(map(argument, likes, self.arguments, self.is_data))

    def __call__(self, given: Sequence[Array]) -> list[Array]:
        try:
            with for_inference(), exactly():
                results = pytree.tree_leaves(self.module(*self.arguments_for(given)))
        except Exception as error:
            raise HarlError(f"The model fails on these inputs: {brief(error)}") from error
        return [arrays.to_numpy(x, "An output") for x in results if isinstance(x, torch.Tensor)]
