"""Convolution, pooling and their inverses. Images have their channels first, as in the models."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harl.core.dtypes import Array, extremes
from harl.graph.ops import indexing, products, reductions
from harl.graph.ops.primitives import Alternative, Dilate
from harl.graph.ops.tensor import Operand, Tensor, UnsupportedError, constant, iota, node, where
from harl.sizes.symbolic import highest, least, most, varies


@dataclass(frozen=True)
class Window:
    """Each field has a value for each axis of the image, which are a tensor's last."""

    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    ceil_mode: bool = False
    """Whether a last window counts that hangs over the padding, if it starts before that."""

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * d + 1 for size, d in zip(self.sizes, self.dilations, strict=True)]

    def counts(self, image: Sequence[int]) -> list[int]:
        """The windows along each axis."""
        counts = []
        for axis, (size, span) in enumerate(zip(image, self.spans, strict=True)):
            stride, reach = self.strides[axis], size + self.before[axis]
            last = (reach + self.after[axis] - span + (stride - 1) * self.ceil_mode) // stride
            inside = most(last, (reach + stride - 1) // stride) if self.ceil_mode else last + 1
            counts.append(least(last + 1, inside))
        if any(highest(count) < 0 for count in counts):
            raise UnsupportedError(f"has a window of {self.spans} on an image of {list(image)}")
        return counts

    def taps(self, image: Sequence[int]) -> list[Tensor]:
        """For each axis, the place in the image of each window's each tap."""
        axes = self.counts(image), self.sizes, self.strides, self.dilations, self.before
        return [
            iota(count, 0, 2) * stride + iota(size, 1, 2) * dilation - before
            for count, size, stride, dilation, before in zip(*axes, strict=True)
        ]


def sliding(x: Tensor, window: Window, filler: Operand = 0, *, trailing: int = 0) -> Tensor:
    """The image's axes become the windows', then their taps'. `trailing` axes follow those."""
    first, end = x.rank - window.rank - trailing, x.rank - trailing
    image, counts = x.shape[first:end], window.counts(x.shape[first:end])
    axes = zip(image, counts, window.strides, window.spans, window.before, strict=True)
    after = [max(highest((n - 1) * s + span - size - b), 0) for size, n, s, span, b in axes]
    x = indexing.pad(x, [*window.before, *[0] * trailing], [*after, *[0] * trailing], filler)
    units = np.eye(x.rank, dtype=int)
    moves = [units[first:end] * np.c_[list(each)] for each in (window.strides, window.dilations)]
    shape = (*x.shape[:first], *counts, *window.sizes, *x.shape[end:])
    return x.view(shape, np.vstack([units[:first], *moves, units[end:]]).tolist(), [0] * x.rank)


def convolution(x: Tensor, weights: Tensor, window: Window, groups: int = 1) -> Tensor:
    """Weights are [filter, channel of its group, taps...]. It is computed with channels last."""
    filters, channels = weights.shape[:2]
    if x.rank != window.rank + 2 or x.shape[1] != channels * groups or filters % groups:
        raise UnsupportedError(f"convolves {x.shape} with {weights.shape} in {groups} group(s)")
    image = list(range(window.rank + 1))
    taps, group, channel, column = [10 + axis for axis in range(window.rank)], -1, -2, -3
    x = x.move(1, -1).contiguous()
    weights = weights.permute([*range(2, weights.rank), 1, 0]).contiguous()
    if groups == 1 and x.shape[1:-1] == tuple(window.counts(x.shape[1:-1])) and _is_plain(window):
        return products.matmul(x, weights.reshape((channels, filters))).move(-1, 1)
    patches = sliding(x, window, trailing=1)
    if groups == 1:
        inner, right, outer = [channel], [*taps, channel, column], [column]
    elif groups == filters and channels == 1:
        weights, inner, right, outer = weights.squeeze(-2), [group], [*taps, group], [group]
    else:
        patches = patches.unflatten(-1, (groups, channels))
        weights = weights.unflatten(-1, (groups, -1)).move(-2, 0)
        inner, right, outer = [group, channel], [group, *taps, channel, column], [group, column]
    left, result = [*image, *taps, *inner], [*image, *outer]
    sums = products.contract(patches, left, weights, right, result, windowed=True)
    return sums.flatten(len(image)).move(-1, 1)


def _is_plain(window: Window) -> bool:
    return max([*window.sizes, *window.strides]) == 1 and not any([*window.before, *window.after])


def transposed_convolution(x: Tensor, weights: Tensor, window: Window, groups: int = 1) -> Tensor:
    """Weights are [channel, filter of its group, taps...]. The padding is cut off the result."""
    axes = zip(x.shape[2:], window.strides, window.spans, window.before, window.after, strict=True)
    image = [(size - 1) * stride + span - b - a for size, stride, span, b, a in axes]
    weights = weights.unflatten(0, (groups, -1))
    before, after = (
        [span - 1 - width for span, width in zip(window.spans, widths, strict=True)]
        for widths in (window.before, window.after)
    )
    if max(window.strides) == 1:
        return convolution(
            x, _mirrored(weights), replace(window, before=before, after=after), groups
        )
    # One product gives each pixel's share of each tap, and the shares are then added up.
    rank, filters = window.rank, groups * weights.shape[2]
    ones, zeros = [1] * rank, [0] * rank
    pointwise = Window(ones, ones, ones, zeros, zeros)
    matrix = weights.permute([0, *range(3, weights.rank), 2, 1]).flatten(0, -2)
    shares = convolution(x, matrix.reshape((*matrix.shape, *[1] * rank)), pointwise, groups)
    shares = shares.move(1, -1).unflatten(-1, (groups, *window.sizes, -1)).move(rank + 1, -2)
    shares = shares.reshape((*shares.shape[:-2], filters))
    added = _overlap_added(shares, window, image, first=1).move(-1, 1)

    sizes = [size + span - 1 for size, span in zip(image, window.spans, strict=True)]
    shape = x.shape[0], *sizes, x.shape[1]

    def directly(x: Tensor, weights: Tensor) -> Tensor:
        """As a convolution of the dilated image, whose zeros the generator skips."""
        op = Dilate((0, *before, 0), (1, *window.strides, 1))
        dilated = node(op, [x.move(1, -1).contiguous()], shape, x.dtype).move(-1, 1)
        return convolution(
            dilated, _mirrored(weights), Window(window.sizes, ones, window.dilations, zeros, zeros)
        )

    if groups > 1 or max(window.dilations) > 1 or varies(*x.shape):
        return added
    op = Alternative(directly, shares.size, max(added.size, math.prod(shape)))
    return node(op, [added, x, weights], added.shape, added.dtype)


def _mirrored(weights: Tensor) -> Tensor:
    """A transposed convolution's [group, channel, filter, taps...], as a convolution's."""
    for axis in range(3, weights.rank):
        weights = weights.slice(axis, None, None, -1)
    return weights.move(2, 1).flatten(0, 1)


def fold(patches: Tensor, window: Window, image: Sequence[int]) -> Tensor:
    """Of [batch, channel x taps, windows], the sum of the taps that fall on each pixel."""
    shape = (patches.shape[0], -1, *window.sizes, *window.counts(image))
    taps, counts = range(2, 2 + window.rank), range(2 + window.rank, 2 + 2 * window.rank)
    return _overlap_added(patches.reshape(shape).permute([0, 1, *counts, *taps]), window, image, 2)


def _overlap_added(x: Tensor, window: Window, image: Sequence[int], first: int) -> Tensor:
    """The windows' axes start at `first`, and their taps' follow them."""
    for number, size in enumerate(image):
        axis, tap_axis = first + number, first + window.rank
        offsets = np.arange(window.sizes[number]) * window.dilations[number]
        distance = np.arange(size)[:, None] + window.before[number] - offsets
        source, rest = np.divmod(distance, window.strides[number])
        valid = (rest == 0) & (source >= 0) & (source < x.shape[axis])
        shape = [size if a == axis else n for a, n in enumerate(x.shape) if a != tap_axis]
        index: list[Tensor | int] = [a - (a > tap_axis) for a in range(x.rank)]
        terms = []
        for tap in np.argsort(~valid, 1, "stable").T[: max(valid.sum(1).max(initial=0), 1)]:
            tables = source[np.arange(size), tap].astype(np.int32), tap.astype(np.int32)
            index[axis], index[tap_axis], exists = (
                constant(table).along(axis, len(shape))
                for table in (*tables, valid[np.arange(size), tap])
            )
            terms.append(where(exists, indexing.gather(x, index, shape), 0))
        x = sum(terms[1:], terms[0])
    return x


def max_pool(x: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """The maxima, and where each stands in its flattened image."""
    image = x.shape[-window.rank :]
    return _maxima(sliding(x, window, extremes(x.dtype)[0]), window.taps(image), image)


def average_pool(
    x: Tensor, window: Window, *, count_padding: bool, divisor: int | None = None
) -> Tensor:
    image, counts = x.shape[-window.rank :], constant(1)
    for axis, taps in enumerate(window.taps(image)):
        start, end = (each[axis] * count_padding for each in (window.before, window.after))
        inside = ((taps >= -start) & (taps < image[axis] + end)).astype("int64")
        counts = counts * reductions.total(inside, [1]).squeeze(1).along(axis, window.rank)
    whole = not window.ceil_mode and (count_padding or not any([*window.before, *window.after]))
    divisor = divisor or (math.prod(window.sizes) if whole and varies(*image) else None)
    sums = sum_pool(x.widened(), window)
    return (sums / (divisor or counts.astype(sums.dtype))).astype(x.dtype)


def sum_pool(x: Tensor, window: Window) -> Tensor:
    taps = range(-window.rank, 0)
    return reductions.total(sliding(x, window), taps).squeeze(*taps)


def adaptive_average_pool(x: Tensor, sizes: Sequence[int]) -> Tensor:
    if (window := _even_window(x, sizes)) is not None:
        if math.prod(sizes) == 1:
            return reductions.mean(x, range(-len(sizes), 0))
        return average_pool(x, window, count_padding=False)
    result = x.widened()
    for axis, count in enumerate(sizes, x.rank - len(sizes)):
        taps = _adaptive_taps(x.shape[axis], count)
        inside = constant(taps >= 0).along(axis, x.rank + 1)
        sums = reductions.total(where(inside, indexing.pick(result, taps, axis), 0), [axis + 1])
        lengths = constant((taps >= 0).sum(1), sums.dtype).along(axis, x.rank)
        result = sums.squeeze(axis + 1) / lengths
    return result.astype(x.dtype)


def adaptive_max_pool(x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    if (window := _even_window(x, sizes)) is not None:
        return max_pool(x, window)
    first, image = x.rank - len(sizes), x.shape[x.rank - len(sizes) :]
    taps = [_adaptive_taps(size, count) for size, count in zip(image, sizes, strict=True)]
    places = _spread([constant(np.where(t < 0, t[:, :1], t), "int32") for t in taps])
    patches = indexing.advanced(x, [*[None] * first, *places])
    return _maxima(patches, list(map(constant, taps)), image)


def _even_window(x: Tensor, sizes: Sequence[int]) -> Window | None:
    pairs = list(zip(x.shape[x.rank - len(sizes) :], sizes, strict=True))
    if any(not count or size % count for size, count in pairs):
        return None
    steps, zeros = [size // count for size, count in pairs], [0] * len(sizes)
    return Window(steps, steps, [1] * len(sizes), zeros, zeros)


def _adaptive_taps(size: int, count: int) -> Array:
    """Windows differ in length. A short one ends in -1."""
    edges = np.arange(count + 1) * size
    starts, ends = edges[:-1] // max(count, 1), -(-edges[1:] // max(count, 1))
    taps = starts[:, None] + np.arange((ends - starts).max(initial=1))
    return np.where(taps < ends[:, None], taps, -1)


def _spread(taps: Sequence[Tensor]) -> list[Tensor]:
    """Each axis's table, shaped to broadcast over [windows..., taps...]."""
    rank = len(taps)
    return [
        table.reshape([table.shape[a // rank] if a % rank == axis else 1 for a in range(2 * rank)])
        for axis, table in enumerate(taps)
    ]


def _maxima(patches: Tensor, taps: Sequence[Tensor], image: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Of equal maxima the first counts, and of NaNs the last, as in PyTorch."""
    axes, flat, inside = range(-len(taps), 0), constant(0), constant(True)
    for table, size in zip(_spread(taps), image, strict=True):
        flat, inside = flat * size + table, inside & (table >= 0) & (table < size)
    peaks = reductions.amax(patches, axes)
    first = reductions.amin(where(patches.eq(peaks) & inside, flat, 2**62), axes)
    last = reductions.amax(where(patches.isnan() & inside, flat, 0), axes)
    return peaks.squeeze(*axes), where(peaks.isnan(), last, first).squeeze(*axes)
