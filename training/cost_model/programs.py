"""Random programs to time: named operators, pipelines, and the kernels that networks become."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tvm

from benchmarks.programs import suite
from benchmarks.programs.program import shape_of
from benchmarks.suites import SUITES
from harl.core.dtypes import Array
from harl.core.hardware import Hardware
from harl.graph.importers.dispatch import model_of
from harl.graph.program import lower
from harl.kernels.work import elements, work
from harl.search_policies.sketches.plans.schedules import read
from harl.tir.blocks import blocks_of
from harl.tir.operator import operator_of
from training.cost_model.layers import LAYERS
from training.cost_model.pipelines import PIPELINES, Pipeline
from training.cost_model.sizes import drawn_size

WORK = (1e6, 4e9)
"""In operations. A smaller program takes no longer than its call, and a larger is slow to time."""
MOST_ELEMENTS = 5e6
"""Of all its stages and inputs together."""
GPU_SCALE = 8
FAMILIES = (
    *("gemm", "image", "layer:conv2d", "chain", "conv2d", "pairs", "layer:linear", "rows"),
    *("batch_matmul", "convolution", "layer:winograd", "mixed", "attention", "conv1d", "lookup"),
    *("layer:transformer", "image", "contraction", "dense", "recurrence", "layer:depthwise"),
    *("conv2d_transpose", "sparse", "layer:attention", "mixed", "conv3d", "chain", "layer:conv2d"),
    *("shifts", "depthwise_conv2d", "convolution", "layer:pooled", "triangle", "gemm", "image"),
    *("layer:linear", "segments", "conv2d", "pairs", "layer:winograd", "norm"),
)
"""A prime number of them, so that each meets what is done for every so many programs."""
GPU_FAMILIES = (
    *("gemm", "gemm", "conv2d", "layer:linear", "batch_matmul", "norm", "layer:conv2d", "conv2d"),
    *("batch_matmul", "dense", "dense", "depthwise_conv2d", "conv1d", "gemm"),
)
"""Those for which a GPU has generated kernels."""


@dataclass(frozen=True)
class Program:
    name: str
    mod: tvm.IRModule
    weights: tuple[int, ...] | None = None
    """The arguments that are cold, if it is a network's kernel."""
    inputs: list[Array] | None = None
    """Where their values decide the work."""


def program(
    number: int, seed: int, hardware: Hardware, families: Sequence[str] = FAMILIES
) -> Program:
    """The families take turns. A GPU gets larger programs, and some in float16."""
    scale = 1 if hardware.gpu is None else GPU_SCALE
    family, rng = families[number % len(families)], np.random.default_rng([seed, number])
    found: Program | None
    while True:
        if family in LAYERS:
            found = _kernel(family, rng, hardware)
        elif family in PIPELINES:
            found = _pipeline(family, rng)
        else:
            name = _name(family, rng) + ",dtype=float16" * (scale > 1 and number % 3 == 1)
            found = Program(name, operator_of(name).mod)
        if found and _is_sized(found.mod, scale) and _shapes(found.mod) not in _benchmarked():
            return found


def _is_sized(mod: tvm.IRModule, scale: int) -> bool:
    if isinstance(found := read(mod), str):
        return False
    total = sum(work(found, stage) * elements(found, stage) for stage in found.stages)
    held = {*found.arguments, *(each for stage in found.stages for each in stage.outputs)}
    size = sum(math.prod(map(found.typical, each.shape)) for each in held)
    return WORK[0] < total / scale < WORK[1] and size / scale < MOST_ELEMENTS


def _shapes(mod: tvm.IRModule) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(shape_of(each)) for each in mod["main"].params)


@functools.cache
def _benchmarked() -> set[tuple[tuple[int, ...], ...]]:
    """The arguments' shapes of the benchmarks' programs, on which no model is to be trained."""
    definitions = (suite.program(name).definition for name in suite.PROGRAMS)
    named = {_shapes(operator_of(name).mod) for name in SUITES["core"]}
    return named | {tuple(tuple(shape_of(x)) for x in each) for each in definitions}


def _pipeline(family: str, rng: np.random.Generator) -> Program | None:
    output = PIPELINES[family](pipeline := Pipeline(rng))
    if any(output is each for each in pipeline.inputs):
        return None
    shapes, mod = list(map(shape_of, pipeline.inputs)), operator_of([*pipeline.inputs, output]).mod
    if not pipeline.samples or sum(map(math.prod, shapes)) > MOST_ELEMENTS:
        return Program(f"{family}:{shapes}", mod)
    inputs = [
        pipeline.samples[n] if n in pipeline.samples else rng.random(shape, np.float32)
        for n, shape in enumerate(shapes)
    ]
    return Program(f"{family}:{shapes}", mod, inputs=inputs)


def _kernel(family: str, rng: np.random.Generator, hardware: Hardware) -> Program:
    """One of a layer's kernels. A heavy one is the likelier."""
    model, x = LAYERS[family](rng)
    every = lower(model_of(model.eval(), x).graph, hardware).subgraphs
    subgraphs = [each for each in every if blocks_of(tvm.IRModule({"main": each.func}))]
    operators = [operator_of(each.func) for each in subgraphs]
    chances = np.array([each.flops + 1.0 for each in operators]) ** 0.4
    subgraph = subgraphs[chosen := rng.choice(len(subgraphs), p=chances / chances.sum())]
    return Program(f"{family}:{subgraph.name}", operators[chosen].mod, tuple(subgraph.weights))


def _name(family: str, rng: np.random.Generator) -> str:
    def sizes(*bounds: tuple[int, int]) -> str:
        return "x".join(str(drawn_size(rng, *each)) for each in bounds)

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
        "norm": f"{rng.choice(['softmax', 'layer_norm'])}:{sizes((16, 2048), (64, 2048))}",
    }[family]
