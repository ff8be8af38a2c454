"""Convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harl.graph.importers.converters import added
from harl.graph.importers.onnx.pointwise import activated
from harl.graph.importers.onnx.registry import ONNX, Given, Optional, in_float32, known, numbers
from harl.graph.ops import arithmetic, indexing, layers, quantisation, reductions, windows
from harl.graph.ops.tensor import Tensor, UnsupportedError, full, iota
from harl.graph.ops.windows import Window
from harl.sizes.symbolic import most

Sizes = Sequence[int] | None


def window_of(
    image: Sequence[int],
    sizes: Sequence[int],
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
) -> Window:
    rank = len(sizes)
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    window = Window(sizes, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:])
    if not auto_pad.startswith("SAME"):
        return window
    axes = zip(image, window.strides, window.spans, strict=True)
    totals = [most((n - 1) // stride * stride + span - n, 0) for n, stride, span in axes]
    return _halved(window, totals, auto_pad)


def _halved(window: Window, totals: Sequence[int], auto_pad: str) -> Window:
    before = [total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
    return replace(window, before=before, after=np.subtract(totals, before).tolist())


@ONNX.add("Conv com.microsoft.FusedConv", "kernel_shape")
def convolution(
    x: Tensor,
    weights: Tensor,
    bias: Optional,
    residual: Optional = None,
    *,
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    group: int,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
) -> Tensor:
    window = window_of(x.shape[2:], weights.shape[2:], strides, dilations, pads, auto_pad)
    if found := quantisation.as_integers(x, weights, 0):
        sums = windows.convolution(found[0], found[1], window, group).astype(x.dtype)
        sums = sums * found[2].along(1, x.rank)
    else:
        sums = windows.convolution(x, weights, window, group)
    sums = added(sums, *layers.by_channel(x, bias))
    return activated(added(sums, residual), activation, activation_params)


@ONNX.add("ConvTranspose", "kernel_shape")
def _transposed(
    x: Tensor,
    weights: Tensor,
    bias: Optional,
    *,
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    group: int,
    output_padding: Sizes,
    output_shape: Sizes,
) -> Tensor:
    window = window_of((), weights.shape[2:], strides, dilations, pads, "NOTSET")
    image, more = np.array(x.shape[2:]), np.array(output_padding or [0] * window.rank)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-window.rank :] if output_shape else image * window.strides
        totals = (image - 1) * window.strides + more + window.spans - wanted
        window = _halved(window, totals.clip(min=0).tolist(), auto_pad)
        more = more - totals.clip(max=0) * bool(output_shape)
    window = replace(window, after=(window.after - more).tolist())
    return added(
        windows.transposed_convolution(x, weights, window, group), *layers.by_channel(x, bias)
    )


def _pool(
    x: Tensor,
    sizes: Sequence[int],
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    ceil_mode: int,
) -> Window:
    window = window_of(x.shape[2:], sizes, strides, dilations, pads, auto_pad)
    return replace(window, ceil_mode=bool(ceil_mode) and auto_pad == "NOTSET")


@ONNX.add("MaxPool")
def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    ceil_mode: int,
    storage_order: int,
) -> tuple[Tensor, Tensor]:
    """The indices count over the whole tensor."""
    window = _pool(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    peaks, places = windows.max_pool(x, window)
    image, pixels = x.shape[2:], math.prod(x.shape[2:])
    if storage_order:
        by_column = iota(pixels).reshape(image[::-1]).permute(range(len(image))[::-1])
        places = indexing.take(by_column.flatten(), places, 0)
    planes = iota(math.prod(x.shape[:2])).reshape(x.shape[:2]).along(0, x.rank)
    return peaks, places + planes * pixels


@ONNX.add("AveragePool")
def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    ceil_mode: int,
    count_include_pad: int,
) -> Tensor:
    window = _pool(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    axes = zip(window.taps(x.shape[2:]), x.shape[2:], window.after, strict=True)
    hangs = (np.any(known(taps >= size + after)) for taps, size, after in axes)
    if count_include_pad and max(window.dilations) > 1 and any(hangs):
        raise UnsupportedError(
            "has dilations, ceil_mode and count_include_pad, on which ONNX and its runtime disagree"
        )
    return windows.average_pool(x, window, count_padding=bool(count_include_pad))


@ONNX.add("LpPool")
@in_float32
def _norm_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    ceil_mode: int,
    p: int,
) -> Tensor:
    window = _pool(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    taps = range(-window.rank, 0)
    return reductions.norm(windows.sliding(x, window), p, taps).squeeze(*taps)


ONNX.add_all(
    {
        "GlobalAveragePool": lambda x: reductions.mean(x, range(2, x.rank)),
        "GlobalMaxPool": lambda x: reductions.amax(x, range(2, x.rank)),
        "GlobalLpPool": lambda x, *, p: reductions.norm(x, p, range(2, x.rank)),
    }
)


@ONNX.add("MaxUnpool")
def _unpool(
    x: Tensor,
    index: Tensor,
    shape: Optional,
    *,
    kernel_shape: Sequence[int],
    strides: Sizes,
    pads: Sizes,
) -> Tensor:
    """The indices count over the result."""
    window = window_of((), kernel_shape, strides, None, pads, "NOTSET")
    image = (
        (np.array(x.shape[2:]) - 1) * window.strides + window.sizes - window.before - window.after
    )
    sizes = numbers(shape) or [*x.shape[:2], *image.tolist()]
    places = indexing.checked(index, math.prod(sizes), from_end=False)
    return indexing.put(full([math.prod(sizes)], 0, x.dtype), [places], x, None).reshape(sizes)


@ONNX.add("Col2Im")
def _fold(
    x: Tensor, image: Given, block: Given, *, strides: Sizes, dilations: Sizes, pads: Sizes
) -> Tensor:
    window = window_of((), numbers(block), strides, dilations, pads, "NOTSET")
    return windows.fold(x, window, numbers(image))


@ONNX.add("LRN")
@in_float32
def _local_response(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    window = Window([size], [1], [1], [(size - 1) // 2], [size // 2])
    sums = windows.sum_pool((x * x).move(1, -1), window).move(-1, 1)
    return x / arithmetic.power(sums * (alpha / size) + bias, x.like(beta))
