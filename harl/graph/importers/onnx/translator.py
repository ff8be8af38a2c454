"""An ONNX graph as a graph of ours."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from harl.core.dtypes import Array
from harl.graph.importers.converters import DATA_DEPENDENT, MISUSES, OUT_OF_SCOPE, Argument, Refusal
from harl.graph.importers.onnx import (  # noqa: F401  Importing registers their converters.
    attention,
    control,
    layers,
    quantisation,
    recurrent,
    reductions,
    resampling,
    shapes,
)
from harl.graph.importers.onnx.registry import (
    ONNX,
    Call,
    NotConstantError,
    Value,
    dtype_of,
    value_of,
)
from harl.graph.importers.onnx.schemas import Attributes, Schema, schema_of
from harl.graph.ops.quantisation import Narrow, decoded
from harl.graph.ops.tensor import Origin, Tensor, UnsupportedError, current_origin, made_for

_RULED_OUT = {
    r"String|Regex|Tokenizer|TfIdf|CategoryMapper": f"works on strings, which {OUT_OF_SCOPE}",
    r"(?<!Reverse)Sequence|ZipMap|CastMap|Dict": f"works on sequences, which {OUT_OF_SCOPE}",
    r"^Optional": f"works on optionals, which {OUT_OF_SCOPE}",
    r"^Random|Bernoulli|Multinomial": f"draws random numbers, which {OUT_OF_SCOPE}",
    r"\.training\.": f"is for training, which {OUT_OF_SCOPE}",
    r"^(NonZero|Unique|Compress|NonMaxSuppression|ImageDecoder)$": DATA_DEPENDENT,
}
_MOVES = frozenset(
    ["Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Gather"]
)
"""They move the codes of a narrow type as they would any bytes."""
_DECODES = re.compile(r"Cast|Quantize|Dequantize|QLinear|^Shape$|^Size$")
Scope = MutableMapping[str, Value | None]
"""None is the result of an operator that was refused."""


@dataclass(frozen=True)
class _Frame:
    opsets: Mapping[str, int]
    attributes: Attributes = field(default_factory=dict)
    """Those of the function whose body this is."""
    caller: Origin | None = None
    """The standard operator that is being expanded."""


class _AbandonedError(Exception):
    """The operator's subgraph or function holds one that was refused."""


class Translator:
    """It goes on after an operator that it can't take, so that all of them are found."""

    def __init__(self, model: ModelProto, weights: Weights) -> None:
        self._model, self._weights = model, weights
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.refusals: list[Refusal] = []
        self.wanted: list[Tensor] = []
        """What would have had to be constant."""
        self.scope: Scope = {}

    def translate(self, inputs: Mapping[str, Value]) -> list[Value | None]:
        self.scope.update(inputs)
        return self._graph(self._model.graph, self.scope, _Frame(_opsets(self._model)))

    def _graph(self, graph: GraphProto, scope: Scope, frame: _Frame) -> list[Value | None]:
        for tensor in graph.initializer:
            try:
                scope[tensor.name] = value_of(self._weights(tensor))
            except UnsupportedError:
                scope[tensor.name] = None
                self.refusals.append(Refusal(Origin("A weight", tensor.name), _type_fault(tensor)))
        return self._nodes(graph.node, scope, frame, [each.name for each in graph.output])

    def _nodes(
        self, nodes: Sequence[NodeProto], scope: Scope, frame: _Frame, outputs: Sequence[str]
    ) -> list[Value | None]:
        for node in nodes:
            origin = frame.caller or origin_of(node)
            try:
                with made_for(origin):
                    results = self._converted(node, scope, frame)
            except _AbandonedError:
                results = [None] * len(node.output)
            except (UnsupportedError, *MISUSES) as error:
                results = [None] * len(node.output)
                self.refusals.append(Refusal.of(origin, error))
                self.wanted += [error.tensor] if isinstance(error, NotConstantError) else []
            scope.update(zip(node.output, results, strict=False))
        return [scope[name] for name in outputs]

    def _converted(self, node: NodeProto, scope: Scope, frame: _Frame) -> Sequence[Value | None]:
        name, opset = name_of(node), frame.opsets.get(_domain(node), 1)
        inputs = [scope[each] if each else None for each in node.input]
        broken = any(each and scope[each] is None for each in node.input)
        schema = schema_of(node.op_type, _domain(node), opset)
        given = dict(_attributes(node, frame))
        local = self._functions.get((node.domain, node.op_type, node.overload))
        if local is not None:
            return self._expanded(local, node, inputs, given, replace(frame, attributes={}))
        self._require_known(node, schema)
        if name not in ONNX:
            if broken:
                raise _AbandonedError
            function = schema.function(node, inputs, given, opset)
            frame = _Frame(frame.opsets, schema.defaults, frame.caller or current_origin())
            return self._expanded(function, node, inputs, given, frame)
        arguments = self._arguments(inputs, schema, given, scope, frame)
        call = Call(opset, [bool(each) for each in node.output])
        if broken:
            ONNX[name].bind(arguments, call)
            self._survey(given)
            raise _AbandonedError
        results = _called(name, arguments, call)
        if any(call.used[len(results) :]):
            raise UnsupportedError(
                f"has more than {len(results)} outputs, which is not implemented"
            )
        return results

    def _require_known(self, node: NodeProto, schema: Schema) -> None:
        name = name_of(node)
        if name in ONNX or (node.domain, node.op_type, node.overload) in self._functions:
            return
        for pattern, reason in _RULED_OUT.items():
            if re.search(pattern, name):
                raise UnsupportedError(reason)
        if schema.standard is None:
            raise UnsupportedError("is not implemented")

    def _survey(self, attributes: Attributes) -> None:
        """Find the unknown operators in subgraphs that can't be translated."""
        for node in (node for each in attributes.values() for node in each.g.node):
            try:
                self._require_known(node, schema_of(node.op_type, _domain(node), None))
            except UnsupportedError as error:
                self.refusals.append(Refusal.of(origin_of(node), error))
            self._survey({each.name: each for each in node.attribute})

    def _arguments(
        self,
        inputs: Sequence[Value | None],
        schema: Schema,
        given: Attributes,
        scope: Scope,
        frame: _Frame,
    ) -> list[Argument]:
        names, defaults = schema.inputs, schema.defaults
        names = [*names, *map(str, range(len(names), len(inputs)))]
        arguments = [Argument(n, x, x is None, True) for n, x in zip(names, inputs, strict=False)]
        for name, attribute in {**defaults, **given}.items():
            value = self._attribute(attribute, scope, frame)
            # ONNX Runtime's operators leave a default of zero unsaid.
            default = onnx.helper.get_attribute_value(defaults[name]) if name in defaults else 0
            known = name in schema.attributes
            same = known and onnx.helper.get_attribute_value(attribute) == default
            arguments.append(Argument(name.lower(), value, bool(same), False))
        return arguments

    def _attribute(self, attribute: AttributeProto, scope: Scope, frame: _Frame) -> object:
        value = onnx.helper.get_attribute_value(attribute)
        match attribute.type:
            case attribute.STRING:
                return value.decode()
            case attribute.STRINGS:
                return [each.decode() for each in value]
            case attribute.TENSOR:
                return self._weights(value)
            case attribute.GRAPH:
                return partial(self._subgraph, value, scope, frame)
        return value

    def _subgraph(
        self, graph: GraphProto, outer: Scope, frame: _Frame, inputs: Sequence[Value]
    ) -> list[Value]:
        given: Scope = {each.name: x for each, x in zip(graph.input, inputs, strict=True)}
        results = self._graph(graph, ChainMap(given, outer), frame)
        if any(each is None for each in results):
            raise _AbandonedError
        return [each for each in results if each is not None]

    def _expanded(
        self,
        function: FunctionProto,
        node: NodeProto,
        inputs: Sequence[Value | None],
        given: Attributes,
        frame: _Frame,
    ) -> list[Value | None]:
        own = {each.name: each for each in function.attribute_proto}
        frame = _Frame(
            {**frame.opsets, **_opsets(function)},
            {**frame.attributes, **own, **given},
            frame.caller,
        )
        absent = {
            n for place, n in enumerate(function.input) if not any(node.input[place : place + 1])
        }
        body = [_without(each, absent) for each in function.node]
        scope: Scope = dict(zip(function.input, inputs, strict=False))
        outputs = [
            inner for inner, outer in zip(function.output, node.output, strict=False) if outer
        ]
        results = iter(self._nodes(body, scope, frame, outputs))
        return [next(results) if outer else None for outer in node.output]


