"""Splitting a functional graph into the parts that HARL takes, and what runs eagerly."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module
from torch.utils._pytree import tree_leaves

from harl.graph.importers.converters import Refusal
from harl.graph.importers.pytorch.registry import traced
from harl.graph.importers.pytorch.shapes import is_view
from harl.graph.importers.pytorch.symbols import NUMBERS, Symbols
from harl.graph.importers.pytorch.translator import Translator, stand_in
from harl.graph.ops import checks


def split(
    module: GraphModule, symbols: Symbols
) -> tuple[GraphModule, list[str], dict[Node, Refusal]]:
    """The whole, the names of its submodules that HARL takes, and why it takes no more.

    A view that leaves a part is made eagerly, so that it is a view.
    """
    graph, translator = module.graph, Translator(symbols)
    inputs = [
        stand_in(node.name, traced(node), symbols) if symbols.knows(node) else None
        for node in graph.find_nodes(op="placeholder")
    ]
    with checks.collected(), unset_fake_temporarily():
        translator.translate(module, inputs)
    effects = graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects)
    eager = {*translator.refusals, *effects}
    for node in graph.nodes:
        if not all(map(symbols.knows, [node, *node.all_input_nodes])) or (
            node.target is operator.getitem and node.args[0] in eager
        ):
            eager.add(node)
    for node in [each for each in graph.nodes if each in eager or each.op == "output"]:
        eager |= _own_views(node)
    graph.eliminate_dead_code(lambda node: node in eager or node.is_impure() or not _is_view(node))
    stages, stage = {}, 0
    for node in graph.nodes:
        anywhere = isinstance(traced(node), NUMBERS) and node not in eager
        stage += node.op == "call_function" and not anywhere and (node in eager) != stage % 2
        stages[node] = stage
    module.recompile()
    whole = split_module(module, module, stages.__getitem__, keep_original_order=True)
    names = [name for name, _ in whole.named_children() if name.startswith("submod_")]
    taken = [name for name in names if int(name.removeprefix("submod_")) % 2 == 0]
    return whole, taken, translator.refusals


def updates_by(whole: GraphModule, name: str, changed: Sequence[int]) -> dict[int, int]:
    """By the place of an output of that part, that of the argument that it replaces.

    The graph's first outputs are those of its `changed` inputs. No other node may read the old one.
    """
    (call,) = whole.graph.find_nodes(op="call_module", target=name)
    inputs, results, found = (
        whole.graph.find_nodes(op="placeholder"),
        whole.graph.output_node().args[0],
        {},
    )
    for old, new in zip(map(inputs.__getitem__, changed), tree_leaves(results), strict=False):
        is_own = new is call or (new.target is operator.getitem and new.args[0] is call)
        if is_own and [*old.users] == [call] and call.args.count(old) == 1:
            found[0 if new is call else new.args[1]] = call.args.index(old)
    return found


def _is_view(node: object) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and is_view(node)


def _own_views(user: Node) -> set[Node]:
    """Give a node copies of the views that it reads, right before it."""
    copies: dict[Node, Node] = {}

    def copied(node: Node) -> Node:
        if _is_view(node) and node not in copies:
            for source in node.all_input_nodes:
                copied(source)
            with user.graph.inserting_before(user):
                copies[node] = user.graph.node_copy(node, lambda each: copies.get(each, each))
        return copies.get(node, node)

    for operand in user.all_input_nodes:
        user.replace_input_with(operand, copied(operand))
    return set(copies.values())


def can_be_repeated(module: GraphModule) -> bool:
    """Whether it draws no random number, and no output shares memory with another or an input."""
    bases = []
    results: Any = module.graph.output_node().args[0]
    for node in filter(None, results):
        while _is_view(node):
            node = node.args[0]
        bases.append(node)
    inputs = any(getattr(each, "op", None) == "placeholder" for each in bases)
    return not draws(module) and not inputs and len(set(bases)) == len(bases)


def draws(module: GraphModule) -> bool:
    """Whether it draws random numbers."""
    tag = torch.Tag.nondeterministic_seeded
    return any(_draws(n) for n in module.graph.nodes if tag in getattr(n.target, "tags", ()))


def _draws(node: Node) -> bool:
    """Attention is tagged as random, and is so only with dropout."""
    target: Any = node.target
    names = [argument.name for argument in target._schema.arguments]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return "dropout_p" not in names or bool(given.get("dropout_p"))
