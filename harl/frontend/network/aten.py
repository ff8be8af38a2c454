"""An exported program's operators in Relax: by TVM's converters, and ours where those fall short.

Whatever doesn't depend on an input is computed by PyTorch itself, and becomes a constant. That
covers most of how `transformers` makes its masks and positions.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import tvm
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from harl.core.errors import HarlError, brief
from harl.frontend import arrays
from harl.frontend.network import kernels
from harl.frontend.network.graph import OPAQUE, Graph, constant, dtype_of, shape_of
from harl.measure.arguments import numpy_dtype

_KEPT_WHOLE = {
    *("linear", "matmul", "scaled_dot_product_attention", "layer_norm", "softmax", "embedding"),
    *("gelu", "silu", "hardswish", "hardsigmoid", "adaptive_avg_pool2d", "max_pool2d"),
    *("upsample_nearest2d", "upsample_bilinear2d"),
}
_CHECKS = ("_assert", "sym_constrain")


def kept_whole(operator: Any) -> bool:
    """Whether an operator is better not decomposed."""
    return str(getattr(operator, "__name__", "")).partition(".")[0] in _KEPT_WHOLE


class Translator:
    def __init__(self, program: ExportedProgram) -> None:
        self._program, self._stock = program, ExportedProgramImporter()
        self._builder = self._stock.block_builder = relax.BlockBuilder()
        self._graph = Graph(self._builder, {})
        self._known: dict[fx.Node, Any] = {}
        ours: dict[str, Callable[..., Any]] = {
            "cat.default": _joined,
            "convolution.default": _convolution,
            "linear.default": _linear,
            "matmul.default": relax.op.matmul,
            "mm.default": relax.op.matmul,
            "bmm.default": relax.op.matmul,
            "scaled_dot_product_attention.default": self._attention,
        }
        self._converters = self._stock.convert_map | {
            name: partial(self._by_arguments, convert) for name, convert in ours.items()
        }

    def translate(self) -> tvm.IRModule:
        parameters = self._parameters()
        nodes = [node for node in self._program.graph.nodes if self._needs_a_kernel(node)]
        if unknown := sorted({_name(node) for node in nodes} - self._converters.keys()):
            raise HarlError(f"The model uses operators that TVM lacks: {', '.join(unknown)}.")
        with self._builder.function("main", parameters):
            try:
                with self._builder.dataflow():
                    output = self._builder.emit_output(self._outputs(nodes))
            except HarlError:
                self._builder._end_block()  # Or TVM would print a warning of its own.
                raise
            self._builder.emit_func_output(output)
        return self._builder.get()

    def _outputs(self, nodes: list[fx.Node]) -> Any:
        for node in nodes:
            self._convert(node)
        (results,) = self._program.graph.output_node().args
        outputs = [self._value(each) for each in results if _is_tensor(each)]
        if not outputs:
            raise HarlError("The model returns no tensor.")
        return outputs[0] if len(outputs) == 1 else relax.Tuple(outputs)

    def _parameters(self) -> list[Any]:
        program, parameters = self._program, []
        stored = {**program.state_dict, **program.constants}
        nodes = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
            if spec.kind is not InputKind.USER_INPUT:
                self._known[node] = stored[str(spec.target)]
            elif _is_tensor(node):
                kind = relax.TensorType(list(node.meta["val"].shape), _dtype(node))
                self._stock.env[node] = relax.Var(node.name, kind)
                parameters.append(self._stock.env[node])
            else:
                self._known[node] = getattr(spec.arg, "value", None)
        return parameters

    def _needs_a_kernel(self, node: fx.Node) -> bool:
        """One that doesn't is computed here and now."""
        if node.op != "call_function" or _name(node).startswith(_CHECKS):
            return False
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and (
            "attention" not in _name(node)
        ):
            raise HarlError(f"The model draws random numbers, in {node.name}. Make them an input.")
        if not all(each in self._known for each in node.all_input_nodes):
            return True
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._known.__getitem__)
        self._known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return False

    def _convert(self, node: fx.Node) -> None:
        for each in node.all_input_nodes:
            self._value(each)
        try:
            value = self._converters[_name(node)](node)
            if _is_tensor(node):
                value = self._graph.emit(value)
                if dtype_of(value) != _dtype(node):  # Many converters assume float32.
                    value = self._graph.emit(relax.op.astype(value, _dtype(node)))
        except Exception as error:
            raise HarlError(f"TVM can't import {_name(node)} here: {brief(error)}") from error
        self._stock.env[node] = value

    def _value(self, node: fx.Node) -> Any:
        if node not in self._stock.env:
            value = self._known[node]
            if isinstance(value, torch.Tensor):
                # TVM's converters take some constants for Python numbers, unless they are bound.
                value = self._builder.emit(constant(arrays.to_numpy(value, node.name)))
            self._stock.env[node] = value
        return self._stock.env[node]

    def _by_arguments(self, convert: Callable[..., Any], node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._value)
        return convert(*args, **kwargs)

    def _attention(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        graph, op, dtype = self._graph, relax.op, numpy_dtype(dtype_of(query))
        if enable_gqa:
            repeats = shape_of(query)[-3] // shape_of(key)[-3]
            key, value = (graph.emit(op.repeat(each, repeats, -3)) for each in (key, value))
        *batch, rows, columns = range(len(shape_of(key)))
        scores = graph.emit(op.matmul(query, op.permute_dims(key, [*batch, columns, rows])))
        scale = shape_of(query)[-1] ** -0.5 if scale is None else scale
        scores, shape = graph.emit(op.multiply(scores, constant(scale, dtype))), shape_of(scores)
        if is_causal:
            attn_mask = constant(torch.ones(shape[-2:], dtype=torch.bool).tril().numpy())
        if attn_mask is not None and dtype_of(attn_mask) == "bool":
            scores = graph.emit(op.where(attn_mask, scores, constant(-math.inf, dtype)))
        elif attn_mask is not None:
            scores = graph.emit(op.add(scores, attn_mask))
        flat = graph.reshape(scores, (math.prod(shape[:-1]), shape[-1]))
        softmax = partial(kernels.softmax, masked=True)
        shares = graph.kernel(softmax, flat, name="softmax", pattern=OPAQUE)
        return op.matmul(graph.reshape(shares, shape), value)


def _linear(data: Any, weight: Any, bias: Any = None) -> Any:
    return relax.op.linear(data, weight, bias)


def _convolution(data: Any, weight: Any, bias: Any, *options: Any) -> Any:
    strides, padding, dilation, transposed, output_padding, groups = options
    rank = len(shape_of(data)) - 2

    def whole(sizes: Any) -> list[int]:
        return list(sizes) * (rank // len(sizes))

    window = {"strides": whole(strides), "padding": whole(padding), "dilation": whole(dilation)}
    window |= {"output_padding": whole(output_padding)} if transposed else {}
    convolve = getattr(relax.op.nn, f"conv{rank}d{'_transpose' * bool(transposed)}")
    sums = convolve(data, weight, groups=groups, **window)
    return (
        sums if bias is None else relax.op.add(sums, relax.op.reshape(bias, (1, -1, *[1] * rank)))
    )


def _joined(tensors: list[Any], dim: int = 0) -> Any:
    """PyTorch passes over an empty tensor of any rank, such as a cache that holds nothing yet."""
    kept = [each for each in tensors if math.prod(shape_of(each))] or tensors[:1]
    return kept[0] if len(kept) == 1 else relax.op.concat(kept, dim)


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)


def _dtype(node: fx.Node) -> str:
    return str(node.meta["val"].dtype).removeprefix("torch.")