class Weights:
    """Reads tensors, also from the files beside the model."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __call__(self, tensor: TensorProto) -> Array:
        dtype_of(tensor.data_type)
        if tensor.data_location != tensor.EXTERNAL:
            return np.asarray(onnx.numpy_helper.to_array(tensor))
        # Reading would put the data into the model, which must stay small enough to serialise.
        (copy := onnx.TensorProto()).CopyFrom(tensor)
        return np.asarray(onnx.numpy_helper.to_array(copy, self._folder))


def _type_fault(tensor: TensorProto) -> str:
    return (
        f"is of the type {onnx.TensorProto.DataType.Name(tensor.data_type)}, which {OUT_OF_SCOPE}"
    )


def _called(name: str, arguments: list[Argument], call: Call) -> Sequence[Value]:
    first = arguments[0].value if arguments else None
    if name in _MOVES and isinstance(first, Narrow):
        moved = _called(name, [replace(arguments[0], value=first.codes), *arguments[1:]], call)
        return [Narrow(decoded(each), first.dtype) for each in moved]
    narrow = [each.value.dtype for each in arguments if isinstance(each.value, Narrow)]
    if narrow and not _DECODES.search(name):
        raise UnsupportedError(f"is not implemented for {narrow[0]}")
    results = ONNX[name](arguments, call)
    return results if isinstance(results, list | tuple) else [results]


def name_of(node: NodeProto) -> str:
    return f"{_domain(node)}.{node.op_type}".lstrip(".")


def origin_of(node: NodeProto) -> Origin:
    place = node.name or f"the node that gives {next(filter(None, node.output), 'nothing')}"
    return Origin(name_of(node), place)


def _domain(entry: NodeProto) -> str:
    return "" if entry.domain == "ai.onnx" else str(entry.domain)


def _opsets(holder: ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(each): each.version for each in holder.opset_import}


def _attributes(node: NodeProto, frame: _Frame) -> Iterator[tuple[str, AttributeProto]]:
    for each in node.attribute:
        if not each.ref_attr_name:
            yield each.name, each
        elif each.ref_attr_name in frame.attributes:
            yield each.name, frame.attributes[each.ref_attr_name]


def _without(node: NodeProto, absent: set[str]) -> NodeProto:
    """With the inputs left out that its function was not given."""
    if not absent.intersection(node.input):
        return node
    (copy := onnx.NodeProto()).CopyFrom(node)
    copy.input[:] = ["" if name in absent else name for name in node.input]
    return copy
