"""Random convolutions, products and attention, each with the rewrites that it may take."""

import math

from harl.kernels.expr import (
    INDEX,
    LARGEST,
    Buffer,
    Var,
    apply,
    axis,
    cast,
    const,
    every,
    index,
    load,
    most,
    select,
)
from harl.kernels.program import Program, folded, guarded_load, stage_of
from harl.kernels.rewrites import rewritten, winograd, winograd_of


class _Maker:
    def __init__(self, rng):
        self.rng, self.inputs, self.buffers, self.stages, self.sizes = rng, {}, [], [], {}

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def size(self, low, high, may_vary=False):
        number = int(self.rng.integers(low, high + 1))
        if not may_vary or self.sizes or self.rng.random() < 0.75:
            return index(number)
        self.sizes[size := Var("n", INDEX, (low, LARGEST))] = number
        return size

    def given(self, name, shape, dtype="float32"):
        self.buffers.append(buffer := Buffer(name, dtype, tuple(map(index, shape))))
        sizes = [Program((), (), self.sizes).typical(each) for each in buffer.shape]
        if dtype == "bool":
            self.inputs[name] = self.rng.random(sizes) < self.pick(0.02, 0.5)
        elif "int" in dtype:
            self.inputs[name] = self.rng.integers(-128, 128, sizes).astype(dtype)
        else:
            self.inputs[name] = self.rng.standard_normal(sizes).astype(dtype)
        return buffer

    def stage(self, name, axes, value):
        self.stages.append(stage_of(name, axes, value))
        return self.stages[-1].outputs[0]

    def weights(self, indices, column, dtype):
        """In place, transposed, or in panels."""
        shape, form = [each.extent for each, _ in indices], self.pick("last", "first", "panels")
        indices = [each for _, each in indices]
        if form == "panels":
            width = self.pick(4, 16)
            shape = [(column.extent + width - 1) // width, *shape, width]
            return load(self.given("w", shape, dtype), [column // width, *indices, column % width])
        step = 1 if form == "first" else -1
        shape, indices = (
            [*x[::step]] for x in ([column.extent, *shape[::step]], [column, *indices[::step]])
        )
        return load(self.given("w", shape, dtype), indices)

    def program(self):
        return Program((*self.buffers, *self.stages[-1].outputs), tuple(self.stages), self.sizes)


def _convolution(m):
    rank, dtype = (
        m.pick(0, 1, 2, 2, 2, 3),
        m.pick("float32", "float32", "float32", "float64", "int8"),
    )
    batch, group = axis("n", m.size(1, 3 if rank else 40, True)), axis("g", m.pick(1, 1, 3))
    column = axis("f", m.pick(m.size(1, 40), m.size(40, 150)))
    channel = axis("c", m.size(1, 6) * 4 if dtype == "int8" else m.size(2, 40))
    places = [axis("y", m.size(1, 5 if rank == 3 else 14, True)) for _ in range(rank)]
    taps = [axis("k", m.pick(1, 2, 3, 3, 3, 5 if rank < 3 else 3)) for _ in range(rank)]
    stride, sign, border = m.pick(1, 1, 1, 2), m.pick(1, 1, -1), m.pick(0, 1)
    steps = [each if sign > 0 else each.extent - 1 - each for each in taps]
    rows = [y * stride + k - border for y, k in zip(places, steps, strict=True)]
    ends = zip(places, taps, strict=True)
    shape = [most((y.extent - 1) * stride + k.extent - 2 * border, 1) for y, k in ends]
    x = m.given(
        "x",
        [batch.extent, *shape, group.extent, channel.extent],
        m.pick(dtype, dtype.replace("int", "uint")),
    )
    inside = every((i >= 0) & (i < size) for i, size in zip(rows, shape, strict=True))
    left = select(inside, guarded_load(x, [batch, *rows, group, channel]), 0)
    right = m.weights([(each, each) for each in (group, *taps, channel)], column, dtype)
    wide = "int32" if dtype == "int8" else dtype
    total = folded(
        "add", [*taps, channel], cast(left, wide) * cast(right, wide), const(m.pick(0, 0, 2), wide)
    )
    axes = m.pick([batch, *places, group, column], [batch, group, column, *places])
    y = m.stage("y", axes, total)
    if m.pick(0, 1):
        residual = load(m.given("r", y.shape, wide), axes)
        y = m.stage("z", axes, most(load(y, axes) + residual, -1))
    if m.pick(0, 0, 1):
        m.stage("sums", axes[1:], folded("add", axes[:1], load(y, axes), const(0, wide)))
    tiles = winograd.promising(rewritten(m.program(), (), 1, 64), 16)
    return [(), ("flatten",), ("im2col",), *[(winograd_of(sizes),) for sizes, _ in tiles[:9]]]


def _attention(m):
    head, query = axis("h", m.size(1, 3)), axis("q", m.size(1, 40, True))
    key, depth, width = (
        axis("k", m.size(97, 330, True)),
        axis("d", m.size(1, 20)),
        axis("e", m.size(2, 40)),
    )
    q, k, v = (
        load(m.given(name, [each.extent for each in axes]), axes)
        for name, axes in zip(
            "qkv", ([head, query, depth], [key, depth], [key, head, width]), strict=True
        )
    )
    zero, rows = const(0, "float32"), [head, query]
    score = folded("add", [depth], q * k, zero) * m.pick(0.3, 30)
    mask = m.pick(
        None,
        key <= query * 3,
        load(m.given("m", [key.extent], "bool"), [key]) | (key >= key.extent - 1),
    )
    score = score if mask is None else select(mask, score, -math.inf)
    score = load(m.stage("scores", [*rows, key], score), [*rows, key])
    peak = load(m.stage("peak", rows, folded("max", [key], score, const(-1e30, "float32"))), rows)
    share = load(m.stage("shares", [*rows, key], apply("exp", score - peak)), [*rows, key])
    total = load(m.stage("total", rows, folded("add", [key], share, zero)), rows)
    value = folded("add", [key], share * v, zero) / total
    if m.pick(0, 1):
        share = load(m.stage("softmax", [*rows, key], share / total), [*rows, key])
        value = folded("add", [key], share * v, zero)
    m.stage("y", [query, head, width], value)
    return [("online",)]


def random_product(rng):
    """A program, its inputs, its sizes, and some rewrites."""
    maker = _Maker(rng)
    rewrites = maker.pick(*maker.pick(_convolution, _convolution, _attention)(maker))
    return (
        maker.program(),
        maker.inputs,
        {n.value: size for n, size in maker.sizes.items()},
        rewrites,
    )
