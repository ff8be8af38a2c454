"""Random kernels of awkward shapes, checked: `python -m benchmarks.cuda.samples`."""

import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import click
import numpy as np
import tvm

from benchmarks.measuring import Measuring
from benchmarks.turns import table
from harl.build.pool import BuildPool
from harl.build.workers import ForkServer
from harl.core.trial import Failure, generated_text
from harl.measure.devices import device_for
from harl.search_policies.engine.space import Space
from harl.search_policies.sketches.generated import generated_sketches
from harl.targets.cpu import expanded
from harl.targets.device import DeviceSpec
from harl.tir.operator import operator_of
from harl.tir.traces import to_json
from tests import emulator

ARCHS = (75, 87, 90)
PRODUCTS = (
    *("gemm:37x53x71", "gemm:72x88x136", "dense:40x36x100,activation=gelu"),
    *("batch_matmul:3x20x24x40", "conv2d:7x9x5x11,stride=2,batch=2", "conv2d:6x5x16x24"),
)
WORKLOADS = (
    *(f"{each},dtype={dtype}" for dtype in ("float32", "float16") for each in PRODUCTS),
    *("conv2d:6x5x8x24,dtype=bfloat16", "gemm:19x22x37,dtype=float64", "dense:1x70x300"),
    *("gemm:37x53x71,dtype=int8", "conv2d:6x5x16x24,dtype=int8"),
    *("conv2d_transpose:3x4x8x20", "depthwise_conv2d:7x9x5", "softmax:13x333"),
    "layer_norm:21x130,dtype=float16",
)


def drawn(mod: tvm.IRModule, device: DeviceSpec, count: int, seed: int) -> dict[str, tvm.IRModule]:
    """Generated kernels, each under its knobs. The sketches take turns."""
    rng, found = np.random.default_rng(seed), {}
    sketches = generated_sketches(mod, device.hardware, 0)
    for number, sketch in enumerate(sketches):
        space, starts = Space(sketch.description), np.array(sketch.description.starts)
        rows = np.concatenate([space.sample(64, rng), starts])
        for row in rows[: len(range(number, count, len(sketches)))]:
            if realised := sketch.realise(row):
                found[str(generated_text(to_json(realised.candidate.trace)))] = (
                    realised.candidate.mod
                )
    return found


def failures(
    pool: BuildPool, device: DeviceSpec, mod: tvm.IRModule, kernels: Mapping[str, tvm.IRModule]
) -> dict[str, str]:
    """Each is built and checked as a trial is."""
    with contextlib.closing(Measuring(pool, device, mod)) as measurer:
        outcomes = measurer.measure(kernels) | measurer.rejected
    assert outcomes.keys() == kernels.keys()
    return {name: each.reason for name, each in outcomes.items() if isinstance(each, Failure)}


def check(
    targets: Sequence[str], workloads: Sequence[str], count: int, seed: int
) -> list[list[str]]:
    """A row for each target: its kernels, and those that are right. Any other is printed."""
    rows = []
    with contextlib.closing(ForkServer("harl.measure.local_worker")) as server:
        pool = BuildPool(server)
        for number, target in enumerate(targets):
            device, made, wrong = device_for(expanded(target), None, server, print), 0, 0
            for workload in workloads:
                mod = operator_of(workload).mod
                kernels = drawn(mod, device, count, seed + number)
                for knobs, reason in (found := failures(pool, device, mod, kernels)).items():
                    click.echo(f"{workload} {knobs}: {reason}", err=True)
                made, wrong = made + len(kernels), wrong + len(found)
            rows.append([str(device.target.attrs["arch"]), str(made), str(made - wrong)])
    return rows


@click.command()
@click.argument("workloads", nargs=-1)
@click.option("--count", default=6, show_default=True, help="For each workload and GPU.")
@click.option("--seed", default=0, show_default=True)
def main(workloads: tuple[str, ...], count: int, seed: int) -> None:
    """They run in the emulator, which needs the CUDA toolkit's headers and g++."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(emulator.environment(Path(folder), *ARCHS, cubins=False))
        targets = [f"cuda:{index} -tf32" for index in range(len(ARCHS))]
        rows = check(targets, workloads or WORKLOADS, count, seed)
    click.echo(table(["", "Kernels", "Right"], rows))
    if any(made != right for _, made, right in rows):
        raise click.ClickException("Some kernels are not right.")


if __name__ == "__main__":
    main()
