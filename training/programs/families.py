"""Random programs with inputs for them, composed from the kinds of stage that real ones have.

A family is a function that adds one or a few stages, which read the tensor `x`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from harl.core.dtypes import Array, extremes, is_float
from harl.kernels.expr import (
    INDEX,
    LARGEST,
    TRUE,
    Expr,
    Reduction,
    Var,
    apply,
    axis,
    cast,
    const,
    every,
    index,
    least,
    most,
    select,
)
from harl.kernels.program import ASSOCIATIVE, Program, guarded
from training.programs.builder import Builder, Reader, UnfitError

MOST_STAGES = 8


class Sample(NamedTuple):
    program: Program
    inputs: dict[str, Array]
    sizes: dict[str, int]
    """The symbolic sizes that the inputs have, which need not be the typical ones."""


def random_program(rng: np.random.Generator, scale: int = 1) -> Sample:
    """Its longer extents grow with `scale`, and it has at most `10**5 * scale**3` steps.

    At a scale of 1, no order of its sums changes a result by more than a few parts in 10**5.
    """
    b = Builder(rng, scale, {})
    if b.chance(0.2):
        b.sizes[Var("n", INDEX, (b.pick(1, 1, 5), LARGEST))] = b.number(b.extent()) + 4
    wanted, attempts = rng.integers(1, MOST_STAGES + 1), 0
    # Some programs have no extension that fits.
    while not b.stages or (len(b.stages) < wanted and (attempts := attempts + 1) < 200):
        with suppress(UnfitError):
            b = _extended(b.copy())
    read = {x.value.name for s in b.stages for x in s.loads if x.value not in s.outputs}
    written = {each for stage in b.stages for each in stage.outputs}
    inputs = [t for t in b.tensors if t.buffer not in written]
    public = [t.buffer for t in b.tensors if t.buffer in written and not t.is_private]
    outputs = [each for each in public if each.name not in read or b.chance(0.15)]
    typical = {n: b.pick(size, 2 * size - 1) for n, size in b.sizes.items()}
    return Sample(
        Program((*(t.buffer for t in inputs), *outputs), tuple(b.stages), typical),
        {t.buffer.name: t.data for t in inputs},
        {n.value: size for n, size in b.sizes.items()},
    )


def _extended(b: Builder) -> Builder:
    family, known = b.pick(*_FAMILIES), [t for t in b.tensors if t.data.ndim and not t.is_private]
    source = (known[-1] if b.chance(0.8) else b.pick(*known)) if known else None
    b.is_exact = (not source or source.is_exact) and b.chance(0.9) and family is not _normalisation
    rarer = (
        ("float64", "float16", "int32", "int32", "int8", "uint8") if b.is_exact else ("float64",)
    )
    b.dtype = "float32" if b.chance(0.75 if b.is_exact else 0.95) else b.pick(*rarer)
    if source is None:
        shape = [*b.sizes, *(b.extent() for _ in range(b.pick(1, 2, 2, 2, 3, 3, 4) - len(b.sizes)))]
        source = b.fresh(b.some(shape, len(shape)) if b.chance(0.3) else shape)
    family(b, b.reader(source, signed=family is _normalisation))
    if len(b.stages) > MOST_STAGES:
        raise UnfitError
    return b


def _put(at: Sequence[Expr], dims: Sequence[int], values: Sequence[Expr]) -> list[Expr]:
    changes = dict(zip(dims, values, strict=True))
    return [changes.get(n, each) for n, each in enumerate(at)]


def _dims(b: Builder, x: Reader, fewest: int = 1, limit: int = 9) -> list[int]:
    return b.some(range(len(x.shape)), fewest, limit)


def _split(x: Reader, dims: Sequence[int]) -> tuple[list[int], list[Var]]:
    """The other dimensions, and an axis to reduce along each of these."""
    return [n for n in range(len(x.shape)) if n not in dims], [axis("k", x.shape[n]) for n in dims]


def _fold(
    axes: Sequence[Var], term: Expr, op: str = "add", test: Expr = TRUE, start: float = 0
) -> Expr:
    total = Var("total", term.dtype)
    update, extents = select(test, apply(op, total, term), total), tuple(k.extent for k in axes)
    loop = Reduction(tuple(axes), extents, (total,), (const(start, term.dtype),), (update,))
    return loop.results()[0]


def _where(test: Expr, a: Expr, b: Expr | int = 0) -> Expr:
    """Either branch may load outside its buffer where it isn't chosen."""
    return a if test is TRUE else guarded([select(test, a, b)])[0]


