"""A PyTorch module or an exported program as a model. Its original is eager PyTorch."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from harl.core.dtypes import Array
from harl.core.errors import HarlError, brief
from harl.graph.graph import Graph
from harl.graph.importers.converters import OUT_OF_SCOPE, RefusedError
from harl.graph.importers.model import Examples, Intermediate, Model, placeholder_for
from harl.graph.importers.pytorch import caches
from harl.graph.importers.pytorch.aliases import eager_aliases
from harl.graph.importers.pytorch.dynamic_shapes import (
    Arguments,
    Axes,
    axes_of,
    for_tracing,
    symbols_in,
)
from harl.graph.importers.pytorch.guards import enforce_guards, with_exact_guards
from harl.graph.importers.pytorch.layers import TRAINING
from harl.graph.importers.pytorch.original import Original, for_inference, laid_out
from harl.graph.importers.pytorch.parameters import in_declared_order, parameters_of, tensors_in
from harl.graph.importers.pytorch.precision import exactly
from harl.graph.importers.pytorch.recurrent import as_one_operator
from harl.graph.importers.pytorch.registry import dtype_name, traced
from harl.graph.importers.pytorch.state import require_stateless
from harl.graph.importers.pytorch.symbols import Symbols
from harl.graph.importers.pytorch.translator import Translator, decompositions, origin_of, value_of
from harl.graph.ops import checks
from harl.graph.ops.fourier import Complex
from harl.graph.ops.tensor import Tensor
from harl.graph.room import require_room
from harl.runtime import arrays
from harl.runtime.caches import is_cache
from harl.runtime.parameters import one_for_each
from harl.runtime.signature import Input, Output, sizes_of
from harl.sizes.ranges import Ranges

_TRAINING_FLAGS = ("train", "training")


def imported(
    source: torch.nn.Module | ExportedProgram,
    examples: Examples,
    dynamic_shapes: object,
    ranges: Ranges,
) -> Model:
    module: torch.nn.Module
    axes: list[Axes] = []
    with for_inference(), eager_aliases():
        if isinstance(source, ExportedProgram):
            name, program, module = "exported", source, source.module()
            if examples is None and program.example_inputs is None:
                raise HarlError("This ExportedProgram holds no example_inputs. Give some.")
            arguments = program.example_inputs if examples is None else _arguments(examples)
            arguments = _in_exported_order(program, arguments)
        else:
            if isinstance(source, torch.jit.ScriptModule):
                raise HarlError(
                    "torch.export can't trace this model: it is a ScriptModule. Give the "
                    "torch.nn.Module that it was made from, or its ONNX file."
                )
            if any(each.training for each in source.modules()):
                raise HarlError(f"The model {TRAINING}.")
            if examples is None:
                raise HarlError("A torch.nn.Module needs example_inputs, which fix its shapes.")
            name, given = type(source).__name__, in_declared_order(source, _arguments(examples))
            module, arguments = caches.taking_tensors(source, given), caches.flattened(given)
            dynamic_shapes = caches.with_flat_shapes(source, given, dynamic_shapes)
            program, axes = _exported(module, arguments, dynamic_shapes)
        _require_inference(program)
        example = [arrays.to_numpy(each, "An input").copy() for each in tensors_in(arguments)]
        original, program = Original(module, arguments), with_exact_guards(program, arguments)
        try:
            # Decomposing also turns updates in place into plain operations.
            program = program.run_decompositions(decompositions())
        except Exception as error:
            raise HarlError(f"PyTorch can't decompose this model: {brief(error)}") from error
        require_stateless(program)
        translator = Translator(symbols_in(program, axes, ranges))
        inputs = _inputs(program, example, translator.symbols)
        with checks.collected() as found:
            guards = enforce_guards(program, translator.symbols)
            graph = Graph(*_translated(program, translator, inputs, example), found)
    if translator.refusals:
        raise RefusedError(list(translator.refusals.values()))
    require_room(graph, example)
    names = [each.name for each in inputs]
    outputs = _outputs(original.returned(example, names))
    parameters = parameters_of(module, arguments, exported=isinstance(source, ExportedProgram))
    steps = partial(_intermediates, program, translator)
    return Model(
        name,
        graph,
        inputs,
        outputs,
        example,
        original,
        steps,
        None if parameters == one_for_each(names) else parameters,
        library=("PyTorch", original.prepared),
        guards=guards,
    )


def _arguments(examples: dict[str, object] | list[object]) -> Arguments:
    def tensor(value: object) -> object:
        if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_nested):
            raise HarlError(f"An input is a sparse or nested tensor, which {OUT_OF_SCOPE}.")
        return arrays.to_torch(value) if hasattr(value, "__dlpack__") else value

    examples = pytree.tree_map(tensor, examples, is_leaf=is_cache)
    return ((), examples) if isinstance(examples, dict) else (tuple(examples), {})


def _in_exported_order(program: ExportedProgram, arguments: Arguments) -> Arguments:
    args, kwargs = arguments
    names = program.call_spec.in_spec.child(1).context
    return args, {name: kwargs[name] for name in names if name in kwargs} | kwargs


def _exported(
    module: torch.nn.Module, arguments: Arguments, dynamic_shapes: object
) -> tuple[ExportedProgram, list[Axes]]:
    """Only tensors are kept as outputs."""
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # It knows the tensors by their identities.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *arguments)
    # One tensor that is given twice would be traced as one input.
    arguments = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
    axes = [] if dynamic_shapes is None else axes_of(module, arguments, dynamic_shapes)
    arguments, shapes = for_tracing(arguments, axes) if any(axes) else (arguments, None)
    hook = module.register_forward_hook(
        lambda _module, _inputs, found: tuple(tensors_in(caches.flattened(found)))
    )
    try:
        with as_one_operator():
            return torch.export.export(
                module, *arguments, dynamic_shapes=shapes, strict=False
            ), axes
    except HarlError:
        raise
    except Exception as error:
        # PyTorch says on further lines which ranges the model does take.
        fixes = re.search(r"Suggested fixes:(.*?)(\n\n|$)", str(error), re.DOTALL)
        cause = str(error).partition("For more information")[0].strip() if fixes else brief(error)
        advice = (
            f" It suggests {'; '.join(map(str.strip, fixes[1].strip().splitlines()))}."
            if fixes
            else ""
        )
        raise HarlError(f"torch.export can't trace this model: {cause}{advice}") from error
    finally:
        hook.remove()


def _inputs(program: ExportedProgram, example: Sequence[Array], symbols: Symbols) -> list[Input]:
    given = set(program.graph_signature.user_inputs)
    nodes = [n for n in program.graph.find_nodes(op="placeholder") if n.name in given]
    inputs = [
        Input(node.name, list(symbols.shape(like)), dtype_name(like.dtype))
        for node in nodes
        if isinstance(like := traced(node), torch.Tensor)
    ]
    if len(inputs) != len(example):
        names = ", ".join(each.name for each in inputs)
        raise HarlError(f"The model's inputs are {names}. The examples are {len(example)}.")
    sizes_of(inputs, example)
    return inputs


def _placeholders(
    program: ExportedProgram, inputs: Sequence[object], weight: Callable[[torch.Tensor], object]
) -> list[object]:
    held, given, values = {**program.constants, **program.state_dict}, iter(inputs), []
    nodes = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.TOKEN:
            values.append(weight(torch.empty(0)))
        elif spec.kind is not InputKind.USER_INPUT:
            values.append(weight(held[str(spec.target)]) if node.users else None)
        else:
            values.append(next(given) if isinstance(traced(node), torch.Tensor) else traced(node))
    return values


def fed(inputs: Sequence[Input], example: Sequence[Array]) -> tuple[list[Tensor], list[object]]:
    """A graph's inputs, and what its operators are given for them."""
    tensors = list(map(placeholder_for, inputs, example))
    pairs = zip(tensors, example, strict=True)
    return tensors, [Complex.of_pairs(t) if x.dtype.kind == "c" else t for t, x in pairs]


