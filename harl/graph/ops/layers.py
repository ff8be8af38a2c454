"""Activations, normalisations and attention. 16-bit floats are computed in float32."""

import math
from collections.abc import Sequence

from harl.graph.ops import arithmetic, indexing, products, reductions
from harl.graph.ops.tensor import Operand, Tensor, UnsupportedError, iota, where
from harl.sizes.symbolic import varies


def relu(x: Tensor) -> Tensor:
    return x.map("maximum", 0)


def leaky_relu(x: Tensor, slope: Operand) -> Tensor:
    return where(x > 0, x, x * slope)


def elu(x: Tensor, alpha: float, scale: float = 1, input_scale: float = 1) -> Tensor:
    return where(x > 0, x * scale, (x * input_scale).map("expm1") * (alpha * scale))


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return x * 0.5 * ((x * math.sqrt(0.5)).map("erf") + 1)
    if approximate != "tanh":
        raise UnsupportedError(f"has approximate={approximate!r}")
    return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).map("tanh") + 1)


def silu(x: Tensor) -> Tensor:
    return x * x.map("sigmoid")


def hard_sigmoid(x: Tensor, slope: float = 1 / 6, offset: float = 0.5) -> Tensor:
    return arithmetic.clamp(x * slope + offset, 0, 1)


def softplus(x: Tensor) -> Tensor:
    return x.map("logaddexp", 0)


def softmax(x: Tensor, axis: int, *, masked: bool = False) -> Tensor:
    """If `masked`, a row of minus infinity gives zeros, as in PyTorch's attention."""
    wide = x.widened()
    peak = reductions.reduce("maximum", wide, [axis])
    shares = (wide - (where(peak.eq(-math.inf), 0, peak) if masked else peak)).map("exp")
    # A row that is only long at the end of a range is summed as PyTorch sums any.
    total = reductions.reduce("add", shares, [axis], careful=not varies(*x.shape[axis:][:1]))
    return (shares * (1 / (where(total.eq(0), 1, total) if masked else total))).astype(x.dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x.widened() - reductions.reduce("maximum", x.widened(), [axis])
    return (shifted - reductions.total(shifted.map("exp"), [axis]).map("log")).astype(x.dtype)


def standardised(
    x: Tensor, axes: Sequence[int], epsilon: float, *, centred: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """The widened result, the mean, and the reciprocal of the deviation.

    The variance is that of the centred values: the mean square less the squared mean would lose
    all digits far from zero.
    """
    x = x.widened()
    mean = reductions.mean(x, axes)
    x = x - mean if centred else x
    scale = 1 / (reductions.mean(x * x, axes) + epsilon).map("sqrt")
    return x * scale, mean, scale


def affine(x: Tensor, gain: Tensor | None, bias: Tensor | None, dtype: str) -> Tensor:
    x = x if gain is None else x * gain.astype(x.dtype)
    return (x if bias is None else x + bias.astype(x.dtype)).astype(dtype)


def by_channel(x: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.along(1, x.rank) for each in vectors]


def layer_norm(
    x: Tensor,
    first: int,
    gain: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *,
    centred: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Over the axes from `first` on. Without `centred`, it is the RMS norm."""
    normed, mean, scale = standardised(x, range(x.axis(first), x.rank), epsilon, centred=centred)
    return affine(normed, gain, bias, x.dtype), mean, scale


def group_norm(
    x: Tensor, groups: int, gain: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    grouped = x.unflatten(1, (groups, -1))
    normed, mean, scale = standardised(grouped, range(2, grouped.rank), epsilon)
    gain, bias = by_channel(x, gain, bias)
    return affine(normed.reshape(x.shape), gain, bias, x.dtype), mean, scale


def batch_norm(
    x: Tensor, gain: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, epsilon: float
) -> Tensor:
    """With fixed statistics, it is a scale and a shift."""
    scale = affine(1 / (var.astype("float64") + epsilon).map("sqrt"), gain, None, "float64")
    shift = affine(-mean.astype("float64"), scale, bias, "float64")
    gain, bias = by_channel(x, scale, shift)
    return affine(x.widened(), gain, bias, x.dtype)


def heads(x: Tensor, count: int) -> Tensor:
    """From [batch, length, features] to [batch, head, length, features of a head]."""
    return x.unflatten(-1, (count, -1)).move(-2, -3)


def merged_heads(x: Tensor) -> Tensor:
    return x.move(-3, -2).flatten(-2)


def scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    """Widened. A key's head may serve several of the query's."""
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    return products.matmul(query, products.transposed(_shared(key, query))).widened() * scale


def hidden(logits: Tensor, mask: Tensor | None) -> Tensor:
    """A mask of booleans is true where a key may be seen. Any other is added."""
    if mask is not None and mask.dtype == "bool":
        return where(mask, logits, -math.inf)
    return logits if mask is None else logits + mask.astype(logits.dtype)


def lag(logits: Tensor, offset: Operand = 0) -> Tensor:
    """How far each key lies before each query, whose positions start at `offset`."""
    return iota(logits.shape[-2], -2, 2) + offset - iota(logits.shape[-1], -1, 2)


def attended(shares: Tensor, value: Tensor) -> Tensor:
    return products.matmul(shares.astype(value.dtype), _shared(value, shares))


def _shared(x: Tensor, query: Tensor) -> Tensor:
    if min(x.rank, query.rank) < 3 or x.shape[-3] in (1, query.shape[-3]) or query.shape[-3] == 1:
        return x
    return indexing.repeat_each(x, query.shape[-3] // x.shape[-3], -3)


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    """Turn pairs of features by these angles. Features beyond the angles stay."""
    half = cos.shape[-1]
    turning, rest = x.widened().split(-1, [2 * half, x.shape[-1] - 2 * half])
    cos, sin = cos.widened(), sin.widened()
    if interleaved:
        a, b = turning.slice(-1, 0, None, 2), turning.slice(-1, 1, None, 2)
    else:
        a, b = turning.chunks(-1, 2)
    turned = indexing.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return indexing.concat([turned.flatten(-2), rest], -1).astype(x.dtype)
