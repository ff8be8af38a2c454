"""An ONNX file as a model."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import onnx
from onnx import ModelProto, TypeProto

from harl.core.dtypes import Array, is_narrow
from harl.core.errors import HarlError, brief, suggestion
from harl.core.files import PathLike, typed_path
from harl.graph.graph import Graph
from harl.graph.importers.converters import OUT_OF_SCOPE, RefusedError
from harl.graph.importers.input_shapes import InputShapes
from harl.graph.importers.model import Examples, Intermediate, Model, in_order, placeholder_for
from harl.graph.importers.onnx.inputs import inputs_of
from harl.graph.importers.onnx.original import Original
from harl.graph.importers.onnx.registry import Value, dtype_of, typed, value_of
from harl.graph.importers.onnx.translator import Translator, Weights, origin_of
from harl.graph.ops import checks, tensor
from harl.graph.ops.primitives import Input as Placeholder
from harl.graph.ops.quantisation import Narrow
from harl.graph.ops.tensor import Origin, Tensor, UnsupportedError, constant, made_for
from harl.graph.settings import GRAPH
from harl.runtime.signature import Input, Output
from harl.sizes.ranges import Ranges
from harl.workloads.models import MODELS


def imported(
    source: PathLike | ModelProto, examples: Examples | InputShapes, ranges: Ranges
) -> Model:
    name, proto, folder = _read(source)
    declared = _declared_inputs(proto)
    given = None if isinstance(examples, InputShapes) else in_order(examples, list(declared))
    shapes = examples.by_name if isinstance(examples, InputShapes) else {}
    inputs, example = inputs_of(declared, given, shapes, ranges)
    fixed: set[str] = set()
    while True:
        translator = Translator(proto, Weights(folder))
        graph, results = _translated(translator, inputs, example, fixed, name)
        more = _deciding(translator.wanted, example) if given else set()
        if not more:
            break
        fixed |= more
    if translator.refusals:
        raise RefusedError(translator.refusals)
    if fixed:
        warnings.warn(
            f"{', '.join(sorted(fixed))} decides a shape or a count, so the network takes only "
            "the example's values for it.",
            stacklevel=2,
        )
    original = Original(proto, folder, example)
    return Model(
        name,
        graph,
        inputs,
        [Output(o.name, value.dtype) for o, value in zip(proto.graph.output, results, strict=True)],
        list(example.values()),
        original,
        partial(_intermediates, proto, translator, original),
        specified=original.by_reference,
        fixed=frozenset(fixed),
        library=("ONNX Runtime", original.prepared),
    )


def _translated(
    translator: Translator,
    declared: Sequence[Input],
    example: Mapping[str, Array],
    fixed: set[str],
    name: str,
) -> tuple[Graph, list[Value]]:
    inputs = {each.name: placeholder_for(each, example[each.name]) for each in declared}
    values = {n: typed(inputs[n], x.dtype.name) for n, x in example.items()}
    with checks.collected() as found:
        for label in sorted(fixed):
            values[label], array = value_of(example[label]), example[label]
            with made_for(Origin("The input", label)):
                message = f"decides a shape or a count, and must be {array.tolist()}"
                checks.forbid(~inputs[label].eq(constant(array)), message)
        try:
            results = [each for each in translator.translate(values) if each is not None]
        except (OSError, KeyError, ValueError, onnx.checker.ValidationError) as error:
            raise _damaged(name, error) from None
    outputs = [each.codes if isinstance(each, Narrow) else each for each in results]
    return Graph(list(inputs.values()), outputs, found), results


def _deciding(wanted: Sequence[Tensor], example: Mapping[str, Array]) -> set[str]:
    """The inputs that these come from, where all of them are a few numbers."""
    names: set[str] = set()
    for each in wanted:
        sources = {t.op.name for t in tensor.in_order([each]) if isinstance(t.op, Placeholder)}
        arrays = [example[name] for name in sources]
        if all(
            x.ndim <= 1 and x.size <= GRAPH.most_fixed and not is_narrow(x.dtype.name)
            for x in arrays
        ):
            names |= sources
    return names


def _intermediates(
    proto: ModelProto, translator: Translator, original: Original, inputs: Sequence[Array]
) -> Iterator[Intermediate]:
    origins = {
        name: (origin_of(node), ours)
        for node in proto.graph.node
        for name in node.output
        if name and isinstance(ours := translator.scope.get(name), Tensor) and ours.value is None
    }
    theirs = original.with_outputs(list(origins))(inputs) if origins else []
    for (origin, value), array in zip(origins.values(), theirs, strict=True):
        yield origin, value, array


def _read(source: PathLike | ModelProto) -> tuple[str, ModelProto, str]:
    """Its name, the model without the weights that lie in other files, and the folder of those."""
    if not isinstance(source, str | os.PathLike):
        return str(source.graph.name or "onnx"), source, "."
    path = typed_path(source)
    if not path.is_file():
        raise HarlError(
            f"There is no file {path}, nor such a network.{suggestion(str(path), MODELS)}"
        )
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if not proto.graph.output or not proto.opset_import:
            raise ValueError("it has no outputs, or names no opset")
    except Exception as error:  # Protobuf's, ONNX's and the file system's share no base.
        raise _damaged(path, error) from None
    return path.name, proto, str(_folder_of_weights(proto, path))


def _folder_of_weights(proto: ModelProto, path: Path) -> Path:
    """ONNX follows no link. In a hub's cache, the model and its weights are links to one folder."""
    tensors = onnx.external_data_helper._get_all_tensors(proto)
    entries = [entry for t in tensors for entry in t.external_data if entry.key == "location"]
    files, folder = (
        [(path.parent / each.value).resolve() for each in entries],
        path.resolve().parent,
    )
    if any(file.parent != folder for file in files):
        return path.parent
    for entry, file in zip(entries, files, strict=True):
        entry.value = file.name
    return folder


def _damaged(name: object, error: Exception) -> HarlError:
    return HarlError(f"{name} is damaged, or is not an ONNX model ({brief(error)}).")


def _declared_inputs(proto: ModelProto) -> dict[str, TypeProto.Tensor]:
    weights = {each.name for each in proto.graph.initializer}
    inputs = [each for each in proto.graph.input if each.name not in weights]
    for each in inputs:
        if (kind := each.type.WhichOneof("value")) != "tensor_type":
            kind = str(kind).removesuffix("_type")
            raise HarlError(f"The input {each.name} is of the type {kind}, which {OUT_OF_SCOPE}.")
        try:
            dtype_of(each.type.tensor_type.elem_type)
        except UnsupportedError as error:
            raise HarlError(f"With the input {each.name}, the model {error}.") from None
        except KeyError as error:
            raise _damaged("The file", error) from None
    return {each.name: each.type.tensor_type for each in inputs}
