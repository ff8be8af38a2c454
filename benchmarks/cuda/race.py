"""Everything that needs a GPU: `python -m benchmarks.cuda.race`."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from typing import Any

import click
import numpy as np
import torch
import tvm

from benchmarks.cuda.proposals import WORKLOADS
from benchmarks.cuda.run_bundle import reference, seconds_per_call
from benchmarks.harl_run import harl_run
from benchmarks.peers import ROOT, fresh_run
from benchmarks.turns import ROUNDS, paired, table
from harl.build.cuda import any_cuda_compiler
from harl.targets.cuda import cuda_target
from harl.targets.device_info import gpu_info
from harl.targets.hardware import config_of
from harl.tir.operator import operator_of
from harl.tir.traces import replay
from harl.workloads.names import parse

TIME_SHARE = 1 / 5


@click.command()
def main() -> None:
    """Run the GPU tests. Then race MetaSchedule, in a fifth of its time, and the libraries."""
    if (gpu := gpu_info(tvm.cuda(0))) is None or not torch.cuda.is_available():
        raise click.ClickException(
            "This needs a CUDA GPU that both TVM and torch find. For a GPU machine without TVM, "
            "see `python -m benchmarks.cuda.bundle --help`."
        )
    if subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu"], cwd=ROOT).returncode:
        raise click.ClickException("The GPU tests failed.")
    target, rows = cuda_target({"kind": "cuda"}, gpu), []
    with any_cuda_compiler():
        for workload in WORKLOADS:
            peer = fresh_run(workload, config_of(target), "warm")
            run = harl_run(workload, peer.wall_s * TIME_SHARE, 1, "cuda")
            ours, theirs, library = speeds(workload, target, [run.trace, peer.trace])
            times = f"{peer.wall_s:.0f} s", f"{run.wall_s:.0f} s"
            ratios = (f"{paired(ours, other):.2f}" for other in (theirs, library))
            rows.append([f"`{workload}`", *times, f"{np.median(ours):.0f}", *ratios])
    header = [gpu.name, "MetaSchedule's time", "HARL's time", "HARL's GFLOPS"]
    click.echo(table([*header, "Over MetaSchedule", "Over cuBLAS or cuDNN"], rows))


def speeds(workload: str, target: tvm.target.Target, traces: list[Any]) -> list[list[float]]:
    """Each trace's GFLOPS in each round, then the library's. All are checked first."""
    operator, options, rng = (
        operator_of(workload),
        parse(workload).options,
        np.random.default_rng(0),
    )
    shapes = [tuple(map(int, each.shape)) for each in operator.mod["main"].params]
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes[:2])
    expected = reference(a, b, options)

    def kernel(trace: Any) -> Callable[[], object]:
        main = tvm.tirx.build(replay(operator.mod, trace).mod, target=target)["main"]
        tensors = [tvm.runtime.tensor(x, tvm.cuda(0)) for x in (a, b, expected * np.nan)]
        main(*tensors)
        np.testing.assert_array_equal(tensors[-1].numpy(), expected)
        return lambda: main(*tensors)

    calls = [*map(kernel, traces), _library(a, b, options, expected)]
    rounds = [
        [operator.flops / seconds_per_call(call, torch.cuda.synchronize) / 1e9 for call in calls]
        for _ in range(ROUNDS)
    ]
    return [list(side) for side in zip(*rounds, strict=True)]


def _library(a: Any, b: Any, options: dict[str, Any], expected: Any) -> Callable[[], object]:
    """In float32, as the tuners' kernels are: TF32 would drop most of each operand's bits."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    x, y = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()
    if convolves := "stride" in options:
        x, y = (
            x.permute(0, 3, 1, 2),
            y.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last),
        )

    def call() -> torch.Tensor:
        if convolves:
            return torch.conv2d(x, y, None, options["stride"], options["padding"]).permute(
                0, 2, 3, 1
            )
        return x @ y

    np.testing.assert_allclose(call().cpu().numpy(), expected, atol=0.1)
    return call


if __name__ == "__main__":
    main()
