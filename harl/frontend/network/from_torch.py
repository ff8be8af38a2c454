"""A PyTorch module or an exported program as a model. Its answers are PyTorch's."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from harl.core.errors import HarlError, brief
from harl.frontend import arrays
from harl.frontend.network import model
from harl.frontend.network.aten import Translator, kept_whole

_EVAL = "Call model.eval() first: HARL compiles for inference."
_TRAINING_FLAGS = ("train", "training")


def imported(source: torch.nn.Module | ExportedProgram, examples: model.Examples) -> model.Model:
    original: Any
    with torch.inference_mode(False), torch.no_grad(), _quietly():
        if isinstance(source, ExportedProgram):
            name, program, original = "exported", source, source.module()
            _require_static(program)
            args, kwargs = program.example_inputs if examples is None else _arguments(examples)
        else:
            if any(module.training for module in source.modules()):
                raise HarlError(f"The model is in training mode. {_EVAL}")
            if examples is None:
                raise HarlError("A torch.nn.Module needs example_inputs, which fix its shapes.")
            name, original, (args, kwargs) = type(source).__name__, source, _arguments(examples)
            program = _exported(source, args, kwargs)
        _require_inference(program)
        inputs = [arrays.to_numpy(each, "An input").copy() for each in _tensors((args, kwargs))]
        try:
            outputs = original(*_copied(args), **_copied(kwargs))
        except Exception as error:
            raise HarlError(f"The model fails on the example inputs: {brief(error)}") from error
        # Decomposing also turns updates in place into plain operations.
        program = program.run_decompositions(_decompositions())
        _require_stateless(program)
        mod = model.static_graph(Translator(program).translate())
    model.require_fit(mod["main"], inputs)
    answers = [arrays.to_numpy(each, "An output") for each in _tensors(outputs)]
    return model.Model(name, mod, inputs, answers)


def _arguments(examples: dict[str, Any] | list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def tensor(value: Any) -> Any:
        return arrays.to_torch(value) if hasattr(value, "__dlpack__") else value

    examples = pytree.tree_map(tensor, examples)
    return ((), examples) if isinstance(examples, dict) else (tuple(examples), {})


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _copied(tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda each: each.detach().clone(), tree)


def _exported(module: torch.nn.Module, args: Any, kwargs: Any) -> ExportedProgram:
    """Only tensors are kept as outputs. `transformers` adds a cache that can't be traced."""
    hook = module.register_forward_hook(lambda _module, _inputs, outputs: tuple(_tensors(outputs)))
    try:
        return torch.export.export(module, _copied(args), _copied(kwargs), strict=False)
    except Exception as error:
        raise HarlError(f"torch.export can't trace this model: {brief(error)}") from error
    finally:
        hook.remove()


def _decompositions() -> dict[Any, Any]:
    table = torch.export.default_decompositions()
    for operator in [each for each in table if kept_whole(each)]:
        del table[operator]
    return table


def _require_static(program: ExportedProgram) -> None:
    for node in program.graph.find_nodes(op="placeholder"):
        shape = getattr(node.meta.get("val"), "shape", ())
        if any(isinstance(size, torch.SymInt) for size in shape):
            raise HarlError(
                f"The input {node.name} has a dynamic dimension: {tuple(shape)}. Kernels are tuned "
                "for fixed shapes: export the model without dynamic_shapes."
            )


def _require_inference(program: ExportedProgram) -> None:
    for node in program.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        names = [argument.name for argument in schema.arguments] if schema else []
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        trains = any(given.get(flag) is True for flag in _TRAINING_FLAGS) and given.get("p", 1)
        if (trains and given.get("running_mean", True) is not None) or given.get("dropout_p"):
            raise HarlError(f"The model's {node.name} is in training mode. {_EVAL}")


def _require_stateless(program: ExportedProgram) -> None:
    signature = program.graph_signature
    for spec in signature.output_specs:
        if spec.kind is not OutputKind.USER_OUTPUT:
            raise HarlError(
                f"The model changes {spec.target} in place. Return the new value instead."
            )
    for given in signature.input_specs:
        if given.kind in (InputKind.CUSTOM_OBJ, InputKind.TOKEN):
            raise HarlError(f"The model uses {given.arg.name}, which is not a tensor.")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch warns itself of its own deprecations while it exports."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        yield
