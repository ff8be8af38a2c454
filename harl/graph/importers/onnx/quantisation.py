"""Casts, and quantised operators. Integers are multiplied exactly, in 32 bits."""

import math
from collections.abc import Callable

import numpy as np

from harl.core.dtypes import is_float, is_narrow
from harl.graph.importers.converters import added
from harl.graph.importers.onnx.images import Sizes, window_of
from harl.graph.importers.onnx.indexing import take
from harl.graph.importers.onnx.registry import ONNX, Optional, Value, dtype_of, typed
from harl.graph.ops import indexing, layers, products, quantisation, reductions, windows
from harl.graph.ops.products import flipped
from harl.graph.ops.quantisation import Narrow, as_data, decoded, encoded
from harl.graph.ops.tensor import Tensor, UnsupportedError, constant, full

ONNX.add("DynamicQuantizeLinear")(quantisation.dynamically_quantised)


@ONNX.add("Cast")
def _cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return encoded(decoded(x), dtype_of(to), saturate=bool(saturate), rounding=round_mode)


@ONNX.add("CastLike")
def _cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return encoded(decoded(x), like.dtype, saturate=bool(saturate), rounding=round_mode)


@ONNX.add("BitCast")
def _bitcast(x: Value, *, to: int) -> Value:
    codes, dtype = x.codes if isinstance(x, Narrow) else x, dtype_of(to)
    codes = codes.astype("uint8") if codes.dtype == "bool" else codes
    if dtype == "bool":
        return codes.astype(dtype)
    return typed(codes.bitcast("uint8" if is_narrow(dtype) else dtype), dtype)


def _spread(parameter: Value | None, like: Value, axis: int, block: int) -> Tensor:
    """A scale or a zero, for the whole tensor, for each place along an axis, or for each block."""
    values = constant(0) if parameter is None else decoded(parameter)
    if values.size == 1:
        return values.reshape(())
    if block:
        return indexing.repeat_each(values, block, axis).slice(axis, 0, like.shape[axis])
    return values.along(axis, len(like.shape))


