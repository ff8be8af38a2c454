"""Random pipelines in TE, at the sizes and in the spellings that users have.

A family starts from an input of its own kind, and applies a few steps to it. Steps are shared
between the families, so most pipelines are none that anybody has written.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import te, tirx, topi

from benchmarks.programs.program import Expr, einsum, mapped, shape_of, summed
from harl.core.dtypes import Array
from training.cost_model.sizes import drawn_size

Step = Callable[["Pipeline", te.Tensor], te.Tensor]


@dataclass
class Pipeline:
    rng: np.random.Generator
    inputs: list[te.Tensor] = field(default_factory=list)
    samples: dict[int, Array] = field(default_factory=dict)
    """Of the inputs whose values decide the work, by their numbers."""
    stages: list[te.Tensor] = field(default_factory=list)
    """The result of each step so far."""

    def pick(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def size(self, low: int, high: int) -> int:
        return drawn_size(self.rng, low, high)

    def given(self, *shape: int, sample: Array | None = None) -> te.Tensor:
        if sample is not None:
            self.samples[len(self.inputs)], shape = sample.astype(np.int32), sample.shape
        dtype = "float32" if sample is None else "int32"
        self.inputs.append(te.placeholder(shape, dtype, f"input{len(self.inputs)}"))
        return self.inputs[-1]

    def then(self, x: te.Tensor, steps: Sequence[Step], least: int, most: int) -> te.Tensor:
        for _ in range(self.rng.integers(least, most + 1)):
            self.stages.append(x)
            x = self.pick(*steps)(self, x) if x.dtype == "float32" and x.shape else x
        return x

    def dimension(self, x: te.Tensor) -> int:
        """Mostly the last."""
        return min(int(self.rng.integers(2 * len(x.shape))), len(x.shape) - 1)


def _put(at: Sequence[Expr], dimension: int, *values: Expr) -> list[Expr]:
    return [*at[:dimension], *values, *at[dimension + 1 :]]


def _activated(p: Pipeline, x: te.Tensor) -> te.Tensor:
    function = p.pick(
        lambda v: te.max(v, 0.0),
        lambda v: te.min(te.max(v, -1.0), 1.0),
        lambda v: v * te.sigmoid(v),
        lambda v: v * (te.erf(v * 0.7) + 1.0),
        lambda v: te.sqrt(v * v + 1.0),
        lambda v: te.log(te.abs(v) + 1.0),
        lambda v: tirx.Select(v > 0.0, v, v * 0.1),
        te.tanh,
    )
    return mapped(function, x)


def _combined(p: Pipeline, x: te.Tensor) -> te.Tensor:
    """With an earlier stage, cropped to fit, or with a new input that may be broadcast."""
    shape = shape_of(x)
    fits = [
        each
        for each in p.stages
        if each is not x and len(each.shape) == len(shape)
        if all(0 <= a - b < 12 for a, b in zip(shape_of(each), shape, strict=True))
    ]
    kept = p.pick(range(len(shape)), [p.dimension(x)])
    other = p.pick(*fits) if fits else p.given(*(shape[n] for n in kept))
    function = p.pick(
        lambda a, b: a + b,
        lambda a, b: a * b,
        lambda a, b: a * 1.5 - b,
        lambda a, b: a / (b * b + 1),
    )

    def element(*at: Expr) -> Expr:
        return function(x(*at), other(*(at if fits else (at[n] for n in kept))))

    return te.compute(shape, element, "combined")


def _filtered(p: Pipeline, x: te.Tensor) -> te.Tensor:
    """A stencil along some of the long dimensions. Its taps are written out, or it pools."""
    shape = shape_of(x)
    long = [n for n, size in enumerate(shape) if size >= 12][-3:]
    if not long:
        return x
    along = p.pick(long, long, [p.pick(*long)])
    width = (
        p.pick(3, 3, 2, 5, 7) if len(along) == 1 else p.pick(3, 3, 3, 2, 5 - len(along) // 3 * 2)
    )
    stride, border = p.pick(1, 1, 1, 1, 2), p.pick("none", "none", "clamp", "zero")
    margin = [width // 2 * (n in along and border != "none") for n in range(len(shape))]
    source = topi.nn.pad(x, margin) if border == "zero" else x

    def read(at: Sequence[Expr], tap: Sequence[Expr]) -> Expr:
        for n, offset in zip(along, tap, strict=True):
            place = at[n] * stride + offset
            clamped = te.max(te.min(place - margin[n], shape[n] - 1), 0)
            at = _put(at, n, clamped if border == "clamp" else place)
        return source(*at)

    def element(*at: Expr) -> Expr:
        if p.rng.random() < 0.2:
            axes = [te.reduce_axis((0, width)) for _ in along]
            return p.pick(te.sum, te.max)(read(at, axes), axes)
        taps = list(itertools.product(range(width), repeat=len(along)))
        if len(taps) > 9 or p.pick(False, True):  # A star.
            taps = [tap for tap in taps if sum(n != width // 2 for n in tap) <= 1]
        first, *rest = (read(at, tap) * p.pick(1.0, 0.25, -0.5) for tap in taps)
        return sum(rest, first)

    sizes = [
        (size + 2 * more - width) // stride + 1 for size, more in zip(shape, margin, strict=True)
    ]
    return te.compute([(sizes if n in along else shape)[n] for n in range(len(shape))], element)


def _rearranged(p: Pipeline, x: te.Tensor) -> te.Tensor:
    """A transpose, an up-sampling, a concatenation, or a rotation of two halves."""
    shape, n = shape_of(x), p.dimension(x)
    half = shape[n] // 2

    def rotated(*at: Expr) -> Expr:
        lower, upper = x(*_put(at, n, at[n] - half)), x(*_put(at, n, at[n] + half))
        return x(*at) + te.if_then_else(at[n] < half, -upper, lower) * 0.5

    return p.pick(
        lambda: topi.transpose(x, p.rng.permutation(len(shape)).tolist()),
        lambda: te.compute(_put(shape, n, 2 * shape[n]), lambda *at: x(*_put(at, n, at[n] // 2))),
        lambda: topi.concatenate([x, p.given(*_put(shape, n, p.size(8, 128)))], n),
        lambda: te.compute(shape, rotated, "rotated"),
    )()


def _multiplied(p: Pipeline, x: te.Tensor) -> te.Tensor:
    """By a matrix, which may be transposed, or be another one for each of a batch."""
    shape, n = shape_of(x), p.dimension(x)
    labels = "abcde"[: len(shape)]
    own = p.pick("", labels[0] * (0 < n > 1)) + p.pick(labels[n] + "z", "z" + labels[n])
    sizes = dict(zip(labels, shape, strict=True)) | {"z": p.size(16, 1024)}
    weights = p.given(*(sizes[each] for each in own))
    return einsum(f"{labels},{own}->{labels.replace(labels[n], 'z')}", x, weights)


def _gated(p: Pipeline, x: te.Tensor) -> te.Tensor:
    shape, width = shape_of(x), p.size(32, 1024)

    def projected(w: te.Tensor) -> te.Tensor:
        return summed(
            [*shape[:-1], width], shape[-1:], lambda *i: x(*i[:-2], i[-1]) * w(*i[:-3:-1])
        )

    gate, value = (projected(p.given(shape[-1], width)) for _ in range(2))
    return mapped(lambda a, b: a * b, _activated(p, gate), value)


def _paired(p: Pipeline, x: te.Tensor) -> te.Tensor:
    """A reduction over each pair of its rows and another input's, whose term is no product."""
    *rows, length = shape_of(x)
    count, is_turned = p.size(32, 1024), p.pick(False, True)
    other, k = p.given(*[count, length][:: 1 - 2 * is_turned]), te.reduce_axis((0, length), "k")
    reducer, term = p.pick(
        (te.sum, lambda a, b: (a - b) * (a - b)),
        (te.sum, lambda a, b: te.abs(a - b)),
        (te.sum, te.min),
        (te.min, lambda a, b: a + b),
        (te.max, lambda a, b: te.abs(a - b)),
        (te.max, lambda a, b: a * b),
    )

    def element(*at: Expr) -> Expr:
        return reducer(term(x(*at[:-1], k), other(*[at[-1], k][:: 1 - 2 * is_turned])), k)

    return te.compute([*rows, count], element, "pairs")


