"""Chooses the importer for the form in which a model is given."""

import os
from collections.abc import Mapping
from dataclasses import replace

import torch
import tvm

from harl.core.errors import HarlError, extra
from harl.graph.importers.input_shapes import InputShapes
from harl.graph.importers.model import Examples, Model
from harl.graph.importers.pytorch.functions import as_module
from harl.sizes.ranges import Ranges, require_known
from harl.workloads import models

_CALLABLE_MODELS = torch.nn.Module, torch.export.ExportedProgram, tvm.runtime.Object, type
_FORMS = (
    "Give a PyTorch function, a torch.nn.Module, an ExportedProgram, the path of an ONNX file, a "
    f"Relax module, or one of the names {', '.join(models.MODELS)}."
)


def model_of(
    model: object,
    example_inputs: object,
    dynamic_shapes: object = None,
    ranges: Ranges | None = None,
) -> Model:
    if isinstance(model, Model):
        return model
    examples, name, ranges = _examples(example_inputs), None, ranges or {}
    if is_function := callable(model) and not isinstance(model, _CALLABLE_MODELS):
        if examples is None:
            raise HarlError("A function needs example_inputs, which fix its shapes.")
        model = as_module(model)
    if dynamic_shapes is not None and not isinstance(model, torch.nn.Module):
        raise HarlError("dynamic_shapes is for PyTorch's models. Give any other ranges=.")
    if isinstance(model, str) and models.is_name(model):
        named, ranges = models.parse(model, ranges), {}
        name, (model, made_up) = str(named), named.build()
        dynamic_shapes = named.dynamic_shapes(len(made_up))
        examples = list(made_up) if examples is None else examples
    # Each importer's library takes seconds to load, and may not be installed.
    if isinstance(model, tvm.IRModule):
        from harl.graph.importers.relax.module import imported as from_relax

        require_known(ranges, [])
        found = from_relax(model, examples)
    elif isinstance(model, str | os.PathLike) or type(model).__name__ == "ModelProto":
        for module in ("onnx", "onnxruntime"):
            extra(module, "onnx", "An ONNX model")
        from harl.graph.importers.onnx.file import imported as from_onnx

        found = from_onnx(
            model, example_inputs if isinstance(example_inputs, InputShapes) else examples, ranges
        )
    elif isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        from harl.graph.importers.pytorch.program import imported as from_torch

        found = from_torch(model, examples, dynamic_shapes, ranges)
    else:
        raise HarlError(f"A {type(model).__name__} is not a model that can be tuned. {_FORMS}")
    if not found.outputs:
        raise HarlError("The model returns no tensor.")
    return replace(found, name=name or found.name, is_function=is_function)


def _examples(given: object) -> Examples:
    if isinstance(given, Mapping):
        return dict(given)
    if given is None:
        return None
    return list(given) if isinstance(given, list | tuple) else [given]
