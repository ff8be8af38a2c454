"""ONNX Runtime's fused attention, which optimised files hold. ONNX's own is a function."""

from collections.abc import Sequence
from typing import Any

from harl.graph.importers.converters import added
from harl.graph.importers.onnx.quantisation import dequantised_product
from harl.graph.importers.onnx.registry import ONNX, Optional, number
from harl.graph.ops import indexing, layers, products
from harl.graph.ops.checks import forbid
from harl.graph.ops.tensor import Tensor, UnsupportedError, full, iota, where

Results = Sequence[Tensor]
FILTER = -10000.0
"""What a padded key's score is lowered by, unless the node says."""


def _seen(mask: Tensor, batch: int, keys: int) -> Tensor:
    """From lengths, from ends and starts, or from flags: [batch, 1, queries or 1, keys]."""
    if mask.rank == 1 and mask.size in (batch, 2 * batch):
        bounds, places = mask.reshape((-1, batch, 1, 1, 1)), iota(keys, dtype=mask.dtype)
        seen = places < bounds.select(0, 0)
        return seen if mask.size == batch else seen & (places >= bounds.select(0, 1))
    if mask.rank not in (2, 3):
        raise UnsupportedError(f"has a mask of shape {mask.shape}, which is not implemented")
    return (mask > 0).reshape((mask.shape[0], 1, -1, mask.shape[-1]))


def _attention(
    parts: Sequence[Tensor],
    past: Sequence[Optional],
    mask: Optional,
    bias: Optional,
    scale: float | None,
    lowering: float,
    causal: int,
) -> Results:
    """The result, and the keys and values with those of the past."""
    query, *new = parts
    pairs = zip(past, new, strict=True)
    key, value = (x if old is None else indexing.concat([old, x], 2) for old, x in pairs)
    logits = added(layers.scores(query, key, scale or None), bias)
    if mask is not None:
        logits = logits + where(_seen(mask, query.shape[0], key.shape[2]), logits.like(0), lowering)
    if causal:
        logits = layers.hidden(logits, layers.lag(logits, key.shape[2] - new[0].shape[2]) >= 0)
    return layers.merged_heads(layers.attended(layers.softmax(logits, -1), value)), key, value


def _packed(
    projected: Sequence[Tensor],
    mask: Optional,
    past: Optional,
    bias: Optional,
    count: int,
    *options: Any,
) -> Results:
    earlier = [None, None] if past is None else [past.select(0, 0), past.select(0, 1)]
    parts = [layers.heads(each, count) for each in projected]
    result, key, value = _attention(parts, earlier, mask, bias, *options)
    return [result, indexing.stack([key, value], 0)] if key.shape == value.shape else [result]


@ONNX.add("com.microsoft.Attention")
def _projected(
    x: Tensor,
    weights: Tensor,
    bias: Optional,
    mask: Optional,
    past: Optional,
    attention_bias: Optional,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] | None,
    scale: float | None,
    mask_filter_value: float = FILTER,
    unidirectional: int,
) -> Results:
    sizes = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    biases = [None] * 3 if bias is None else bias.split(0, sizes)
    pairs = zip(weights.split(1, sizes), biases, strict=True)
    parts = [added(products.matmul(x, matrix), vector) for matrix, vector in pairs]
    return _packed(
        parts, mask, past, attention_bias, num_heads, scale, mask_filter_value, unidirectional
    )


@ONNX.add("com.microsoft.QAttention")
def _quantised(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Optional,
    x_zero: Optional,
    weight_zero: Optional,
    past: Optional,
    *,
    num_heads: int,
    scale: float | None,
    mask_filter_value: float = FILTER,
    unidirectional: int,
) -> Results:
    parts = dequantised_product(
        x, weights, x_scale, weight_scale, x_zero, weight_zero, bias
    ).chunks(-1, 3)
    return _packed(parts, mask, past, None, num_heads, scale, mask_filter_value, unidirectional)


