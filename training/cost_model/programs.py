"""Random programs to time: named operators, and the kernels that layers of networks become."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import tvm
from torch import nn

from harl.core.hardware import Hardware
from harl.graph.importers.dispatch import model_of
from harl.graph.program import lower
from harl.tir.operator import operator_of

FLOPS = (4e6, 5e9)
"""Of a contraction. A smaller one takes no longer than its call, and a larger is slow to time."""
GPU_SCALE = 4
FAMILIES = (
    *("gemm", "conv2d", "layer:conv2d", "dense", "layer:linear", "batch_matmul", "conv1d", "gemm"),
    *("layer:linear", "conv3d", "layer:conv2d", "conv2d_transpose", "conv2d", "gemm", "dense"),
    *("layer:linear", "batch_matmul", "layer:conv2d", "gemm", "conv2d", "depthwise_conv2d", "rows"),
)


@dataclass(frozen=True)
class Program:
    name: str
    mod: tvm.IRModule
    weights: tuple[int, ...] | None = None
    """The arguments that are cold, if it is a network's kernel."""


def program(number: int, seed: int, hardware: Hardware) -> Program:
    """The families take turns. A GPU gets larger programs, and some in float16."""
    scale = 1 if hardware.gpu is None else GPU_SCALE
    family, rng = FAMILIES[number % len(FAMILIES)], np.random.default_rng([seed, number])
    while True:
        if family.startswith("layer:"):
            name, model, x = _layer(family, rng)
            subgraphs = lower(model_of(model.eval(), x).graph, hardware).subgraphs
            found = [(operator_of(each.func), tuple(each.weights)) for each in subgraphs]
            found = [
                each for each in found if each[1] and FLOPS[0] < each[0].flops / scale < FLOPS[1]
            ]
            if found:
                operator, weights = found[rng.integers(len(found))]
                return Program(name, operator.mod, weights)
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


def _layer(family: str, rng: np.random.Generator) -> tuple[str, nn.Module, torch.Tensor]:
    layer: nn.Module
    if family == "layer:linear":
        x = torch.zeros(_size(rng, 4, 512), _size(rng, 128, 3072))
        layer = nn.Linear(x.shape[1], _size(rng, 128, 3072))
    else:
        side, window = int(rng.choice([7, 10, 14, 20, 28, 40, 56])), int(rng.choice([1, 3]))
        x = torch.zeros(1, _size(rng, 16, 1024), side, side)
        stride = int(rng.choice([1, 1, 2]))
        layer = nn.Conv2d(x.shape[1], _size(rng, 16, 1024), window, stride, window // 2)
    model = nn.Sequential(layer, [nn.ReLU(), nn.Identity(), nn.GELU()][rng.integers(3)])
    return f"{family}:{tuple(x.shape)} {layer} {model[1]}", model, x