def _unary(b: Builder, x: Expr) -> Expr:
    if not b.is_exact:
        rooted = apply("rsqrt", x + 1), apply("sqrt", x), apply("pow", x + 1, b.pick(2, 0.75))
        bounded = apply(b.pick("tanh", "erf", "sigmoid"), x * 0.25), apply("sin", x * 0.125) + 2
        return b.pick(
            x, apply("exp", x * -0.25), apply("log", x + 2), x / (x + 1), *rooted, *bounded
        )
    whole = () if is_float(x.dtype) else (x // 3, x % 5, ~x, apply("shr", x, 1), apply("div", x, 2))
    stored = x > 0, cast(cast(x, "int32"), b.pick("int32", "int8", "uint8"))
    return b.pick(x, x + 1, most(x, 0), apply("abs", x), b.pick(*stored), *whole)


def _binary(b: Builder, x: Expr, y: Expr) -> Expr:
    special = (x - y, (x - y) * (x - y), select(x < y, y, x + 1)) if b.is_exact else (x / (y + 1),)
    return b.pick(x + y, x * y, most(x, y), least(x, y), *special)


def _map(b: Builder, x: Reader) -> None:
    """With transposes and broadcasts, and sometimes with two outputs."""
    order = _dims(b, x, len(x.shape)) if b.chance(0.3) else range(len(x.shape))
    shape = [x.shape[n] for n in order] + [b.extent()] * b.chance(0.1)
    shared = range(len(shape)) if b.chance(0.5) else b.some(range(len(shape)), 0)
    y = b.other(*(shape[n] for n in shared))

    def body(*at: Expr) -> list[Expr]:
        value = _binary(b, x(*_put(x.shape, order, at[: len(order)])), y(*(at[n] for n in shared)))
        return [_unary(b, value) for _ in range(1 + b.chance(0.1))]

    b.stage(shape, body)


def _rearrangement(b: Builder, x: Reader) -> None:
    """A concatenation, a padding, an up-sampling, a strided slice or a reversal."""
    (dim,), more, kind = _dims(b, x, 1, 1), b.extent(), b.pick(0, 0, 1, 2, 3, 4)
    size, y = x.shape[dim], b.other(*_put(x.shape, [dim], [more])) if kind == 0 else x

    def body(*at: Expr) -> Expr:
        def read(source: Reader, place: Expr) -> Expr:
            return source(*_put(at, [dim], [place]))

        i = at[dim]
        if kind < 2:
            padded = _where((i >= 1) & (i <= size), read(x, i - 1))
            return padded if kind else _where(i < size, read(x, i), read(y, i - size))
        return read(x, (i // 2, i * 2, size - 1 - i)[kind - 2])

    extent = (size + more, size + 3, size * 2, (size + 1) // 2, size)[kind]
    b.stage(_put(x.shape, [dim], [extent]), body)


def _reshape(b: Builder, x: Reader) -> None:
    """It merges two dimensions or splits one, by division or as a view."""
    (dim,), shape = _dims(b, x, 1, 1), [*x.shape]
    if shape[dim + 1 :] and b.chance(0.6):
        shape[dim : dim + 2] = [shape[dim] * shape[dim + 1]]
    elif not shape[dim].free:
        part = b.pick(*(n for n in range(1, 9) if shape[dim].value % n == 0))
        shape[dim : dim + 1] = b.some([shape[dim] // part, index(part)], 2)

    def body(*at: Expr) -> Expr:
        if len(shape) == len(x.shape) or b.chance(0.3):
            return x._replace(buffer=x.buffer._replace(shape=tuple(shape)))(*at)
        if len(shape) > len(x.shape):
            return x(*at[:dim], at[dim] * shape[dim + 1] + at[dim + 1], *at[dim + 2 :])
        return x(*at[:dim], at[dim] // x.shape[dim + 1], at[dim] % x.shape[dim + 1], *at[dim + 1 :])

    b.stage(shape, body)


class _Window:
    """How the taps of a stencil or a convolution slide along some dimensions of `x`."""

    def __init__(self, b: Builder, x: Reader, dims: Sequence[int]) -> None:
        self.x, self.dims = x, dims
        self.taps = [b.pick(3, 3, 3, 1, 2, 5)] * len(dims)
        self.stride, self.dilation = b.pick((1, 1), (1, 1), (1, 1), (2, 1), (1, 2))
        reach = (self.taps[0] - 1) * self.dilation
        fits = all(x.shape[n].low > reach for n in dims)
        self.border = b.pick("zero", "zero", "clamp", "transposed", *["none"] * 2 * fits)
        self.padding = 0 if self.border == "none" else (reach + 1) // 2
        last = [x.shape[n] - 1 for n in dims]
        if self.border == "transposed":
            self.shape = _put(x.shape, dims, [n * self.stride + reach + 1 for n in last])
        else:
            ends = [(n + 2 * self.padding - reach) // self.stride + 1 for n in last]
            self.shape = _put(x.shape, dims, ends)

    def read(self, at: Sequence[Expr], taps: Sequence[Expr | int]) -> Expr:
        places, tests = [], []
        for n, tap in zip(self.dims, taps, strict=True):
            place = at[n] * self.stride + tap * self.dilation - self.padding
            if self.border == "transposed":
                place = at[n] - tap * self.dilation
                tests.append(apply("eq", place % self.stride, 0))
                place //= self.stride
            places.append(
                most(least(place, self.x.shape[n] - 1), 0) if self.border == "clamp" else place
            )
            if self.border in ("zero", "transposed"):
                tests += place >= 0, place < self.x.shape[n]
        return _where(every(tests), self.x(*_put(at, self.dims, places)))


def _stencil(b: Builder, x: Reader) -> None:
    """Its taps are written out, or it is a pooling."""
    window = _Window(b, x, _dims(b, x, 1, 3))

    def body(*at: Expr) -> Expr:
        if b.chance(0.3):
            taps = [axis("r", n) for n in window.taps]
            return _fold(taps, window.read(at, taps), b.pick("add", "max"))
        points = b.some([*itertools.product(*map(range, window.taps))])
        first, *rest = (window.read(at, each) * b.pick(1, 2, 3) for each in points)
        return sum(rest, first)

    b.stage(window.shape, body)


def _convolution(b: Builder, x: Reader) -> None:
    """With channels first or last. It may be grouped, depthwise or transposed."""
    last = _dims(b, x, 2) and range(len(x.shape))[-b.pick(2, 3, 3) :]
    channel, *dims = last if b.chance(0.6) else (last[-1], *last[:-1])
    window, size = _Window(b, x, dims), x.shape[channel]
    groups = 1 if size.free else b.pick(1, 1, size.value, math.gcd(size.value, 12))
    made = b.extent() if groups == 1 else index(b.pick(1, 1, 2, 4))
    c, taps = axis("c", size // groups), [axis("r", n) for n in window.taps]
    step = b.pick(1, -1)
    weights = b.other(*[made * groups, *(k.extent for k in (c, *taps))][::step])

    def body(*at: Expr) -> Expr:
        pixel = window.read(_put(at, [channel], [at[channel] // made * c.extent + c]), taps)
        return _fold([c, *taps][::step], pixel * weights(*[at[channel], c, *taps][::step]))

    b.stage(_put(window.shape, [channel], [made * groups]), body)


def _reduction(b: Builder, x: Reader) -> None:
    """A fold along any dimensions, or two of them at once."""
    dims = _dims(b, x, 1, b.pick(1, 1, 2, 4))
    kept, axes = _split(x, dims)

    def one(at: Sequence[Expr]) -> Expr:
        term = x(*_put(x.shape, kept + dims, [*at, *axes]))
        op = b.pick("add", "add", "max", *ASSOCIATIVE[: 7 if b.is_exact else 4])
        if op == "mul" and is_float(b.dtype):  # The product must neither overflow nor round much.
            term = 1 - cast(term < 0, b.dtype) * 2 if b.is_exact else term * 2**-7 + 1
        elif op in ("and", "or", "xor") and is_float(b.dtype):
            term = term > -3 if op == "and" else term > 2
        low, high = extremes(term.dtype)
        start = {"mul": 1, "max": low, "min": high, "and": -1 if low else high}.get(
            op, b.pick(0, 0, 1)
        )
        return _fold(
            axes, term | 1 if op == "mul" and not is_float(b.dtype) else term, op, TRUE, start
        )

    b.stage([x.shape[n] for n in kept], lambda *at: [one(at) for _ in range(1 + b.chance(0.15))])


def _product(b: Builder, x: Reader) -> None:
    """A contraction with batch dimensions and a permuted result, or a fold of pairwise terms."""
    dims = _dims(b, x, 1, b.pick(1, 1, 2)) if b.chance(0.5) else [len(x.shape) - 1]
    kept, axes = _split(x, dims)
    shape = [*(x.shape[n] for n in kept), b.extent()]
    order = b.some(range(len(shape)), len(shape)) if b.chance(0.3) else range(len(shape))

    def body(*permuted: Var) -> Expr:
        *at, column = (permuted[order.index(n)] for n in range(len(shape)))
        shared = b.some(at, 0, b.chance(0.4)) + b.pick([*axes, column], [column, *axes])
        left = x(*_put(x.shape, kept + dims, [*at, *axes]))
        right = b.other(*(each.extent for each in shared))(*shared)
        if b.chance(0.7):
            return _fold(axes, left * right)
        return _fold(axes, _binary(b, left, right), b.pick("add", "add", "max"))

    b.stage([shape[n] for n in order], body)


def _normalisation(b: Builder, x: Reader) -> None:
    """A softmax, or a layer norm with its activation, in three stages."""
    dims = _dims(b, x, 1, 2) if b.chance(0.4) else [len(x.shape) - 1]
    kept, is_softmax = [n for n in range(len(x.shape)) if n not in dims], b.chance(0.5)
    share = 1 / cast(math.prod((x.shape[n] for n in dims), start=index(1)), b.dtype)

    def statistic(term: Callable[..., Expr], op: str, start: float = 0) -> Callable[..., Expr]:
        def body(*at: Expr) -> Expr:
            axes = [axis("k", x.shape[n]) for n in dims]
            return _fold(axes, term(*_put(x.shape, kept + dims, [*at, *axes])), op, TRUE, start)

        (result,) = b.stage([x.shape[n] for n in kept], body)
        # Its sum may cancel, so it is neither read by another family nor made an output.
        b.tensors[-1] = b.tensors[-1]._replace(is_private=True)
        return lambda *at: result(*(at[n] for n in kept))

    if is_softmax:
        peak = statistic(x.__call__, "max", b.pick(-math.inf, float(np.finfo("float32").min)))
        total = statistic(lambda *at: apply("exp", x(*at) - peak(*at)), "add")
        b.stage(x.shape, lambda *at: apply("exp", x(*at) - peak(*at)) / total(*at))
        return
    total = statistic(x.__call__, "add")

    def centred(*at: Expr) -> Expr:
        return x(*at) - total(*at) * share

    squares = statistic(lambda *at: centred(*at) * centred(*at), "add")
    b.stage(
        x.shape,
        lambda *at: apply("sigmoid", centred(*at) * apply("rsqrt", squares(*at) * share + 1)),
    )


def _argmax(b: Builder, x: Reader) -> None:
    """The first of equal values wins."""
    if not b.is_exact:
        raise UnfitError
    (dim,), place, best = _dims(b, x, 1, 1), Var("place", "int32"), Var("best", b.dtype)
    k, is_max = axis("k", x.shape[dim]), b.chance(0.5)

    def body(*at: Expr) -> list[Expr]:
        value = x(*at[:dim], k, *at[dim:])
        wins = value > best if is_max else value < best
        starts = const(0, "int32"), const(extremes(b.dtype)[not is_max], b.dtype)
        updates = select(wins, cast(k, "int32"), place), select(wins, value, best)
        return Reduction((k,), (k.extent,), (place, best), starts, updates).results()[
            : b.pick(1, 2)
        ]

    b.stage(x.shape[:dim] + x.shape[dim + 1 :], body)


def _triangular(b: Builder, x: Reader) -> None:
    """A sum over `k <= i`, by a predicate or by its extent."""
    (dim,), by_extent = _dims(b, x, 1, 1), b.chance(0.3)
    weights = b.other(x.shape[dim], x.shape[dim])

    def body(*at: Expr) -> Expr:
        k = axis("k", at[dim] + 1 if by_extent else x.shape[dim])
        term = x(*_put(at, [dim], [b.pick(k, k, at[dim] - k)])) * weights(at[dim], k)
        return _fold([k], guarded([term])[0], "add", TRUE if by_extent else k <= at[dim])

    b.stage(x.shape, body)


def _indices(b: Builder, shape: Sequence[Expr], limit: Expr, spill: int = 0) -> Reader:
    data = b.rng.integers(-spill, b.number(limit) + spill, [*map(b.number, shape)])
    reader = b.given(shape, data.astype(b.pick("int32", "int32", "int64")))
    return reader._replace(convert=lambda x: cast(x, INDEX))


def _gather(b: Builder, x: Reader) -> None:
    """Of rows or columns, or of bags of them that are summed."""
    (dim,), count, k = _dims(b, x, 1, 1), b.extent(), axis("k", b.pick(1, 1, 3, 8))
    table = _indices(b, [count, k.extent], x.shape[dim])

    def body(*at: Expr) -> Expr:
        value = x(*_put(at, [dim], [table(at[dim], k if k.high else 0)]))
        return _fold([k], value) if k.high else value

    b.stage(_put(x.shape, [dim], [count]), body)


def _sparse(b: Builder, x: Reader) -> None:
    """A product with a matrix in compressed sparse rows, of which some are empty."""
    (dim,), rows = _dims(b, x, 1, 1), b.extent()
    ends = np.cumsum([0, *b.rng.choice([0, 0, 1, 2, 3, 7, 17], rows.value)], dtype=np.int32)
    starts, count = b.given([rows + 1], ends), index(int(ends[-1]) + 1)
    columns, weights = _indices(b, [count], x.shape[dim]), b.other(count)

    def body(*at: Expr) -> Expr:
        first, end = (cast(starts(at[dim] + n), INDEX) for n in (0, 1))
        k = axis("k", end - first)
        return _fold([k], weights(first + k) * x(*_put(at, [dim], [columns(first + k)])))

    b.stage(_put(x.shape, [dim], [rows]), body)


def _scatter(b: Builder, x: Reader) -> None:
    """A histogram, or a fold of each segment. Some keys belong to no bin."""
    dims, bins, op = _dims(b, x, 1, 2), b.extent(), b.pick("add", "add", "max")
    kept, axes = _split(x, dims)
    key, dim = (
        _indices(b, [k.extent for k in axes], bins, b.pick(0, 1))(*axes),
        b.pick(0, len(kept)),
    )

    def body(*at: Expr) -> Expr:
        term = x(*_put(x.shape, kept + dims, [*at[:dim], *at[dim + 1 :], *axes]))
        return _fold(axes, term, op, apply("eq", key, at[dim]))

    shape = [x.shape[n] for n in kept]
    b.stage([*shape[:dim], bins, *shape[dim:]], body)


def _scan(b: Builder, x: Reader) -> None:
    """Of the first or second order, or with a product in its step, as in a recurrent layer."""
    (dim, *across), kind = _dims(b, x, 1, 2), b.pick("plain", "gated", "second", "product")
    if b.number(x.shape[dim]) > 100 * b.scale or (kind == "product" and not across):
        raise UnfitError

    def body(y: Reader, *at: Expr) -> Expr:
        def earlier(lag: int, place: Sequence[Expr] = at) -> Expr:
            return y(*_put(place, [dim], [at[dim] - lag]))

        if kind == "plain":
            value = apply(b.pick("add", "add", "max"), earlier(1), x(*at))
        elif kind == "gated":
            gate = b.other(*x.shape)(*at)
            value = earlier(1) * (
                cast(gate > -2 * is_float(b.dtype), b.dtype) if b.is_exact else gate * 0.25
            ) + x(*at)
        elif kind == "second":
            older = _where(at[dim] > 1, earlier(2))
            value = x(*at) + (earlier(1) - older if b.is_exact else earlier(1) * 0.5 + older * 0.25)
        else:
            k = axis("k", x.shape[across[0]])
            weight = b.other(k.extent, k.extent)(at[across[0]], k)
            total = _fold([k], earlier(1, _put(at, across, [k])) * weight) + x(*at)
            value = cast(cast(total, "int32") % 4, b.dtype) if b.is_exact else total / (total + 8)
        return _where(at[dim] > 0, value, x(*at))

    b.stage(x.shape, body, dim)


_FAMILIES: Sequence[Callable[[Builder, Reader], None]] = (
    *[_map, _product] * 4,
    *[_rearrangement, _stencil, _convolution, _reduction, _scan] * 2,
    *(_reshape, _normalisation, _argmax, _triangular, _gather, _sparse, _scatter),
)
