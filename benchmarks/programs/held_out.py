"""Further members, spellings and sizes of the families, which the default run leaves out.

They show whether the generator generalises, so nothing should be fitted to them.
"""

import itertools
import math
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional
from tvm import te, tirx, topi

from benchmarks.programs.program import Expr, Program, dense, placeholders


def _clamp(index: Expr, size: int) -> Expr:
    return te.min(te.max(index, 0), size - 1)


def _shifted(x: Tensor, axis: int, window: int) -> list[Tensor]:
    """A slice for each place in the window. Inductor runs these faster than a pooling layer."""
    return [x.narrow(axis, start, x.shape[axis] - window + 1) for start in range(window)]


def rgb_box_blur() -> Program:
    """Two sums over a window of 7, with the channels last and the border's pixels repeated."""
    h, w = 719, 1279
    (image,) = placeholders((h, w, 3))
    dx, dy = te.reduce_axis((-3, 4), "dx"), te.reduce_axis((-3, 4), "dy")
    rows = te.compute((h, w, 3), lambda y, x, c: te.sum(image[y, _clamp(x + dx, w), c], dx), "rows")
    both = te.compute((h, w, 3), lambda y, x, c: te.sum(rows[_clamp(y + dy, h), x, c], dy), "both")

    def function(x: Tensor) -> Tensor:
        x = x[:, torch.arange(-3, w + 3).clamp(0, w - 1)]
        x = reduce(torch.add, _shifted(x, 1, 7))[torch.arange(-3, h + 3).clamp(0, h - 1)]
        return reduce(torch.add, _shifted(x, 0, 7)) / 49

    return dense([image, both / 49.0], function)


def rgb_edges() -> Program:
    """The length of the gradient of an image's luminance, which is zero outside the image."""
    h, w = 1013, 1511
    (image,) = placeholders((h, w, 3))

    def luminance(y: Expr, x: Expr) -> Expr:
        return 0.299 * image[y, x, 0] + 0.587 * image[y, x, 1] + 0.114 * image[y, x, 2]

    def at(y: Expr, x: Expr) -> Expr:
        return tirx.if_then_else(te.all(y >= 0, y < h, x >= 0, x < w), grey[y, x], 0.0)

    grey = te.compute((h, w), luminance, "grey")
    gx = te.compute((h, w), lambda y, x: at(y, x + 1) - at(y, x - 1), "gx")
    gy = te.compute((h, w), lambda y, x: at(y + 1, x) - at(y - 1, x), "gy")

    def function(x: Tensor) -> Tensor:
        g = functional.pad(0.299 * x[..., 0] + 0.587 * x[..., 1] + 0.114 * x[..., 2], (1, 1, 1, 1))
        return torch.hypot(g[1:-1, 2:] - g[1:-1, :-2], g[2:, 1:-1] - g[:-2, 1:-1])

    return dense([image, topi.sqrt(gx * gx + gy * gy)], function)


def opening() -> Program:
    """An erosion and then a dilation, each by a square of 5."""
    (image,) = placeholders((997, 1201))
    i, j, k, m = (te.reduce_axis((0, 5), name) for name in "ijkm")
    eroded = te.compute((993, 1197), lambda y, x: te.min(image[y + i, x + j], axis=[i, j]))
    dilated = te.compute((989, 1193), lambda y, x: te.max(eroded[y + k, x + m], axis=[k, m]))

    def function(x: Tensor) -> Tensor:
        for extreme, axis in itertools.product((torch.minimum, torch.maximum), (0, 1)):
            x = reduce(extreme, _shifted(x, axis, 5))
        return x

    return dense([image, dilated], function)


def upsample_add() -> Program:
    """A coarse level, doubled by bilinear interpolation and added to the fine one."""
    coarse, fine = placeholders((1, 24, 67, 91), (1, 24, 134, 182))
    doubled = topi.image.resize2d(coarse, [0.0] * 4, (134, 182), "NCHW", "linear", "half_pixel")

    def function(coarse: Tensor, fine: Tensor) -> Tensor:
        y: Tensor = functional.interpolate(coarse, scale_factor=2, mode="bilinear")
        return y + fine

    return dense([coarse, fine, doubled + fine], function)


