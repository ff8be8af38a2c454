"""An ONNX file as a model. Its answers are ONNX Runtime's."""

from __future__ import annotations

import contextlib
import copy
import io
import os
import tempfile
import warnings
from typing import Any

from harl.core.errors import HarlError, brief, extra, suggestion
from harl.core.paths import typed_path
from harl.frontend.input_shapes import InputShapes
from harl.frontend.network import model
from harl.measure.arguments import Array
from harl.workloads.models import MODELS

onnx = extra("onnx", "onnx", "An ONNX model")
onnxruntime = extra("onnxruntime", "onnx", "An ONNX model")
ONLY_FATAL = 4


def imported(source: Any, examples: model.Examples | InputShapes) -> model.Model:
    name, proto = _read(source)
    declared = _declared_inputs(proto)
    if isinstance(examples, InputShapes):
        inputs = _of_shapes(declared, examples.by_name)
    else:
        inputs = model.in_order(examples, list(declared)) or _of_shapes(declared, {})
    for (label, kind), array in zip(declared.items(), inputs, strict=True):
        _require_fit(label, kind, array)
    feed = dict(zip(declared, inputs, strict=True))
    folded, outputs = _run(proto, feed)
    return model.Model(name, model.static_graph(_converted(folded)), inputs, outputs)


def _of_shapes(declared: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> list[Array]:
    if unknown := sorted(shapes.keys() - declared.keys()):
        raise HarlError(f"The model has no input {unknown[0]!r}, only {', '.join(declared)}.")
    return [
        model.made_up(shapes[name], _dtype(kind)) if name in shapes else _made_up(name, kind)
        for name, kind in declared.items()
    ]


def _read(source: Any) -> tuple[str, Any]:
    if not isinstance(source, str | os.PathLike):
        return str(source.graph.name or "onnx"), copy.deepcopy(source)
    path = typed_path(source)
    if not path.is_file():
        raise HarlError(
            f"There is no file {path}, nor such a network.{suggestion(str(path), MODELS)}"
        )
    try:
        onnx.checker.check_model(path)
        return path.name, onnx.load(path, format="protobuf")
    except Exception as error:  # Protobuf's, ONNX's and the file system's share no base.
        raise HarlError(f"{path} is damaged, or is not an ONNX model ({brief(error)}).") from None


def _declared_inputs(proto: Any) -> dict[str, Any]:
    weights = {tensor.name for tensor in proto.graph.initializer}
    return {i.name: i.type.tensor_type for i in proto.graph.input if i.name not in weights}


def _sizes(kind: Any) -> list[int | str]:
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in kind.shape.dim]


def _dtype(kind: Any) -> str:
    return str(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))


def _made_up(name: str, kind: Any) -> Array:
    sizes = _sizes(kind)
    fixed = [size if isinstance(size, int) else 1 for size in sizes]
    if fixed != sizes:
        raise HarlError(
            f"The input {name} has a dynamic dimension: {'x'.join(map(str, sizes))}. Kernels are "
            "tuned for fixed shapes: give example inputs, or type its sizes, as in "
            f"--shape {name}={'x'.join(map(str, fixed))}."
        )
    return model.made_up(fixed, _dtype(kind))


def _require_fit(name: str, kind: Any, array: Array) -> None:
    sizes = _sizes(kind) if kind.HasField("shape") else array.shape
    fits = all(isinstance(a, str) or a == b for a, b in zip(sizes, array.shape, strict=False))
    if not fits or len(sizes) != array.ndim or str(array.dtype) != _dtype(kind):
        raise HarlError(
            f"The input {name} is {array.dtype} of shape {array.shape}. "
            f"Give {_dtype(kind)} of shape {tuple(sizes)}."
        )


def _converted(proto: Any) -> Any:
    from tvm.relax.frontend.onnx import from_onnx

    # The importer warns of each name that it changes, and prints each node that it fails on.
    with warnings.catch_warnings(), contextlib.redirect_stdout(printed := io.StringIO()):
        warnings.simplefilter("ignore")
        try:
            mod = from_onnx(proto)
        except Exception as error:
            node = printed.getvalue().partition(", with inputs")[0].strip()
            raise HarlError(f"TVM can't import this model. {node} {brief(error)}") from error
    mod["main"] = mod["main"].without_attr("num_input")
    return mod


def _run(proto: Any, feed: dict[str, Array]) -> tuple[Any, list[Array]]:
    """The model with its shapes fixed and its constants folded; and its outputs.

    TVM's importer can't follow the arithmetic that exporters do on shapes.
    """
    weights = [each for each in proto.graph.input if each.name not in feed]
    for each in weights:  # Listed as inputs too, they would count as variable.
        proto.graph.input.remove(each)
    proto.ir_version = max(proto.ir_version, 4)
    for each in proto.graph.input:
        kind = each.type.tensor_type.elem_type
        each.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, feed[each.name].shape))
    del proto.graph.value_info[:]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ONLY_FATAL
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    try:
        # A file with no name, so that no death leaves a copy of the model behind.
        with tempfile.TemporaryFile() as file:
            options.optimized_model_filepath = f"/dev/fd/{file.fileno()}"
            stored = proto.SerializeToString()
            session = onnxruntime.InferenceSession(stored, options, ["CPUExecutionProvider"])
            file.seek(0)
            return onnx.load_model_from_string(file.read()), list(session.run(None, feed))
    except Exception as error:
        raise HarlError(f"ONNX Runtime can't run this model: {brief(error)}") from None
