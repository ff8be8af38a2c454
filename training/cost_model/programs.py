"""Random programs to time: named operators, and the kernels that layers of networks become."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import tvm
from torch import nn
from tvm import te

from benchmarks.programs.program import einsum, mapped, placeholders, summed
from harl.core.hardware import Hardware
from harl.graph.importers.dispatch import model_of
from harl.graph.program import lower
from harl.tir.blocks import blocks_of
from harl.tir.operator import operator_of

FLOPS = (4e6, 2.5e9)
"""Of a contraction. A smaller one takes no longer than its call, and a larger is slow to time."""
GPU_SCALE = 4
FAMILIES = (
    *("gemm", "conv2d", "layer:conv2d", "dense", "layer:linear", "batch_matmul", "conv1d", "gemm"),
    *("layer:linear", "conv3d", "layer:conv2d", "conv2d_transpose", "conv2d", "gemm", "dense"),
    *("layer:winograd", "batch_matmul", "layer:conv2d", "chain", "conv2d", "depthwise_conv2d"),
    *("rows", "layer:attention", "layer:depthwise", "layer:winograd", "layer:conv2d", "stencil"),
    *("layer:norm", "lookup", "contraction"),
)
GPU_FAMILIES = (
    *("gemm", "gemm", "conv2d", "layer:linear", "batch_matmul", "rows", "layer:conv2d", "conv2d"),
    *("batch_matmul", "dense", "dense", "depthwise_conv2d", "conv1d", "gemm"),
)
"""Those for which a GPU has generated kernels."""


@dataclass(frozen=True)
class Program:
    name: str
    mod: tvm.IRModule
    weights: tuple[int, ...] | None = None
    """The arguments that are cold, if it is a network's kernel."""


def program(
    number: int, seed: int, hardware: Hardware, families: Sequence[str] = FAMILIES
) -> Program:
    """The families take turns. A GPU gets larger programs, and some in float16."""
    scale = 1 if hardware.gpu is None else GPU_SCALE
    family, rng = families[number % len(families)], np.random.default_rng([seed, number])
    while True:
        if family.startswith("layer:"):
            name, model, x = _layer(family, rng)
            every = lower(model_of(model.eval(), x).graph, hardware).subgraphs
            subgraphs = [each for each in every if blocks_of(tvm.IRModule({"main": each.func}))]
            if family == "layer:winograd":
                subgraphs = [x for x in subgraphs if x.name.startswith("winograd ")] or subgraphs
            found = [(operator_of(each.func), tuple(each.weights)) for each in subgraphs]
            operator, weights = max(found, key=lambda each: each[0].flops)
            if family == "layer:norm" or FLOPS[0] / 4 < operator.flops / scale < FLOPS[1]:
                return Program(name, operator.mod, weights)
        elif family in _WRITTEN:
            operator = operator_of(tensors := _WRITTEN[family](rng))
            if family in ("stencil", "lookup") or FLOPS[0] < operator.flops / scale < FLOPS[1]:
                return Program(f"{family}:{[list(x.shape) for x in tensors]}", operator.mod)
        else:
            operator = operator_of(
                _name(family, rng) + ",dtype=float16" * (scale > 1 and number % 3 == 1)
            )
            light = family in ("rows", "depthwise_conv2d")
            if (
                (FLOPS[0] / 20 if light else FLOPS[0])
                < operator.flops / scale
                < FLOPS[1] / (1 + 30 * light)
            ):
                return Program(operator.name, operator.mod)


def _size(rng: np.random.Generator, low: int, high: int) -> int:
    """Most are round, as in real networks. Powers of two meet the caches' sets."""
    size = int(math.exp(rng.uniform(math.log(low), math.log(high))))
    step = int(rng.choice([1, 8, 32, 64, 2 ** int(math.log2(size))]))
    return max(round(size / step), 1) * step if 2 * size > step else size


def _name(family: str, rng: np.random.Generator) -> str:
    def sizes(*bounds: tuple[int, int]) -> str:
        return "x".join(str(_size(rng, *each)) for each in bounds)

    side, channels = int(math.exp(rng.uniform(1.8, 4.8))), [(3, 800), (12, 800)]
    window = f"kernel={rng.choice([1, 3, 3, 3, 5, 7])},stride={rng.choice([1, 1, 2])}"
    window += f",batch={rng.choice([1, 1, 1, 4, 16])}"
    product = sizes((2, 4096), (8, 4096), (24, 4096))
    product = sizes(*[(128, 2048)] * 3) if rng.integers(2) else product
    return {
        "gemm": f"gemm:{product}",
        "dense": f"dense:{product},activation={rng.choice(['relu', 'none'])}",
        "batch_matmul": f"batch_matmul:{rng.integers(2, 25)}x{sizes(*[(16, 512)] * 3)}",
        "conv1d": f"conv1d:{sizes((16, 2048), *channels)},{window}",
        "conv2d": f"conv2d:{side}x{side}x{sizes(*channels)},{window}",
        "conv3d": f"conv3d:{rng.integers(4, 17)}x{side}x{side}x{sizes(*channels)},{window}",
        "conv2d_transpose": f"conv2d_transpose:{side // 2}x{side // 2}x{sizes(*channels[::-1])}",
        "depthwise_conv2d": f"depthwise_conv2d:{side}x{side}x{sizes(channels[1])},{window}",
        "rows": f"{rng.choice(['softmax', 'layer_norm'])}:{sizes((16, 2048), (64, 2048))}",
    }[family]