def wave_float64() -> Program:
    """A leapfrog step of the wave equation, of the fourth order in space, on a periodic grid."""
    n, taps = 769, {-2: -1 / 12, -1: 4 / 3, 0: -5 / 2, 1: 4 / 3, 2: -1 / 12}
    now, before, speed = (te.placeholder((n, n), "float64", name) for name in ("u", "v", "c"))

    def point(y: Expr, x: Expr) -> Expr:
        pairs = ((now[(y + d + n) % n, x] + now[y, (x + d + n) % n], w) for d, w in taps.items())
        laplacian = sum(pair * te.const(w, "float64") for pair, w in pairs)
        return 2 * now[y, x] - before[y, x] + speed[y, x] * laplacian

    def function(u: Tensor, v: Tensor, c: Tensor) -> Tensor:
        return 2 * u - v + c * sum((u.roll(d, 0) + u.roll(d, 1)) * w for d, w in taps.items())

    inputs = [torch.randn(n, n, dtype=torch.float64) for _ in range(3)]
    return Program([now, before, speed, te.compute((n, n), point, "next")], function, inputs)


def residual_norm_gelu() -> Program:
    inputs = x, skip, gain, bias = placeholders((3, 397, 1000), (3, 397, 1000), (1000,), (1000,))
    normed = topi.nn.layer_norm(x + skip, gain, bias, [2], 1e-5)

    def function(x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return functional.gelu(functional.layer_norm(x + skip, (1000,), gain, bias))

    return dense([*inputs, normed * 0.5 * (topi.erf(normed / math.sqrt(2)) + 1.0)], function)


def cross_entropy() -> Program:
    """The loss of each row."""
    (logits,), labels = placeholders((251, 10007)), te.placeholder((251,), "int32", "labels")
    logs = topi.nn.log_softmax(logits)
    loss = te.compute((251,), lambda i: -logs[i, labels[i]], "loss")

    def function(logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels.long(), reduction="none")

    inputs = [torch.randn(251, 10007), torch.randint(10007, (251,), dtype=torch.int32)]
    return Program([logits, labels, loss], function, inputs)


def low_rank_dense() -> Program:
    """A linear layer with an update of rank 12, whose weights have their inputs last."""
    inputs = x, w, down, up = placeholders((197, 384), (577, 384), (12, 384), (577, 12))
    output = topi.nn.dense(x, w) + topi.nn.dense(topi.nn.dense(x, down), up) * 0.5
    return dense([*inputs, output], lambda x, w, a, b: x @ w.T + (x @ a.T) @ b.T * 0.5)


def causal_attention() -> Program:
    """With the heads after the tokens."""
    t, h, d = 331, 6, 48
    inputs = q, k, v = placeholders(*[(t, h, d)] * 3)
    c, s = te.reduce_axis((0, d), "c"), te.reduce_axis((0, t), "s")
    scores = te.compute((h, t, t), lambda n, i, j: te.sum(q[i, n, c] * k[j, n, c], c), "scores")

    def masked(n: Expr, i: Expr, j: Expr) -> Expr:
        return tirx.if_then_else(j <= i, scores[n, i, j] / math.sqrt(d), -1e30)

    shares = topi.nn.softmax(te.compute((h, t, t), masked, "masked"))
    output = te.compute((t, h, d), lambda i, n, e: te.sum(shares[n, i, s] * v[s, n, e], s), "out")

    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (each.transpose(0, 1)[None] for each in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)[0].transpose(0, 1)

    return dense([*inputs, output], function)


def max_plus() -> Program:
    a, b = placeholders((257, 311), (311, 283))
    k = te.reduce_axis((0, 311), "k")
    output = te.compute((257, 283), lambda i, j: te.max(a[i, k] + b[k, j], axis=k), "longest")
    return dense([a, b, output], lambda x, y: (x[:, :, None] + y).amax(1))


def block_matching_int32() -> Program:
    """Stereo's sums of absolute differences over blocks of 5 by 5, at their least of 24 shifts."""
    left, right = (te.placeholder((241, 347), "int32", name) for name in ("left", "right"))
    i, j, d = te.reduce_axis((0, 5), "i"), te.reduce_axis((0, 5), "j"), te.reduce_axis((0, 24), "d")

    def cost(shift: Expr, y: Expr, x: Expr) -> Expr:
        return te.sum(te.abs(left[y + i, x + j] - right[y + i, x + j + shift]), [i, j])

    costs = te.compute((24, 237, 320), cost, "costs")
    least = te.compute((237, 320), lambda y, x: te.min(costs[d, y, x], axis=d), "least")

    def function(left: Tensor, right: Tensor) -> Tensor:
        gaps = (left[:, :324] - right.unfold(1, 324, 1).movedim(1, 0)).abs()
        rows = gaps.unfold(1, 5, 1).sum(3, dtype=torch.int32)
        return rows.unfold(2, 5, 1).sum(3, dtype=torch.int32).amin(0)

    inputs = [torch.randint(256, (241, 347), dtype=torch.int32) for _ in range(2)]
    return Program([left, right, least], function, inputs)


def row_argmax() -> Program:
    (x,) = placeholders((1021, 3001))
    return dense([x, topi.argmax(x, 1)], lambda x: x.argmax(1))


def row_scan() -> Program:
    """A cumulative sum of squares along the last axis."""
    (x,) = placeholders((613, 2039))
    return dense([x, topi.cumsum(x * x, 1)], lambda x: (x * x).cumsum(1))


def segment_sum() -> Program:
    """The sums of runs of rows, whose bounds are data. Some runs are empty."""
    cuts = torch.randint(40_009, (1498,)).sort().values
    bounds = torch.cat([torch.tensor([0]), cuts, torch.tensor([40_009])]).int()
    (x,), offsets = placeholders((40_009, 50)), te.placeholder((1500,), "int32", "offsets")

    def total(i: Expr, j: Expr) -> Expr:
        r = te.reduce_axis((0, offsets[i + 1] - offsets[i]), "r")
        return te.sum(x[offsets[i] + r, j], r)

    def function(x: Tensor, offsets: Tensor) -> Tensor:
        return torch.segment_reduce(x, "sum", offsets=offsets)

    definition = [x, offsets, te.compute((1499, 50), total, "totals")]
    return Program(definition, function, [torch.randn(40_009, 50), bounds], decided_by_data=True)


def gravity() -> Program:
    """The softened acceleration of each of some bodies."""
    n = 1531
    at, mass = placeholders((n, 3), (n,))
    c, j = te.reduce_axis((0, 3), "c"), te.reduce_axis((0, n), "j")
    gaps = te.compute((n, n, 3), lambda a, b, k: at[b, k] - at[a, k], "gaps")
    squares = te.compute((n, n), lambda a, b: te.sum(gaps[a, b, c] * gaps[a, b, c], c), "squares")
    inverse = topi.rsqrt(squares + 0.01)
    pulls = inverse * inverse * inverse * mass
    output = te.compute((n, 3), lambda a, k: te.sum(pulls[a, j] * gaps[a, j, k], j), "force")

    def function(at: Tensor, mass: Tensor) -> Tensor:
        gaps = at - at[:, None]
        return (((gaps.square().sum(2) + 0.01).rsqrt() ** 3 * mass)[..., None] * gaps).sum(1)

    return dense([at, mass, output], function)


PROGRAMS = {
    each.__name__: each
    for each in (
        *(rgb_box_blur, rgb_edges, opening, upsample_add, wave_float64),
        *(low_rank_dense, causal_attention, residual_norm_gelu, cross_entropy),
        *(max_plus, block_matching_int32, gravity, row_argmax, row_scan, segment_sum),
    )
}
