"""Kernels for a GPU machine that has no TVM and no network: `python -m benchmarks.cuda.bundle`."""

from __future__ import annotations

import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

import click
import tvm
import tvm_ffi

from benchmarks.cuda.proposals import WORKLOADS, compile_all, harl_batch, stock_batch
from harl.build.cuda import require_nvcc
from harl.build.workers import ForkServer
from harl.core.errors import HarlError
from harl.targets.cuda import cuda_target
from harl.tir.operator import operator_of
from harl.workloads.names import parse

TUNERS = {"HARL": harl_batch, "MetaSchedule": stock_batch}


@click.command()
@click.argument("folder", type=Path)
@click.option("--arch", default="sm_90", show_default=True)
@click.option("--kernels", default=16, show_default=True, help="For each tuner and workload.")
def main(folder: Path, arch: str, kernels: int) -> None:
    """Write both tuners' first proposals, TVM's runtime and a script to FOLDER.

    On the GPU machine, `python3 FOLDER/run.py` checks and times them. It needs NumPy, and the CUDA
    runtime that TVM was built for, which torch's CUDA build has too.
    """
    try:
        require_nvcc(arch)
    except HarlError as error:
        raise click.ClickException(str(error)) from None
    with contextlib.closing(ForkServer()) as server:
        write_bundle(server, folder, arch, dict.fromkeys(WORKLOADS, TUNERS), kernels)
    size = sum(path.stat().st_size for path in folder.iterdir())
    click.echo(f"{folder} holds {size / 1e6:.1f} MB. On the GPU machine: python3 {folder}/run.py")


def write_bundle(
    server: ForkServer, folder: Path, arch: str, workloads: dict[str, dict[str, Any]], kernels: int
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    target, manifest = cuda_target({"kind": "cuda", "arch": arch}, None), []
    for number, (workload, tuners) in enumerate(workloads.items()):
        operator, files = operator_of(workload), {}
        for tuner, propose in tuners.items():
            mods = propose(operator.mod, target, kernels).mods
            paths = [folder.absolute() / f"{number}-{tuner}-{i}.so" for i in range(len(mods))]
            builds = compile_all(server, mods, target, paths)
            files[tuner] = [None if built.failure else built.path.name for built in builds]
        shapes = [list(map(int, each.shape)) for each in operator.mod["main"].params]
        described = {"name": workload, "flops": operator.flops, "options": parse(workload).options}
        manifest.append({**described, "shapes": shapes, "kernels": files})
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1))
    shutil.copy(Path(__file__).with_name("run_bundle.py"), folder / "run.py")
    shutil.copy(tvm_ffi.libinfo.find_libtvm_ffi(), folder)
    for name in ("libtvm_runtime.so", "libtvm_runtime_cuda.so"):
        shutil.copy(Path(tvm.__file__).with_name("lib") / name, folder)


if __name__ == "__main__":
    main()
