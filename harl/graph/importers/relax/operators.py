"""The converters of Relax's operators. Results take the types and shapes that TVM has inferred."""

from collections.abc import Callable, Sequence
from typing import Any

from harl.graph.importers.converters import Converters
from harl.graph.ops import arithmetic, indexing, layers, products, reductions, windows
from harl.graph.ops.tensor import Tensor, UnsupportedError, where
from harl.graph.ops.windows import Window

RELAX = Converters("out_dtype keepdims")
Sizes = Sequence[int]


def _unary(function: str) -> Callable[..., Tensor]:
    return lambda x: x.map(function)


def _binary(function: str) -> Callable[..., Tensor]:
    return lambda a, b: a.map(function, b)


RELAX.add_all(
    {
        name: _unary(name)
        for name in ["abs", "negative", "exp", "log", "erf", "tanh", "sigmoid", "sqrt"]
    }
)
RELAX.add_all(
    {name: _binary(name) for name in ["add", "subtract", "multiply", "maximum", "minimum"]}
)
RELAX.add_all(
    {
        "divide": arithmetic.divide,
        "power": arithmetic.power,
        "rsqrt": lambda x: 1 / x.map("sqrt"),
        "square": lambda x: x * x,
        "clip": arithmetic.clamp,
        "where": lambda condition, a, b: where(condition.astype("bool"), a, b),
        "nn.relu": layers.relu,
        "nn.silu": layers.silu,
        "nn.gelu": lambda x: layers.gelu(x),
        "nn.gelu_tanh": lambda x: layers.gelu(x, "tanh"),
        "nn.leakyrelu": lambda x, *, alpha: layers.leaky_relu(x, alpha),
        "nn.softmax": lambda x, *, axis: layers.softmax(x, axis),
        "matmul": lambda a, b, *, call: products.matmul(a.astype(call[1]), b.astype(call[1])),
        "permute_dims": lambda x, *, axes: x.permute(axes or range(x.rank)[::-1]),
        "broadcast_to": Tensor.expand,
        "concat": lambda parts, *, axis: indexing.concat(parts, axis),
        "sum": lambda x, *, axis: reductions.total(x, axis),
        "mean": lambda x, *, axis: reductions.mean(x, axis),
        "variance": lambda x, *, axis: reductions.variance(x, axis),
        "std": lambda x, *, axis: reductions.variance(x, axis).map("sqrt"),
        "max": lambda x, *, axis: reductions.amax(x, axis),
        "min": lambda x, *, axis: reductions.amin(x, axis),
        "gather_elements": lambda x, index, *, axis: indexing.take_along(
            x, indexing.checked(index, x.shape[axis], from_end=False), axis
        ),
    }
)
RELAX.add("astype", "dtype")(lambda x: x)
RELAX.add("reshape flatten squeeze expand_dims", "1 axis")(lambda x, *, call: x.reshape(call[0]))


@RELAX.add("take")
def _take(x: Tensor, index: Tensor | int, *, axis: int | None, mode: str) -> Tensor:
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    if not isinstance(index, Tensor) or mode == "nan":
        raise UnsupportedError("is left to TVM")
    if mode == "wrap":
        index = arithmetic.remainder(index, index.like(x.shape[axis]))
    elif mode != "clip":
        index = indexing.checked(index, x.shape[axis], from_end=False)
    return indexing.take(x, index, axis)


@RELAX.add("strided_slice", "assume_inbound")
def _slice(x: Tensor, axes: Sizes, starts: Sizes, ends: Sizes, steps: Sizes | None) -> Tensor:
    for each in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        x = x.slice(*each)
    return x


@RELAX.add("split", "indices_or_sections")
def _split(x: Tensor, *, axis: int, call: Sequence[tuple[Sizes, str]]) -> list[Tensor]:
    return x.split(axis, [shape[axis] for shape, _ in call])


