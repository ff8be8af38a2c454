"""How many CUDA proposals compile, and how soon they come: `python -m benchmarks.cuda.search`."""

from __future__ import annotations

import contextlib

import click

from benchmarks.cuda.proposals import WORKLOADS, compile_all, harl_batch, stock_batch
from benchmarks.turns import table
from harl.build.workers import ForkServer
from harl.targets.cuda import cuda_target
from harl.tir.operator import operator_of

BATCH = 64


@click.command()
@click.option("--arch", "archs", multiple=True, default=["sm_75", "sm_90"], show_default=True)
def main(archs: tuple[str, ...]) -> None:
    """Have both tuners propose a first batch, and compile HARL's. It needs nvcc, and no GPU."""
    rows = []
    with contextlib.closing(ForkServer()) as server:
        for arch in archs:
            target = cuda_target({"kind": "cuda", "arch": arch}, None)
            for workload in WORKLOADS:
                mod = operator_of(workload).mod
                theirs, ours = stock_batch(mod, target, BATCH), harl_batch(mod, target, BATCH)
                paths = [server.new_path(".so") for _ in ours.mods]
                sound = sum(not b.failure for b in compile_all(server, ours.mods, target, paths))
                cells = [f"{sound} of {len(ours.mods) + ours.refused}", f"{ours.seconds:.1f} s"]
                cells += [f"{theirs.seconds:.1f} s", f"{theirs.seconds / ours.seconds:.1f}"]
                rows.append([f"`{workload}`, {arch}", *cells])
                click.echo(rows[-1], err=True)
    header = ["", "Vectors that give a cubin with no spill", f"HARL's {BATCH}"]
    click.echo(table([*header, f"MetaSchedule's {BATCH}", "Times as fast"], rows))


if __name__ == "__main__":
    main()