def _stencil(rng: np.random.Generator) -> list[te.Tensor]:
    """A few filters in a row, each along one axis or along both."""
    shape = [_size(rng, 200, 1600) for _ in range(2)]
    image = given = te.placeholder(shape, "float32", "image")
    for number in range(rng.integers(2, 5)):
        halos = [[1, 1], [2, 0], [0, 2], [4, 0], [0, 4], [2, 2]][rng.integers(6)]
        taps = {place: float(rng.random()) for place in np.ndindex(*(n + 1 for n in halos))}
        shape = [size - halo for size, halo in zip(shape, halos, strict=True)]
        image = te.compute(shape, _filtering(image, taps), f"stage{number}")
    return [given, image]


def _filtering(image: te.Tensor, taps: Mapping[tuple[int, ...], float]) -> Callable[..., object]:
    return lambda y, x: sum(image[y + i, x + j] * weight for (i, j), weight in taps.items())


def _chain(rng: np.random.Generator) -> list[te.Tensor]:
    """Products in a row, with an activation between each two."""
    rows, *widths = (_size(rng, 32, 1024) for _ in range(rng.integers(4, 6)))
    x = given = te.placeholder((rows, widths[0]), "float32", "x")
    weights = [te.placeholder(each, "float32", "w") for each in itertools.pairwise(widths)]
    for each in weights:
        x = einsum("ik,kj->ij", x if x is given else mapped(lambda v: te.max(v, 0.0), x), each)
    return [given, *weights, x]


def _contraction(rng: np.random.Generator) -> list[te.Tensor]:
    """Two operands, whose axes and whose result's are in any order."""
    counts = rng.integers(1, 3, 3)
    rows, columns, terms = (own[:n] for own, n in zip(("ab", "ij", "kl"), counts, strict=True))
    sizes = {x: _size(rng, 8, 400 // len(own) ** 3) for own in (rows, columns, terms) for x in own}
    *given, result = (
        "".join(rng.permutation([*a, *b]))
        for a, b in ((rows, terms), (columns, terms), (rows, columns))
    )
    operands = placeholders(*([sizes[x] for x in each] for each in given))
    return [*operands, einsum(f"{','.join(given)}->{result}", *operands)]


def _lookup(rng: np.random.Generator) -> list[te.Tensor]:
    """A weighted sum of some rows of a table."""
    bags, count, width = _size(rng, 256, 2048), _size(rng, 4, 64), _size(rng, 16, 256)
    ids = te.placeholder((bags, count), "int32", "ids")
    table, shares = placeholders((_size(rng, 500, 200_000), width), (bags, count))
    total = summed((bags, width), [count], lambda i, j, k: table[ids[i, k], j] * shares[i, k])
    return [ids, table, shares, total]


_WRITTEN = {"stencil": _stencil, "chain": _chain, "contraction": _contraction, "lookup": _lookup}


class _Attention(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (each.transpose(1, 2) for each in (x, x.sin(), x.cos()))
        return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).contiguous()


def _layer(family: str, rng: np.random.Generator) -> tuple[str, nn.Module, torch.Tensor]:
    layer: nn.Module
    if family == "layer:linear":
        x = torch.zeros(_size(rng, 4, 512), _size(rng, 128, 3072))
        layer = nn.Linear(x.shape[1], _size(rng, 128, 3072))
    elif family == "layer:attention":
        width, heads = int(rng.choice([32, 48, 64, 128])), int(rng.integers(2, 13))
        x, layer = torch.zeros(1, _size(rng, 24, 768), heads, width), _Attention()
    elif family == "layer:norm":
        x = torch.zeros(_size(rng, 32, 4096), _size(rng, 64, 1536))
        layer = [nn.LayerNorm, nn.RMSNorm][rng.integers(2)](x.shape[1])
    else:
        side, window = int(rng.choice([7, 10, 14, 20, 28, 40, 56, 96])), int(rng.choice([1, 3, 3]))
        channels, filters, groups = _size(rng, 16, 1024), _size(rng, 16, 1024), 1
        if family == "layer:winograd":
            side, window = int(rng.choice([6, 7, 10, 14, 20, 28, 40])), 3
        elif family == "layer:depthwise":
            filters, groups, window = channels, channels, int(rng.choice([3, 3, 5, 7]))
        elif rng.random() < 0.2:
            groups = int(rng.integers(2, 17))
            channels = filters = groups * 8 * int(rng.integers(1, 7))
        x = torch.zeros(1, channels, side, side)
        stride = 1 if family == "layer:winograd" else int(rng.choice([1, 1, 1, 2]))
        layer = nn.Conv2d(channels, filters, window, stride, window // 2, groups=groups)
    model = nn.Sequential(layer, [nn.ReLU(), nn.Identity(), nn.GELU()][rng.integers(3)])
    return f"{family}:{tuple(x.shape)} {layer} {model[1]}", model, x
