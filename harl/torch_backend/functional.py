"""A functional graph of ATen's operators, whose parts call their networks."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from harl.torch_backend import splitting
from harl.torch_backend.budget import SharedTime
from harl.torch_backend.dimensions import Dimensions
from harl.torch_backend.options import Setup
from harl.torch_backend.parts import Part

_FRESH = "non_alias", "unsafe_view_alias"
"""AOTAutograd's kinds of output that share no memory with an input or another output."""


class FunctionalGraph:
    """Its first outputs replace the inputs at the places that are `changed`."""

    def __init__(self, module: GraphModule, changed: Sequence[int]) -> None:
        self._changed, self._dimensions = changed, Dimensions(module)
        self._whole, names, refusals = splitting.split(module, self._dimensions.symbols)
        self.refusals = [(f"{r.origin.operator} {r.reason}", _line(n)) for n, r in refusals.items()]
        """Each with the line that it comes from."""
        self.modules: dict[str, GraphModule] = {x: getattr(self._whole, x) for x in names}
        self.parts: list[Part] = []
        self.call: Callable[..., Any] = self._whole

    def attach(self, setup: Setup, time: SharedTime, *, is_function: bool) -> None:
        """From now on `call` runs the parts."""
        whole = self._whole
        for name, module in self.modules.items():
            updates = splitting.updates_by(whole, name, self._changed)
            part = Part(module, setup, self._dimensions, time, updates, is_function=is_function)
            self.parts.append(part)
        self._dimensions.pass_to(whole, self.modules)
        _LazyGraphModule.force_recompile(whole)
        for name, part in zip(self.modules, self.parts, strict=True):
            delattr(whole, name)  # A module's call takes microseconds more than a method's.
            setattr(whole, name, part.call)
        self.call = whole.forward

    def boxed(self) -> Callable[[list[Any]], object]:
        """As AOTAutograd calls it."""
        return boxed(self.run)

    def run(self, arguments: Sequence[Any]) -> Any:
        """A buffer that the graph changes is data, and not a weight."""
        changed = self._changed
        return self.call(*(x.detach() if n in changed else x for n, x in enumerate(arguments)))


def boxed(function: Callable[[list[Any]], object]) -> Callable[[list[Any]], object]:
    def run(arguments: list[Any]) -> object:
        return function(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def needs_no_wrapper(module: GraphModule, metadata: Any, inputs: Sequence[object]) -> bool:
    """Whether it takes just these inputs, and gives the outputs as its caller wants them."""
    kinds = torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    return (
        len(module.graph.find_nodes(op="placeholder")) == len(inputs)
        and all(type(each) in kinds for each in tensors)
        and all(each.output_type.name in _FRESH for each in metadata.output_info)
        and not (metadata.mutated_inp_runtime_indices or metadata.num_intermediate_bases)
        and not metadata.tokens
        and metadata.grad_enabled_mutation is None
    )


def _line(node: Node) -> str:
    """The innermost that lies outside of PyTorch and of this package."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    libraries = torch.__path__[0], str(Path(__file__).parent)
    own = [each for each in frames if not each[0].startswith(libraries)]
    return f"line {own[-1][1]} of {own[-1][0]}" if own else f"node {node.name}"
