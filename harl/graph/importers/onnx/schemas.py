"""What ONNX, or else ONNX Runtime, declares about an operator."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto
from onnx.defs import OpSchema
from onnxruntime.capi._pybind_state import get_all_operator_schema

from harl.core.dtypes import numpy_dtype
from harl.graph.importers.onnx.registry import Value
from harl.graph.ops.tensor import UnsupportedError

Attributes = Mapping[str, AttributeProto]


@dataclass(frozen=True)
class Schema:
    inputs: Sequence[str] = ()
    attributes: Collection[str] = ()
    defaults: Attributes = field(default_factory=dict)
    standard: OpSchema | None = None
    """ONNX's own schema, if it defines the operator as a function."""

    def function(
        self, node: NodeProto, inputs: Sequence[Value | None], given: Attributes, opset: int
    ) -> FunctionProto:
        """For these attributes and types."""
        schema: OpSchema = self.standard
        if unknown := sorted(given.keys() - set(self.attributes)):
            raise UnsupportedError(f"has the attribute {unknown[0]}, which ONNX doesn't define")
        if schema.has_function:
            version = _nearest(schema.function_opset_versions, opset)
            return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
        call = onnx.helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
        for name, attribute in given.items():
            (copy := call.attribute.add()).CopyFrom(attribute)
            copy.name = name
        version = _nearest(schema.context_dependent_function_opset_versions, opset)
        types = [_type(each).SerializeToString() for each in inputs]
        body = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
        if not body:
            raise UnsupportedError("is not defined by ONNX for these types and attributes")
        return onnx.FunctionProto.FromString(body)


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((each for each in versions if each <= opset), default=min(versions))


def _type(value: Value | None) -> TypeProto:
    if value is None:
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype(value.dtype))
    return onnx.helper.make_tensor_type_proto(code, value.shape)


@cache
def schema_of(name: str, domain: str, opset: int | None) -> Schema:
    try:
        schema = onnx.defs.get_schema(name, opset or 2**30, domain)
    except onnx.defs.SchemaError:
        return _of_the_runtime().get((name, domain), Schema())
    defaults = {key: each.default_value for key, each in schema.attributes.items()}
    standard = schema if schema.has_function or schema.has_context_dependent_function else None
    return _described(schema, defaults, standard)


@cache
def _of_the_runtime() -> dict[tuple[str, str], Schema]:
    found = {}
    for schema in sorted(get_all_operator_schema(), key=lambda each: each.since_version):
        parse = onnx.AttributeProto.FromString
        defaults = {key: parse(each._default_value) for key, each in schema.attributes.items()}
        found[schema.name, schema.domain] = _described(schema, defaults, None)
    return found


def _described(schema: OpSchema, defaults: Attributes, standard: OpSchema | None) -> Schema:
    said = {key: each for key, each in defaults.items() if each.type}
    return Schema([each.name for each in schema.inputs], set(defaults), said, standard)