@RELAX.add("nn.pad")
def _pad(x: Tensor, *, pad_width: Sizes, pad_mode: str, pad_value: float) -> Tensor:
    if pad_mode != "constant":
        raise UnsupportedError("is left to TVM")
    return indexing.pad(x, pad_width[::2], pad_width[1::2], pad_value)


@RELAX.add("nn.layer_norm")
def _layer_norm(
    x: Tensor, gain: Tensor, bias: Tensor, *, axes: Sizes, epsilon: float, center: bool, scale: bool
) -> Tensor:
    if not center or not scale or [x.axis(each) for each in axes] != [*range(x.rank)][-len(axes) :]:
        raise UnsupportedError("is left to TVM")
    return layers.layer_norm(x, axes[0], gain, bias, epsilon)[0]


@RELAX.add("nn.group_norm")
def _group_norm(
    x: Tensor,
    gain: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    channel_axis: int,
    axes: Sizes,
    epsilon: float,
    center: bool,
    scale: bool,
) -> Tensor:
    others = sorted(x.axis(each) for each in (channel_axis, *axes))
    if not center or not scale or others != list(range(1, x.rank)):
        raise UnsupportedError("is left to TVM")
    normed = layers.group_norm(x.move(channel_axis, 1), num_groups, gain, bias, epsilon)[0]
    return normed.move(1, channel_axis)


def _laid_out(x: Tensor, source: str, wanted: str) -> Tensor:
    if sorted(source) != sorted(wanted):
        raise UnsupportedError("is left to TVM")
    return x.permute([source.index(letter) for letter in wanted])


def _window(sizes: Sizes, strides: Sizes, dilation: Sizes, padding: Sizes) -> Window:
    return Window(sizes, strides, dilation, padding[: len(sizes)], padding[-len(sizes) :])


def _images(rank: int) -> None:
    image = "DHW"[-rank:]

    @RELAX.add(f"nn.conv{rank}d")
    def convolution(
        x: Tensor,
        weights: Tensor,
        *,
        strides: Sizes,
        padding: Sizes,
        dilation: Sizes,
        groups: int,
        data_layout: str,
        kernel_layout: str,
        out_layout: str,
        call: Any,
    ) -> Tensor:
        x = _laid_out(x, data_layout, f"NC{image}").astype(call[1])
        weights = _laid_out(weights, kernel_layout, f"OI{image}").astype(call[1])
        window = _window(weights.shape[2:], strides, dilation, padding)
        return _laid_out(windows.convolution(x, weights, window, groups), f"NC{image}", out_layout)

    def pools(name: str) -> None:
        @RELAX.add(f"nn.{name}_pool{rank}d")
        def pool(
            x: Tensor,
            *,
            pool_size: Sizes,
            strides: Sizes,
            padding: Sizes,
            dilation: Sizes,
            ceil_mode: bool,
            count_include_pad: bool,
            layout: str,
            out_layout: str,
        ) -> Tensor:
            if ceil_mode:
                raise UnsupportedError("is left to TVM")
            x, window = (
                _laid_out(x, layout, f"NC{image}"),
                _window(pool_size, strides, dilation, padding),
            )
            if name == "max":
                return _laid_out(windows.max_pool(x, window)[0], f"NC{image}", out_layout)
            pooled = windows.average_pool(x, window, count_padding=count_include_pad)
            return _laid_out(pooled, f"NC{image}", out_layout)

    pools("max")
    pools("avg")

    @RELAX.add(f"nn.adaptive_avg_pool{rank}d")
    def adaptive(x: Tensor, *, output_size: Sizes | None, layout: str, out_layout: str) -> Tensor:
        x = _laid_out(x, layout, f"NC{image}")
        pooled = windows.adaptive_average_pool(x, output_size or x.shape[2:])
        return _laid_out(pooled, f"NC{image}", out_layout)


for _rank in (1, 2, 3):
    _images(_rank)
