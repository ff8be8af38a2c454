"""Products, normalisations, attention and recurrent layers."""

from collections.abc import Callable, Sequence

import ml_dtypes

from harl.core.dtypes import numpy_dtype
from harl.graph.importers.converters import scaled
from harl.graph.importers.pytorch.registry import ATEN, Call
from harl.graph.ops import cells, indexing, layers, products, recurrent, reductions
from harl.graph.ops.tensor import Tensor, UnsupportedError, constant

Optional = Tensor | None
Results = Sequence[Optional]
TRAINING = "is in training mode. Call model.eval() first: HARL compiles for inference"

ATEN.add("mm bmm mv dot vdot matmul.default _int_mm")(
    lambda a, b, *, call: products.matmul(a.astype(call.dtype), b.astype(call.dtype))
)
ATEN.add("linear.default")(cells.linear)
ATEN.add("einsum.default", "path")(
    lambda equation, tensors, *, call: products.einsum(
        equation, [t.astype(call.dtype) for t in tensors]
    )
)
ATEN.add("_softmax", "half_to_float")(lambda x, *, dim: layers.softmax(x.widened(), dim))
ATEN.add("_log_softmax", "half_to_float")(lambda x, *, dim: layers.log_softmax(x.widened(), dim))
ATEN.add("_safe_softmax", "dtype")(
    lambda x, *, dim, call: layers.softmax(x.astype(call.dtype), dim, masked=True)
)


@ATEN.add("addmm addmv baddbmm addbmm")
def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float, call: Call) -> Tensor:
    """With a `beta` of zero, a NaN in the bias is not read."""
    sums = products.matmul(a, b)
    sums = reductions.total(sums, [0]) if sums.rank > len(call.shape) else sums
    return scaled(sums, alpha) + scaled(bias, beta) if beta else scaled(sums, alpha)


@ATEN.add("_trilinear", "unroll_dim")
def _trilinear(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    expand1: list[int],
    expand2: list[int],
    expand3: list[int],
    sumdim: list[int],
) -> Tensor:
    axes = range(a.rank + len(expand1))
    *terms, result = (
        "".join(chr(ord("a") + axis) for axis in axes if axis not in absent)
        for absent in (expand1, expand2, expand3, sumdim)
    )
    return products.einsum(f"{','.join(terms)}->{result}", [a, b, c])


@ATEN.add("native_layer_norm")
def _layer_norm(x: Tensor, shape: list[int], gain: Optional, bias: Optional, eps: float) -> Results:
    return layers.layer_norm(x, x.rank - len(shape), gain, bias, eps)


@ATEN.add("_fused_rms_norm")
def _rms_norm(x: Tensor, shape: list[int], gain: Optional, eps: float | None) -> Results:
    eps = float(ml_dtypes.finfo(numpy_dtype(x.widened().dtype)).eps) if eps is None else eps
    return layers.layer_norm(x, x.rank - len(shape), gain, None, eps, centred=False)[::2]


@ATEN.add("native_group_norm", "n c hxw")
def _group_norm(x: Tensor, gain: Optional, bias: Optional, *, group: int, eps: float) -> Results:
    return layers.group_norm(x, group, gain, bias, eps)


@ATEN.add(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_native_batch_norm_legit_functional _batch_norm_no_update",
    "momentum",
)
def _batch_norm(
    x: Tensor,
    gain: Optional,
    bias: Optional,
    *,
    running_mean: Optional,
    running_var: Optional,
    training: bool = False,
    eps: float,
) -> Results:
    """An instance norm is one that trains, and keeps no statistics."""
    if running_mean is None or running_var is None:
        normed, mean, scale = layers.standardised(x, [0, *range(2, x.rank)], eps)
        gain, bias = layers.by_channel(x, gain, bias)
        return layers.affine(normed, gain, bias, x.dtype), mean, scale
    if training:
        raise UnsupportedError(TRAINING)
    return [layers.batch_norm(x, gain, bias, running_mean, running_var, eps)]


@ATEN.add("native_dropout")
def _dropout(x: Tensor, *, p: float, train: bool = True) -> Results:
    if train and p:
        raise UnsupportedError(TRAINING)
    return x, constant(True).expand(x.shape)


@ATEN.add("scaled_dot_product_attention.default", "enable_gqa")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    attn_mask: Optional,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    if dropout_p:
        raise UnsupportedError(TRAINING)
    logits = layers.hidden(layers.scores(query, key, scale), attn_mask)
    logits = layers.hidden(logits, layers.lag(logits) >= 0) if is_causal else logits
    return layers.attended(layers.softmax(logits, -1, masked=attn_mask is not None), value)


@ATEN.add("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    attn_mask: Optional,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Results:
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    return [_attention(query, key, value, attn_mask=attn_mask, **options)]  # type: ignore[arg-type]


_CELLS: dict[str, Callable[..., cells.Cell]] = {
    "lstm": cells.Lstm,
    "gru": cells.Gru,
    "rnn_tanh": cells.Plain,
    "rnn_relu": lambda weights, bias: cells.Plain(weights, bias, layers.relu),
}


@ATEN.add("harl::recurrent")
def _recurrent(
    x: Tensor,
    lengths: Optional,
    hx: list[Tensor],
    params: list[Tensor],
    kind: str,
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    ways, last = 1 + bidirectional, []
    count = len(params) // (num_layers * ways)
    for layer in range(num_layers):
        outputs = []
        for number in range(layer * ways, (layer + 1) * ways):
            of_input, of_state, *rest = params[number * count : (number + 1) * count]
            biases = [rest.pop(0) if has_biases else None for _ in range(2)]
            output, state = recurrent.over_steps(
                _CELLS[kind](of_state, biases[1], *rest),
                cells.linear(x, of_input, biases[0]),
                [each.select(0, number) for each in hx],
                lengths,
                backwards=bool(number % ways),
            )
            outputs.append(output)
            last.append(state)
        x = indexing.concat(outputs, -1)
    return [x, *(indexing.stack(each, 0) for each in zip(*last, strict=True))]


def _without_lengths(kind: str) -> None:
    @ATEN.add(f"{kind}.input")
    def convert(
        x: Tensor,
        hx: Tensor | list[Tensor],
        params: list[Tensor],
        *,
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> Results:
        if train and dropout:
            raise UnsupportedError(TRAINING)
        x, state = x.move(int(batch_first), 0), hx if isinstance(hx, list) else [hx]
        y, *last = _recurrent(x, None, state, params, kind, has_biases, num_layers, bidirectional)
        return y.move(0, int(batch_first)), *last


for _kind in _CELLS:
    _without_lengths(_kind)
