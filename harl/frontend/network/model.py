"""A model, from any of the forms that it may be given in, as a Relax graph with known answers."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from harl.core.errors import HarlError
from harl.frontend import arrays
from harl.frontend.input_shapes import InputShapes
from harl.frontend.network.graph import bindings_of, dtype_of, name_of, shape_of
from harl.measure.arguments import Array, numpy_dtype
from harl.workloads import models

_FORMS = (
    "Give a torch.nn.Module, an ExportedProgram, the path of an ONNX file, a Relax module, or one "
    f"of the names {', '.join(models.MODELS)}."
)
Examples = dict[str, Any] | list[Any] | None


@dataclass(frozen=True)
class Model:
    name: str
    mod: tvm.IRModule
    """Its `main` takes the inputs. The weights are constants."""
    inputs: list[Array]
    outputs: list[Array]
    """What the original gives for them."""


def model_of(model: Any, example_inputs: Any) -> Model:
    examples = _examples(example_inputs)
    name = None
    if isinstance(model, str) and models.is_name(model):
        named = models.parse(model)
        name, (model, made_up) = str(named), named.build()
        examples = made_up if examples is None else examples
    if isinstance(model, tvm.IRModule):
        module = "from_relax"
    elif isinstance(model, str | os.PathLike) or type(model).__name__ == "ModelProto":
        module = "from_onnx"
    elif (torch := sys.modules.get("torch")) and isinstance(
        model, torch.nn.Module | torch.export.ExportedProgram
    ):
        module = "from_torch"
    else:
        raise HarlError(f"A {type(model).__name__} is not a model that can be tuned. {_FORMS}")
    found: Model = importlib.import_module(f"{__package__}.{module}").imported(model, examples)
    return Model(name or found.name, found.mod, found.inputs, found.outputs)


def static_graph(mod: tvm.IRModule) -> tvm.IRModule:
    """The module, once it is known to be one run of operations on tensors of fixed shapes."""
    mod = relax.transform.CanonicalizeBindings()(mod)
    main = mod["main"]
    for binding in bindings_of(main):
        if isinstance(binding.value, relax.If | relax.Function) or not main.is_pure:
            raise HarlError(
                "The model has control flow or side effects. Tune each branch on its own."
            )
        if isinstance(binding, relax.MatchCast) or not is_static(binding.var.ty):
            raise HarlError(
                f"The shape after {name_of(binding.value) or binding.var.name} depends on the "
                "data. Kernels are tuned for fixed shapes: tune the model up to that operator."
            )
    return mod


def is_static(kind: Any) -> bool:
    if isinstance(kind, relax.TupleType):
        return all(map(is_static, kind.fields))
    if not isinstance(kind, relax.TensorType):
        return True
    sizes = getattr(kind.shape, "values", None)
    return sizes is not None and all(isinstance(size, tirx.IntImm) for size in sizes)


def in_order(examples: Examples, names: Sequence[str]) -> list[Array] | None:
    """The examples for inputs of these names, as arrays."""
    if examples is None:
        return None
    by_name = isinstance(examples, dict)
    if len(examples) != len(names) or (by_name and set(examples) != set(names)):
        given = ", ".join(examples) if by_name else len(examples)
        raise HarlError(f"The model's inputs are {', '.join(names)}. The examples are {given}.")
    values = [examples[name] for name in names] if isinstance(examples, dict) else examples
    return [arrays.to_numpy(value, name) for name, value in zip(names, values, strict=True)]


def made_up(shape: Sequence[int], dtype: str) -> Array:
    """Integers are ones, which are valid as tokens, as masks and as divisors."""
    if "float" not in dtype:
        return np.ones(shape, dtype)
    return np.random.default_rng(0).standard_normal(shape).astype(numpy_dtype(dtype))


def require_fit(main: relax.Function, inputs: Sequence[Array]) -> None:
    for param, array in zip(main.params, inputs, strict=True):
        arrays.require_like(array, str(param.name), shape_of(param), dtype_of(param))


def _examples(given: Any) -> Examples | InputShapes:
    if isinstance(given, Mapping):
        return dict(given)
    if given is None or isinstance(given, InputShapes):
        return given
    return list(given) if isinstance(given, list | tuple) else [given]
