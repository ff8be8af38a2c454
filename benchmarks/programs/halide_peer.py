"""The image pipelines and stencils in Halide, scheduled by its auto-schedulers.

The stages are those of the TE definitions. Halide lists an array's axes from the innermost.
"""

import os
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import halide as hl
import torch
from torch.nn import functional

from benchmarks.programs import stencils
from benchmarks.programs.program import Expr

X, Y, Z = (hl.Var(name) for name in "xyz")
MARGIN = 32
"""Elements around Halide's copy of the input. A schedule may compute a producer past the region
that is needed, and a boundary condition would slow it down."""


def _stage(value: Expr, rank: int = 2) -> hl.Func:
    stage = hl.Func()
    stage[(X, Y, Z)[:rank]] = value
    return stage


def _filtered(image: hl.Func, window: stencils.Window, stride: int = 1) -> hl.Func:
    taps = stencils.taps(window)
    return _stage(sum(image[X * stride + j, Y * stride + i] * w for i, j, w in taps))


def _mapped(function: Callable[..., Expr], *images: hl.Func) -> hl.Func:
    return _stage(function(*(each[X, Y] for each in images)))


def _unsharp(image: hl.Func) -> hl.Func:
    soft = stencils.blurred(image, _filtered)
    return _stage(hl.clamp(image[X + 2, Y + 2] * 2.5 - soft[X, Y] * 1.5, -1.0, 1.0))


PIPELINES: dict[str, Callable[[hl.Func], hl.Func]] = {
    "blur": lambda image: stencils.blurred(image, _filtered),
    "unsharp": _unsharp,
    "corners": lambda image: stencils.response(image, _filtered, _mapped),
    "pyramid": lambda image: stencils.top(image, _filtered),
    "heat": lambda u: _stage(stencils.diffused(u, X, Y, Z), 3),
    "jacobi": lambda grid: stencils.relaxed(grid, _filtered),
}


def halide_call(
    name: str, scheduler: str, threads: int, image: torch.Tensor, output: torch.Tensor
) -> Callable[[], object]:
    """A call that fills `output`. Like HARL's kernel, it is compiled for these sizes alone."""
    os.environ["HL_NUM_THREADS"] = str(threads)
    _load(scheduler)
    given = hl.ImageParam(hl.Float(32), image.ndim, "image")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* will be interpreted as a float32")
        result = PIPELINES[name](given)
    padded = hl.Buffer(functional.pad(image, [MARGIN] * 2 * image.ndim).numpy())
    padded.set_min([-MARGIN] * image.ndim)
    buffers = padded, hl.Buffer(output.numpy())
    for parameter, buffer in zip((given, result.output_buffer()), buffers, strict=True):
        for axis in range(image.ndim):
            known = buffer.dim(axis)
            parameter.dim(axis).set_bounds(known.min(), known.extent()).set_stride(known.stride())
    given.set_estimates([(0, size) for size in image.shape[::-1]])
    result.set_estimates([(0, size) for size in output.shape[::-1]])
    target, pipeline = hl.get_host_target(), hl.Pipeline(result)
    options = hl.AutoschedulerParams(scheduler, {"parallelism": str(threads)})
    pipeline.apply_autoscheduler(target, options)
    return partial(pipeline.compile_to_callable([given], target), *buffers)


@cache
def _load(scheduler: str) -> None:
    (plugin,) = Path(hl.install_dir()).glob(f"lib*/libautoschedule_{scheduler.lower()}.so")
    hl.load_plugin(str(plugin))