@ONNX.add("QuantizeLinear com.microsoft.QuantizeLinear")
def _quantise(
    x: Tensor,
    scale: Value,
    zero: Value | None,
    *,
    axis: int,
    block_size: int,
    output_dtype: int,
    saturate: int = 1,
    precision: int,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else "uint8" if zero is None else zero.dtype
    step, offset = (_spread(each, x, axis, block_size) for each in (scale, zero))
    step = step.astype(dtype_of(precision)) if precision else step
    return quantisation.quantised(x, step, offset, dtype, saturate=bool(saturate))


@ONNX.add("DequantizeLinear com.microsoft.DequantizeLinear")
def _dequantise(
    x: Value, scale: Value, zero: Value | None, *, axis: int, block_size: int, output_dtype: int
) -> Tensor:
    step, offset = (_spread(each, x, axis, block_size) for each in (scale, zero))
    step = step.astype(dtype_of(output_dtype)) if output_dtype else step
    return quantisation.dequantised(decoded(x), step, offset)


def _centred(x: Value, zero: Value | None, axis: int) -> Tensor:
    """A vector of zeros runs along `axis`."""
    values = decoded(x)
    values = values if is_float(values.dtype) else values.astype("int32")
    if zero is None:
        return values
    centred = values - _beside(as_data(decoded(zero)), values, axis).astype(values.dtype)
    if centred.shape != values.shape:
        raise UnsupportedError(f"has zero points of shape {zero.shape} for values of {x.shape}")
    return centred


def _beside(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    return parameter.along(axis, x.rank) if parameter.rank == 1 else parameter


def _requantised(x: Tensor, scale: Tensor, zero: Value | None, dtype: str) -> Value:
    offset = constant(0) if zero is None else decoded(zero)
    dtype = dtype if zero is None else zero.dtype
    return quantisation.quantised(x, scale.astype("float32"), offset, dtype)


def _real(x: Value, scale: Tensor, zero: Value | None) -> Tensor:
    return _centred(x, zero, 0).astype("float32") * as_data(scale)


@ONNX.add("MatMulInteger")
def _product(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Tensor:
    left, right = _centred(a, a_zero, -2), _centred(b, b_zero, -1)
    if a_zero is not None and left.dtype == "int32" and min(left.rank, right.rank) > 1:
        zeros = _beside(decoded(a_zero), left, -2).astype("int32")
        if zeros.size != 1 and zeros.shape[-1] == 1:
            # The rows' zeros are taken off the sums, so that the product remains one of bytes.
            return products.matmul(_centred(a, None, 0), right) - zeros * reductions.total(
                right, [-2]
            )
    return products.matmul(left, right)


@ONNX.add("com.microsoft.MatMulIntegerToFloat")
def dequantised_product(
    a: Value,
    b: Value,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Value | None,
    b_zero: Value | None,
    bias: Optional,
) -> Tensor:
    """The scales are broadcast as in NumPy, which is how ONNX Runtime defines it."""
    sums = _product(a, b, a_zero, b_zero).astype("float32")
    scale = as_data(a_scale).widened() * as_data(b_scale).widened()
    for axis, other in ((-2, a), (-1, b)):
        if len(other.shape) == 1 and scale.rank >= -axis:  # The sums lack a vector's other axis.
            scale = scale.reshape([n for i, n in enumerate(scale.shape, -scale.rank) if i != axis])
    return added(sums * scale, bias).astype(a_scale.dtype)


@ONNX.add("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_product(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Optional, bias: Optional
) -> Tensor:
    codes, scale, zero = quantisation.dynamically_quantised(a)
    return dequantised_product(codes, b, scale, b_scale, zero, b_zero, bias)


@ONNX.add("QLinearMatMul")
def _linear_product(
    a: Value,
    a_scale: Tensor,
    a_zero: Value,
    b: Value,
    b_scale: Tensor,
    b_zero: Value,
    scale: Tensor,
    zero: Value,
) -> Value:
    by_row = a_scale.unsqueeze(-1) if a_scale.rank == 1 and a_scale.size != 1 else a_scale
    real = dequantised_product(a, b, by_row.widened(), b_scale, a_zero, b_zero, None)
    return _requantised(real, scale, zero, a.dtype)


@ONNX.add("com.microsoft.QGemm")
def _gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Optional,
    scale: Optional,
    zero: Optional,
    *,
    alpha: float,
    transa: int,
    transb: int,
) -> Value:
    sums = added(_product(flipped(a, transa), flipped(b, transb), a_zero, b_zero), bias)
    real = sums.astype("float32") * as_data(a_scale * b_scale * alpha)
    return real if scale is None else _requantised(real, scale, zero, a.dtype)


@ONNX.add("ConvInteger", "kernel_shape")
def _convolution(
    x: Tensor,
    weights: Tensor,
    x_zero: Optional,
    weight_zero: Optional,
    *,
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    group: int,
) -> Tensor:
    window = window_of(x.shape[2:], weights.shape[2:], strides, dilations, pads, auto_pad)
    return windows.convolution(
        _centred(x, x_zero, 1), _centred(weights, weight_zero, 0), window, group
    )


@ONNX.add("QLinearConv", "kernel_shape")
def _linear_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Optional,
    *,
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    group: int,
) -> Value:
    window = window_of(x.shape[2:], weights.shape[2:], strides, dilations, pads, auto_pad)
    sums = windows.convolution(
        _centred(x, x_zero, 1), _centred(weights, weight_zero, 0), window, group
    )
    sums = added(sums, *layers.by_channel(x, bias)).astype("float32")
    steps = as_data(x_scale * _beside(weight_scale, x, 1))
    return _requantised(sums * steps, scale, zero, x.dtype)


def _binary(function: str) -> Callable[..., Value]:
    def convert(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Optional,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Optional,
        scale: Tensor,
        zero: Optional,
    ) -> Value:
        real = _real(a, a_scale, a_zero).map(function, _real(b, b_scale, b_zero))
        return _requantised(real, scale, zero, a.dtype)

    return convert


ONNX.add_all(
    {
        "com.microsoft.QLinearAdd": _binary("add"),
        "com.microsoft.QLinearMul": _binary("multiply"),
        "com.microsoft.QLinearSigmoid": lambda x, x_scale, x_zero, scale, zero: _requantised(
            _real(x, x_scale, x_zero).map("sigmoid"), scale, zero, x.dtype
        ),
        "com.microsoft.QLinearLeakyRelu": lambda x, x_scale, x_zero, scale, zero, *, alpha: (
            _requantised(layers.leaky_relu(_real(x, x_scale, x_zero), alpha), scale, zero, x.dtype)
        ),
    }
)


@ONNX.add("com.microsoft.QLinearGlobalAveragePool")
def _global_pool(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor, *, channels_last: int
) -> Value:
    image = range(2 - channels_last, x.rank - channels_last)
    return _requantised(reductions.mean(_real(x, x_scale, x_zero), image), scale, zero, x.dtype)


@ONNX.add("com.microsoft.QLinearConcat")
def _concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Value:
    parts = [_real(*triples[first : first + 3]) for first in range(0, len(triples), 3)]
    return _requantised(indexing.concat(parts, axis), scale, zero, zero.dtype)


def _unpacked(packed: Tensor, width: int) -> Tensor:
    """Each byte of the last axis holds several numbers, the first in its lowest bits."""
    shifts = constant(np.arange(0, 8, width), "uint8")
    return (packed.unsqueeze(-1).map("shift_right", shifts) & ((1 << width) - 1)).flatten(-2)


@ONNX.add("com.microsoft.MatMulNBits", "accuracy_level")
def _low_bit_product(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Optional,
    groups: Optional,
    bias: Optional,
    *,
    k: int,
    n: int,
    bits: int,
    block_size: int,
) -> Tensor:
    """With 16-bit floats, the weights are unpacked once, and take the memory of those."""
    if groups is not None:
        raise UnsupportedError("has the input g_idx, which is not implemented")
    blocks = math.ceil(k / block_size)
    if zeros is not None:
        zeros = zeros.reshape((n, -1))
        zeros = zeros if is_float(zeros.dtype) else _unpacked(zeros, bits).slice(1, 0, blocks)
    codes = _unpacked(packed.reshape((n, blocks, -1)), bits).astype("float32")
    zeros = full((n, blocks), 2 ** (bits - 1), "float32") if zeros is None else zeros
    parts = [
        each.value for each in (codes.flatten(1).slice(1, 0, k), scales.reshape((n, blocks)), zeros)
    ]
    if (
        a.dtype == "float32"
        and a.shape[-1] == k
        and len(arrays := [x for x in parts if x is not None]) == 3
    ):
        return added(
            quantisation.low_bit_product(a, arrays[0], arrays[1], arrays[2], bits, block_size), bias
        )
    steps = codes - zeros.astype("float32").unsqueeze(-1)
    weights = (steps * scales.widened().reshape((n, blocks, 1))).flatten(1).slice(1, 0, k)
    return added(products.matmul(a, products.transposed(weights.astype(a.dtype))), bias)


@ONNX.add("com.microsoft.GatherBlockQuantized")
def _low_bit_gather(
    table: Value,
    index: Tensor,
    scales: Tensor,
    zeros: Value | None,
    *,
    bits: int = 4,
    block_size: int,
    gather_axis: int,
    quantize_axis: int,
) -> Tensor:
    if isinstance(table, Tensor):
        table = _unpacked(table, bits)
        packed = None if zeros is None else _unpacked(decoded(zeros), bits)
        zeros = (
            constant(2 ** (bits - 1)) if packed is None else packed.slice(-1, 0, scales.shape[-1])
        )
    real = _dequantise(
        table, scales, zeros, axis=quantize_axis, block_size=block_size, output_dtype=0
    )
    return take(real, index, axis=gather_axis)
