"""Products, normalisations and transforms. ONNX's own functions for the norms lose digits."""

from collections.abc import Callable, Sequence

from harl.core.dtypes import is_float
from harl.graph.importers.converters import OUT_OF_SCOPE, added, scaled
from harl.graph.importers.onnx.pointwise import activated
from harl.graph.importers.onnx.registry import (
    ONNX,
    Call,
    Given,
    Optional,
    dtype_of,
    in_float32,
    number,
)
from harl.graph.ops import (
    fourier,
    indexing,
    layers,
    linalg,
    products,
    quantisation,
    reductions,
    windows,
)
from harl.graph.ops.fourier import Complex
from harl.graph.ops.products import flipped
from harl.graph.ops.tensor import Tensor, UnsupportedError, full, iota, where

Results = Sequence[Tensor]

ONNX.add_all(
    {
        "MatMul": lambda a, b: quantisation.product(a, b),
        "Einsum": lambda *operands, equation: products.einsum(equation, operands),
        "Det": linalg.determinant,
    }
)


@ONNX.add("Gemm com.microsoft.FusedGemm")
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Optional,
    *,
    alpha: float,
    beta: float,
    transa: int,
    transb: int,
    activation: str | None,
    activation_alpha: float | None,
    activation_beta: float | None,
) -> Tensor:
    sums = quantisation.product(flipped(a, transa), b, flip=bool(transb))
    sums = sums if is_float(a.dtype) or alpha == beta == 1 else sums.astype("float64")
    sums = added(
        scaled(sums, alpha), scaled(c.astype(sums.dtype), beta) if c is not None and beta else None
    )
    return activated(sums, activation, [activation_alpha, activation_beta]).astype(a.dtype)


@ONNX.add("com.microsoft.FusedMatMul")
def _fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float,
    transa: int,
    transb: int,
    transbatcha: int,
    transbatchb: int,
) -> Tensor:
    a, b = a.move(0, -2) if transbatcha else a, b.move(0, -2) if transbatchb else b
    return scaled(products.matmul(flipped(a, transa), flipped(b, transb)), alpha)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    first = reductions.position(x, reductions.amax(x, [axis]), axis)
    return iota(x.shape[axis], axis, x.rank).eq(first).astype(x.dtype)


