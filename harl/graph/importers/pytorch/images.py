"""Convolution, pooling, resizing and sampling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from harl.core.dtypes import is_float
from harl.graph.importers.converters import added
from harl.graph.importers.pytorch.registry import ATEN, Call
from harl.graph.ops import indexing, layers, resampling, windows
from harl.graph.ops.tensor import Tensor, UnsupportedError, full
from harl.graph.ops.windows import Window

Sizes = Sequence[int] | int


def _each(sizes: Sizes, rank: int) -> list[int]:
    sizes = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return sizes * rank if len(sizes) == 1 else sizes


def _window(
    rank: int, sizes: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool = False
) -> Window:
    each = [_each(x, rank) for x in (sizes, stride or sizes, dilation, padding, padding)]
    return Window(each[0], each[1], each[2], each[3], each[4], ceil_mode)


@ATEN.add("convolution")
def _convolution(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    *,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    window = _window(rank := weights.rank - 2, weights.shape[2:], stride, padding, dilation)
    if transposed:
        after = np.subtract(window.after, _each(output_padding, rank)).tolist()
        sums = windows.transposed_convolution(x, weights, replace(window, after=after), groups)
    else:
        sums = windows.convolution(x, weights, window, groups)
    return added(sums, *layers.by_channel(x, bias))


@ATEN.add("col2im")
def _col2im(
    x: Tensor, size: Sizes, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Tensor:
    return windows.fold(
        x.of_rank(3), _window(2, kernel_size, stride, padding, dilation), _each(size, 2)
    )


def _pools(rank: int) -> None:
    @ATEN.add(f"max_pool{rank}d_with_indices")
    def highest(
        x: Tensor, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
    ) -> tuple[Tensor, Tensor]:
        return windows.max_pool(x, _window(rank, size, stride, padding, dilation, ceil_mode))

    @ATEN.add(f"avg_pool{rank}d")
    def average(
        x: Tensor,
        size: Sizes,
        stride: Sizes,
        padding: Sizes,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor: int | None,
    ) -> Tensor:
        window = _window(rank, size, stride, padding, 1, ceil_mode)
        return windows.average_pool(x, window, count_padding=count_include_pad, divisor=divisor)

    ATEN.add(f"_adaptive_avg_pool{rank}d")(
        lambda x, sizes: windows.adaptive_average_pool(x, _each(sizes, rank))
    )
    ATEN.add(f"adaptive_max_pool{rank}d")(
        lambda x, sizes: windows.adaptive_max_pool(x, _each(sizes, rank))
    )

    @ATEN.add(f"max_unpool{rank}d", "output_size stride padding")
    def unpool(x: Tensor, index: Tensor, *, call: Call) -> Tensor:
        zeros = full(call.shape, 0, x.dtype).flatten(-rank)
        places = indexing.checked(index, zeros.shape[-1], from_end=False).flatten(-rank)
        return indexing.put_along(zeros, places, x.flatten(-rank), -1, None).reshape(call.shape)


_pools(2)
_pools(3)


@ATEN.add("grid_sampler.default grid_sampler_2d grid_sampler_3d")
def _grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    names = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return resampling.grid_sample(x, grid, *names, corners=corners)


def _overloads(*names: str) -> str:
    return " ".join(f"{name}.{overload}" for name in names for overload in ("default", "vec"))


@ATEN.add(
    _overloads(
        *(f"{n}{r}d" for n in ("upsample_nearest", "_upsample_nearest_exact") for r in "123")
    ),
    "output_size scale_factors scales scales_d scales_h scales_w",
)
def nearest(x: Tensor, *, call: Call) -> Tensor:
    """PyTorch's rounding varies with the sizes, so it is asked: it resizes an image of places."""
    resize: Any = call.node.target
    result, real = x, torch.float32 if max(x.shape[2:]) < 2**24 else torch.float64
    for axis in range(2, x.rank):
        shape = [size if each == axis else 1 for each, size in enumerate(x.shape)]
        image = torch.arange(x.shape[axis], dtype=real).reshape(shape).expand(1, 1, *x.shape[2:])
        resized = resize(image.contiguous(), *call.node.args[1:], **call.node.kwargs)
        places = resized.movedim(axis, -1).reshape(-1, call.shape[axis])[0].long().numpy()
        result = indexing.pick(result, places, axis)
    return result


def _resizes(names: str, weight: resampling.Filter, radius: int, *, antialias: bool) -> None:
    @ATEN.add(_overloads(*names.split()), "output_size")
    def convert(
        x: Tensor,
        *,
        align_corners: bool,
        scale_factors: Sequence[float] | None,
        scales: float | None,
        scales_d: float | None,
        scales_h: float | None,
        scales_w: float | None,
        call: Call,
    ) -> Tensor:
        if not is_float(x.dtype):
            raise UnsupportedError(f"interpolates {x.dtype}")
        factors = scale_factors or [scales_d, scales_h, scales_w or scales][5 - x.rank :]
        real = np.dtype(x.widened().dtype).type
        for axis, factor in reversed(list(enumerate(factors, 2))):
            size, count = x.shape[axis], call.shape[axis]
            if size == count and (radius == 1 or antialias):
                continue
            step = real(1 / factor) if factor else real(size) / count
            step = real(size - 1) / max(count - 1, 1) * (count > 1) if align_corners else step
            places = np.arange(count, dtype=real)
            centres = (
                step * places if align_corners and not antialias else step * (places + 0.5) - 0.5
            )
            centres = centres.clip(min=0) if radius == 1 and not antialias else centres
            stretch = max(float(step), 1) if antialias else 1
            x = resampling.interpolate(
                x, axis, centres, weight, radius, stretch=stretch, inside_only=antialias
            )
        return x


_LINEAR = "upsample_linear1d upsample_bilinear2d upsample_trilinear3d"
_resizes(_LINEAR, resampling.triangle, 1, antialias=False)
_resizes("upsample_bicubic2d", resampling.cubic(-0.75), 2, antialias=False)
_resizes("_upsample_bilinear2d_aa", resampling.triangle, 1, antialias=True)
_resizes("_upsample_bicubic2d_aa", resampling.cubic(-0.5), 2, antialias=True)
