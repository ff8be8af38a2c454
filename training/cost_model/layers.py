"""Random layers and blocks of networks, each with an input for it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from training.cost_model.sizes import drawn_size

Layer = tuple[nn.Module, torch.Tensor]


class _Attention(nn.Module):
    def __init__(self, *, causal: bool) -> None:
        super().__init__()
        self._causal = causal

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (each.transpose(1, 2) for each in (x, x.sin(), x.cos()))
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self._causal)
        return y.transpose(1, 2).contiguous()


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = x + super().forward(x)  # type: ignore[no-untyped-call]
        return y


def _activation(rng: np.random.Generator) -> nn.Module:
    kinds = nn.ReLU, nn.ReLU, nn.Identity, nn.Identity, nn.GELU, nn.SiLU, nn.Hardswish
    return kinds[rng.integers(len(kinds))]()


def _image(rng: np.random.Generator, channels: int, largest: int = 112) -> torch.Tensor:
    side = int(rng.choice([n for n in (6, 7, 10, 14, 20, 28, 40, 56, 96, 112) if n <= largest]))
    return torch.zeros(1, channels, side, side)


def _linear(rng: np.random.Generator) -> Layer:
    x = torch.zeros(drawn_size(rng, 1, 768), drawn_size(rng, 64, 3072))
    return nn.Sequential(nn.Linear(x.shape[1], drawn_size(rng, 64, 3072)), _activation(rng)), x


def _attention(rng: np.random.Generator) -> Layer:
    width, heads = int(rng.choice([32, 48, 64, 128])), int(rng.integers(2, 13))
    x = torch.zeros(1, drawn_size(rng, 24, 768), heads, width)
    return _Attention(causal=rng.random() < 0.3), x


def _transformer(rng: np.random.Generator) -> Layer:
    """A block's second half."""
    width, hidden = drawn_size(rng, 64, 1024), drawn_size(rng, 128, 3072)
    norm = [nn.LayerNorm, nn.RMSNorm][rng.integers(2)](width)
    layers = nn.Linear(width, hidden), _activation(rng), nn.Linear(hidden, width)
    block = nn.Sequential(_Residual(*layers), norm) if rng.integers(2) else _Residual(norm, *layers)
    return block, torch.zeros(drawn_size(rng, 16, 3136), width)


def _conv2d(rng: np.random.Generator) -> Layer:
    channels, filters, groups = drawn_size(rng, 3, 1024), drawn_size(rng, 16, 1024), 1
    if rng.random() < 0.2:
        groups = int(rng.integers(2, 17))
        channels = filters = groups * 8 * int(rng.integers(1, 7))
    window, stride = int(rng.choice([1, 1, 3, 3])), int(rng.choice([1, 1, 1, 2]))
    layer = nn.Conv2d(channels, filters, window, stride, window // 2, groups=groups)
    return nn.Sequential(layer, _activation(rng)), _image(rng, channels)


def _winograd(rng: np.random.Generator) -> Layer:
    channels = drawn_size(rng, 32, 512)
    layer = nn.Conv2d(channels, channels, 3, 1, 1)
    return nn.Sequential(_Residual(layer), _activation(rng)), _image(rng, channels, 56)


def _depthwise(rng: np.random.Generator) -> Layer:
    channels, window = drawn_size(rng, 16, 1024), int(rng.choice([3, 3, 5, 7]))
    layer = nn.Conv2d(channels, channels, window, rng.choice([1, 1, 2]), window // 2, 1, channels)
    return nn.Sequential(layer, _activation(rng)), _image(rng, channels)


def _pooled(rng: np.random.Generator) -> Layer:
    """A convolution with a norm or a pooling after it."""
    channels, filters = drawn_size(rng, 3, 128), 8 * drawn_size(rng, 2, 24)
    window = int(rng.choice([1, 3, 3, 5]))
    after = nn.GroupNorm(8, filters), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.Softmax(1)
    layers = nn.Conv2d(channels, filters, window, 1, window // 2), _activation(rng)
    return nn.Sequential(*layers, after[rng.integers(len(after))]), _image(rng, channels)


LAYERS: dict[str, Callable[[np.random.Generator], Layer]] = {
    f"layer:{each.__name__[1:]}": each
    for each in (_linear, _attention, _transformer, _conv2d, _winograd, _depthwise, _pooled)
}
