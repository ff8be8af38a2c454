"""What is trained: fused layers as their users write them, and a small transformer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

TOKENS, WIDTH, HEADS = 1024, 1024, 16


class Layer(NamedTuple):
    function: Callable[..., Tensor]
    inputs: list[Tensor]
    """Those that are trained require a gradient."""


def _trained(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def rms_norm() -> Layer:
    def function(x: Tensor, gain: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * gain

    return Layer(function, _trained((TOKENS, WIDTH), (WIDTH,)))


def residual_layer_norm() -> Layer:
    def function(x: Tensor, residual: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x + residual, (WIDTH,), gain, bias)

    return Layer(function, _trained(*[(TOKENS, WIDTH)] * 2, *[(WIDTH,)] * 2))


def swiglu() -> Layer:
    return Layer(lambda gate, up: functional.silu(gate) * up, _trained(*[(TOKENS, WIDTH)] * 2))


def biased_geglu() -> Layer:
    def function(x: Tensor, bias: Tensor) -> Tensor:
        gate, up = (x + bias).chunk(2, -1)
        return functional.gelu(gate, approximate="tanh") * up

    return Layer(function, _trained((TOKENS, WIDTH), (WIDTH,)))


def rms_rope() -> Layer:
    def function(x: Tensor, gain: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        y = functional.rms_norm(x, gain.shape, gain, 1e-6)
        first, second = y.chunk(2, -1)
        return y * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    angles = torch.randn(TOKENS, size := WIDTH // HEADS)
    return Layer(function, [*_trained((TOKENS, HEADS, size), (size,)), angles.cos(), angles.sin()])


def cross_entropy() -> Layer:
    classes = 4 * WIDTH
    labels = torch.randint(classes, (TOKENS // 4,))
    return Layer(functional.cross_entropy, [*_trained((len(labels), classes)), labels])


LAYERS = {
    each.__name__: each
    for each in (rms_norm, residual_layer_norm, swiglu, biased_geglu, rms_rope, cross_entropy)
}


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.mixed, self.merged = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.wide, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.mixed(self.norms[0](x)).chunk(3, -1)
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in parts)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merged(attended.transpose(1, 2).flatten(2))
        y: Tensor = x + self.narrow(functional.gelu(self.wide(self.norms[1](x))))
        return y


class Transformer(nn.Module):
    """A decoder of two layers. It gives its loss."""

    def __init__(self, words: int = 1024, width: int = 256, heads: int = 4) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.layers = nn.Sequential(*(_Block(width, heads) for _ in range(2)), nn.LayerNorm(width))

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        logits = self.head(self.layers(self.embedding(tokens)))
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