def _reduced(p: Pipeline, x: te.Tensor) -> te.Tensor:
    axes = sorted({p.dimension(x) for _ in range(p.pick(1, 1, 2))})
    if len(axes) == len(x.shape):
        return x
    return p.pick(topi.sum, topi.sum, topi.max, lambda x, axes: topi.argmax(x, axes[0]))(x, axes)


def _normalised(p: Pipeline, x: te.Tensor) -> te.Tensor:
    """A softmax, or a division by the root mean square, or by the deviation."""
    n, kind = p.dimension(x), p.pick("softmax", "rms", "deviation")
    if kind == "softmax":
        return topi.nn.softmax(x, n)
    axes = p.pick([n], list(range(n, len(x.shape))))
    share = 1 / math.prod(shape_of(x)[each] for each in axes)
    x = x if kind == "rms" else x - topi.sum(x, axes, keepdims=True) * share
    return x * topi.rsqrt(topi.sum(x * x, axes, keepdims=True) * share + 1e-3)


def _convolved(p: Pipeline, x: te.Tensor) -> te.Tensor:
    """Of a tensor with its channels first or last. It may be grouped, depthwise or dilated."""
    shape = shape_of(x)
    c = 0 if shape[0] % 8 == 0 and shape[-1] % 8 else p.pick(0, -1, -1) % len(shape)
    sides = [n for n in range(len(shape)) if n != c]
    width, (stride, gap) = p.pick(1, 3, 3, 3, 5), p.pick((1, 1), (1, 1), (1, 1), (2, 1), (1, 2))
    groups = p.pick(1, 1, 1, shape[c], math.gcd(shape[c], 4))
    made, taken = p.size(8, 256 // groups) if groups <= 4 else 1, shape[c] // groups
    wide = topi.nn.pad(x, [width // 2 * gap * (n != c) for n in range(len(shape))])
    order = p.pick(1, -1)
    weights = p.given(*[made * groups, taken, *[width] * len(sides)][::order])

    def term(*index: Expr) -> Expr:
        at, (k, *taps) = list(index[: len(shape)]), index[len(shape) :]
        weight = weights(*[at[c], k, *taps][::order])
        for n, tap in zip(sides, taps, strict=True):
            at[n] = at[n] * stride + tap * gap
        return wide(*_put(at, c, at[c] // made * taken + k)) * weight

    sizes = _put([-(-size // stride) for size in shape], c, made * groups)
    return summed(sizes, [taken, *[width] * len(sides)], term)


def _scanned(p: Pipeline, x: te.Tensor) -> te.Tensor:
    shape, order = shape_of(x), p.pick(0, 1, 1, 2)
    if not order or len(shape) < 2 or shape[0] <= order:
        return topi.cumsum(x, p.pick(0, p.dimension(x)))
    state, is_gated = te.placeholder(shape, name="state"), p.pick(False, True)
    gates = p.given(*shape) if is_gated else x

    def step(t: Expr, *at: Expr) -> Expr:
        older = state(t - 2, *at) * 0.25 if order == 2 else 0.0
        gate = te.sigmoid(gates(t, *at)) if is_gated else 0.5
        return state(t - 1, *at) * gate + x(t, *at) - older

    first = te.compute([order, *shape[1:]], x, "first")
    return te.scan(first, te.compute(shape, lambda *at: step(*at), "step"), state)


_LIGHT = _activated, _combined
_ANY = *_LIGHT, *_LIGHT, _filtered, _rearranged, _multiplied, _reduced, _normalised, _scanned


def _image(p: Pipeline) -> te.Tensor:
    sides = [p.size(160, 1600) for _ in range(2)]
    small = [size // 2 for size in sides]
    shape = p.pick(sides, sides, [3, *small], [*small, 4], [p.size(24, 128) for _ in range(3)])
    steps = *[_filtered] * 6, _combined, _combined, _activated, _rearranged
    return p.then(_filtered(p, p.given(*shape)), steps, 1, 5)


def _chain(p: Pipeline) -> te.Tensor:
    x = p.given(*p.pick([], [], [p.size(2, 12)]), p.size(16, 1024), p.size(32, 768))
    for _ in range(p.pick(1, 2, 2, 3)):
        x = p.then(p.then(x, [_multiplied] * 3 + [_gated], 1, 1), [*_LIGHT * 2, _normalised], 0, 2)
    return p.then(x, [_reduced], 0, p.pick(0, 0, 1))


def _attention(p: Pipeline) -> te.Tensor:
    heads, queries, width = p.size(1, 16), p.size(16, 640), p.pick(16, 32, 40, 64, 96, 128)
    keys = p.pick(queries, p.size(32, 1024))
    q, k, v = (p.given(heads, length, width) for length in (queries, keys, keys))
    scores = p.then(einsum("hik,hjk->hij", q, k) * 0.125, _LIGHT, 0, 1)
    weights = p.pick(*[topi.nn.softmax] * 3, topi.sigmoid)(scores)
    return einsum(p.pick("hij,hjk->hik", "hij,hjk->ihk"), weights, v)


def _contraction(p: Pipeline) -> te.Tensor:
    """Two operands, whose axes and whose result's are in any order."""
    counts = p.rng.integers(1, 3, 3)
    rows, columns, terms = (own[:n] for own, n in zip(("ab", "ij", "kl"), counts, strict=True))
    sizes = {x: p.size(8, 600 // len(own) ** 3) for own in (rows, columns, terms) for x in own}
    *given, result = (
        "".join(p.rng.permutation([*a, *b]))
        for a, b in ((rows, terms), (columns, terms), (rows, columns))
    )
    operands = [p.given(*(sizes[x] for x in each)) for each in given]
    return p.then(einsum(f"{','.join(given)}->{result}", *operands), _LIGHT, 0, 1)


def _pairs(p: Pipeline) -> te.Tensor:
    x = p.then(_paired(p, p.given(p.size(64, 4096), p.size(2, 256))), _LIGHT, 0, 1)
    return p.then(x, [_reduced, _reduced, _normalised, _multiplied], 0, 1)


def _shifts(p: Pipeline) -> te.Tensor:
    """Two images, compared at each of some displacements."""
    depth, height, width, reach = p.size(4, 96), p.size(16, 96), p.size(16, 160), p.size(3, 12)
    across = p.pick(1, reach)
    a, b = p.given(depth, height, width), p.given(depth, height + across, width + reach)
    term = p.pick(lambda a, b: a * b, lambda a, b: te.abs(a - b))
    return summed(
        [across, reach, height, width],
        [depth],
        lambda i, j, y, x, c: term(a[c, y, x], b[c, y + i, x + j]),
    )


def _convolution(p: Pipeline) -> te.Tensor:
    sides = [p.size(*own) for own in p.pick([(32, 1024)], *[[(8, 96)] * 2] * 4, [(6, 24)] * 3)]
    x = _convolved(p, p.given(*[p.size(3, 256), *sides][:: p.pick(1, -1)]))
    return p.then(x, [*_LIGHT * 2, _normalised, _filtered, _reduced, _convolved], 0, 3)


def _rows(p: Pipeline) -> te.Tensor:
    x = p.given(*p.pick([], [p.size(2, 32)]), p.size(16, 2048), p.size(16, 2048))
    return p.then(p.then(x, [_normalised, _normalised, _reduced, _rearranged], 1, 1), _ANY, 0, 3)


def _recurrence(p: Pipeline) -> te.Tensor:
    x = p.given(p.size(32, 1024), *p.pick([], [p.size(2, 16)]), p.size(32, 2048))
    return p.then(_scanned(p, p.then(x, [*_LIGHT, _multiplied], 0, 1)), _LIGHT, 0, 1)


def _lookup(p: Pipeline) -> te.Tensor:
    """A weighted sum of some rows of a table."""
    bags, count, width, rows = p.size(128, 4096), p.size(1, 64), p.size(8, 256), p.size(300, 10**5)
    ids = p.given(sample=p.rng.integers(rows, size=(bags, count)))
    table, shares = p.given(rows, width), p.given(bags, count)
    total = summed((bags, width), [count], lambda i, j, k: table[ids[i, k], j] * shares[i, k])
    return p.then(total, [*_LIGHT, _normalised], 0, 1)


def _sparse(p: Pipeline) -> te.Tensor:
    """A product with a matrix in compressed sparse rows, of numbers or of blocks."""
    block, width = p.pick(1, 1, 4, 8, 16), p.size(8, 256)
    rows, columns = (p.size(256, 4096) // block for _ in range(2))
    ends = np.cumsum([0, *p.rng.poisson(p.size(3, 64) / math.sqrt(block), rows)])
    first, where = p.given(sample=ends), p.given(sample=p.rng.integers(columns, size=ends[-1]))
    values, x = p.given(int(ends[-1]), block, block), p.given(columns * block, width)

    def element(i: Expr, j: Expr) -> Expr:
        start, k = first[i // block], te.reduce_axis((0, block), "k")
        n = te.reduce_axis((0, first[i // block + 1] - start), "n")
        return te.sum(values[start + n, i % block, k] * x[where[start + n] * block + k, j], [n, k])

    return te.compute((rows * block, width), element, "product")


def _segments(p: Pipeline) -> te.Tensor:
    """The sum of each key's rows, or a histogram's counts."""
    bins, width = p.size(8, 512), p.pick(1, p.size(8, 64))
    count = p.size(2**14, 2**18) // width
    keys, x = p.given(sample=p.rng.integers(bins, size=count)), p.given(count, width)
    k = te.reduce_axis((0, count), "k")
    return te.compute((bins, width), lambda i, j: te.sum(x[k, j], k, where=keys[k] == i), "bins")


def _triangle(p: Pipeline) -> te.Tensor:
    size, width = p.size(64, 1024), p.size(16, 512)
    a, b, k = p.given(size, size), p.given(size, width), te.reduce_axis((0, size), "k")
    test = p.pick(lambda i: k <= i, lambda i: k >= i)
    return te.compute((size, width), lambda i, j: te.sum(a[i, k] * b[k, j], k, where=test(i)))


def _mixed(p: Pipeline) -> te.Tensor:
    rank = p.pick(2, 2, 3, 3, 4)
    x = p.given(*(p.size(64 // rank**2, 8192 // rank**3) for _ in range(rank)))
    return p.then(x, (*_ANY, _paired), 2, 6)


PIPELINES: dict[str, Callable[[Pipeline], te.Tensor]] = {
    each.__name__[1:]: each
    for each in (
        *(_image, _chain, _attention, _contraction, _pairs, _shifts, _convolution, _rows),
        *(_recurrence, _lookup, _sparse, _segments, _triangle, _mixed),
    )
}
