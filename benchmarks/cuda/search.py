"""How many CUDA proposals compile: `python -m benchmarks.cuda.search`."""

from concurrent.futures import ThreadPoolExecutor

import click

from benchmarks.cuda.proposals import WORKLOADS, harl_batch, source_of, uses_tensor_cores
from benchmarks.cuda.samples import ARCHS
from benchmarks.turns import table
from harl.build.cuda import compile_cubin
from harl.core.hardware import usable_cores
from harl.targets.cuda import cuda_target
from harl.tir.operator import operator_of


@click.command()
@click.option("--batch", default=16, show_default=True, help="For each workload, dtype and GPU.")
def main(batch: int) -> None:
    """Compile a first batch of proposals, of all the sketches. It needs nvcc, and no GPU."""
    rows = []
    with ThreadPoolExecutor(usable_cores()) as pool:
        for arch in (f"sm_{each}" for each in ARCHS):
            target = cuda_target({"kind": "cuda", "arch": arch}, None)
            for dtype in ("float32", "float16"):
                builds = [
                    pool.submit(compile_cubin, source_of(mod, target), arch)
                    for name in WORKLOADS
                    for mod in harl_batch(
                        operator_of(f"{name},dtype={dtype}").mod, target, batch
                    ).mods
                ]
                for error in filter(None, (each.exception() for each in builds)):
                    click.echo(error, err=True)
                sound = [each.result() for each in builds if not each.exception()]
                counts = len(builds), len(sound), sum(map(uses_tensor_cores, sound))
                rows.append([f"{arch}, `{dtype}`", *map(str, counts)])
                click.echo(" ".join(rows[-1]), err=True)
    click.echo(table(["", "Proposals", "Compile with no spill", "Use tensor cores"], rows))


if __name__ == "__main__":
    main()
