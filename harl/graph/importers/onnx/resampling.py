"""Resizing, and sampling at given places."""

import math
from collections.abc import Callable

import numpy as np

from harl.core.dtypes import Array, extremes, is_float
from harl.core.json_lines import Json
from harl.graph.importers.converters import added
from harl.graph.importers.onnx.images import Sizes, window_of
from harl.graph.importers.onnx.registry import ONNX, Call, Given, Optional, in_float32, numbers
from harl.graph.ops import arithmetic, indexing, layers, products, reductions, resampling
from harl.graph.ops.tensor import Tensor, UnsupportedError, constant, iota, where

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_REAL = np.float32


@ONNX.add("Resize Upsample")
def _resize(
    x: Tensor,
    roi: Json,
    scales: Given,
    sizes: Optional,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str | None,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    antialias: int,
    axes: Sizes,
    keep_aspect_ratio_policy: str = "stretch",
    call: Call,
) -> Tensor:
    """Before opset 11 the second input holds the scales."""
    chosen, dtype = [x.axis(axis) for axis in axes or range(x.rank)], x.dtype
    image = np.array([x.shape[axis] for axis in chosen])
    scales = roi if call.opset < 11 and roi is not None else scales
    factors, counts = _sizes(image, numbers(scales), numbers(sizes), keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    box = np.reshape(numbers(roi), (2, -1)).T if crops else [(0, 1)] * len(chosen)
    inside = constant(True)
    for axis, size, count, factor, ends in zip(chosen, image, counts, factors, box, strict=True):
        if size == count and factor == 1 and not crops:
            continue
        centres = _centres(coordinate_transformation_mode, size, count, factor, ends)
        if crops:
            inside = inside & constant((centres >= 0) & (centres <= size - 1)).along(axis, x.rank)
        if mode == "nearest":
            places = _NEAREST[nearest_mode or ("ceil" if factor < 1 else "floor")](centres)
            x = indexing.pick(x, places.clip(0, size - 1).astype(int), axis)
        else:
            weight = resampling.cubic(cubic_coeff_a) if mode == "cubic" else resampling.triangle
            x = resampling.interpolate(
                x,
                axis,
                centres,
                weight,
                2 if mode == "cubic" else 1,
                stretch=max(1 / float(factor), 1) if antialias else 1,
                inside_only=bool(exclude_outside),
            )
    if is_float(x.dtype) and not is_float(dtype):
        x = arithmetic.clamp(x, *extremes(dtype))
    return where(inside, x, extrapolation_value or 0).astype(dtype)


def _sizes(image: Array, scales: Given, sizes: Given, policy: str) -> tuple[Array, Array]:
    """For each axis, the scale and the size of the result."""
    if not sizes:
        factors: Array = np.array(scales, _REAL)
        return factors, (factors * image.astype(_REAL)).astype(int)
    factors = np.array(sizes, _REAL) / image.astype(_REAL)
    if policy == "stretch":
        return factors, np.array(sizes)
    factors[:] = factors.min() if policy == "not_larger" else factors.max()
    return factors, (factors * image + 0.5).astype(int)


def _centres(mode: str, size: int, count: int, factor: float, ends: Json) -> Array:
    """Where in the input each pixel of the result lies. They are rounded as in ONNX Runtime."""
    places, last = np.arange(count, dtype=_REAL), _REAL(size - 1)
    centres: Array = (places + 0.5) / factor - 0.5
    match mode:
        case "half_pixel":
            return centres
        case "pytorch_half_pixel":
            return centres * (count > 1)
        case "half_pixel_symmetric":
            return centres + _REAL(size / 2 * (1 - count / (size * float(factor))))
        case "asymmetric":
            return np.asarray(places / factor)
        case "tf_half_pixel_for_nn":
            return np.asarray((places + 0.5) / factor)
        case "align_corners":
            return places * last / _REAL(max(count - 1, 1))
        case "tf_crop_and_resize":
            start, end = map(_REAL, ends)
            steps = places * (end - start) * last / _REAL(max(count - 1, 1))
            return start * last + steps if count > 1 else places + (start + end) * last / 2
    raise UnsupportedError(f"has coordinate_transformation_mode={mode!r}, which is not implemented")


@ONNX.add("GridSample com.microsoft.GridSample")
def _grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int
) -> Tensor:
    mode = mode.removeprefix("bi")
    return resampling.grid_sample(x, grid, mode, padding_mode, corners=bool(align_corners))


@ONNX.add("AffineGrid")
def _affine_grid(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    image = numbers(size)[2:]
    axes = [np.linspace(-1, 1, n) * (1 if align_corners else (n - 1) / n) for n in image]
    grid = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(image)], -1)
    points = constant(grid.reshape(-1, len(image) + 1), theta.dtype)
    return products.matmul(points, products.transposed(theta)).unflatten(1, image)


@ONNX.add("DeformConv", "kernel_shape")
@in_float32
def _deformed(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Optional,
    mask: Optional,
    *,
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    group: int,
    offset_group: int,
) -> Tensor:
    window = window_of((), weights.shape[2:], strides, dilations, pads, "NOTSET")
    batch, counts, taps = x.shape[0], offsets.shape[2:], math.prod(window.sizes)
    offsets = offsets.reshape((batch * offset_group, *window.sizes, window.rank, *counts))
    places = []
    for axis, table in enumerate(window.taps(x.shape[2:])):
        shape = [1] * 2 * window.rank
        shape[axis + window.rank], shape[axis] = table.shape
        base = products.transposed(table).reshape(shape).astype(x.dtype)
        places.append(offsets.select(1 + window.rank, axis) + base)
    samples = resampling.bilinear(x.unflatten(1, (offset_group, -1)).flatten(0, 1), places)
    samples = samples.reshape((batch, offset_group, -1, taps, math.prod(counts)))
    if mask is not None:
        samples = samples * mask.reshape((batch, offset_group, 1, taps, -1))
    columns = samples.reshape((batch, group, -1, math.prod(counts)))
    sums = products.matmul(weights.flatten(1).unflatten(0, (group, -1)), columns)
    return added(sums.reshape((batch, -1, *counts)), *layers.by_channel(x, bias))


@ONNX.add("RoiAlign")
@in_float32
def _roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    if mode != "avg" or not sampling_ratio:
        raise UnsupportedError("is implemented only with mode='avg' and a sampling_ratio")
    shifted = coordinate_transformation_mode == "half_pixel"
    boxes, places, inside = boxes * spatial_scale - 0.5 * shifted, [], constant(True)
    for axis, bins in enumerate((output_height, output_width)):
        start, end = (boxes.select(1, column - axis).along(0, 3) for column in (1, 3))
        extent = end - start if shifted else (end - start).map("maximum", 1)
        count, size = bins * sampling_ratio, x.shape[2 + axis]
        place = start + (iota(count, 1 + axis, 3, x.dtype) + 0.5) * extent / count
        inside = inside & (place >= -1) & (place <= size)
        places.append(arithmetic.clamp(place, 0, size - 1))
    chosen = indexing.take(x, indexing.checked(images, x.shape[0], from_end=False), 0)
    samples = resampling.bilinear(chosen, [place.expand(inside.shape) for place in places])
    samples = where(inside.unsqueeze(1), samples, 0)
    binned = samples.unflatten(3, (output_width, -1)).unflatten(2, (output_height, -1))
    return reductions.mean(binned, [3, 5]).squeeze(3, 5)