@ONNX.add("com.microsoft.MultiHeadAttention")
def _multi_head(
    query: Tensor,
    key: Optional,
    value: Optional,
    bias: Optional,
    mask: Optional,
    attention_bias: Optional,
    past_key: Optional,
    past_value: Optional,
    *,
    num_heads: int,
    scale: float | None,
    mask_filter_value: float = FILTER,
    unidirectional: int,
) -> Results:
    """Keys and values may be packed with each other or with the queries, or have their heads."""
    if key is None:
        parts = [query.select(3, part).flatten(2) for part in range(3)]
    elif value is None:
        parts = [query, *(key.select(3, part).flatten(2) for part in range(2))]
    else:
        parts = [query, key, value]
    width = parts[0].shape[-1]
    biases = [None] * 3 if bias is None else bias.split(0, [width, width, bias.size - 2 * width])
    pairs = zip(parts, biases, strict=True)
    parts = [x if x.rank == 4 else layers.heads(added(x, b), num_heads) for x, b in pairs]
    past = [past_key, past_value]
    return _attention(parts, past, mask, attention_bias, scale, mask_filter_value, unidirectional)


def _turned(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Of [batch, head, length, features], by the tables' rows at [batch, length]."""
    positions = indexing.checked(positions, cos.shape[0], from_end=False)
    cos, sin = (indexing.take(table, positions, 0).unsqueeze(1) for table in (cos, sin))
    return layers.rotary(x, cos, sin, interleaved=bool(interleaved))


@ONNX.add("com.microsoft.RotaryEmbedding", "scale")
def _rotary(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int,
    num_heads: int,
    rotary_embedding_dim: int,
) -> Tensor:
    """One position is that of the first token. ONNX Runtime doesn't read the scale."""
    split = x if x.rank == 4 else layers.heads(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    if positions.size == 1:
        positions = positions.reshape((1, 1)) + iota(split.shape[2], dtype=positions.dtype)
    cos, sin = (
        table.slice(-1, 0, (rotary_embedding_dim or 0) // 2 or None) for table in (cos, sin)
    )
    turned = _turned(split, positions, cos, sin, interleaved)
    return turned if x.rank == 4 else layers.merged_heads(turned)


@ONNX.add("com.microsoft.GroupQueryAttention")
def _grouped(
    query: Tensor,
    key: Optional,
    value: Optional,
    past_key: Optional,
    past_value: Optional,
    last: Tensor,
    total: Tensor,
    cos: Optional,
    sin: Optional,
    position_ids: Optional,
    bias: Optional,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None,
    softcap: float | None,
    local_window_size: int,
    do_rotary: int,
    rotary_interleaved: int,
) -> Results:
    """`last` is the place of each sequence's last token, and `total` the longest's length."""
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = layers.heads(query, sum(counts)).split(1, counts)
    else:
        query = layers.heads(query, num_heads)
        key, value = layers.heads(key, kv_num_heads), layers.heads(value, kv_num_heads)
    length, longest = query.shape[2], number(total)
    ends = last.astype("int64").reshape((-1, 1)) + 1
    forbid((ends < 1) | (ends > longest), "has a sequence that is longer than their total")
    starts = full(ends.shape, 0, "int64") if length == longest else ends - length
    places = starts + iota(length)
    if do_rotary and cos is not None and sin is not None:
        positions = places if position_ids is None else position_ids
        query, key = (_turned(x, positions, cos, sin, rotary_interleaved) for x in (query, key))
    key, value = (
        _cached(*pair, starts, longest) for pair in ((past_key, key), (past_value, value))
    )
    logits = layers.scores(query, key, scale or None)
    logits = (logits / softcap).map("tanh") * softcap if softcap else logits
    if bias is not None:
        logits = added(logits, indexing.pad(bias, [0], [key.shape[2] - bias.shape[-1]]))
    lag = layers.lag(logits, starts.along(0, 4))
    seen = (lag >= 0) & (lag < local_window_size) if local_window_size > 0 else lag >= 0
    shares = layers.softmax(layers.hidden(logits, seen), -1)
    return layers.merged_heads(layers.attended(shares, value)), key, value


def _cached(past: Optional, new: Tensor, starts: Tensor, longest: int) -> Tensor:
    """The past, then what is new from `starts` on, then zeros."""
    past = new.slice(2, 0, 0) if past is None else past
    size = max(past.shape[2], longest)
    if (
        starts.value is not None
        and (starts.value == past.shape[2]).all()
        and size == past.shape[2] + new.shape[2]
    ):
        return indexing.concat([past, new], 2)
    offsets = iota(size, 2, 4) - starts.along(0, 4)
    fresh = indexing.gather(new, [0, 1, offsets, 3], (*new.shape[:2], size, new.shape[3]))
    old = indexing.pad(past, [0, 0], [size - past.shape[2], 0])
    return where(offsets < 0, old, where(offsets < new.shape[2], fresh, 0))