def _translated(
    program: ExportedProgram, translator: Translator, inputs: list[Input], example: list[Array]
) -> tuple[list[Tensor], list[Tensor]]:
    """The graph's inputs and outputs."""
    tensors, values = fed(inputs, example)
    results = translator.translate(program.graph_module, _placeholders(program, values, value_of))
    tokens = sum(spec.kind is OutputKind.TOKEN for spec in program.graph_signature.output_specs)
    results = results[tokens:]
    results = [each.pairs() if isinstance(each, Complex) else each for each in results]
    return tensors, [each for each in results if isinstance(each, Tensor)]


def _outputs(returned: object) -> list[Output]:
    outputs = []
    for path, leaf in pytree.tree_flatten_with_path(returned)[0]:
        if isinstance(leaf, torch.Tensor):
            key = getattr(path[0], "key", getattr(path[0], "name", None)) if path else None
            name = key if isinstance(key, str) else None
            outputs.append(Output(name, dtype_name(leaf.dtype), len(path) > 1))
    return outputs


def _intermediates(
    program: ExportedProgram, translator: Translator, inputs: Sequence[Array]
) -> Iterator[Intermediate]:
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(nodes, _placeholders(program, inputs, lambda each: each), strict=True)
    given = [laid_out(traced(node), x) if isinstance(x, np.ndarray) else x for node, x in pairs]
    return intermediates(program.graph_module, translator, given)


def intermediates(
    module: torch.fx.GraphModule, translator: Translator, given: Sequence[object]
) -> Iterator[Intermediate]:
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    with for_inference(), exactly():
        interpreter.run(*given, enable_io_processing=False)
    for node, value in interpreter.env.items():
        ours = translator.values.get(node) if isinstance(value, torch.Tensor) else None
        if node.op == "call_function" and isinstance(ours, Tensor):
            source: Any = node.args[0] if node.name.startswith("getitem") else node
            yield origin_of(source), ours, arrays.to_numpy(value, node.name)


def _require_inference(program: ExportedProgram) -> None:
    for node in program.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        names = [argument.name for argument in schema.arguments] if schema else []
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        rate = given.get("p", given.get("dropout", 1))
        trains = any(given.get(flag) is True for flag in _TRAINING_FLAGS) and rate
        if (trains and given.get("running_mean", True) is not None) or given.get("dropout_p"):
            raise HarlError(f"The model's {node.name} {TRAINING}.")