def _along_an_axis(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @ONNX.add(name)
    def convert(x: Tensor, *, axis: int, call: Call) -> Tensor:
        """Before opset 13, the later axes count too."""
        merged = x.flatten(axis) if call.opset < 13 else x
        return function(merged, x.axis(axis)).reshape(x.shape)


_along_an_axis("Softmax", layers.softmax)
_along_an_axis("LogSoftmax", layers.log_softmax)
_along_an_axis("Hardmax", _hardmax)


@ONNX.add("BatchNormalization", "momentum")
def _batch_norm(
    x: Tensor,
    gain: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float,
    training_mode: int,
    call: Call,
) -> Tensor:
    if training_mode or any(call.used[1:]):
        raise UnsupportedError(f"is in training mode, which {OUT_OF_SCOPE}")
    return layers.batch_norm(x, gain, bias, mean, var, epsilon)


@ONNX.add("LayerNormalization")
def _layer_norm(
    x: Tensor, gain: Tensor, bias: Optional, *, axis: int, epsilon: float, stash_type: int
) -> Results:
    normed, *statistics = layers.layer_norm(x, axis, gain, bias, epsilon)
    return normed, *(each.astype(dtype_of(stash_type)) for each in statistics)


@ONNX.add("RMSNormalization SimplifiedLayerNormalization", "stash_type")
def _rms_norm(x: Tensor, gain: Tensor, *, axis: int, epsilon: float) -> Results:
    normed, _, scale = layers.layer_norm(x, axis, gain, None, epsilon, centred=False)
    return normed.astype(gain.dtype), scale


@ONNX.add("com.microsoft.SkipLayerNormalization")
def _skip_norm(
    x: Tensor, skip: Tensor, gain: Tensor, shift: Optional, bias: Optional, *, epsilon: float
) -> Results:
    total = added(x, bias) + skip
    return *layers.layer_norm(total, -1, gain, shift, epsilon), total


@ONNX.add("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: Tensor, skip: Tensor, gain: Tensor, bias: Optional, *, epsilon: float
) -> Results:
    total = added(x, bias) + skip
    return *layers.layer_norm(total, -1, gain, None, epsilon, centred=False), total


@ONNX.add("com.microsoft.EmbedLayerNormalization", "mask_index_type")
def _embed_norm(
    tokens: Tensor,
    segments: Optional,
    of_words: Tensor,
    of_positions: Tensor,
    of_segments: Optional,
    gain: Tensor,
    shift: Tensor,
    mask: Optional,
    positions: Optional,
    *,
    epsilon: float,
) -> Results:
    """The second result is each sequence's length."""
    positions = iota(tokens.shape[1]) if positions is None else positions
    first, *rest = (
        indexing.take(table, indexing.checked(index, table.shape[0], from_end=False), 0)
        for table, index in ((of_words, tokens), (of_positions, positions), (of_segments, segments))
        if table is not None and index is not None
    )
    total, live = (
        sum(rest, first),
        full(tokens.shape, False, "bool") if mask is None else mask.eq(1),
    )
    lengths = reductions.total(live.astype("int32"), [1]).squeeze(1)
    return layers.layer_norm(total, -1, gain, shift, epsilon)[0], lengths, total


@ONNX.add("InstanceNormalization")
def _instance_norm(x: Tensor, gain: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return layers.group_norm(x, x.shape[1], gain, bias, epsilon)[0]


@ONNX.add("GroupNormalization", "stash_type")
def _group_norm(
    x: Tensor, gain: Tensor, bias: Tensor, *, num_groups: int, epsilon: float
) -> Tensor:
    """Opset 18 has a gain for each group, and later ones for each channel."""
    gain, bias = (indexing.repeat_each(each, x.shape[1] // each.size, 0) for each in (gain, bias))
    return layers.group_norm(x, num_groups, gain, bias, epsilon)[0]


@ONNX.add("com.microsoft.GroupNorm")
def _fused_group_norm(
    x: Tensor,
    gain: Tensor,
    bias: Tensor,
    *,
    groups: int,
    epsilon: float,
    channels_last: int,
    activation: int,
) -> Tensor:
    normed = layers.group_norm(x.move(-1, 1) if channels_last else x, groups, gain, bias, epsilon)[
        0
    ]
    normed = layers.silu(normed) if activation else normed
    return normed.move(1, -1) if channels_last else normed


@ONNX.add("MeanVarianceNormalization")
@in_float32
def _standardised(x: Tensor, *, axes: Sequence[int], epsilon: float = 1e-9) -> Tensor:
    return (x - reductions.mean(x, axes)) / (reductions.variance(x, axes).map("sqrt") + epsilon)


@ONNX.add("LpNormalization")
@in_float32
def _normalised(x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = reductions.norm(x, p, [axis])
    return where(norm.eq(0), 0, x / norm)


def _signal(x: Tensor) -> Tensor | Complex:
    return x.select(-1, 0) if x.shape[-1] == 1 else Complex.of_pairs(x)


@ONNX.add("DFT")
@in_float32
def _dft(x: Tensor, length: Optional, axis: Given = -2, *, inverse: int, onesided: int) -> Tensor:
    along, size = x.axis(number(axis)), number(length)
    if inverse and onesided:
        size = size or 2 * (x.shape[along] - 1)
        return (fourier.inverse_real_dft(Complex.of(_signal(x)), along, size) / size).unsqueeze(-1)
    size, rest = size or x.shape[along], [0] * (x.rank - along - 1)
    x = indexing.pad(x, [0, *rest], [size - x.shape[along], *rest])
    pairs = fourier.dft(_signal(x), along, inverse=bool(inverse), onesided=bool(onesided)).pairs()
    return pairs / size if inverse else pairs


@ONNX.add("STFT")
@in_float32
def _stft(x: Tensor, step: Tensor, taper: Optional, length: Optional, *, onesided: int) -> Tensor:
    x = x.along(0, 3)
    size = number(length) or (x.shape[1] if taper is None else taper.size)
    frames = windows.sliding(x, windows.Window([size], [number(step)], [1], [0], [0]), trailing=1)
    frames = frames if taper is None else frames * taper.unsqueeze(-1)
    return fourier.dft(_signal(frames), -1, onesided=bool(onesided)).pairs()
