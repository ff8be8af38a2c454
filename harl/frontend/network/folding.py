"""Rules that fold constants, batch norms and padding into their neighbours.

Weights are rearranged in NumPy. TVM's own folding would compile a kernel for each.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tvm import relax

from harl.frontend.network.graph import (
    Graph,
    Rule,
    array_of,
    constant,
    dtype_of,
    is_constant,
    shape_of,
    with_operands,
)
from harl.measure.arguments import Array, numpy_dtype

CONVOLUTIONS = ("nn.conv1d", "nn.conv2d", "nn.conv3d")
RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten")


def rules() -> dict[str, Rule]:
    return {
        **dict.fromkeys(RESHAPES, constant_reshape),
        **dict.fromkeys(CONVOLUTIONS, _padded_convolution),
        "permute_dims": permutation,
        "astype": _cast,
        "clip": _clip,
        "item": _item,
        "power": _power,
        "take": _take,
    }


def constant_reshape(_: Graph, call: Any) -> Any:
    source = call.args[0]
    return constant(array_of(source).reshape(shape_of(call))) if is_constant(source) else None


def order_of(permute: Any) -> list[int]:
    rank, axes = len(shape_of(permute)), permute.attrs.axes
    return list(range(rank))[::-1] if axes is None else [int(axis) % rank for axis in axes]


def permutation(graph: Graph, call: Any) -> Any:
    source, order = call.args[0], order_of(call)
    if order == sorted(order):
        return source
    if is_constant(source):
        return constant(array_of(source).transpose(order))
    if (earlier := graph.producer(source, "permute_dims")) is not None:
        both = [order_of(earlier)[axis] for axis in order]
        return graph.emit(relax.op.permute_dims(earlier.args[0], both))
    return None


def _cast(_: Graph, call: Any) -> Any:
    return call.args[0] if dtype_of(call.args[0]) == dtype_of(call) else None


def _power(graph: Graph, call: Any) -> Any:
    """A square or a cube, as in a norm and in GELU's approximation. `pow` is a scalar call."""
    base, exponent = call.args
    if not is_constant(exponent) or shape_of(exponent) or array_of(exponent) not in (2, 3):
        return None
    square = graph.emit(relax.op.multiply(base, base))
    return square if array_of(exponent) == 2 else graph.emit(relax.op.multiply(square, base))


def _take(graph: Graph, call: Any) -> Any:
    """By default TVM's kernel reads wherever an index says."""
    if call.attrs.mode != "fast":
        return None
    return graph.emit(relax.op.take(*call.args, call.attrs.axis, mode="clip"))


def _clip(graph: Graph, call: Any) -> Any:
    """TVM can't carry a layout through `clip`."""
    value, *bounds = call.args
    if "float" not in dtype_of(value) or not all(hasattr(bound, "value") for bound in bounds):
        return None
    for operation, bound in zip((relax.op.maximum, relax.op.minimum), bounds, strict=True):
        if math.isfinite(limit := float(bound.value)):
            value = graph.emit(operation(value, constant(limit, numpy_dtype(dtype_of(value)))))
    return value


def _padded_convolution(graph: Graph, call: Any) -> Any:
    pad, attrs = graph.producer(call.args[0], "nn.pad"), call.attrs
    if pad is None or pad.attrs.pad_mode != "constant" or float(pad.attrs.pad_value):
        return None
    widths = [int(width) for width in pad.attrs.pad_width]
    if not attrs.data_layout.startswith("NC") or any(widths[:4]) or min(widths) < 0:
        return None
    padding = [int(p) + w for p, w in zip(attrs.padding, widths[4::2] + widths[5::2], strict=True)]
    convolve = getattr(relax.op.nn, f"conv{len(widths) // 2 - 2}d")
    window = list(attrs.strides), padding, list(attrs.dilation), attrs.groups
    layouts = attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    return graph.emit(convolve(pad.args[0], call.args[1], *window, *layouts, dtype_of(call)))


def _item(graph: Graph, item: Any) -> Any:
    """A batch norm with fixed statistics is a scale and a shift."""
    norm = graph.producer(item.tuple_value, "nn.batch_norm")
    if norm is None or item.index or not all(map(is_constant, norm.args[1:])):
        return None
    value, attrs = norm.args[0], norm.attrs
    if attrs.training:
        return None
    gain, bias, mean, variance = (array_of(each).astype(np.float64) for each in norm.args[1:])
    scale = (gain if attrs.scale else 1) / np.sqrt(variance + attrs.epsilon)
    rank = len(shape_of(value))
    along = [-1 if axis == attrs.axis % rank else 1 for axis in range(rank)]
    shift = ((bias if attrs.center else 0) - mean * scale).reshape(along)
    return _affine(graph, value, scale.reshape(along), shift)


def _affine(graph: Graph, value: Any, scale: Array, shift: Array) -> Any:
    dtype = numpy_dtype(dtype_of(value))
    biased = graph.producer(value, "add", alone=True)
    if biased is not None and is_constant(bias := biased.args[1]):
        return _affine(graph, biased.args[0], scale, shift + array_of(bias) * scale)
    scaled = _scaled_convolution(graph, value, scale)
    if scaled is None:
        scaled = graph.emit(relax.op.multiply(value, constant(scale, dtype)))
    return graph.emit(relax.op.add(scaled, constant(shift, dtype)))


def _scaled_convolution(graph: Graph, value: Any, scale: Array) -> Any:
    for name in CONVOLUTIONS:
        conv = graph.producer(value, name, alone=True)
        if conv is None or not is_constant(conv.args[1]):
            continue
        weights, attrs = array_of(conv.args[1]), conv.attrs
        if scale.size == scale.shape[attrs.out_layout.index("C")]:
            along = [-1 if letter == "O" else 1 for letter in attrs.kernel_layout]
            scaled = constant(weights * scale.reshape(along), weights.dtype)
            return graph.emit(with_operands(conv, [conv.args[0], scaled]))
    return None
