"""The dimensions that Dynamo has made dynamic in a graph. It passes each as a number."""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import guard_bool

from harl.graph.graph import Graph
from harl.graph.importers.pytorch.registry import traced
from harl.graph.importers.pytorch.symbols import Symbols, bounds_of, traced_at
from harl.sizes.ranges import Coverage, Ranges, Sizes
from harl.sizes.settings import RANGES
from harl.sizes.shapes import ranges_of
from harl.sizes.symbolic import symbol, value_of, varies


def assume_alike(graph: GraphModule) -> None:
    """Inputs that have had one shape are taken to keep it, as the layers of a cache do.

    Dynamo gives each its own symbols, so each would get its own kernels. It guards what is assumed.
    """
    first: dict[tuple[int, ...], torch.Tensor] = {}
    for node in graph.graph.find_nodes(op="placeholder"):
        if isinstance(like := node.meta.get("example_value"), torch.Tensor):
            other = first.setdefault(tuple(map(traced_at, like.shape)), like)
            for pair in zip(like.shape, other.shape, strict=True):
                _assume_equal(*pair)


def _assume_equal(a: object, b: object) -> None:
    both = isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt)
    if both and a.node.hint is not None and a.node.hint == b.node.hint:  # type: ignore[attr-defined]
        guard_bool(a == b)


def _check_attention(module: GraphModule) -> None:
    """PyTorch traces it without noting which of its sizes must agree."""
    for node in module.graph.nodes:
        if "scaled_dot_product" in str(node.target):
            query, key, value = map(traced, node.args[:3])
            pairs = [(key.shape[-2], value.shape[-2])]
            pairs += [(query.shape[0], each.shape[0]) for each in (key, value)]
            masks = [traced(each) for each in node.all_input_nodes if each not in node.args[:3]]
            for mask in (each for each in masks if isinstance(each, torch.Tensor)):
                sizes = key.shape[-2], *query.shape[-2::-1]
                pairs += zip(mask.shape[::-1], sizes, strict=False)
            for pair in pairs:
                _assume_equal(*pair)


class Dimensions:
    def __init__(self, module: GraphModule) -> None:
        _check_attention(module)
        self._places: dict[str, int] = {}
        """Among the graph's arguments."""
        known: dict[Any, int] = {}
        for place, node in enumerate(module.graph.find_nodes(op="placeholder")):
            if isinstance(size := traced(node), torch.SymInt) and size.node.expr.is_Symbol:
                formula = size.node.expr
                bounds = bounds_of(size.node.shape_env.var_to_range[formula])
                known[formula], self._places[str(formula)] = symbol(str(formula), *bounds), place
        self.symbols = Symbols(known)

    def pass_to(self, whole: GraphModule, parts: Collection[str]) -> None:
        """Each of these submodules is then given their values, as `sizes`."""
        given = list(whole.graph.find_nodes(op="placeholder"))
        for node in whole.graph.find_nodes(op="call_module"):
            if node.target in parts:
                node.update_kwarg("sizes", {name: given[at] for name, at in self._places.items()})
        whole.recompile()

    def number(self, like: Any, sizes: Sizes) -> object:
        """The value of one of PyTorch's symbolic numbers."""
        if isinstance(like, torch.SymInt):
            return value_of(self.symbols.size(like), sizes)
        formula = like.node.expr
        return like.node.pytype(formula.subs({s: sizes[str(s)] for s in formula.free_symbols}))


def coverage_of(graph: Graph, seen: Sizes) -> Coverage:
    """Round the sizes seen. The last variant of each kernel is right at any larger size too."""
    ranges = ranges_of([each.shape for each in graph.inputs])
    counts = [t.size for t in graph.tensors() if varies(t.size)]

    def up_to(least: int) -> Ranges:
        ends = {name: max(1 << (2 * seen[name] - 1).bit_length(), least) for name in ranges}
        return {name: (low, min(ends[name], high)) for name, (low, high) in ranges.items()}

    def elements(horizon: int) -> int:
        sizes = {name: high for name, (_, high) in up_to(horizon).items()}
        return sum(value_of(count, sizes) for count in counts)

    horizon = RANGES.horizon
    while horizon and elements(horizon) > RANGES.horizon_elements:
        horizon //= 2
    usual = {
        name: (max(seen[name] // RANGES.near, low), min(max(seen[name], 1) * RANGES.near, high))
        for name, (low, high) in up_to(horizon).items()
    }
    return Coverage(up_to(horizon), usual)
