"""Rules that turn products, convolutions and normalisations into our tensor expressions."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from tvm import relax

from harl.core.hardware import Hardware
from harl.frontend.network import folding, kernels, views, winograd
from harl.frontend.network.alternatives import choice_among
from harl.frontend.network.graph import (
    OPAQUE,
    OUTPUT_FUSABLE,
    Graph,
    Rule,
    array_of,
    constant,
    dtype_of,
    is_constant,
    shape_of,
)
from harl.measure.arguments import Array

MAX_WASTE = 1.1
"""Rather than pad a product's columns by more than this, it is given panels of half a vector."""


def early_rules() -> dict[str, Rule]:
    """Those that look back at a product, which must not have been lowered yet."""
    return {**dict.fromkeys(folding.RESHAPES, folding.constant_reshape), "permute_dims": _permuted}


def rules(hardware: Hardware) -> dict[str, Rule]:
    return {
        **views.rules(),
        **dict.fromkeys(folding.CONVOLUTIONS, partial(_convolution, hardware)),
        "matmul": partial(_matmul, hardware),
        "nn.layer_norm": _layer_norm,
        "nn.softmax": _softmax,
    }


def _permuted(graph: Graph, call: Any) -> Any:
    """Attention's heads are written straight to their places."""
    product, order = graph.producer(call.args[0], "matmul", alone=True), folding.order_of(call)
    if product is None or order[-1] != len(order) - 1 or len(shape_of(product.args[1])) < 3:
        return folding.permutation(graph, call)
    return _batched(graph, product, order)


def _matmul(hardware: Hardware, graph: Graph, call: Any) -> Any:
    data, weights = call.args
    if not (is_constant(weights) and len(shape_of(weights)) == 2 and _of_one_float(call)):
        return _batched(graph, call, list(range(len(shape_of(call)))))
    return _dense(hardware, graph, data, array_of(weights), shape_of(call))


def _batched(graph: Graph, call: Any, order: list[int]) -> Any:
    if not _of_one_float(call) or min(len(shape_of(each)) for each in call.args) < 2:
        return None
    operands, orders = [], []
    for operand in call.args:
        turned = graph.producer(operand, "permute_dims")
        operands.append(operand if turned is None else turned.args[0])
        orders.append(range(len(shape_of(operand))) if turned is None else folding.order_of(turned))
    compute = partial(kernels.matmul, orders=[*orders, order])
    return graph.kernel(compute, *operands, name="matmul", pattern=OUTPUT_FUSABLE)


def _dense(
    hardware: Hardware, graph: Graph, data: Any, weights: Array, shape: tuple[int, ...]
) -> Any:
    terms, columns = weights.shape
    rows = graph.reshape(data, (math.prod(shape) // columns, terms))
    packed = constant(kernels.panels(weights, _panel_width(weights, hardware)))
    product = graph.kernel(kernels.dense, rows, packed, name="dense", pattern=OUTPUT_FUSABLE)
    return graph.reshape(_first_columns(graph, product, columns), shape)


def _convolution(hardware: Hardware, graph: Graph, call: Any) -> Any:
    data, attrs, shape = call.args[0], call.attrs, shape_of(call)
    axes = "DHW"[5 - len(shape) :]
    channels_last = attrs.data_layout == attrs.out_layout == f"N{axes}C"
    if not (channels_last and is_constant(call.args[1]) and _of_one_float(call)):
        return None
    weights = array_of(call.args[1]).transpose([attrs.kernel_layout.index(x) for x in f"{axes}IO"])
    padding = [int(width) for width in attrs.padding]
    steps = [[int(step) for step in each] for each in (attrs.strides, attrs.dilation)]
    window = kernels.Window(steps[0], steps[1], padding[: len(axes)], padding[len(axes) :])
    geometry: dict[str, Any] = {"window": window, "image": shape[1:-1]}

    if attrs.groups > 1:
        if not attrs.groups == shape[-1] == shape_of(data)[-1]:
            return None
        compute, taps = partial(kernels.depthwise, **geometry), constant(weights[..., 0, :])
        return graph.kernel(compute, data, taps, name="depthwise", pattern=OUTPUT_FUSABLE)
    if math.prod(weights.shape[:-2]) == max(window.strides) == 1 and not any(padding):
        return _dense(hardware, graph, data, weights.reshape(weights.shape[-2:]), shape)

    width = _panel_width(weights, hardware)
    compute, packed = partial(kernels.convolution, **geometry), kernels.panels(weights, width)
    direct = graph.kernel(compute, data, constant(packed), name="conv", pattern=OUTPUT_FUSABLE)
    plain = weights.shape[:-2] == (3, 3) and max(map(max, steps)) == 1 and not shape[-1] % width
    if plain and hardware.gpu is None and dtype_of(call) == "float32":
        size = winograd.tile_for(shape, weights.shape[-2], hardware)
        if size is not None:
            fewer = winograd.convolve(graph, data, weights, window.before, shape, size, width)
            return choice_among(graph, [direct, fewer])
    return _first_columns(graph, direct, shape[-1])


def _softmax(graph: Graph, call: Any) -> Any:
    shape = shape_of(call)
    if call.attrs.axis % len(shape) != len(shape) - 1:
        return None
    rows = graph.reshape(call.args[0], (math.prod(shape[:-1]), shape[-1]))
    return graph.reshape(graph.kernel(kernels.softmax, rows, name="softmax", pattern=OPAQUE), shape)


def _layer_norm(graph: Graph, call: Any) -> Any:
    shape, attrs = shape_of(call), call.attrs
    axes = [int(axis) % len(shape) for axis in attrs.axes]
    if axes != list(range(len(shape)))[-len(axes) :] or not (attrs.center and attrs.scale):
        return None
    length = math.prod(shape[axes[0] :])
    rows = graph.reshape(call.args[0], (math.prod(shape) // length, length))
    gain, bias = (graph.reshape(each, (length,)) for each in call.args[1:])
    compute = partial(kernels.layer_norm, epsilon=float(attrs.epsilon))
    normed = graph.kernel(compute, rows, gain, bias, name="layer_norm", pattern=OPAQUE)
    return graph.reshape(normed, shape)


def _panel_width(weights: Array, hardware: Hardware) -> int:
    columns, lanes = int(weights.shape[-1]), hardware.lanes(max(weights.itemsize, 4))
    if hardware.gpu is not None:
        return columns
    wasteful = np.ceil(columns / lanes) * lanes > MAX_WASTE * columns
    return lanes // 2 if wasteful and columns % max(lanes // 2, 4) == 0 else lanes


def _first_columns(graph: Graph, value: Any, count: int) -> Any:
    *rows, columns = shape_of(value)
    if columns == count:
        return value
    return graph.emit(relax.op.strided_slice(value, [len(rows)], [0], [count]))


def _of_one_float(call: Any) -> bool:
    return "float" in dtype_of(call) and all(dtype_of(each) == dtype_of(call) for each in call.args)
